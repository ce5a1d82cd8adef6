"""`select`, `narrow` and slices. A jagged result is a view, and so is a single sequence."""

import operator
import sys
from typing import Any

import torch
from torch import SymInt, Tensor

from njt import _torch_subclass as private
from njt.core.bridge import stored, view_of
from njt.core.layout import Gaps, Layout
from njt.core.nested_int import is_ragged_size
from njt.core.ragged import Ragged
from njt.core.rules import Op, rule
from njt.core.sizes import Size, is_negative, known, read_size, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.ops.factories import structure_of
from njt.ops.picking import Picked
from njt.ops.places import (
    Batch,
    address,
    coordinates,
    layout_of,
    look_up,
    resized,
    with_lengths,
)


def as_int(index: Any) -> Size:
    if isinstance(index, Tensor):
        if index.is_floating_point() or index.is_complex():
            raise IndexError(f"an index must be an integer, got {index.dtype}")
        index = index.item()
        if isinstance(index, SymInt):
            private.allow_unused_symbol(index)
    return index if isinstance(index, SymInt) else operator.index(index)


def through_rows(layout: Layout, rows: Tensor) -> Layout:
    """The packed `layout`, as a view of these rows of a buffer."""
    return layout.with_gaps(Gaps(layout.blocks, rows=rows))


# One sequence


def _extent(ragged: Ragged, index: Size) -> tuple[Size, Size]:
    """The first packed row and the length of a sequence."""
    offsets = ragged.host_offsets
    start = offsets.narrow(0, 0, ragged.count).select(0, index)
    return read_size(start), read_size(offsets.narrow(0, 1, ragged.count).select(0, index) - start)


