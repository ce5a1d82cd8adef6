"""The structure of two ragged dims, such as those of `q @ k.mT`."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from njt.core.structure.derived import derived, derived_while_used
from njt.core.structure.ragged import Ragged, combined_bound
from njt.core.structure.sizes import Size, read_size, require
from njt.kernels.common.indices import offsets_of
from njt.kernels.segments import segment_broadcast


class _Cells(Ragged):
    """A structure with a row for each cell. Its indices would outweigh the values."""

    ids = derived_while_used(Ragged.ids.compute)  # type: ignore[attr-defined]
    positions = derived_while_used(Ragged.positions.compute)  # type: ignore[attr-defined]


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
        self.major, self.minor, self.traced, self.device = major, minor, major.traced, major.device
        self.is_replayed = major.is_replayed or minor.is_replayed
        self._transpose_of: Callable[[], Grid | None] = lambda: None
        if total is None:
            total = read_size((major.host_lengths * minor.host_lengths).sum())
        self.total = total
        if self.traced:  # the compiler asks a result for these when it is too late to trace them
            vars(self)["size_carriers"] = size_carriers or self.size_carriers

    @classmethod
    def of(cls, major: Ragged, minor: Ragged, total: Size | None = None) -> Grid:
        """The grid of these structures that is still in use, with its indices, or a new one."""
        if major.traced or minor.traced or major.is_replayed or minor.is_replayed:
            return cls(major, minor, total)
        if "_grids" not in vars(major):
            vars(major)["_grids"] = weakref.WeakValueDictionary()
        grids = vars(major)["_grids"]  # a grid keeps its `minor`, and so that id, alive
        if (grid := grids.get(id(minor))) is None:
            grid = grids[id(minor)] = cls(major, minor, total)
        return grid

    @derived
    def size_carriers(self) -> tuple[Tensor, ...]:
        """Tensors without elements, whose sizes tell a graph the totals of `major` and `minor`."""
        return tuple(axis.offsets.new_empty(axis.total, 0) for axis in (self.major, self.minor))

    @derived
    def cells(self) -> Ragged:
        """How the cells divide into sequences."""
        lengths = self.major.lengths * self.minor.lengths
        return self._divided(lengths, torch.mul, (self.major, self.minor))

    @derived
    def lines(self) -> Ragged:
        """How the cells divide into the rows of their blocks: one per packed row of `major`."""
        lengths = self.minor.lengths.index_select(0, self.major.ids)
        return self._divided(
            lengths, lambda major, minor: minor.repeat_interleave(major), (self.minor,)
        )

    def _divided(
        self,
        lengths: Tensor,
        on_host: Callable[[Tensor, Tensor], Tensor],
        factors: tuple[Ragged, ...],
    ) -> Ragged:
        """`on_host` gives the same `lengths` from those of `major` and `minor`, if it is asked.

        Each is a product of lengths of the `factors`.
        """
        major, minor, host, bound = self.major, self.minor, None, None
        if major.is_on_host and minor.is_on_host:
            host = lambda: offsets_of(on_host(major.host_lengths, minor.host_lengths))  # noqa: E731
        elif not self.traced:
            bound = combined_bound(factors, math.prod)
        return _Cells(offsets_of(lengths), self.total, host_offsets=host, max_length_bound=bound)

    @property
    def major_rows(self) -> Tensor:
        """For each cell, its packed row in `major`."""
        return self.lines.ids

    @derived
    def minor_rows(self) -> Tensor:
        """For each cell, its packed row in `minor`."""
        lines = self.lines
        shifts = self.minor.offsets.index_select(0, self.major.ids) - lines.starts
        cells = torch.arange(self.total, device=shifts.device)
        return cells + segment_broadcast(shifts, lines.offsets, self.total)

    @property
    def transposed(self) -> Grid:
        """Transposing twice leads back here, so that no third copy of the indices is made."""
        if self.major is self.minor and not self.traced:
            return self
        return self._transpose_of() or self._transpose

    @derived
    def _transpose(self) -> Grid:
        transpose = Grid(self.minor, self.major, self.total)
        if not self.traced:
            transpose._transpose_of = weakref.ref(self)
        return transpose

    @derived_while_used
    def transposing_order(self) -> Tensor:
        """For each cell of `transposed`, the cell here that it comes from."""
        swapped, minor = self.transposed, self.minor
        return self.lines.offsets.index_select(0, swapped.minor_rows) + segment_broadcast(
            minor.positions, swapped.lines.offsets, self.total
        )

    def to(self, device: torch.device) -> Grid:
        return Grid(self.major.to(device), self.minor.to(device), self.total)
