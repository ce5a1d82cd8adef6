"""Sorting, and the statistics that come from a sorted order."""

import math
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32
from njt.kernels.common.indexing import gather_rows
from njt.kernels.common.indices import as_column
from njt.kernels.scans import segment_argscan, segment_argsort
from njt.kernels.segments import segment_argreduce, segment_broadcast, segment_reduce
from njt.ops.common.broadcasting import align
from njt.ops.common.dims import (
    AlongRaggedDim,
    along_dim,
    rows_to_packed,
    take_positions,
    take_within,
)
from njt.ops.common.large import loop_is_faster, on_each_sequence
from njt.ops.common.reduction import reduce_dims


@rule("sort argsort")
def _sort(
    op: Op, x: JaggedTensor, dim: int = -1, descending: bool = False, *, stable: Any = False
) -> Any:
    wants_values = name_of(op) == "sort"

    def per_segment(rows: Tensor, segments: Ragged) -> Any:
        order = segment_argsort(rows, segments.offsets, descending)
        return (take_within(rows, segments, order), order) if wants_values else order

    def dense(data: Tensor, dim: int) -> Any:
        return op(data, dim=dim, descending=descending, stable=bool(stable))

    results = along_dim(x, dim, dense, per_segment)
    return torch.return_types.sort(results) if wants_values else results


