"""Single sequences of a batch, as dense views."""

import torch
from torch import Tensor

from njt._torch.functorch import outside_transforms
from njt.core.autograd.link import buffer_of
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, read_size, require
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import reshaped_base


def sequences(x: JaggedTensor) -> tuple[Tensor, ...]:
    """Each sequence as a dense view of `x`, without the batch dim."""
    own, base = _own_sequences(x), reshaped_base(x)
    return own if base is None else tuple(map(Tensor.reshape_as, sequences(base), own))


def sequence_of(x: JaggedTensor, index: Size) -> Tensor:
    """One of `sequences(x)`."""
    own, base = sequence_at(buffer_of(x), x._layout, index), reshaped_base(x)
    return own if base is None else sequence_of(base, index).reshape_as(own)


def _own_sequences(x: JaggedTensor) -> tuple[Tensor, ...]:
    layout = x._layout
    if layout.gaps is not None and layout.gaps.offsets is not None and not layout.ragged.traced:
        return _sequences_between_gaps(buffer_of(x).squeeze(0), layout)
    if layout.gaps is not None and not layout.ragged.traced:
        return spaced_sequences(buffer_of(x), layout)
    if layout.gaps is not None:
        # A graph may return several views of one tensor only if each comes from an unbind or split.
        return tuple(x.select(0, at)[None].unbind()[0] for at in range(layout.ragged.count))
    return packed_sequences(buffer_of(x), layout)


def packed_sequences(data: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """A view of each sequence in data that has no gaps."""
    dim = layout.dim - 1
    if layout.grid is None:
        return data.squeeze(0).split_with_sizes(layout.ragged.length_list(), dim)
    shapes = list(zip(layout.grid.major.length_list(), layout.grid.minor.length_list()))
    blocks = data.squeeze(0).split_with_sizes([rows * columns for rows, columns in shapes], dim)
    # Splitting the cells puts the minor dim next to the major one; it belongs at the dim of size 1.
    place = layout.minor_dim - 1 + (layout.minor_dim > layout.dim)
    return tuple(
        block.unflatten(dim, shape).transpose(dim + 1, place).squeeze(dim + 1)
        for block, shape in zip(blocks, shapes)
    )


def _sequences_between_gaps(values: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """One split, not a slice each: the gradient of each slice would be as large as the buffer."""
    assert layout.gaps is not None and layout.gaps.offsets is not None
    with outside_transforms():
        starts = layout.gaps.host_offsets.tolist()
    sizes, end = [], 0
    for start, length in zip(starts, layout.ragged.length_list()):
        sizes += [start - end, length]
        end = start + length
    dim = layout.dim - 1
    return values.split_with_sizes([*sizes, values.shape[dim] - end], dim)[1::2]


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
    if guard_or_false(index >= count) or guard_or_false(index < -count):
        raise IndexError(f"index {index} is out of range for a batch of {count} sequences")
    start, size = _extent(layout.blocks, index)
    shape = [_extent(layout.ragged_at(d), index)[1] for d in layout.dims] if layout.grid else [size]
    if gaps is not None and gaps.offsets is None:
        rows = narrowed(gaps.host_rows, 0, start, size)
        if layout.ragged.traced:
            return _spaced_in_a_graph(data, layout, rows, shape)
        first, last = rows[[0, -1]].tolist() if size else (0, -1)
        return _spaced(data.narrow(dim, first, last + 1 - first), layout, rows, shape)
    if gaps is not None and gaps.offsets is not None:
        start = read_size(gaps.host_offsets.narrow(0, 0, count).select(0, index))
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
    with outside_transforms():
        rows = layout.gaps.host_rows.split(layout.blocks.length_list())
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
