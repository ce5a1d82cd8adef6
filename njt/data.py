"""Loading data: a collate function, and a sampler of batches under a token budget."""

import dataclasses
import heapq
import itertools
import numbers
import operator
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Sampler, default_collate

from njt.core.construction import nested_tensor_from_jagged
from njt.core.structure import validation

__all__ = ["TokenBatchSampler", "collate"]

_Step = list[list[int]]  # a batch for each rank


def collate(
    samples: Sequence[Any],
    *,
    dense: Collection[str | int] = (),
    dtypes: Mapping[str | int, torch.dtype] | None = None,
) -> Any:
    """Join samples into a batch, as the `collate_fn` of a `DataLoader`.

    A field's type alone decides what it becomes, so that every batch has the same form. Tensors,
    arrays and lists become jagged along their first dim. Numbers and 0-d tensors become a dense
    vector. Dicts, tuples and dataclasses are joined field by field. Anything else, such as text or
    a list of words, is kept in a list.

    Args:
        samples: The samples of one batch.
        dense: Fields of a fixed size, to stack. Each is a key, a place in a tuple, or a path such
            as "user.age".
        dtypes: The dtypes of some fields. Python lists have none of their own: without this, a
            field whose lists are all empty is int64.
    """
    if len(samples) == 0:
        raise ValueError("njt.data.collate: there are no samples to tell the batch's fields")
    collator = _Collator([dense] if isinstance(dense, (str, int)) else dense, dtypes or {})
    batch = collator.join(list(samples), "")
    if unknown := sorted((collator.dense | set(collator.dtypes)) - set(collator.fields)):
        raise ValueError(
            f"njt.data.collate: the samples have no field {unknown[0]!r}, only {collator.fields}"
        )
    return batch


class _Collator:
    def __init__(self, dense: Collection[Any], dtypes: Mapping[Any, torch.dtype]) -> None:
        self.dense = set(map(str, dense))
        self.dtypes = {str(path): dtype for path, dtype in dtypes.items()}
        self.fields: list[str] = []

    def join(self, items: list[Any], path: str) -> Any:
        try:
            kind = _same_for_all([*map(_kind, items)], "is")
            if kind != "a record":
                self.fields.append(path)
                return self._join_values(items, kind, path)
            records = [*map(_as_dict, items)]
            _same_for_all([record.keys() for record in records], "has")
        except (TypeError, ValueError, RuntimeError) as error:
            where = f"in the field {path!r}, " if path else ""
            raise ValueError(f"njt.data.collate: {where}{error}") from None
        prefix, first = f"{path}." if path else "", items[0]
        joined = {
            key: self.join([record[key] for record in records], f"{prefix}{key}")
            for key in records[0]
        }
        if isinstance(first, Mapping):
            return joined
        if isinstance(first, tuple):
            return getattr(first, "_make", tuple)(joined.values())
        return dataclasses.replace(first, **joined)

    def _join_values(self, items: list[Any], kind: str, path: str) -> Any:
        dtype = self.dtypes.get(path)
        if kind == "a number":
            if all(isinstance(item, (int, float)) for item in items) and dtype is not None:
                return torch.tensor(items, dtype=dtype)
            return default_collate(items).to(dtype=dtype)
        if kind != "a sequence" or not all(map(_is_numeric, items)):
            return items
        values, lengths = _end_to_end(items, dtype), [len(item) for item in items]
        if path in self.dense:
            return values.unflatten(0, (len(items), _same_for_all(lengths, "has length")))
        return nested_tensor_from_jagged(values, lengths=lengths)


def _kind(item: Any) -> str:
    if isinstance(item, (Mapping, tuple)) or dataclasses.is_dataclass(item):
        return "a record"
    if isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0:
        return "a sequence"
    return "a number" if _is_numeric(item) else "not numeric"


