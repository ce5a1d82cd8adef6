"""Ops that run along one dim and keep the shape: softmax and the cumulative ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.ragged import Ragged
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.moving import gather_rows
from njt.kernels.scans import segment_argscan, segment_scan
from njt.kernels.segments import segment_softmax
from njt.ops.along import Along, with_spare_rows
from njt.ops.reducing import as_column
from njt.ops.reductions import accumulated


def along_dim(
    x: JaggedTensor,
    dim: Any,
    dense: Callable[[Tensor, int], Any],
    per_segment: Callable[[Tensor, Ragged], Any],
) -> Any:
    """Run `dense` along a feature dim, or `per_segment` along a ragged one. Tuples may result."""
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError("this op cannot run along the batch dim: the sequences do not line up")
    if dim in x._layout.dims:
        along = Along(x, dim)
        results = per_segment(along.rows, along.segments)
        return (
            along.each_row(results)
            if isinstance(results, Tensor)
            else [*map(along.each_row, results)]
        )
    data, layout = unpack(x)
    results = dense(data, dim)
    return (
        wrap(results, layout) if isinstance(results, Tensor) else [wrap(t, layout) for t in results]
    )


def take_within(rows: Tensor, segments: Ragged, positions: Tensor) -> Tensor:
    """For each row and feature, the element at the given position of the row's own segment."""
    starts = segments.offsets.index_select(0, segments.ids)
    return gather_rows(rows, positions + as_column(starts, rows))


@rule("softmax log_softmax special_softmax special_log_softmax")
def _softmax(op: Op | None, x: JaggedTensor, dim: Any, dtype: Any = None, log: bool = False) -> Any:
    name = "" if op is None else name_of(op)
    log = log or "log" in name

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        return segment_softmax(rows if dtype is None else rows.to(dtype), segments.offsets, log)

    dense = torch.log_softmax if log else torch.softmax
    return along_dim(x, dim, lambda data, dim: dense(data, dim, dtype), per_segment)


@rule("F.softmax F.log_softmax F.softmin")
def _functional_softmax(
    op: Op, x: JaggedTensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    if dim is None:
        raise RuntimeError("give dim")
    name = name_of(op)
    return _softmax(None, -x if name == "softmin" else x, dim, dtype, name == "log_softmax")  # type: ignore[arg-type]


@rule("_softmax _log_softmax")
def _aten_softmax(op: Op, x: JaggedTensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(op, x, dim, torch.float32 if half_to_float else None)


@rule("F.gumbel_softmax")
def _gumbel_softmax(
    op: Op, x: JaggedTensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    noise = torch.empty_like(x).exponential_().log()
    soft = ((x - noise) / tau).softmax(dim)
    if not hard:
        return soft
    largest = soft.detach() == soft.detach().amax(dim, keepdim=True)
    return (largest & (largest.cumsum(dim) == 1)).to(soft.dtype) - soft.detach() + soft


@rule("cumsum cumprod")
def _running_total(op: Op, x: JaggedTensor, dim: int, dtype: Any = None) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        how = name_of(op).removeprefix("cum")
        return segment_scan(accumulated(rows, dtype), segments.offsets, how)

    dense = with_spare_rows(lambda data, dim: op(data, dim, dtype=dtype), x._layout)
    return along_dim(x, dim, dense, per_segment)


@rule("cumsum_ cumprod_")
def _running_total_in_place(op: Op, x: JaggedTensor, dim: int, dtype: Any = None) -> Tensor:
    if dtype not in (None, x.dtype):
        raise RuntimeError(f"dtype must be the tensor's own, {x.dtype}")
    return x.copy_(getattr(x.clone(), name_of(op)[:-1])(dim, dtype=x.dtype))


@rule("logcumsumexp")
def _running_logsumexp(op: Op, x: JaggedTensor, dim: int) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        return segment_scan(rows, segments.offsets, "logsumexp")

    return along_dim(x, dim, with_spare_rows(op, x._layout), per_segment)


@rule("cummax cummin")
def _running_extremum(op: Op, x: JaggedTensor, dim: int) -> Any:
    name = name_of(op)

    def per_segment(rows: Tensor, segments: Ragged) -> tuple[Tensor, Tensor]:
        positions = segment_argscan(rows, segments.offsets, name.replace("cum", "a"))
        return take_within(rows, segments, positions), positions

    results = along_dim(x, dim, with_spare_rows(op, x._layout), per_segment)
    return getattr(torch.return_types, name)(results)


@rule("F.normalize")
def _normalize(op: Op, x: JaggedTensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    return x / torch.linalg.vector_norm(x, p, dim, keepdim=True).clamp_min(eps)
