"""The one mechanism behind every reduction. It sorts a call by the dims that it reduces."""

import math
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import wrap_dims
from njt.core.tensor import JaggedTensor
from njt.kernels.common.results import unviewed
from njt.kernels.segments import segment_reduce
from njt.ops.common.dims import AlongRaggedDim, as_one_feature, packed_to_rows
from njt.ops.common.large import loop_is_faster, on_each_sequence

# Takes the packed values and the dims, and keeps them with size 1.
DenseReduction = Callable[[Tensor, list[int]], Any]
# Takes (total, ...) rows and their segments, and gives (count, ...).
SegmentReduction = Callable[[Tensor, Ragged], Any]


def chosen_dims(x: JaggedTensor, dim: Any) -> list[int]:
    """The dims that a `dim` argument names. None and an empty list name them all."""
    if dim is None or (isinstance(dim, (list, tuple)) and not dim):
        return list(range(x.ndim))
    return sorted(wrap_dims(dim, x.ndim))


def reduce_dims(
    x: JaggedTensor,
    dim: Any,
    keepdim: bool,
    dense: DenseReduction,
    per_segment: SegmentReduction,
    needs_elements: bool = False,
    excess: float = 0,
) -> Any:
    """Reduce `x`, by `dense` unless the lengths matter. Either function may return a tuple.

    `excess` is that of `loop_is_faster`, for a `per_segment` that takes several passes.
    """
    layout, dims = x._layout, chosen_dims(x, dim)
    ragged_dims = [dim for dim in layout.dims if dim in dims]
    if dims[0] == 0 and len(ragged_dims) < len(layout.dims):
        raise RuntimeError(
            "the batch dim can only be reduced together with the ragged dim, because the "
            "sequences do not line up"
        )
    if dims[0] == 0:
        return _each(
            dense(to_packed(x)[0], dims), lambda out: out if keepdim else out.squeeze(dims)
        )
    if not ragged_dims:
        data, layout = to_packed(x)
        if keepdim:
            return _each(dense(data, dims), lambda out: wrap(out, layout))
        return _each(
            dense(data, dims), lambda out: wrap(out.squeeze(dims), layout.without_dims(dims))
        )

    if needs_elements:
        _require_elements(x, ragged_dims)
    if excess and len(ragged_dims) == len(layout.dims) and loop_is_faster(x, excess):
        results = on_each_sequence(lambda own: dense(own, dims), None, x)
        return _each(results, lambda out: out if keepdim else unviewed(out.squeeze(dims)))
    if len(ragged_dims) == 2:
        data, layout = to_packed(x)
        rows, segments = packed_to_rows(data, layout.dim), layout.blocks
        place = lambda results: results.unsqueeze(layout.dim)  # noqa: E731
    else:
        along = AlongRaggedDim(x, ragged_dims[0])
        layout, rows, segments, place = along.layout, along.rows, along.segments, along.each_segment
    if len(dims) == len(ragged_dims):
        per_segment = partial(_without_transposing, per_segment)
    if len(dims) == 1 and layout.grid is None and not keepdim:
        return per_segment(rows, segments)
    features = [dim - (dim > layout.dim) for dim in dims if dim not in layout.dims]

    def finish(results: Tensor) -> Tensor:
        for feature in features:
            results = results.unsqueeze(feature)
        return place(results) if keepdim else place(results).squeeze(dims)

    return _each(per_segment(*_fold(rows, segments, features)), finish)


def _each(results: Any, finish: Callable[[Tensor], Tensor]) -> Any:
    return finish(results) if isinstance(results, Tensor) else tuple(map(finish, results))


def _without_transposing(per_segment: SegmentReduction, rows: Tensor, segments: Ragged) -> Any:
    if (flat := as_one_feature(rows, segments)) is None:
        return per_segment(rows, segments)
    shape = *rows.shape[1:], segments.count
    results = per_segment(*flat)
    return _each(results, lambda out: unviewed(out.view(shape).movedim(-1, 0).contiguous()))


def _require_elements(x: JaggedTensor, ragged_dims: list[int]) -> None:
    layout = x._layout
    requirement = "this reduction needs at least one element (njt.reduce can supply a value)"
    for dim in ragged_dims:
        layout.ragged_at(dim).require_at_least(1, requirement, IndexError)


def _fold(rows: Tensor, segments: Ragged, features: list[int]) -> tuple[Tensor, Ragged]:
    """Make some feature dims of `rows` part of each segment."""
    if not features:
        return rows, segments
    factor = prod(rows.shape[feature] for feature in features)
    folded = rows.movedim(features, list(range(1, len(features) + 1))).flatten(0, len(features))
    return folded, segments.scaled(factor)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def accumulated(rows: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`rows` in the dtype of their sum."""
    dtype = dtype or (rows.dtype if is_inexact(rows.dtype) else torch.int64)
    return rows if dtype is rows.dtype else rows.to(dtype)


def segment_sum(rows: Tensor, segments: Ragged) -> Tensor:
    return segment_reduce(rows, segments.offsets, "sum")


def require_inexact(rows: Tensor) -> None:
    if not is_inexact(rows.dtype):
        raise RuntimeError(f"expected a floating-point or complex dtype, got {rows.dtype}")


def squared_magnitude(rows: Tensor) -> Tensor:
    return rows.real.square() + rows.imag.square() if rows.is_complex() else rows.square()


def root(squares: Tensor, power: float = 2) -> Tensor:
    """With the gradient that dense norms have at 0, which is 0."""
    zero = squares == 0
    safe = squares.masked_fill(zero, 1)
    return (safe.sqrt() if power == 2 else safe.pow(1 / power)).masked_fill(
        zero, 0 if power > 0 else math.inf
    )