def _is_numeric(item: Any) -> bool:
    if isinstance(item, (list, tuple)):
        return not item or _is_numeric(item[0])
    if isinstance(item, (Tensor, range, numbers.Complex)):
        return True
    return getattr(getattr(item, "dtype", None), "kind", "O") in "biufc"


def _as_dict(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple):
        return dict(zip(getattr(record, "_fields", itertools.count()), record))
    fields = dataclasses.fields(record)
    return {field.name: getattr(record, field.name) for field in fields if field.init}


def _same_for_all(facts: list[Any], verb: str) -> Any:
    for at, fact in enumerate(facts):
        if fact != facts[0]:
            raise ValueError(f"sample 0 {verb} {facts[0]} but sample {at} {verb} {fact}")
    return facts[0]


def _end_to_end(sequences: list[Any], dtype: torch.dtype | None) -> Tensor:
    if all(isinstance(sequence, (list, range)) for sequence in sequences):
        # Converted together, so that an empty list takes the others' dtype and shape.
        elements = [*itertools.chain(*sequences)]
        if not elements:
            return torch.empty(0, dtype=dtype or torch.int64)
        if getattr(elements[0], "ndim", 0):
            return torch.stack([_as_tensor(element, dtype) for element in elements])
        return torch.tensor(elements, dtype=dtype)
    tensors = [_as_tensor(sequence, dtype) for sequence in sequences]
    # `torch.tensor([])` says nothing about the dtype or shape of the elements it lacks.
    model = next((tensor for tensor in tensors if tensor.shape != (0,)), tensors[0])
    tensors = [model[:0] if tensor.shape == (0,) else tensor for tensor in tensors]
    _same_for_all([tensor.dtype for tensor in tensors], "has")
    _same_for_all([list(tensor.shape[1:]) for tensor in tensors], "has elements of shape")
    return torch.cat(tensors)


def _as_tensor(sequence: Any, dtype: torch.dtype | None) -> Tensor:
    flags = getattr(sequence, "flags", None)
    if flags is not None and (not flags.writeable or min(sequence.strides, default=0) < 0):
        sequence = sequence.copy()  # PyTorch refuses read-only and reversed arrays
    return torch.as_tensor(sequence, dtype=dtype)


