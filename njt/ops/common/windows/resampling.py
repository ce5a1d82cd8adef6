"""Maps each sequence onto a chosen length, for adaptive pooling and interpolation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import packed_values_as, to_packed, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.indices import as_column, offsets_of
from njt.kernels.segments import segment_argreduce, segment_reduce
from njt.ops.common.dims import cells_to_rows, rows_to_cells
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index
from njt.ops.common.layouts import layout_of, structure_of, with_lengths


class Resampling:
    """From the ragged `dim` of `x` to `size` in each sequence: a number, or ragged lengths.

    An output is a row of `target`. With a second ragged dim, it stands for a line of result cells.
    """

    def __init__(self, x: JaggedTensor, dim: int, size: Any) -> None:
        data, layout = to_packed(x)
        self.rows, self.layout, self.dim = cells_to_rows(data, layout), layout, dim
        self.source = layout.ragged_at(dim)
        self.source.require_at_least(1, "resampling needs at least one element")
        self.size = structure_of(size).to(data.device) if is_ragged_size(size) else size
        count = self.source.count
        if isinstance(self.size, Ragged):
            self.target = self.size
            require(self.target.count == count, lambda: f"the size is not one of {count} sequences")
            self.cells = with_lengths(layout, dim, self.target)
        else:
            require(size >= 0, lambda: f"the size cannot be negative, got {size}")
            self.target = Ragged.uniform(count, size, data.device)
            kept = {d: layout.ragged_at(d) for d in layout.dims if d != dim}
            total = sum(ragged.total for ragged in kept.values()) * size
            self.cells = layout_of({**kept, dim: self.target}, total)

    def per_output(self, per_sequence: Tensor) -> Tensor:
        return per_sequence.index_select(0, self.target.ids)

    def per_cell(self, per_output: Tensor) -> Tensor:
        grid = self.cells.grid
        if grid is None:
            return per_output
        rows = grid.major_rows if self.dim == self.cells.dim else grid.minor_rows
        return per_output.index_select(0, rows)

    def lines(self) -> tuple[Tensor, Tensor | None]:
        """For each result cell, the row at position 0, and the step to the next unless it is 1."""
        grid = self.layout.grid
        if grid is None:
            return self.per_output(self.source.starts), None
        coords = coordinates_of(self.cells)
        origins = flat_index(self.layout, {**coords, self.dim: coords[0].new_zeros(())})
        is_major = self.dim == self.layout.dim
        return origins, grid.minor.lengths.index_select(0, coords[0]) if is_major else None

    def result(self, rows: Tensor) -> Tensor:
        cells = self.cells
        if isinstance(self.size, Ragged):
            return wrap(rows_to_cells(rows, cells), cells)
        if cells.grid is None:
            batch = rows.view(self.source.count, self.size, *rows.shape[1:])
            return batch.movedim(1, self.dim).contiguous()
        data = rows.view(1, cells.ragged.total, self.size, *rows.shape[1:])
        return wrap(data.movedim((1, 2), cells.dims), Layout(cells.ragged, cells.dim))

    def blend(self, positions: list[Tensor], weights: list[Tensor] | None = None) -> Tensor:
        """Each output is the weighted sum of a few positions, or the element at a single one."""
        (origins, steps), total = self.lines(), None
        for at, position in enumerate(map(self.per_cell, positions)):
            term = self.rows.index_select(0, origins + _scaled(position, steps))
            if weights is not None:
                term = term * as_column(self.per_cell(weights[at]), term)
            total = term if total is None else total + term
        assert total is not None
        return self.result(total.to(self.rows.dtype))

    def windows(self, firsts: Tensor, counts: Tensor, bound: Size) -> tuple[Tensor, Ragged]:
        """The rows of a window for each result cell, end to end, and their structure.

        Their number depends on the data. So that it need not be read back, a spare last window
        takes up the rest of `bound`.
        """
        origins, steps = self.lines()
        offsets = offsets_of(self.per_cell(counts))
        windows = Ragged(torch.cat([offsets, offsets.new_full((1,), bound)]), bound)
        starts = per_row(origins + _scaled(self.per_cell(firsts), steps), windows)
        steps = None if steps is None else per_row(steps, windows)
        taken = (starts + _scaled(windows.positions, steps)).clamp_max(self.layout.total - 1)
        return self.rows.index_select(0, taken), windows

    def _adaptive_windows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the windows, their offsets, and each output's first position."""
        source, target, layout = self.source, self.target, self.layout
        if type(self.size) is int and self.size == 1 and self.dim == layout.dims[-1]:
            lines = source if layout.grid is None else layout.grid.lines
            return self.rows, lines.offsets, torch.zeros_like(source.starts)
        length, count = self.per_output(source.lengths), self.per_output(target.lengths)
        # Inductor (torch 2.13) fuses this into a later F.pad, and divides by its padding's zeros.
        count = count.clamp_min(1)
        firsts = target.positions * length // count
        ends = ((target.positions + 1) * length + count - 1) // count
        rows, windows = self.windows(firsts, ends - firsts, layout.total + self.cells.total)
        return rows, windows.offsets, firsts

    def means(self) -> Tensor:
        rows, offsets, _ = self._adaptive_windows()
        return self.result(segment_reduce(rows, offsets, "mean").narrow(0, 0, self.cells.total))

    def maxima(self, companion: Any = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The maxima, their positions, and what a batch like `x` has at those positions."""
        rows, offsets, firsts = self._adaptive_windows()
        found = segment_argreduce(rows, offsets, "amax").narrow(0, 0, self.cells.total)
        positions = found + as_column(self.per_cell(firsts), rows)
        origins, steps = self.lines()
        steps = None if steps is None else as_column(steps, rows)
        sources = as_column(origins, rows) + _scaled(positions, steps)
        if companion is not None:
            others = cells_to_rows(packed_values_as(companion, self.layout), self.layout)
            companion = self.result(others.gather(0, sources))
        return self.result(self.rows.gather(0, sources)), self.result(positions), companion


def per_row(per_window: Tensor, windows: Ragged) -> Tensor:
    """For each row of `Resampling.windows`, its window's entry. That of the spare one is 0."""
    return F.pad(per_window, (0, 1)).index_select(0, windows.ids)


def _scaled(positions: Tensor, steps: Tensor | None) -> Tensor:
    return positions if steps is None else positions * steps
