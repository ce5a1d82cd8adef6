"""Arithmetic between the places of a batch, (sequence, position), and the rows that store them.

An op that moves elements makes the layout of its result, takes the `coordinates` of that, changes
them, and asks for their `address` in its input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from njt import _torch_subclass as private
from njt._torch import is_traced
from njt.core.bridge import unpack
from njt.core.grid import Grid
from njt.core.layout import Layout
from njt.core.ragged import Ragged
from njt.core.sizes import Size, known, read_size, require
from njt.core.tensor import JaggedTensor

# Stored data and its layout: a jagged tensor that has not been wrapped yet.
Batch = tuple[Tensor, Layout]
# A dim -> positions along it. Dim 0 holds the numbers of sequences.
Places = dict[int, Tensor]


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, by the kernel that is fastest in both directions."""
    if index.ndim == 1:
        return table.index_select(0, index)
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


def lying_along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector[(*[None] * dim, slice(None), *[None] * (ndim - dim - 1))]


def coordinates(layout: Layout) -> Places:
    """The place of each packed row."""
    grid = layout.grid
    if grid is None:
        return {0: layout.ragged.ids, layout.dim: layout.ragged.positions}
    major_rows = grid.major_rows
    return {
        0: look_up(grid.major.ids, major_rows),
        layout.dim: look_up(grid.major.positions, major_rows),
        layout.minor_dim: grid.lines.positions,
    }


def address(layout: Layout, places: Places) -> Tensor:
    """The row of the stored data, gaps included, at each place. The places must exist."""
    sequences, within, gaps = places[0], places[layout.dim], layout.gaps
    if layout.grid is not None:
        within = within * look_up(layout.grid.minor.lengths, sequences) + places[layout.minor_dim]
    if gaps is not None and gaps.offsets is not None:
        return look_up(gaps.offsets, sequences) + within
    rows = look_up(layout.blocks.offsets, sequences) + within
    return rows if gaps is None else look_up(gaps.rows, rows)


def element_coordinates(data: Tensor, layout: Layout | None) -> Places:
    """For every dim, the place of each element of packed or dense `data`, ready to broadcast."""
    places = {} if layout is None else coordinates(layout)
    return {
        dim: lying_along(places[dim], layout.dim, data.ndim)
        if layout is not None and dim in places
        else lying_along(torch.arange(size, device=data.device), dim, data.ndim)
        for dim, size in enumerate(data.shape)
    }


# New structures


def layout_of(raggeds: dict[int, Ragged], total: Size | None = None) -> Layout:
    """The packed layout with these lengths in these dims. The first is major."""
    (dim, ragged), *others = raggeds.items()
    if not others:
        return Layout(ragged, dim)
    return Layout.of_grid(Grid(ragged, others[0][1], total), dim, others[0][0])


def with_lengths(layout: Layout, dim: int, ragged: Ragged, total: Size | None = None) -> Layout:
    """The packed layout that has other lengths in one of its ragged dims."""
    return layout_of({d: ragged if d == dim else layout.ragged_at(d) for d in layout.dims}, total)


def resized(
    ragged: Ragged, change: Callable[[Tensor], Tensor], total: Size | None = None
) -> Ragged:
    """The lengths `change(lengths)`, worked out on the host if that spares a read-back."""
    lengths = ragged.host_lengths if ragged.is_on_host else ragged.lengths
    return Ragged.from_lengths(change(lengths), total).to(ragged.offsets.device)


def stretched(layout: Layout, dim: int, times: Size, extra: Size) -> Layout:
    """The packed layout with the lengths `times * length + extra` in `dim`. Reads no size."""
    if known(times == 1) and known(extra == 0):
        return layout.packed
    own = layout.ragged_at(dim)
    ragged = resized(own, lambda n: n * times + extra, own.total * times + own.count * extra)
    across = sum(layout.ragged_at(other).total for other in layout.dims if other != dim)
    return with_lengths(layout, dim, ragged, layout.total * times + across * extra)


def parts_of(tensor: Tensor) -> tuple[Tensor, Layout | None]:
    return unpack(tensor) if isinstance(tensor, JaggedTensor) else (tensor, None)


def ragged_in(tensor: Tensor, dims: Sequence[int]) -> Batch:
    """A dense or jagged tensor, packed with `dims` ragged and the first of them major."""
    data, layout = parts_of(tensor)
    for dim in dims:
        if layout is None or dim not in layout.dims:
            data, layout = made_ragged(data, layout, dim)
    assert layout is not None
    return layout.with_major(dims[0], data)


def made_ragged(data: Tensor, layout: Layout | None, dim: int) -> Batch:
    """The same elements, with the regular `dim` described as a ragged one. No gaps."""
    count, size = data.shape[0] if layout is None else layout.ragged.count, data.shape[dim]
    on_host = not is_traced(data) and not data.is_cpu
    ragged = Ragged.uniform(count, size, torch.device("cpu") if on_host else data.device)
    ragged = ragged.to(data.device)
    if layout is None:
        return data.movedim(0, dim - 1).flatten(dim - 1, dim).unsqueeze(0), Layout(ragged, dim)
    if layout.grid is not None:
        raise RuntimeError("the result would have more than two ragged dims")
    major = layout.dim - (dim < layout.dim)
    cells = data.movedim(dim, major + 1).flatten(major, major + 1).unsqueeze(dim)
    return cells, layout_of({layout.dim: layout.ragged, dim: ragged}, layout.total * size)


def for_each_sequence(dense: Tensor, count: Size) -> Tensor:
    """A dense operand with one row per sequence. One that has a single row serves them all."""
    if known(dense.shape[0] == 1):
        return dense.expand(count, *dense.shape[1:])
    require(
        dense.shape[0] == count,
        lambda: f"dim 0 of a dense operand must have size 1 or {count}, got {dense.shape[0]}",
    )
    return dense


# Checks


def require_all(
    holds: Tensor,
    requirement: str,
    describe: Callable[..., str],
    *facts: Any,
    error: type[Exception] = IndexError,
) -> None:
    """Raise `describe(*facts)`, with the facts taken where `holds` first fails.

    A device or a graph checks for itself, and can only give `requirement`.
    """
    if is_traced(holds) or not holds.is_cpu:
        private.assert_on_device(holds.all(), f"njt: {requirement}")
    elif not holds.all():
        at = tuple(holds.logical_not().nonzero()[0].tolist())
        raise error(describe(*(int(torch.as_tensor(f).expand(holds.shape)[at]) for f in facts)))


def in_range(
    index: Tensor, size: Any, dim: int, sequences: Tensor | None, from_end: bool = True
) -> Tensor:
    """`index`, checked against `size` and counted from the front. `sequences` is for the error."""
    wrapped = torch.where(index < 0, index + size, index) if from_end else index

    def describe(index: int, size: int, sequence: int) -> str:
        if sequences is None:
            return f"index {index} is out of range for a batch of {size} sequences"
        return f"index {index} is out of range for sequence {sequence}: dim {dim} has size {size}"

    requirement = f"an index is out of range for dim {dim}"
    facts = index, size, 0 if sequences is None else sequences
    require_all((wrapped >= 0) & (wrapped < size), requirement, describe, *facts)
    return wrapped


def as_positions(index: Tensor, device: torch.device) -> Tensor:
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"indices must be int64 or int32, got {index.dtype}")
    return index.to(device, torch.int64)


def true_places(mask: Tensor) -> Tensor:
    """`mask.nonzero()`. In a graph its size is read as every other size is."""
    if not is_traced(mask):
        return mask.nonzero()
    mask = mask.bool()
    return torch.nonzero_static(mask, size=read_size(mask.sum()))
