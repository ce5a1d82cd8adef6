"""The layouts of slices, which are views with gaps."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor

from njt.core.autograd.link import buffer_of
from njt.core.structure.derived import make_cacheable
from njt.core.structure.layout import Gaps, Layout, Lines
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, is_negative, read_size, require
from njt.core.structure.traced_size import ragged_of
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import view_of
from njt.ops.common.indexing.advanced_index import AdvancedIndex
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.indexing.indices import as_int
from njt.ops.common.indexing.lines import (
    for_each_line,
    is_across_lines,
    lines_in_buffer,
    packed_lines,
)
from njt.ops.common.layouts import Batch, layout_of, with_lengths
from njt.ops.common.sequences import narrowed

_MANY_ROWS = 1024  # from here on, a slice is described by its lines and not by each row


def through_rows(layout: Layout, rows: Tensor) -> Layout:
    """The packed `layout`, as a view of these rows of a buffer."""
    return layout.with_gaps(Gaps(layout.blocks, rows=rows))


# Slices


def sliced(data: Tensor, layout: Layout, dim: int, piece: slice) -> Batch:
    """The view that has `piece` of `dim`, with Python's rules applied to each sequence."""
    start, stop = (None if end is None else _as_bound(end) for end in (piece.start, piece.stop))
    step = 1 if piece.step is None else as_int(piece.step)
    if is_negative(step - 1):
        raise ValueError("step must be greater than zero; to reverse a dim, use flip")
    if guard_or_false(step == 1) and _is(start, None, 0) and _is(stop, None, sys.maxsize):
        return data, layout
    if dim in layout.dims:
        return data, _ragged_slice(layout, dim, start, stop, step)
    if is_ragged_size(start) or is_ragged_size(stop):
        raise RuntimeError(f"dim {dim} is not ragged, so a ragged size cannot bound it")
    if dim == 0:
        return _batch_slice(data, layout, slice(start, stop, step))
    return torch.ops.aten.slice(data, dim, start, stop, step), layout


def _as_bound(end: Any) -> Size:
    end = as_int(end)
    return max(-sys.maxsize, min(end, sys.maxsize)) if type(end) is int else end


def _is(bound: Any, *constants: int | None) -> bool:
    return not isinstance(bound, SymInt) and bound in constants


def _clamped(bound: Size, lengths: Tensor) -> Tensor:
    if type(bound) is int:
        return lengths.clamp_max(bound) if bound >= 0 else (lengths + bound).clamp_min(0)
    if is_ragged_size(bound):
        other, factor = ragged_of(bound)
        require(other.count == lengths.shape[0], lambda: "the batch sizes differ")
        bounds = other.lengths_beside(lengths) * factor
    else:
        bounds = torch.full_like(lengths, bound)
    return torch.where(bounds < 0, (lengths + bounds).clamp_min(0), bounds.minimum(lengths))