def narrowed(data: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    """`narrow`, for sizes that a graph reads from the data."""
    # The compiler needs to be told each of these, or it makes up a new size.
    for end in (start, start + length):
        require(end >= start, lambda: "a sequence has a negative length")
        require(end >= 0, lambda: "a sequence lies before the values")
        require(end <= data.shape[dim], lambda: "a sequence lies past the values")
    return data.narrow(dim, start, length)


def sequence_at(data: Tensor, layout: Layout, index: Size) -> Tensor:
    """One sequence as a dense view, at a cost that does not depend on the batch size."""
    count, gaps, dim = layout.ragged.count, layout.gaps, layout.dim
    if known(index >= count) or known(index < -count):
        raise IndexError(f"index {index} is out of range for a batch of {count} sequences")
    start, size = _extent(layout.blocks, index)
    shape = [_extent(layout.ragged_at(d), index)[1] for d in layout.dims] if layout.grid else [size]
    if gaps is not None and gaps.offsets is None:
        rows = narrowed(gaps.rows, 0, start, size)
        if layout.ragged.traced:
            return _spaced_in_a_graph(data, layout, rows, shape)
        first, last = rows[[0, -1]].tolist() if size else (0, -1)
        return _spaced(data.narrow(dim, first, last + 1 - first), layout, rows, shape)
    if gaps is not None and gaps.offsets is not None:
        start = read_size(gaps.offsets.narrow(0, 0, count).select(0, index))
    return _as_sequence(narrowed(data, dim, start, size), layout, shape)


def _as_sequence(cells: Tensor, layout: Layout, shape: list[Size]) -> Tensor:
    """A sequence's packed rows, in the shape of the sequence."""
    if layout.grid is not None:
        require(shape[0] * shape[1] == cells.shape[layout.dim], lambda: "the cells do not add up")
        lines = cells.unflatten(layout.dim, shape).movedim(layout.dim + 1, -1)
        cells = lines.transpose(-1, layout.minor_dim).squeeze(-1)
    return cells.squeeze(0)


def _spaced(span: Tensor, layout: Layout, rows: Tensor, shape: list[int]) -> Tensor:
    """The sequence at `rows`, as a view of the `span` of data from its first row to its last."""
    if len(rows) < 2:
        return _as_sequence(span, layout, shape)
    width = shape[-1]
    line = int(rows[width - 1] - rows[0])
    step = line // (width - 1) if line else 1
    if layout.grid is None:
        return torch.ops.aten.slice(span, layout.dim, None, None, step).squeeze(0)
    lines = span.unfold(layout.dim, line + 1, int(rows[width] - rows[0]) if shape[0] > 1 else 1)
    return lines[..., ::step].transpose(-1, layout.minor_dim).squeeze((0, -1))


def _spaced_in_a_graph(data: Tensor, layout: Layout, rows: Tensor, shape: list[Size]) -> Tensor:
    if layout.grid is not None:
        # A copy, since `unfold` needs sizes that a graph does not know.
        return _as_sequence(data.index_select(layout.dim, rows), layout, shape)
    padded = torch.nn.functional.pad(rows, (0, 2))
    first, step = read_size(padded[0]), read_size((padded[1] - padded[0]).clamp_min(1))
    require(step > 0, lambda: "the rows must rise")
    span = (shape[0] - 1) * step + 1
    require(span >= 0, lambda: "the rows must rise")
    cells = torch.ops.aten.slice(narrowed(data, layout.dim, first, span), layout.dim, 0, span, step)
    return cells.squeeze(0)


def spaced_sequences(data: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """A view of each sequence of a batch that has `Gaps.rows`. Not for a graph."""
    assert layout.gaps is not None
    with private.outside_transforms():
        rows = layout.gaps.rows.cpu().split(layout.blocks.length_list())
    sizes, end = [], 0
    for own in rows:
        first, stop = (int(own[0]), int(own[-1]) + 1) if len(own) else (end, end)
        sizes += [first - end, stop - first]
        end = stop
    # One split, not a slice each: the gradient of each slice would be as large as the buffer.
    spans = data.split_with_sizes([*sizes, data.shape[layout.dim] - end], layout.dim)[1::2]
    shapes = zip(*(layout.ragged_at(dim).length_list() for dim in layout.dims))
    return tuple(
        _spaced(span, layout, own, [*shape]) for span, own, shape in zip(spans, rows, shapes)
    )


# Slices


def sliced(data: Tensor, layout: Layout, dim: int, piece: slice) -> Batch:
    """The view that has `piece` of `dim`, with Python's rules applied to each sequence."""
    start, stop = (None if end is None else _as_bound(end) for end in (piece.start, piece.stop))
    step = 1 if piece.step is None else as_int(piece.step)
    if is_negative(step - 1):
        raise ValueError("step must be greater than zero; to reverse a dim, use flip")
    if known(step == 1) and _is(start, None, 0) and _is(stop, None, sys.maxsize):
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
    if is_ragged_size(bound):
        other = structure_of(bound)
        require(other.count == lengths.shape[0], lambda: "the batch sizes differ")
        return (other.host_lengths if lengths.is_cpu else other.lengths).minimum(lengths)
    bounds = torch.full_like(lengths, bound)
    return torch.where(bounds < 0, (lengths + bounds).clamp_min(0), bounds.minimum(lengths))


def _ragged_slice(layout: Layout, dim: int, start: Size, stop: Size, step: Size) -> Layout:
    start = 0 if start is None else start

    def remaining(lengths: Tensor) -> Tensor:
        ends = lengths if stop is None else _clamped(stop, lengths)
        return -((_clamped(start, lengths) - ends).clamp_max(0) // step)

    whole = layout.ragged_at(dim)
    ragged = resized(whole, remaining)
    if not ragged.traced and ragged.total == whole.total:
        return layout
    return window(layout, dim, ragged, _clamped(start, whole.lengths), step)


def window(layout: Layout, dim: int, ragged: Ragged, starts: Tensor, step: Size = 1) -> Layout:
    """The view that has, of each sequence, `ragged` positions of `dim` from `starts` on."""
    result, runs = with_lengths(layout, dim, ragged), _run_offsets(layout)
    if runs is not None and known(step == 1):
        offsets = runs + torch.nn.functional.pad(starts, (0, 1))
        return result.with_gaps(Gaps(ragged, offsets=offsets))
    places = coordinates(result)
    places[dim] = look_up(starts, places[0]) + places[dim] * step
    return through_rows(result, address(layout, places))


def _run_offsets(layout: Layout) -> Tensor | None:
    """Where the sequences start in the stored data, if `Gaps.offsets` can describe them."""
    if layout.grid is not None:
        return None
    return layout.ragged.offsets if layout.gaps is None else layout.gaps.offsets


def sequences_in(layout: Layout, piece: slice, total: Size | None = None) -> Layout:
    """The packed layout of a slice of the batch. `total` is its total, if that is known."""
    own = total if layout.grid is None else None
    return layout_of(
        {d: resized(layout.ragged_at(d), lambda lengths: lengths[piece], own) for d in layout.dims},
        total,
    )


def _batch_slice(data: Tensor, layout: Layout, piece: slice) -> Batch:
    result, runs = sequences_in(layout, piece), _run_offsets(layout)
    if layout.gaps is None and known(piece.step == 1):
        before = 0 if piece.start is None else layout.blocks.host_lengths[: piece.start].sum()
        start = read_size(before) if isinstance(before, Tensor) else before
        return narrowed(data, layout.dim, start, result.total), result
    count = layout.ragged.count
    if runs is not None:
        offsets = torch.cat([runs.narrow(0, 0, count)[piece], runs.narrow(0, count, 1)])
        return data, result.with_gaps(Gaps(result.ragged, offsets=offsets))
    places = coordinates(result)
    places[0] = look_up(torch.arange(count, device=data.device)[piece], places[0])
    return data, through_rows(result, address(layout, places))


def slice_view(x: JaggedTensor, dim: int, piece: slice) -> JaggedTensor:
    return view_of(x, *sliced(stored(x), x._layout, dim, piece))


@rule("aten.slice")
def _slice(
    op: Op, x: JaggedTensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    return slice_view(x, wrap_dim(dim, x.ndim), slice(start, end, step))


# select and narrow


def line_at(data: Tensor, layout: Layout, dim: int, index: Size) -> Batch:
    """The view that has one position of one of two ragged dims."""
    picked = Picked(data, layout, {}, {dim: index})
    assert picked.layout is not None
    cells = data.transpose(layout.dim, layout.minor_dim) if dim == layout.dim else data
    return cells.squeeze(dim), through_rows(picked.layout, picked.rows.flatten())


@rule("select")
def _select(op: Op, x: JaggedTensor, dim: int, index: Any) -> Tensor:
    data, layout, dim, index = stored(x), x._layout, wrap_dim(dim, x.ndim), as_int(index)
    if dim == 0:
        return sequence_at(data, layout, index)
    if dim not in layout.dims:
        return view_of(x, data.select(dim, index), layout.without_dims([dim]))
    if layout.grid is not None:
        return view_of(x, *line_at(data, layout, dim, index))
    return Picked(data, layout, {}, {dim: index}).read(data)


@rule("narrow")
def narrow(op: Op | None, x: JaggedTensor, dim: int, start: Any, length: Any) -> Tensor:
    data, layout, dim = stored(x), x._layout, wrap_dim(dim, x.ndim)
    start, length = as_int(start), as_int(length)
    if dim == 0:
        count = layout.ragged.count
        _ = data.new_empty(count, 0).narrow(0, start, length)  # for its checks
        start = start + count if is_negative(start) else start
        return slice_view(x, 0, slice(start, start + length))
    if dim not in layout.dims:
        return view_of(x, data.narrow(dim, start, length), layout)
    ragged = layout.ragged_at(dim)
    if is_ragged_size(length):
        wanted = structure_of(length)
        result = slice_view(x, dim, slice(start, None))
        result = slice_view(result, dim, slice(None, length))
        wanted.require_same(result._layout.ragged_at(dim))
        return result
    require(length >= 0, lambda: "length must not be negative")
    from_end = is_negative(start)
    if from_end:
        require(start + length <= 0, lambda: "start + length is past the end")
    needed = -start if from_end else start + length
    shown = needed if isinstance(needed, int) else "more"
    ragged.require_at_least(needed, f"each sequence needs {shown} elements in dim {dim}")
    positions = torch.arange(length, device=data.device) + start
    return Picked(data, layout, {dim: positions}).read(data)
