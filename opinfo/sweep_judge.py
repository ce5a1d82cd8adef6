"""Decides whether one call on jagged tensors agrees with the rule, knowing nothing about the op.

The call is run on a dense batch first. If that treats its rows independently, or cannot hold what
they give alone, each sequence must get what it gets alone. If not, equal lengths must give the
dense result, and unequal ones must match one of the readings in `_READINGS`.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import njt

VERDICTS = ("agrees", "refused", "lenient", "wrong", "crashed")
AGREES, REFUSED, LENIENT, WRONG, CRASHED = VERDICTS
_ACCIDENTS = (AttributeError, AssertionError, KeyError, NameError, RecursionError)
_FAILED = object()


@dataclass
class Cut:
    """An argument that becomes jagged: a dense batch, whose rows are cut short along `dim`."""

    dense: Tensor
    dim: int

    def parts(self, lengths: list[int]) -> list[Tensor]:
        return [row[None].narrow(self.dim, 0, n).clone() for row, n in zip(self.dense, lengths)]

    def packed(self, lengths: list[int]) -> Tensor:
        return torch.cat(self.parts(lengths), self.dim)

    def jagged(self, lengths: list[int]) -> Tensor:
        offsets = torch.tensor([0, *itertools.accumulate(lengths)])
        return njt.nested_tensor_from_jagged(self.packed(lengths)[0], offsets, jagged_dim=self.dim)

    def padded(self, lengths: list[int], extra: int) -> Tensor:
        shape = [*self.dense.shape]
        shape[self.dim] += extra
        padded = self.dense.new_zeros(shape)
        for row, part, n in zip(padded, self.parts(lengths), lengths):
            row.narrow(self.dim - 1, 0, n).copy_(part[0])
        return padded


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    has_fixed_values: bool = True  # False for uninitialised memory and for hidden random numbers
    may_have_dense_rows: bool = True  # whether a dense argument can have a row per sequence

    def leaves(self, kind: type) -> list[Any]:
        found: list[Any] = []
        _mapped(
            (self.args, self.kwargs), lambda leaf: isinstance(leaf, kind) and found.append(leaf)
        )
        return found

    def run(self, of_cut: Callable[[Cut], Tensor], of_dense: Any = Tensor.clone) -> list[Any]:
        """The results, or if there are none the argument that was modified."""
        tensors = []

        def build(leaf: Any) -> Any:
            if not isinstance(leaf, (Cut, Tensor)):
                return leaf
            tensor = of_cut(leaf) if isinstance(leaf, Cut) else of_dense(leaf)
            tensors.append((tensor, _version(tensor)))
            return tensor

        args, kwargs = _mapped((self.args, self.kwargs), build)
        result = self.function(*args, **kwargs)
        if result is NotImplemented:
            raise TypeError("unsupported operand")
        changed = [tensor for tensor, version in tensors if _version(tensor) != version]
        return changed[:1] if result is None and changed else _flat(result)

    def attempt(self, *how: Any) -> Any:
        try:
            return self.run(*how)
        except Exception:
            return _FAILED


def _version(tensor: Tensor) -> int:
    return (tensor._data if isinstance(tensor, njt.JaggedTensor) else tensor)._version


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(part, change) for part in tree)
    if type(tree) is dict:
        return {key: _mapped(part, change) for key, part in tree.items()}
    return change(tree)


def _flat(result: Any) -> list[Any]:
    if isinstance(result, (list, tuple, Iterator)):
        return [leaf for part in result for leaf in _flat(part)]
    return [result]


def _same(got: Any, wanted: Any, values: bool) -> bool:
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
        return type(got) is type(wanted) and (not values or got == wanted)
    if (got.shape, got.dtype, got.layout) != (wanted.shape, wanted.dtype, wanted.layout):
        return False
    if got.dtype is torch.complex32:
        got, wanted = got.cfloat(), wanted.cfloat()
    if not values or torch.equal(got.to_dense(), wanted.to_dense()):
        return True
    tolerance = 64 * torch.finfo(got.dtype).eps ** 0.9 if got.is_floating_point() else 1e-6
    is_inexact = got.is_floating_point() or got.is_complex()
    return is_inexact and torch.allclose(got, wanted, tolerance, tolerance, equal_nan=True)


def _all_same(got: list[Any], wanted: Any, values: bool, same: Any = _same) -> bool:
    return (
        wanted is not _FAILED
        and len(got) == len(wanted)
        and all(same(mine, theirs, values) for mine, theirs in zip(got, wanted))
    )


def _as_dense(result: Any) -> Any:
    if not isinstance(result, njt.JaggedTensor):
        return result
    if result._layout.sequence_first:
        return result.transpose(0, 1).to_padded_tensor().transpose(0, 1)
    return result.to_padded_tensor()


def _rows_match(call: Call, results: list[Any], lengths: list[int], values: bool) -> bool:
    """Whether row i of each result is what the call gives on sequence i alone."""
    count = len(lengths)
    if not results or not all(torch.is_tensor(r) and r.ndim and len(r) == count for r in results):
        return False
    rows = [[row[None] for row in result.unbind()] for result in results]
    # A dense argument whose first size is the batch size may or may not have a row per sequence.
    unclear = [id(t) for t in call.leaves(Tensor) if t.ndim and len(t) == count]
    unclear = unclear[: 3 * call.may_have_dense_rows]

    def alone(at: int, batched: tuple[int, ...]) -> Any:
        return call.attempt(
            lambda cut: cut.parts(lengths)[at],
            lambda dense: (dense[at : at + 1] if id(dense) in batched else dense).clone(),
        )

    return any(
        all(_all_same([r[at] for r in rows], alone(at, batched), values) for at in range(count))
        for size in range(len(unclear) + 1)
        for batched in itertools.combinations(unclear, size)
    )


def _same_as_packed(got: Any, wanted: Any, values: bool) -> bool:
    if isinstance(got, njt.JaggedTensor):
        got = got.contiguous().values()[None]
    return _same(got, wanted, values)


def _same_as_padded(got: Any, wanted: Any, values: bool) -> bool:
    got = _as_dense(got)
    if torch.is_tensor(got) and torch.is_tensor(wanted) and got.ndim == wanted.ndim > 0:
        widths = [w for dim in range(got.ndim) for w in (wanted.size(dim) - got.size(dim), 0)]
        if min(widths) >= 0:
            got = torch.constant_pad_nd(got, widths[::-1])
    return _same(got, wanted, values)


def _same_as_dense(got: Any, wanted: Any, values: bool) -> bool:
    is_empty = torch.is_tensor(wanted) and wanted.numel() == 0  # so the lengths cannot be seen
    return (_same_as_padded if is_empty else _same)(_as_dense(got), wanted, values)


# The readings of an op that does not treat the rows of a dense batch independently


def _is_blind_to_padding(call: Call, results: list[Any], lengths: list[int], values: bool) -> bool:
    """Sequences or elements were picked, so no amount of padding changes the result."""
    tight, loose = (call.attempt(lambda cut, n=n: cut.padded(lengths, n)) for n in (0, 1))
    wanted = [tight] if loose is _FAILED else [tight, loose]
    return all(_all_same(results, each, values, _same_as_padded) for each in wanted)


def _counts_real_elements(call: Call, results: list[Any], lengths: list[int], values: bool) -> bool:
    """The result is that of one long sequence, or of all the elements in order."""
    first = call.leaves(Cut)[0]

    def spread(dense: Tensor) -> Tensor:
        if dense.ndim != first.dense.ndim or (len(dense), dense.size(first.dim)) != (
            len(lengths),
            1,
        ):
            return dense.clone()
        return dense.repeat_interleave(torch.tensor(lengths), 0).transpose(0, first.dim)

    packed = call.attempt(lambda cut: cut.packed(lengths), spread)
    if _all_same(results, packed, values, _same_as_packed):
        return True
    if len(call.args) > 1 or call.kwargs.get("dim") is not None:
        return False
    flat = call.attempt(lambda cut: torch.cat([part.flatten() for part in cut.parts(lengths)]))
    return _all_same([r.squeeze() if torch.is_tensor(r) else r for r in results], flat, values)


def _each_alone(call: Call, lengths: list[int], copies: int = 1) -> list[list[Any]]:
    alone = [
        call.attempt(lambda cut, at=at: torch.cat([cut.parts(lengths)[at]] * copies))
        for at in range(len(lengths))
    ]
    return [] if any(each is _FAILED for each in alone) else alone


def _sizes_follow_values(call: Call, equal: list[int]) -> bool:
    """Sequences of one length give rows of several, as in `unique` along the ragged dim."""
    firsts = [results[0] for results in _each_alone(call, equal) if results]
    are_rows = all(torch.is_tensor(first) and first.shape[:1] == (1,) for first in firsts)
    return are_rows and len({first.shape for first in firsts}) > 1


def _concatenates(call: Call, results: list[Any], lengths: list[int], values: bool) -> bool:
    """The batch dim was merged away."""
    alone = _each_alone(call, lengths)
    if not any(map(torch.is_tensor, results)):
        return results == _flat(alone)
    rows = [row for result in results if result.ndim for row in result.unbind()]
    wanted = [row for group in zip(*alone) for part in group if part.ndim for row in part]
    return bool(rows) and _all_same(rows, wanted, values)


def _reorders_and_acts(call: Call, results: list[Any], lengths: list[int], values: bool) -> bool:
    """Each sequence of the result comes from one of the input, as in `roll` along several dims."""
    if len(results) != 1 or not isinstance(results[0], njt.JaggedTensor):
        return False
    sources = _each_alone(call, lengths, copies=len(lengths))
    return all(
        any(
            len(source) == len(results[0]) and _same(row, source[at], values)
            for (source,) in sources
        )
        for at, row in enumerate(results[0].unbind())
    )


def _averages_losses(call: Call, results: list[Any], lengths: list[int], values: bool) -> bool:
    unreduced = replace(call, kwargs={**call.kwargs, "reduction": "none"})
    losses = unreduced.attempt(lambda cut: cut.jagged(lengths))
    if losses is _FAILED or not _rows_match(unreduced, losses, lengths, values):
        return False
    how = getattr(torch, call.kwargs.get("reduction", "mean"))
    return _all_same(results, [how(torch.cat([row.flatten() for row in losses[0]]))], values)


_READINGS = (
    _is_blind_to_padding, _counts_real_elements, _concatenates, _reorders_and_acts, _averages_losses
)  # fmt: skip


def _is_an_accident(error: Exception) -> bool:
    """Whether njt's own code tripped, so that the message means nothing to the user."""
    if not isinstance(error, _ACCIDENTS):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, RecursionError) or frame.f_globals["__name__"].startswith("njt")