@rule("topk")
def _topk(
    op: Op, x: JaggedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    dim = wrap_dim(dim, x.ndim)
    if dim not in x._layout.dims:
        results = along_dim(x, dim, lambda data, dim: op(data, k, dim, largest, sorted), _unused)
        return torch.return_types.topk(results)
    x._layout.ragged_at(dim).require_at_least(k, "each sequence needs at least k elements")
    if loop_is_faster(x, 8 if x._layout.grid is not None or _is_long(x, dim, k) else 0):
        others = [Layout(x._layout.ragged_at(d), d) for d in x._layout.dims if d != dim]
        kept = others[0] if others else None
        found = on_each_sequence(lambda own: op(own, k, dim, largest, sorted), kept, x)
        return torch.return_types.topk(found)  # type: ignore[arg-type]
    along = AlongRaggedDim(x, dim)
    rows, segments, layout = along.rows, along.segments, along.layout
    first_rows = segments.starts.unsqueeze(1) + torch.arange(k, device=rows.device)
    order = segment_argsort(rows, segments.offsets, largest)
    positions = order.index_select(0, first_rows.flatten())
    starts = as_column(segments.starts.unsqueeze(1).expand(-1, k).flatten(), rows)

    def finish(picked: Tensor) -> Tensor:
        picked = picked.unflatten(0, (segments.count, k))
        if layout.grid is None:
            return picked.movedim(1, dim)
        picked = picked.transpose(1, dim - (dim > layout.dim) + 1).squeeze(1)
        return wrap(rows_to_packed(picked, layout.dim), Layout(layout.ragged, layout.dim))

    values = gather_rows(rows, positions + starts)
    return torch.return_types.topk((finish(values), finish(positions)))


def _is_long(x: JaggedTensor, dim: int, k: int) -> bool:
    """The packed route sorts whole sequences, which is quick only for short ones."""
    ragged = x._layout.ragged_at(dim)
    return not ragged.traced and ragged.total > 32 * k * ragged.count


def _unused(rows: Tensor, segments: Ragged) -> Tensor:
    raise AssertionError("the dim is not ragged")


def _at_ranks(rows: Tensor, segments: Ragged, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """The element of each segment that a sort puts at the given rank, and its position."""
    order = segment_argsort(rows, segments.offsets)
    positions = take_positions(order, segments, ranks.expand(segments.count, *rows.shape[1:]))
    return take_positions(rows, segments, positions), positions


def _count(mask: Tensor, segments: Ragged) -> Tensor:
    return segment_reduce(mask.long(), segments.offsets, "sum")


@rule("kthvalue")
def _kthvalue(op: Op, x: JaggedTensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    dim = wrap_dim(dim, x.ndim)
    if dim in x._layout.dims:
        if k < 1:
            raise RuntimeError("k counts from 1")
        x._layout.ragged_at(dim).require_at_least(k, "each sequence needs at least k elements")

    def per_segment(rows: Tensor, segments: Ragged) -> tuple[Tensor, Tensor]:
        return _at_ranks(rows, segments, segments.offsets.new_full((), k - 1))

    results = reduce_dims(x, dim, keepdim, lambda data, _: op(data, k, dim, True), per_segment)
    return torch.return_types.kthvalue(results)


@rule("median nanmedian")
def _median(op: Op, x: JaggedTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return op(to_packed(x)[0])
    name, dim = name_of(op), wrap_dim(dim, x.ndim)

    def per_segment(rows: Tensor, segments: Ragged) -> tuple[Tensor, Tensor]:
        lengths = as_column(segments.lengths, rows)
        numbers = _count(~rows.isnan(), segments)  # NaN sorts after them
        ranks = (numbers - 1).clamp(min=0) // 2
        if name == "median":
            ranks = torch.where(numbers < lengths, numbers, ranks)
        return _at_ranks(rows, segments, ranks)

    results = reduce_dims(x, dim, keepdim, lambda data, _: op(data, dim, True), per_segment, True)
    return getattr(torch.return_types, name)(results)


@rule("mode")
def _mode(op: Op, x: JaggedTensor, dim: int = -1, keepdim: bool = False) -> Any:
    dim = wrap_dim(dim, x.ndim)

    def per_segment(rows: Tensor, segments: Ragged) -> tuple[Tensor, Tensor]:
        order = segment_argsort(rows, segments.offsets)
        ordered = take_within(rows.detach(), segments, order)
        own_ranks = as_column(segments.positions, rows)
        run_starts = torch.where(ordered != ordered.roll(1, 0), own_ranks, 0)
        latest = take_within(
            run_starts, segments, segment_argscan(run_starts, segments.offsets, "amax")
        )
        # The end of the first longest run: the last rank of the smallest commonest value.
        ranks = segment_argreduce(own_ranks - latest, segments.offsets, "amax")
        positions = take_positions(order, segments, ranks)
        return take_positions(rows, segments, positions), positions

    results = reduce_dims(x, dim, keepdim, lambda data, _: op(data, dim, True), per_segment, True)
    return torch.return_types.mode(results)


@rule("quantile nanquantile")
def _quantile(
    op: Op,
    x: JaggedTensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    if isinstance(q, JaggedTensor):
        raise RuntimeError("q must be a number or a dense tensor")
    x = autocast_to_float32(name_of(op), x)
    q = autocast_to_float32(name_of(op), q) if isinstance(q, Tensor) else q
    if dim is None:
        return op(to_packed(x)[0], q, None, keepdim, interpolation=interpolation)
    if isinstance(q, Tensor) and q.ndim:
        raise RuntimeError("several quantiles would come before the batch dim: ask for each alone")
    dim = wrap_dim(dim, x.ndim)

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        op(rows.new_zeros(1), q, interpolation=interpolation)  # refuses what dense would
        numbers = _count(~rows.isnan(), segments)
        ranks = torch.as_tensor(q, dtype=rows.dtype, device=rows.device) * (numbers - 1).clamp(
            min=0
        )
        if name_of(op) == "quantile":
            last = as_column(segments.lengths, rows) - 1
            ranks = torch.where(numbers <= last, last.to(ranks.dtype), ranks)
        rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
        if interpolation in rounding:
            return _at_ranks(rows, segments, rounding[interpolation](ranks).long())[0]
        below, above = (_at_ranks(rows, segments, at.long())[0] for at in (ranks, ranks.ceil()))
        return below.lerp(above, ranks.frac() if interpolation == "linear" else 0.5)

    def dense(data: Tensor, _: list[int]) -> Tensor:
        return op(data, q, dim, True, interpolation=interpolation)

    return reduce_dims(x, dim, keepdim, dense, per_segment, True)


@rule("searchsorted")
def _searchsorted(
    op: Op,
    *args: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **operands: Any,
) -> Tensor:
    table, values = args if len(args) == 2 else (*args, *operands.values())
    options = {"out_int32": out_int32, "right": right, "side": side, "sorter": sorter}
    if not isinstance(table, JaggedTensor) and table.ndim == 1:
        data, layout = to_packed(values)
        return wrap(op(table, data.contiguous(), **options), layout)
    if sorter is not None or not isinstance(table, JaggedTensor) or not isinstance(values, Tensor):
        raise RuntimeError("expected a 1-D dense table, or a jagged one with no sorter")
    last = table.ndim - 1
    if last not in table._layout.dims:
        data, layout = to_packed(table)
        queries = align(values, layout, table.ndim).expand(*data.shape[:-1], -1)
        return wrap(op(data.contiguous(), queries.contiguous(), **options), layout)
    if table.ndim != 2 or values.ndim != 2:
        raise RuntimeError("to search along a ragged dim, both tensors must have two dims")
    found = _search_each_sequence(table, values, right or side == "right")
    return found.int() if out_int32 else found


def _search_each_sequence(table: JaggedTensor, values: Tensor, right: bool) -> Tensor:
    """A binary search of all the values at once."""
    entries, ragged = to_packed(table)[0].detach().flatten(), table._layout.ragged
    starts, ends = ragged.starts.unsqueeze(1), ragged.offsets[1:].unsqueeze(1)
    if values.shape[0] != ragged.count:
        raise RuntimeError("the batch sizes differ")
    queries = values.detach()
    if isinstance(values, JaggedTensor):
        queries, layout = to_packed(values.detach())  # type: ignore[arg-type]
        starts, ends = (
            segment_broadcast(bound, layout.ragged.offsets, layout.total).mT
            for bound in (starts, ends)
        )
    entries = torch.cat([entries, entries.new_zeros(1)])
    low, high = starts.expand_as(queries), ends.expand_as(queries)
    for _ in range(63 if ragged.traced else math.ceil(math.log2(ragged.total + 1))):
        middle = (low + high) // 2
        goes_left = (entries[middle] > queries if right else entries[middle] >= queries) | (
            low == high
        )
        low, high = torch.where(goes_left, low, middle + 1), torch.where(goes_left, middle, high)
    return wrap(low - starts, layout) if isinstance(values, JaggedTensor) else low - starts


# Statistics of all the real elements together


@rule("histc")
def _histogram(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    return op(to_packed(x)[0], *args, **kwargs)
