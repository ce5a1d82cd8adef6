"""A sampler of batches under a token budget."""

import heapq
import itertools
import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from njt import migrations
from njt._torch.callers import accelerate_is_sharding
from njt.core.structure import validation

_Step = list[list[int]]  # a batch for each rank

_SHARDED_TWICE = (
    "TokenBatchSampler gives this rank only its share, and accelerate shards that again, so "
    "samples would be lost. Under accelerate or Trainer, pass shard=False"
)


class TokenBatchSampler(Sampler[list[int]]):
    """Makes batches of at most `max_tokens` tokens, as the `batch_sampler` of a `DataLoader`.

    An epoch holds each sequence once. All ranks and all epochs get the same number of steps, and
    in each step the ranks get about the same number of tokens. No batch is empty: if there are too
    few sequences for that, some are repeated, with a warning.

    Args:
        lengths: The length of each sequence of the data set.
        max_tokens: The most tokens in one rank's batch.
        max_sequences: If given, the most sequences in a batch.
        shuffle: Whether each epoch has a random order.
        seed: The order depends only on this and on `set_epoch`. All ranks must use the same seed.
        rank: By default, the rank in `torch.distributed`. It is read when the sampler is iterated,
            so you can make the sampler before the process group.
        world_size: By default, that of `torch.distributed`, read at the same time.
        shard: False yields the batches of all ranks in turn. Use it with a library that deals
            batches to the ranks itself, as accelerate and Trainer do.
        too_long: What to do with a sequence that exceeds `max_tokens`. "error" raises, "alone"
            gives it a batch of its own, and "skip" leaves it out. The last two warn, and list
            such sequences in the attribute `over_budget`.

    Examples:
        >>> list(njt.data.TokenBatchSampler([6, 4, 9, 1], max_tokens=10, shuffle=False))
        [[0, 1], [2, 3]]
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
        shard: bool = True,
        too_long: Literal["error", "alone", "skip"] = "error",
    ) -> None:
        self.shard, self._given = shard, (rank, world_size)
        self._ranks = self._find_ranks()
        for name, limit in (("max_tokens", max_tokens), ("max_sequences", max_sequences)):
            if limit is not None and operator.index(limit) < 1:
                raise ValueError(f"{name} must be at least 1, got {limit}")
        if too_long not in ("error", "alone", "skip"):
            raise ValueError(f'too_long must be "error", "alone" or "skip", got {too_long!r}')
        lengths = validation.as_indices("lengths", lengths).cpu()
        validation.check_lengths(lengths, 2**63 - 1, "int64")

        self.max_tokens, self.max_sequences = max_tokens, max_sequences
        self.shuffle, self.seed = shuffle, _as_number("seed", seed)
        self.epoch: float = 0
        self.over_budget: list[int] = (lengths > max_tokens).nonzero().flatten().tolist()
        self._lengths: list[int] = lengths.tolist()
        self._kept = ((lengths <= max_tokens) | (too_long != "skip")).nonzero().flatten()
        self._planned: tuple[float, list[list[int]]] | None = None
        self._step_count: int | None = None
        if self.over_budget:
            self._report_over_budget(too_long)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(migrations.sampler_state(state))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Call this on every rank before each epoch."""
        self.epoch = _as_number("epoch", epoch)

    @property
    def sampler(self) -> "TokenBatchSampler":
        """The sampler itself, because Lightning and accelerate call
        `batch_sampler.sampler.set_epoch`.
        """
        return self

    @property
    def rank(self) -> int:
        return self._current_ranks()[0]

    @property
    def world_size(self) -> int:
        return self._current_ranks()[1]

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[list[int]]:
        if self.shard and self.world_size > 1 and accelerate_is_sharding():
            raise RuntimeError(_SHARDED_TWICE)
        return map(list, self._batches())

    def _find_ranks(self) -> tuple[int, int]:
        (rank, world_size), grouped = self._given, _is_grouped()
        if world_size is None:
            world_size = dist.get_world_size() if grouped else 1
        if rank is None and (grouped or world_size == 1 or not self.shard):
            rank = dist.get_rank() if grouped and world_size > 1 and self.shard else 0
        if rank is None or not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to {world_size - 1}, got {rank}")
        return operator.index(rank), operator.index(world_size)

    def _current_ranks(self) -> tuple[int, int]:
        """The rank and world size.

        With no process group, as in a worker, the last known ones hold.
        """
        if _is_grouped() and (ranks := self._find_ranks()) != self._ranks:
            self._ranks, self._planned, self._step_count = ranks, None, None
        return self._ranks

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
        own, world_size = self._current_ranks()
        if self._planned is None or self._planned[0] != self.epoch:
            ranks = [own] if self.shard else range(world_size)
            self._planned = self.epoch, [step[rank] for step in self._steps() for rank in ranks]
        return self._planned[1]

    def _steps(self) -> list[_Step]:
        """Epoch 0's number of steps.

        Lightning and Trainer ask once, and cut longer epochs short.
        """
        order, generator = self._order(self.epoch)
        steps = self._plan(order)
        if self._step_count is None:
            self._step_count = len(steps if self.epoch == 0 else self._plan(self._order(0)[0]))
        if len(steps) != self._step_count:
            refitted = self._refit(steps, self._step_count, generator)
            steps = refitted or _shuffled(self._plan(self._order(0)[0]), generator)
        _fill_idle_ranks(steps, order)
        return steps

    def _order(self, epoch: float) -> tuple[list[int], torch.Generator]:
        # Not seed + epoch, with which seed 1 would replay seed 0 an epoch early.
        key = _as_number("seed", self.seed), _as_number("epoch", epoch)
        generator, order = torch.Generator().manual_seed(hash(key)), self._kept.tolist()
        return _shuffled(order, generator) if self.shuffle else order, generator

    def _plan(self, order: list[int]) -> list[_Step]:
        """Every rank computes all ranks' batches, so that none has to ask another."""
        steps: list[_Step] = []
        start, ranks = 0, self.world_size
        while start < len(order):
            step, end = self._deal(order, start, ranks)
            if ranks > 1:
                step = self._deal_evenly(order[start:end], ranks) or step
                turn = len(steps) % ranks  # or rank 0 would always get the longest
                step = step[turn:] + step[:turn]
            steps.append(step)
            start = end
        return steps

    def _refit(self, steps: list[_Step], count: int, generator: torch.Generator) -> list[_Step]:
        """`count` steps, by dealing the last ones again, and more of them until that works."""
        ranks, redone = self.world_size, 4 * abs(len(steps) - count)
        while True:
            kept = max(min(len(steps), count) - redone, 0)
            sequences = [index for step in steps[kept:] for batch in step for index in batch]
            batches = self._deal_evenly(sequences, (count - kept) * ranks)
            if batches and all(batches):
                batches = _shuffled(batches, generator)
                return steps[:kept] + [
                    batches[at : at + ranks] for at in range(0, len(batches), ranks)
                ]
            if not kept:
                return []
            redone *= 2

    def _deal_evenly(self, sequences: list[int], ranks: int) -> _Step:
        """Deals from the longest sequence down, which is more even. Empty if they do not fit."""
        by_length = sorted(sequences, key=self._lengths.__getitem__, reverse=True)
        step, dealt = self._deal(by_length, 0, ranks)
        return step if dealt == len(by_length) else []

    def _deal(self, order: list[int], start: int, ranks: int) -> tuple[_Step, int]:
        """Give each sequence in turn to the rank with the fewest tokens, until one does not fit."""
        step: _Step = [[] for _ in range(ranks)]
        loads = [(0, 0, rank) for rank in range(ranks)]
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
    """Only a plan's last step can have empty batches. Others give up a sequence for each."""
    donors = [batch for step in steps for batch in step if len(batch) > 1]
    idle = [batch for step in steps for batch in step if not batch]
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


def _shuffled(items: list[Any], generator: torch.Generator) -> list[Any]:
    order = torch.randperm(len(items), generator=generator, device="cpu")
    return [items[at] for at in order.tolist()]


def _as_number(name: str, value: Any) -> float:
    """A plain number, because the hash of a tensor or a string differs between processes."""
    number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    if not isinstance(number, (int, float)) or number != number:
        raise TypeError(f"TokenBatchSampler: {name} must be a number, got {type(value).__name__}")
    return number


def _is_grouped() -> bool:
    return dist.is_available() and dist.is_initialized()