def judge(call: Call, blame_njt: Callable[[bool], None]) -> Iterator[tuple[str, str]]:
    """A verdict and a remark for equal lengths, and for unequal ones.

    A call that both dense PyTorch and njt refuse gets none. `blame_njt` is told who is running.
    """
    first = call.leaves(Cut)[0]
    count, longest = first.dense.shape[0], first.dense.shape[first.dim]
    equal, unequal = (
        [longest] * count,
        [longest - (at + 1) % min(longest, 3) for at in range(count)],
    )
    blame_njt(False)
    random_state = torch.get_rng_state()
    dense = call.attempt(lambda cut: cut.dense.clone())
    values = call.has_fixed_values and torch.equal(random_state, torch.get_rng_state())
    for lengths in (unequal, equal):
        blame_njt(True)
        try:
            results = call.run(lambda cut, lengths=lengths: cut.jagged(lengths))
        except Exception as error:
            if dense is _FAILED:
                return
            yield WRONG if _is_an_accident(error) else REFUSED, repr(error)[:200]
            continue
        try:
            if (
                dense is _FAILED
                or _rows_match(call, dense, equal, values)
                or _sizes_follow_values(call, equal)
            ):
                agrees = _rows_match(call, results, lengths, values)
            elif lengths is equal:
                agrees = _all_same(results, dense, values, _same_as_dense)
            else:
                agrees = any(reading(call, results, lengths, values) for reading in _READINGS)
            remark = "dense PyTorch refuses it" if dense is _FAILED else "the result differs"
        except Exception as error:
            agrees, remark = False, f"the result is unusable: {error!r:.200}"
        verdict = AGREES if agrees else LENIENT if dense is _FAILED else WRONG
        yield verdict, f"lengths {lengths}: {remark}"
