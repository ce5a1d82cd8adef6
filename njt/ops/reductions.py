"""Sums, products, extrema, moments and norms."""

import math
from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack
from njt.core.construction import public
from njt.core.ragged import Ragged
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.tracing import graph_op
from njt.kernels.moving import gather_rows
from njt.kernels.segments import segment_argreduce, segment_broadcast, segment_reduce
from njt.ops.along import Along, with_spare_rows
from njt.ops.pointwise import pointwise
from njt.ops.reducing import as_column, chosen_dims, reduce_dims


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def accumulated(rows: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`rows` in the dtype of their sum."""
    dtype = dtype or (rows.dtype if is_inexact(rows.dtype) else torch.int64)
    return rows if dtype is rows.dtype else rows.to(dtype)


def widened(rows: Tensor) -> Tensor:
    """Half precision as fp32, for results that take several steps."""
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def _sum(rows: Tensor, segments: Ragged) -> Tensor:
    return segment_reduce(rows, segments.offsets, "sum")


def _repeat(results: Tensor, segments: Ragged) -> Tensor:
    return segment_broadcast(results, segments.offsets, segments.total)


def _require_inexact(rows: Tensor) -> None:
    if not is_inexact(rows.dtype):
        raise RuntimeError(f"expected a floating-point or complex dtype, got {rows.dtype}")


# Sums and products


@rule("sum mean")
def _sum_or_mean(
    op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    how = name_of(op)
    if dim is None and not keepdim:
        return op(unpack(x)[0], dtype=dtype)

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        if how == "mean":
            _require_inexact(rows if dtype is None else rows.new_empty((), dtype=dtype))
        return segment_reduce(accumulated(rows, dtype), segments.offsets, how)

    return reduce_dims(x, dim, keepdim, lambda t, dims: op(t, dims, True, dtype=dtype), per_segment)


@rule("prod")
def _prod(
    op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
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
            return _sum(present, segments)
        _require_inexact(rows)
        return (_sum(widened(present), segments) / _sum((~missing).long(), segments)).to(
            present.dtype
        )

    return reduce_dims(x, dim, keepdim, lambda t, dims: op(t, dims, True, dtype=dtype), per_segment)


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

    return reduce_dims(x, dim, keepdim, lambda t, dims: op(t, dims, True), per_segment)


@rule("hash_tensor")
def _hash(op: Op, x: JaggedTensor, dim: Any = None, *, keepdim: bool = False, mode: int = 0) -> Any:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        # The hash is an exclusive or, which is the parity of the sum of each bit.
        hashes = torch.hash_tensor(rows.unsqueeze(-1), -1, keepdim=True, mode=mode)
        shifts = torch.arange(8, dtype=torch.uint8, device=rows.device)
        bits = (hashes.contiguous().view(torch.uint8).unsqueeze(-1) >> shifts) & 1
        octets = ((_sum(bits, segments) & 1) << shifts).sum(-1, dtype=torch.uint8)
        return octets.view(torch.uint64).squeeze(-1)

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        return torch.hash_tensor(data, dims, keepdim=True, mode=mode)

    return reduce_dims(x, dim, keepdim, dense, per_segment, needs_elements=True)


# Extrema


@rule("amax amin")
def _extremum(op: Op, x: JaggedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        return segment_reduce(rows, segments.offsets, name_of(op))

    return reduce_dims(x, dim, keepdim, lambda t, dims: op(t, dims, True), per_segment, True)


@rule("aminmax")
def _both_extrema(op: Op, x: JaggedTensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    return torch.return_types.aminmax((x.amin(dim, keepdim), x.amax(dim, keepdim)))


def take_positions(rows: Tensor, segments: Ragged, positions: Tensor) -> Tensor:
    """For each segment and feature, the element at the given position of the segment."""
    return gather_rows(rows, positions + as_column(segments.starts, positions))


@rule("max min")
def _extremum_and_position(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return pointwise(op, x, *args, **kwargs)
    assert isinstance(x, JaggedTensor)
    if not args and not kwargs:
        return op(unpack(x)[0])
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
        dtype = rows.dtype if is_inexact(rows.dtype) else torch.get_default_dtype()
        rows = widened(rows.to(dtype))
        peak = segment_reduce(rows.detach().real, segments.offsets, "amax")
        peak = peak.masked_fill(peak.isinf(), 0)
        sums = _sum((rows - _repeat(peak, segments)).exp(), segments)
        # An empty segment takes no part in the gradient, which log(0) would make NaN.
        empty = as_column(segments.lengths == 0, sums)
        return (sums.masked_fill(empty, 1).log() + peak).masked_fill(empty, -math.inf).to(dtype)

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        return op(data, dims, True)

    if 0 in chosen_dims(x, dim):
        return reduce_dims(x, dim, keepdim, dense, per_segment)
    return reduce_dims(x, dim, keepdim, with_spare_rows(dense, x._layout), per_segment)


# Moments and norms


def _squared_magnitude(rows: Tensor) -> Tensor:
    return rows.real.square() + rows.imag.square() if rows.is_complex() else rows.square()


def _root(squares: Tensor, power: float = 2) -> Tensor:
    """With the gradient that dense norms have at 0, which is 0."""
    zero = squares == 0
    safe = squares.masked_fill(zero, 1)
    return (safe.sqrt() if power == 2 else safe.pow(1 / power)).masked_fill(
        zero, 0 if power > 0 else math.inf
    )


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
        _require_inexact(rows)
        wide = widened(rows)
        mean = segment_reduce(wide, segments.offsets, "mean")
        squares = _sum(_squared_magnitude(wide - _repeat(mean, segments)), segments)
        degrees = (segments.lengths.to(squares.dtype) - correction).clamp(min=0)
        spread = squares / as_column(degrees, squares)
        spread = (_root(spread) if name.startswith("std") else spread).to(rows.dtype.to_real())
        return (spread, mean.to(rows.dtype)) if name.endswith("mean") else spread

    def dense(data: Tensor, dims: list[int]) -> Any:
        return op(data, dims, correction=correction, keepdim=True)

    return reduce_dims(x, dim, keepdim, dense, per_segment)


@rule("linalg_vector_norm")
def _vector_norm(
    op: Op | None,
    x: JaggedTensor,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        _require_inexact(rows)
        rows = rows.to(dtype)
        wide = widened(rows)
        if ord == 2:
            norms = _root(_sum(_squared_magnitude(wide), segments))
        elif ord == 1:
            norms = _sum(wide.abs(), segments)
        elif ord == 0:
            norms = _sum(torch.linalg.vector_norm(wide.unsqueeze(-1), 0, -1), segments)
        elif math.isinf(ord):
            norms = segment_reduce(wide.abs(), segments.offsets, "amax" if ord > 0 else "amin")
        else:
            zero = wide == 0  # whose gradient is 0 for every order
            powers = wide.abs().masked_fill(zero, 1).pow(ord)
            norms = _root(_sum(powers.masked_fill(zero, 0 if ord > 0 else math.inf), segments), ord)
        return norms.to(rows.dtype.to_real())

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        return torch.linalg.vector_norm(data, ord, dims, True, dtype=dtype)

    return reduce_dims(x, dim, keepdim, dense, per_segment, ord < 0 or ord == math.inf)


@rule("norm")
def _norm(
    op: Op, x: JaggedTensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if p == "nuc":
        return _matrix_norm(None, x, p, (-2, -1) if dim is None else dim, keepdim, dtype)
    return _vector_norm(None, x, 2 if p in ("fro", None) else p, dim, keepdim, dtype)


@rule("linalg_norm")
def _linalg_norm(
    op: Op,
    x: JaggedTensor,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    dims = chosen_dims(x, dim)
    if len(dims) == 1 or (ord is None and (dim is None or len(dims) == 2)):
        return _vector_norm(None, x, 2 if ord is None else ord, dim, keepdim, dtype)
    return _matrix_norm(None, x, ord, dims if dim is None else dim, keepdim, dtype)


@rule("linalg_matrix_norm")
def _matrix_norm(
    op: Op | None,
    x: JaggedTensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    dims = [wrap_dim(each, x.ndim) for each in dim]
    if len(set(dims)) != 2 or 0 in dims:
        raise RuntimeError("a matrix norm needs two dims, neither of them the batch dim")
    if ord == "fro":
        return _vector_norm(None, x, 2, dims, keepdim, dtype)
    if ord in ("nuc", 2, -2):
        values = torch.linalg.svdvals(x.to(dtype or x.dtype).movedim(dims, (-2, -1)))
        norms = values.sum(-1) if ord == "nuc" else values.amax(-1) if ord > 0 else values.amin(-1)
        return norms.unsqueeze(min(dims)).unsqueeze(max(dims)) if keepdim else norms
    if abs(ord) not in (1, math.inf):
        raise RuntimeError(f"there is no matrix norm of order {ord}")
    summed, compared = dims if abs(ord) == 1 else reversed(dims)
    sums = _vector_norm(None, x, 1, summed, True, dtype)
    norms = sums.amax(compared, True) if ord > 0 else sums.amin(compared, True)
    return norms if keepdim else norms.squeeze(dims)


@rule("dist")
def _distance(op: Op, x: Tensor, other: Tensor, p: Any = 2) -> Tensor:
    return torch.linalg.vector_norm(x - other, p)


# njt.reduce

_REDUCTIONS = ("sum", "mean", "prod", "amax", "amin", "max", "min", "logsumexp")


@public
def reduce(x: Tensor, how: str, *, empty: Any = None, dim: int | None = None) -> Tensor:
    """Reduce each sequence along the ragged dim, giving `empty` for one without elements.

    `how` is "sum", "mean", "prod", "amax" (or "max"), "amin" (or "min") or "logsumexp". Without
    `empty` this is `getattr(x, how)(dim)`. With two ragged dims, `dim` says which.
    """
    if how not in _REDUCTIONS:
        raise ValueError(f"how must be one of {', '.join(_REDUCTIONS)}")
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
        along = Along(x, dim)
        results = along.each_segment(segment_reduce(along.rows, along.segments.offsets, how))
    else:
        results = getattr(x, how)(dim, keepdim=True)
    is_empty = as_column(x._layout.ragged_at(dim).lengths == 0, results)
    return results.masked_fill(is_empty, empty).squeeze(dim)


_reduce_or_fill = graph_op(
    "jagged_reduce(Tensor x, str how, Scalar? empty, int? dim) -> Tensor", _reduce_with_default
)
