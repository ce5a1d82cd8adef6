"""Compares what njt gave with what the reference gave."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import njt

from .operands import Sequences

# Relative to each element, plus the same relative to the largest: sums that cancel are rounded
# differently when their terms are added in another order.
TOLERANCES = {
    torch.float64: 1e-10,
    torch.complex128: 1e-10,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


class Wrong(AssertionError):
    """njt raised nothing, but its answer is not the reference's."""


def is_jagged(value: Any) -> bool:
    return isinstance(value, njt.JaggedTensor)


def pair_up(got: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """Walk two results in step, through lists and tuples."""
    if not isinstance(expected, list | tuple):
        yield got, expected
    elif not isinstance(got, list | tuple):
        raise Wrong(f"expected {len(expected)} results, got a {type(got).__name__}")
    elif len(got) != len(expected):
        raise Wrong(f"expected {len(expected)} results, got {len(got)}")
    else:
        for pair in zip(got, expected):
            yield from pair_up(*pair)


def _compare_form(got: Any, expected: Tensor, what: str) -> None:
    if not isinstance(got, Tensor) or is_jagged(got):
        raise Wrong(f"{what} is a {type(got).__name__}, expected a plain tensor")
    for attribute in ("shape", "dtype", "device"):
        found, wanted = getattr(got, attribute), getattr(expected, attribute)
        if found != wanted:
            raise Wrong(f"{what} has {attribute} {found}, expected {wanted}")


def compare_tensors(got: Any, expected: Tensor, what: str, via: Any = ()) -> None:
    """`via` holds the dtypes that the values passed through on their way."""
    _compare_form(got, expected, what)
    if expected.is_meta:
        return
    got, expected = got.detach(), expected.detach()
    if torch.equal(got, expected):
        return
    if expected.dtype in TOLERANCES:
        tolerance = max(TOLERANCES.get(dtype, 0) for dtype in (expected.dtype, *via))
        wide = torch.complex128 if expected.is_complex() else torch.float64
        got, expected = got.to(wide), expected.to(wide)
        scale = float(expected.abs().nan_to_num(0, 0, 0).max()) or 1.0
        floor = 1.0 if tolerance < 1e-4 else 0.0  # results that are zero but for rounding
        close = torch.isclose(got, expected, tolerance, tolerance * max(scale, floor), True)
    else:
        close = got == expected
    if not close.all():
        at = tuple((~close).nonzero()[0].tolist())
        raise Wrong(
            f"{what} differs in {int((~close).sum())} of {close.numel()} elements, first at "
            f"{list(at)}: {got[at].item()}, expected {expected[at].item()}"
        )


def _compare_batch(got: Any, expected: Sequences, what: str, values: bool, uneven: bool) -> None:
    if not isinstance(got, Tensor):
        raise Wrong(f"{what} is a {type(got).__name__}, expected a batch")
    first = expected.first
    if got.dim() != first.dim() + 1 or got.shape[0] != len(expected):
        wanted = f"{len(expected)} sequences like {tuple(first.shape)}"
        raise Wrong(f"{what} has shape {tuple(got.shape)}, expected {wanted}")
    if got.dtype != first.dtype:
        raise Wrong(f"{what} has dtype {got.dtype}, expected {first.dtype}")
    for dim, size in enumerate(got.shape[1:]):
        sizes = {part.size(dim) for part in expected.parts or [first]}
        if isinstance(size, int) and sizes != {size}:
            raise Wrong(f"{what} has shape {tuple(got.shape)}, but dim {dim + 1} is {sizes}")
    if uneven and is_jagged(got) and len({part.shape for part in expected.parts}) == 1:
        raise Wrong(f"{what} is jagged, but its size does not depend on the lengths")
    compare = compare_tensors if values else _compare_form
    for i, (part, wanted_part) in enumerate(zip(got.unbind(), expected.parts, strict=True)):
        compare(part, wanted_part, f"sequence {i} of {what}")


def compare_results(got: Any, expected: Any, *, values: bool = True, uneven: bool = False) -> None:
    """With `uneven`, the lengths differed, so a result with equal sizes must be a plain tensor."""
    pairs = list(pair_up(got, expected))
    for i, (found, wanted) in enumerate(pairs):
        what = f"result {i}" if len(pairs) > 1 else "the result"
        if isinstance(wanted, Sequences):
            _compare_batch(found, wanted, what, values, uneven)
        elif isinstance(wanted, Tensor):
            (compare_tensors if values else _compare_form)(found, wanted, what)
        elif isinstance(found, Tensor) or (found != wanted and repr(found) != repr(wanted)):
            raise Wrong(f"{what} is {found!r}, expected {wanted!r}")


def pieces(result: Any) -> list[Tensor]:
    """The plain tensors of a result, from either side; an empty one for a batch of nothing."""
    if isinstance(result, Sequences):
        return result.parts or [result.first.flatten()[:0]]
    return [result] if isinstance(result, Tensor) else []


def pieces_like(got: Tensor, expected: Any) -> list[Tensor]:
    if not isinstance(expected, Sequences):
        return [got]
    if expected.parts:
        return list(got.unbind())
    return [(got.values() if is_jagged(got) else got).flatten()[:0]]
