"""`split=True`: sequences that take different branches run apart, and their results are joined."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt._torch.autograd import version_of
from njt.core.construction import nested_tensor_from_jagged
from njt.core.tensor import JaggedTensor, SequenceFirst
from njt.vectorize.containers import leaves_of, zipped
from njt.vectorize.notes import Kind, Note, data_of, is_plain
from njt.vectorize.numbers import Disagreement
from njt.vectorize.running import first_batch, has_rows, run_in_a_scope
from njt.vectorize.scope import Scope


def chosen(arguments: Any, index: Tensor | slice, count: int) -> Any:
    """The arguments for some of the sequences. One that is given twice stays one object."""
    done: dict[int, Any] = {}

    def choose(x: Any) -> Any:
        if type(x) is SequenceFirst:
            return choose(x.transpose(0, 1)).transpose(0, 1)
        if type(x) is JaggedTensor and len(x) != count:
            raise RuntimeError(f"the arguments have {count} and {len(x)} sequences")
        return x[index] if type(x) is JaggedTensor or has_rows(x, count) else x

    return zipped(lambda x: done.setdefault(id(x), choose(x)), [arguments])


def _state_of(arguments: Any) -> list[Any]:
    found = leaves_of(arguments, opens_objects=True)
    return [(id(x), version_of(data_of(x))) for x in found if isinstance(x, Tensor)]


def run_split(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    count = len(first_batch((args, kwargs)))  # type: ignore[arg-type]
    waiting = [torch.arange(count, device="cpu")]
    finished: list[tuple[Tensor, Any, Scope]] = []
    while waiting:
        group = waiting.pop()
        is_whole = len(group) == count
        own: Any = (args, kwargs) if is_whole else chosen((args, kwargs), group, count)
        before = _state_of(own)
        try:
            result, scope = run_in_a_scope(function, own[0], own[1], first_batch(own), not is_whole)  # type: ignore[arg-type]
        except Disagreement as disagreement:
            values = disagreement.values
            if len(values) != len(group) or values.isnan().any():
                raise
            waiting += [group[values == value] for value in values.unique()]
        else:
            if is_whole:
                return result
            finished.append((group, result, scope))
        if _state_of(own) != before:
            raise RuntimeError(
                "njt.vectorize: with split=True the function runs more than once, on copies, so it "
                "cannot change its arguments in place"
            )
    groups, results, scopes = map(list, zip(*finished))
    return zipped(_Joiner(groups, scopes), results, opens_objects=True)


class _Joiner:
    def __init__(self, groups: list[Tensor], scopes: list[Scope]) -> None:
        self.groups, self.scopes, self.order = groups, scopes, torch.cat(groups).argsort()
        self.done: dict[tuple, Any] = {}

    def __call__(self, *parts: Any) -> Any:
        key = tuple(map(id, parts))
        if key not in self.done:
            self.done[key] = self._joined(parts)
        return self.done[key]

    def _joined(self, parts: tuple) -> Any:
        first = parts[0]
        if all(part is first for part in parts):
            return first
        if not all(isinstance(part, (Tensor, SequenceFirst)) for part in parts):
            if any(isinstance(part, Tensor) for part in parts) or any(x != first for x in parts):
                raise RuntimeError(f"{_CANNOT_JOIN} they gave {[type(x).__name__ for x in parts]}")
            return first
        if type(first) is SequenceFirst:
            return self._joined(tuple(x.transpose(0, 1) for x in parts)).transpose(0, 1)
        notes: list[Any] = [scope.notes.get(id(x)) for scope, x in zip(self.scopes, parts)]
        kinds = [note and note.kind for note in notes]
        if any(not is_plain(x) or kind is Kind.ROWS for x, kind in zip(parts, kinds)):
            return self._in_order(parts)
        if all(kind is Kind.TOKENS for kind in kinds):
            lengths = [note.tokens.on(first.device) for note in notes]
            batch = nested_tensor_from_jagged(
                torch.cat(parts),
                torch.nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0)),
            )
            return batch[self.order].values()
        if all(note is not None and note.weight is not None for note in notes):
            return _pooled(parts, notes)
        if any(kinds) or not all(torch.equal(x, first) for x in parts):
            raise RuntimeError(
                f"{_CANNOT_JOIN} a tensor of shape {list(first.shape)} is no batch, and no plain "
                "sum or mean. Return the batch, and reduce it outside"
            )
        return first

    def _in_order(self, parts: tuple) -> Tensor:
        if any(len(part) != len(group) for part, group in zip(parts, self.groups)):
            raise RuntimeError(f"{_CANNOT_JOIN} a result has another number of sequences")
        if len({x.dtype for x in parts}) > 1:
            raise RuntimeError(f"{_CANNOT_JOIN} they gave {[x.dtype for x in parts]}")
        return torch.cat(parts)[self.order]


_CANNOT_JOIN = "njt.vectorize cannot join the results of the groups:"


def _pooled(parts: tuple, notes: list[Note]) -> Tensor:
    """A loss: the sum of sums, or the mean of means by their numbers of terms."""
    weights = [note.weight() for note in notes]  # type: ignore[misc]
    if weights[0] is None or not any(weights):
        return torch.stack(parts).sum(0)
    return torch.stack([x * (n / sum(weights)) for x, n in zip(parts, weights) if n]).sum(0)