class TokenBatchSampler(Sampler[list[int]]):
    """Batches of at most `max_tokens` tokens, as the `batch_sampler` of a `DataLoader`.

    An epoch holds each sequence once. All ranks get the same number of steps, and in each step
    about the same number of tokens.

    Args:
        lengths: The length of each sequence of the data set.
        max_tokens: The budget of one rank's batch.
        max_sequences: If given, the most sequences in a batch.
        shuffle, seed: The order depends only on the seed and on `set_epoch`.
        rank, world_size: By default, those of `torch.distributed`, if it has been initialised.
        too_long: For a sequence over the budget: "error"; "alone" gives it a batch of its own, and
            "skip" leaves it out. Those two warn, and list the indices in `over_budget`.
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        max_sequences: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        too_long: Literal["error", "alone", "skip"] = "error",
    ) -> None:
        grouped = dist.is_available() and dist.is_initialized()
        if world_size is None:
            world_size = dist.get_world_size() if grouped else 1
        if rank is None and (grouped or world_size == 1):
            rank = dist.get_rank() if grouped and world_size > 1 else 0
        if rank is None or not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to {world_size - 1}, got {rank}")
        for name, limit in (("max_tokens", max_tokens), ("max_sequences", max_sequences)):
            if limit is not None and operator.index(limit) < 1:
                raise ValueError(f"{name} must be at least 1, got {limit}")
        if too_long not in ("error", "alone", "skip"):
            raise ValueError(f'too_long must be "error", "alone" or "skip", got {too_long!r}')
        lengths = validation.as_indices("lengths", lengths).cpu()
        validation.check_lengths(lengths, 2**63 - 1, "int64")

        self.max_tokens, self.max_sequences = max_tokens, max_sequences
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0
        self.rank, self.world_size = rank, world_size
        self.over_budget: list[int] = (lengths > max_tokens).nonzero().flatten().tolist()
        self._lengths: list[int] = lengths.tolist()
        self._kept = ((lengths <= max_tokens) | (too_long != "skip")).nonzero().flatten()
        self._planned: tuple[int, list[list[int]]] | None = None
        if self.over_budget:
            self._report_over_budget(too_long)

    def set_epoch(self, epoch: int) -> None:
        """Call this on every rank before each epoch, or all epochs have one order."""
        self.epoch = epoch

    def __len__(self) -> int:
        """The number of steps in this epoch. Another epoch's may differ a little."""
        return len(self._batches())

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self._batches())

    def _report_over_budget(self, too_long: str) -> None:
        first = self.over_budget[0]
        report = (
            f"{len(self.over_budget)} of {len(self._lengths)} sequences are over max_tokens="
            f"{self.max_tokens}, first sequence {first} with length {self._lengths[first]}"
        )
        if too_long == "error":
            raise ValueError(f'{report}. Shorten them, or pass too_long="alone" or "skip"')
        outcome = "They are left out" if too_long == "skip" else "Each gets a batch of its own"
        warnings.warn(f"{report}. {outcome}", stacklevel=3)

    def _batches(self) -> list[list[int]]:
        if self._planned is None or self._planned[0] != self.epoch:
            order = self._kept
            if self.shuffle:
                # Not seed + epoch, with which seed 1 would replay seed 0 an epoch early.
                generator = torch.Generator().manual_seed(hash((self.seed, self.epoch)))
                order = order[torch.randperm(len(order), generator=generator, device="cpu")]
            self._planned = self.epoch, [step[self.rank] for step in self._plan(order.tolist())]
        return self._planned[1]

    def _plan(self, order: list[int]) -> list[_Step]:
        """Every rank computes all ranks' batches, so that none has to ask another."""
        steps: list[_Step] = []
        start = 0
        while start < len(order):
            step, end = self._deal(order, start)
            if self.world_size > 1:
                # Dealt again from the longest down, the same sequences spread more evenly.
                by_length = sorted(order[start:end], key=self._lengths.__getitem__, reverse=True)
                even, dealt = self._deal(by_length, 0)
                step = even if dealt == len(by_length) else step
                turn = len(steps) % self.world_size  # or rank 0 would always get the longest
                step = step[turn:] + step[:turn]
            steps.append(step)
            start = end
        if steps:
            _fill_idle_ranks(steps, order)
        return steps

    def _deal(self, order: list[int], start: int) -> tuple[_Step, int]:
        """Give each sequence in turn to the rank with the fewest tokens, until one does not fit."""
        step: _Step = [[] for _ in range(self.world_size)]
        loads = [(0, 0, rank) for rank in range(self.world_size)]
        while start < len(order) and loads:
            tokens, count, rank = heapq.heappop(loads)
            tokens += self._lengths[order[start]]
            if count and tokens > self.max_tokens:
                break
            step[rank].append(order[start])
            start += 1
            if count + 1 != self.max_sequences and tokens <= self.max_tokens:
                heapq.heappush(loads, (tokens, count + 1, rank))
        return step, start


def _fill_idle_ranks(steps: list[_Step], order: list[int]) -> None:
    """Only the last step can have empty batches. Earlier ones give up a sequence for each."""
    donors = [batch for step in steps for batch in step if len(batch) > 1]
    idle = [batch for batch in steps[-1] if not batch]
    while idle and donors:
        idle.pop().append(donors[-1].pop())
        if len(donors[-1]) == 1:
            donors.pop()
    if idle:
        warnings.warn(
            f"{len(order)} sequences cannot fill {len(steps)} steps on {len(steps[0])} ranks, so "
            f"this epoch repeats {len(idle)} of them",
            stacklevel=2,
        )
        for batch, index in zip(idle, itertools.cycle(order)):
            batch.append(index)
