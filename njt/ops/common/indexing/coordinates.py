"""Arithmetic between the coordinates of a batch, (sequence, position), and the rows of its buffer.

An op that moves elements makes the layout of its result, takes the coordinates of that, changes
them, and asks for their `flat_index` in its input.
"""

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.core.autograd.link import to_packed
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import read_size
from njt.core.tensor import JaggedTensor

# A dim -> positions along it. Dim 0 holds the numbers of sequences.
Coordinates = dict[int, Tensor]


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, by the kernel that is fastest in both directions."""
    if index.ndim == 1:
        return table.index_select(0, index)
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


def lying_along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector[(*[None] * dim, slice(None), *[None] * (ndim - dim - 1))]


def coordinates_of(layout: Layout) -> Coordinates:
    """The coordinates of each packed row."""
    grid = layout.grid
    if grid is None:
        return {0: layout.ragged.ids, layout.dim: layout.ragged.positions}
    major_rows = grid.major_rows
    return {
        0: look_up(grid.major.ids, major_rows),
        layout.dim: look_up(grid.major.positions, major_rows),
        layout.minor_dim: grid.lines.positions,
    }


def flat_index(layout: Layout, coords: Coordinates) -> Tensor:
    """The row of the buffer, gaps included, at each of `coords`, which must exist."""
    sequences, within, gaps = coords[0], coords[layout.dim], layout.gaps
    if layout.grid is not None:
        within = within * look_up(layout.grid.minor.lengths, sequences) + coords[layout.minor_dim]
    if gaps is not None and gaps.offsets is not None:
        return look_up(gaps.offsets, sequences) + within
    rows = look_up(layout.blocks.offsets, sequences) + within
    return rows if gaps is None else look_up(gaps.rows, rows)


def element_coordinates(data: Tensor, layout: Layout | None) -> Coordinates:
    """The coordinates of each element of packed or dense `data`, ready to broadcast."""
    coords = {} if layout is None else coordinates_of(layout)
    return {
        dim: lying_along(coords[dim], layout.dim, data.ndim)
        if layout is not None and dim in coords
        else lying_along(torch.arange(size, device=data.device), dim, data.ndim)
        for dim, size in enumerate(data.shape)
    }


def nonzero(mask: Tensor) -> Tensor:
    """`mask.nonzero()`. In a graph its size is read as every other size is."""
    if not is_traced(mask):
        return mask.nonzero()
    mask = mask.bool()
    return torch.nonzero_static(mask, size=read_size(mask.sum()))


def nonzero_coordinates(mask: JaggedTensor) -> list[Tensor]:
    """`mask.nonzero(as_tuple=True)`: sequence by sequence, and row-major within each."""
    data, layout = to_packed(mask)
    columns = list(nonzero(data).unbind(1))
    rows = columns[layout.dim]
    for dim, coords in coordinates_of(layout).items():
        columns[dim] = look_up(coords, rows)
    if layout.dims not in ((1,), (1, 2)):
        for dim in reversed(range(1 if layout.grid is None else max(layout.dims) + 1)):
            order = columns[dim].argsort(stable=True)
            columns = [look_up(column, order) for column in columns]
    return columns