def _ragged_slice(layout: Layout, dim: int, start: Size, stop: Size, step: Size) -> Layout:
    start = 0 if start is None else start

    def remaining(lengths: Tensor) -> Tensor:
        ends = lengths if stop is None else _clamped(stop, lengths)
        kept = (ends - _clamped(start, lengths)).clamp_min(0)
        return kept if _is(step, 1) else -(-kept // step)

    whole = layout.ragged_at(dim)
    # A graph then knows the total, as when labels are padded and shifted.
    drops_a_prefix = (
        type(start) is int and 0 < start <= whole.least and stop is None and _is(step, 1)
    )
    ragged = whole.affine(1, -start) if drops_a_prefix else whole.map_lengths(remaining)
    if not ragged.traced and ragged.total == whole.total:
        return layout
    return window(layout, dim, ragged, lambda lengths: _clamped(start, lengths), step)


def window(
    layout: Layout, dim: int, ragged: Ragged, starts: Callable[[Tensor], Tensor], step: Size = 1
) -> Layout:
    """The view that has, of each sequence, `ragged` positions of `dim` from `starts(lengths)`."""
    whole = layout.ragged_at(dim)
    result, runs = with_lengths(layout, dim, ragged), _run_offsets(layout)
    if runs is not None and guard_or_false(step == 1):
        offsets = runs + torch.nn.functional.pad(starts(whole.lengths_beside(runs)), (0, 1))
        return result.with_gaps(Gaps(ragged, offsets=offsets, from_slice=True))
    has_many_rows = whole.device.type == "cpu" and not ragged.traced and not whole.traced
    has_many_rows = has_many_rows and type(step) is int and result.total >= _MANY_ROWS
    if has_many_rows and (lines := lines_in_buffer(layout)):
        begins = starts(whole.lengths)
        if is_across_lines(layout, dim):
            firsts, step = look_up(lines.starts, ragged.rows_from(whole.starts + begins, step)), 1
        else:
            firsts = lines.starts + for_each_line(layout, begins) * lines.step
        lines = Lines(packed_lines(result), make_cacheable(firsts), lines.step * step)
        return result.with_gaps(Gaps(result.blocks, lines=lines))
    coords = coordinates_of(result)
    coords[dim] = look_up(starts(whole.lengths), coords[0]) + coords[dim] * step
    return through_rows(result, flat_index(layout, coords))


def _run_offsets(layout: Layout) -> Tensor | None:
    """Where the sequences start in the buffer, if `Gaps.offsets` can describe them.

    They are on the host if it has them, so that it has those of the slice too.
    """
    if layout.grid is not None:
        return None
    source = layout.ragged if layout.gaps is None else layout.gaps
    return source.host_offsets if source.is_on_host else source.offsets


def sequences_in(layout: Layout, piece: slice, total: Size | None = None) -> Layout:
    """The packed layout of a slice of the batch. `total` is its total, if that is known."""
    own = total if layout.grid is None else None
    return layout_of(
        {
            d: layout.ragged_at(d).map_lengths(lambda lengths: lengths[piece], own, grows=False)
            for d in layout.dims
        },
        total,
    )


def _batch_slice(data: Tensor, layout: Layout, piece: slice) -> Batch:
    result, runs = sequences_in(layout, piece), _run_offsets(layout)
    if layout.gaps is None and guard_or_false(piece.step == 1):
        start = 0 if piece.start is None else _rows_before(layout.blocks, piece.start)
        return narrowed(data, layout.dim, start, result.total), result
    count = layout.ragged.count
    if runs is not None:
        offsets = torch.cat([runs.narrow(0, 0, count)[piece], runs.narrow(0, count, 1)])
        return data, result.with_gaps(Gaps(result.ragged, offsets=offsets, from_slice=True))
    coords = coordinates_of(result)
    if type(count) is int and not layout.ragged.traced:
        coords[0] = coords[0] * piece.step + piece.indices(count)[0]
    else:
        coords[0] = look_up(torch.arange(count, device=data.device)[piece], coords[0])
    return data, through_rows(result, flat_index(layout, coords))


def _rows_before(ragged: Ragged, start: Size) -> Size:
    """How many rows the sequences `[:start]` have."""
    if ragged.traced:
        return read_size(ragged.lengths[:start].sum())
    return read_size(ragged.host_offsets[slice(start).indices(ragged.count)[1]])


def slice_view(x: JaggedTensor, dim: int, piece: slice) -> JaggedTensor:
    return view_of(x, *sliced(buffer_of(x), x._layout, dim, piece))


# select and narrow


def line_at(data: Tensor, layout: Layout, dim: int, index: Size) -> Batch:
    """The view that has one position of one of two ragged dims."""
    index_of_line = AdvancedIndex(data, layout, {}, {dim: index})
    assert index_of_line.layout is not None
    cells = data.transpose(layout.dim, layout.minor_dim) if dim == layout.dim else data
    return cells.squeeze(dim), through_rows(index_of_line.layout, index_of_line.rows.flatten())
