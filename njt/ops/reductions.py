"""Sums, products, extrema and moments, and `njt.reduce`."""

import math
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed
from njt.core.compile.graph_op import graph_op
from njt.core.errors import public
from njt.core.rules import Op, name_of, rule
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.two_level.tensor import TwoLevelTensor
from njt.kernels.common.dtypes import autocast_to_float32, upcast_to_float32
from njt.kernels.common.indices import as_column
from njt.kernels.segments import segment_argreduce, segment_broadcast, segment_reduce
from njt.ops.common.dims import AlongRaggedDim, take_positions, with_spare_rows
from njt.ops.common.pointwise import pointwise
from njt.ops.common.reduction import (
    accumulated,
    chosen_dims,
    is_inexact,
    reduce_dims,
    require_inexact,
    root,
    segment_sum,
    squared_magnitude,
)
from njt.ops.common.two_level import inner_dim


def _repeat(results: Tensor, segments: Ragged) -> Tensor:
    return segment_broadcast(results, segments.offsets, segments.total)


# Sums and products


@rule("sum mean")
def _sum_or_mean(
    op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    how = name_of(op)
    if dim is None and not keepdim:
        return op(to_packed(x)[0], dtype=dtype)

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        if how == "mean":
            require_inexact(rows if dtype is None else rows.new_empty((), dtype=dtype))
        elif dtype is None:
            rows = autocast_to_float32("sum", rows)
        return segment_reduce(accumulated(rows, dtype), segments.offsets, how)

    return reduce_dims(x, dim, keepdim, lambda t, dims: op(t, dims, True, dtype=dtype), per_segment)


@rule("prod")
def _prod(
    op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if dtype is None:
        x = autocast_to_float32("prod", x)

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        if len(dims) == data.ndim:
            return data.prod(dtype=dtype).view([1] * data.ndim)
        for dim in dims:
            data = data.prod(dim, True, dtype=dtype)
        return data

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        return segment_reduce(accumulated(rows, dtype), segments.offsets, "prod")

    return reduce_dims(x, dim, keepdim, dense, per_segment)


@rule("nansum nanmean")
def _ignoring_nan(
    op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        missing = rows.isnan()
        present = accumulated(rows.masked_fill(missing, 0), dtype)
        if name_of(op) == "nansum":
            return segment_sum(present, segments)
        require_inexact(rows)
        return (
            segment_sum(upcast_to_float32(present), segments)
            / segment_sum((~missing).long(), segments)
        ).to(present.dtype)

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        return op(data, dims, True, dtype=dtype)

    return reduce_dims(x, dim, keepdim, dense, per_segment, excess=1)


@rule("count_nonzero")
def _count_nonzero(op: Op, x: JaggedTensor, dim: Any = None) -> Tensor:
    return (x != 0).sum(dim)


@rule("any all")
def _any_or_all(op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if isinstance(dim, (list, tuple)) and not dim:
        return pointwise(op, x, (), keepdim)  # unlike other reductions, these then reduce nothing

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        how = "amax" if name_of(op) == "any" else "amin"
        found = segment_reduce(rows != 0, segments.offsets, how)
        return found.to(torch.uint8) if rows.dtype is torch.uint8 else found

    return reduce_dims(x, dim, keepdim, lambda t, dims: op(t, dims, True), per_segment, excess=1)


@rule("hash_tensor")
def _hash(op: Op, x: JaggedTensor, dim: Any = None, *, keepdim: bool = False, mode: int = 0) -> Any:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        # The hash is an exclusive or, which is the parity of the sum of each bit.
        hashes = torch.hash_tensor(rows.unsqueeze(-1), -1, keepdim=True, mode=mode)
        shifts = torch.arange(8, dtype=torch.uint8, device=rows.device)
        bits = (hashes.contiguous().view(torch.uint8).unsqueeze(-1) >> shifts) & 1
        octets = ((segment_sum(bits, segments) & 1) << shifts).sum(-1, dtype=torch.uint8)
        return octets.view(torch.uint64).squeeze(-1)

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        return torch.hash_tensor(data, dims, keepdim=True, mode=mode)

    return reduce_dims(x, dim, keepdim, dense, per_segment, needs_elements=True, excess=300)


# Extrema


@rule("amax amin")
def _extremum(op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        return segment_reduce(rows, segments.offsets, name_of(op))

    return reduce_dims(x, dim, keepdim, lambda t, dims: op(t, dims, True), per_segment, True)


@rule("aminmax")
def _both_extrema(op: Op, x: JaggedTensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    return torch.return_types.aminmax((x.amin(dim, keepdim), x.amax(dim, keepdim)))


@rule("max min")
def _extremum_and_position(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return pointwise(op, x, *args, **kwargs)
    assert isinstance(x, JaggedTensor)
    if not args and not kwargs:
        return op(to_packed(x)[0])
    return _along_one_dim(op, x, *args, **kwargs)


def _along_one_dim(op: Op, x: JaggedTensor, dim: int, keepdim: bool = False) -> Any:
    name = name_of(op)

    def per_segment(rows: Tensor, segments: Ragged) -> tuple[Tensor, Tensor]:
        positions = segment_argreduce(rows, segments.offsets, f"a{name}")
        return take_positions(rows, segments, positions), positions

    dim = wrap_dim(dim, x.ndim)
    results = reduce_dims(x, dim, keepdim, lambda t, _: op(t, dim, True), per_segment, True)
    return getattr(torch.return_types, name)(results)


@rule("argmax argmin")
def _position(op: Op, x: JaggedTensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        found = op(x.flatten())
        return found.view([1] * x.ndim) if keepdim else found

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        if rows.dtype is torch.bool:
            raise RuntimeError("expected numbers, got torch.bool")
        return segment_argreduce(rows, segments.offsets, name_of(op).replace("arg", "a"))

    dim = wrap_dim(dim, x.ndim)
    return reduce_dims(x, dim, keepdim, lambda t, _: op(t, dim, True), per_segment, True)


@rule("logsumexp special_logsumexp")
def _logsumexp(op: Op, x: JaggedTensor, dim: Any, keepdim: bool = False) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        rows = autocast_to_float32("logsumexp", rows)
        dtype = rows.dtype if is_inexact(rows.dtype) else torch.get_default_dtype()
        rows = upcast_to_float32(rows.to(dtype))
        peak = segment_reduce(rows.detach().real, segments.offsets, "amax")
        peak = peak.masked_fill(peak.isinf(), 0)
        sums = segment_sum((rows - _repeat(peak, segments)).exp(), segments)
        # An empty segment takes no part in the gradient, which log(0) would make NaN.
        empty = as_column(segments.lengths == 0, sums)
        return (sums.masked_fill(empty, 1).log() + peak).masked_fill(empty, -math.inf).to(dtype)

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        return op(data, dims, True)

    if 0 in chosen_dims(x, dim):
        return reduce_dims(x, dim, keepdim, dense, per_segment)
    return reduce_dims(x, dim, keepdim, with_spare_rows(dense, x._layout), per_segment)


@rule("var std var_mean std_mean")
def _spread(
    op: Op,
    x: JaggedTensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    name = name_of(op)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)

    def per_segment(rows: Tensor, segments: Ragged) -> Any:
        require_inexact(rows)
        wide = upcast_to_float32(rows)
        mean = segment_reduce(wide, segments.offsets, "mean")
        squares = segment_sum(squared_magnitude(wide - _repeat(mean, segments)), segments)
        degrees = (segments.lengths.to(squares.dtype) - correction).clamp(min=0)
        empty = as_column(segments.lengths == 0, squares)  # whose NaN must stay out of backward
        spread = squares / as_column(degrees, squares).masked_fill(empty, 1)
        spread = (root(spread) if name.startswith("std") else spread).masked_fill(empty, math.nan)
        spread = spread.to(rows.dtype.to_real())
        return (spread, mean.to(rows.dtype)) if name.endswith("mean") else spread

    def dense(data: Tensor, dims: list[int]) -> Any:
        return op(data, dims, correction=correction, keepdim=True)

    return reduce_dims(x, dim, keepdim, dense, per_segment)


# njt.reduce

_REDUCTIONS = ("sum", "mean", "prod", "amax", "amin", "max", "min", "logsumexp")


@public
def reduce(x: Tensor, how: str, *, empty: Any = None, dim: int | None = None) -> Tensor:
    """Reduce each sequence along the ragged dim, with a default value for empty sequences.

    Args:
        how: "sum", "mean", "prod", "amax" (or "max"), "amin" (or "min") or "logsumexp".
        empty: The result for an empty sequence. Without it, this is the tensor method `how`.
        dim: The dim to reduce, if two dims are ragged.

    Examples:
        >>> njt.reduce(njt.nested_tensor([[5, 9], [], [7]]), "amax", empty=-1)
        tensor([ 9, -1,  7])
    """
    if how not in _REDUCTIONS:
        raise ValueError(f"how must be one of {', '.join(_REDUCTIONS)}")
    if isinstance(x, TwoLevelTensor):
        dim = None if dim is None else inner_dim(dim, x.ndim)
        return x._around(reduce(x.values(), how, empty=empty, dim=dim))
    return _reduce_or_fill(x, how if how not in ("max", "min") else f"a{how}", empty, dim)


def _reduce_with_default(x: Tensor, how: str, empty: Any, dim: int | None) -> Tensor:
    if not isinstance(x, JaggedTensor):
        raise TypeError("expected a jagged tensor")
    dims = x._layout.dims
    if (len(dims) > 1) if dim is None else (wrap_dim(dim, x.ndim) not in dims):
        raise RuntimeError(f"dim must be one of the ragged dims, {sorted(dims)}")
    dim = dims[0] if dim is None else wrap_dim(dim, x.ndim)
    if empty is None:
        return getattr(x, how)(dim)
    if how in ("amax", "amin"):
        along = AlongRaggedDim(x, dim)
        results = along.each_segment(segment_reduce(along.rows, along.segments.offsets, how))
    else:
        results = getattr(x, how)(dim, keepdim=True)
    is_empty = as_column(x._layout.ragged_at(dim).lengths == 0, results)
    return results.masked_fill(is_empty, empty).squeeze(dim)


_reduce_or_fill = graph_op(
    "jagged_reduce(Tensor x, str how, Scalar? empty, int? dim) -> Tensor", _reduce_with_default
)


@rule("_is_all_true _is_any_true")
def _of_all_elements(op: Op, x: JaggedTensor) -> Tensor:
    return op(to_packed(x)[0])
