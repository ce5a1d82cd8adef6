"""The structure of two ragged dims, such as those of `q @ k.mT`."""

from __future__ import annotations

import torch
from torch import Tensor

from njt.core.structure.ragged import Ragged, derived
from njt.core.structure.sizes import Size, read_size, require


class Grid:
    """Each sequence is a block of `major` by `minor` cells, in row-major order, end to end."""

    def __init__(
        self,
        major: Ragged,
        minor: Ragged,
        total: Size | None = None,
        size_carriers: tuple[Tensor, ...] | None = None,
    ) -> None:
        require(
            major.count == minor.count,
            lambda: f"the batches hold {major.count} and {minor.count} sequences",
        )
        self.major, self.minor, self.traced = major, minor, major.traced
        if total is None:
            total = read_size((major.host_lengths * minor.host_lengths).sum())
        self.total = total
        if self.traced:  # the compiler asks a result for these when it is too late to trace them
            vars(self)["size_carriers"] = size_carriers or self.size_carriers

    @derived
    def size_carriers(self) -> tuple[Tensor, ...]:
        """Tensors without elements, whose sizes tell a graph the totals of `major` and `minor`."""
        return tuple(axis.offsets.new_empty(axis.total, 0) for axis in (self.major, self.minor))

    @derived
    def cells(self) -> Ragged:
        """How the cells divide into sequences."""
        return Ragged.from_lengths(self.major.lengths * self.minor.lengths, self.total)

    @derived
    def lines(self) -> Ragged:
        """How the cells divide into the rows of their blocks: one per packed row of `major`."""
        return Ragged.from_lengths(self.minor.lengths.index_select(0, self.major.ids), self.total)

    @derived
    def major_rows(self) -> Tensor:
        """For each cell, its packed row in `major`."""
        return self.lines.ids

    @derived
    def minor_rows(self) -> Tensor:
        """For each cell, its packed row in `minor`."""
        return self.lines.rows_from(self.minor.offsets.index_select(0, self.major.ids))

    @derived
    def transposed(self) -> Grid:
        return Grid(self.minor, self.major, self.total)

    @derived
    def transposing_order(self) -> Tensor:
        """For each cell of `transposed`, the cell here that it comes from."""
        swapped = self.transposed
        line_starts = self.lines.offsets.index_select(0, swapped.minor_rows)
        return line_starts + self.minor.positions.index_select(0, swapped.major_rows)

    def to(self, device: torch.device) -> Grid:
        return Grid(self.major.to(device), self.minor.to(device), self.total)
