"""A tensor that is constant along its diagonals, such as a causal mask, kept as one line."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from njt._torch.dispatch import without_any_torch_function
from njt._torch.functorch import outside_transforms
from njt.core.autograd.link import wrap
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size
from njt.kernels.common.streams import upload
from njt.kernels.segments import segment_broadcast
from njt.vectorize.copies import note_copy
from njt.vectorize.values.base import changes_to
from njt.vectorize.values.length import Length, Number
from njt.vectorize.values.per_sequence import Axis, PerSequence, wrapper_sizes

# A graph serves all lengths, so it reads its masks this far and asserts that this is enough.
_REACH_IN_A_GRAPH = 2**15


class LazyMask(PerSequence):
    """Element `[..., i, ..., j, ...]` is `line[..., 0, ..., j - i + reach, ...]`.

    It is filled in when a rule first reads `held`. Once that is written to, the line is void.

    Attributes:
        line: On the host if it can be, so that reading a mask off it waits for no device.
        dims, lengths: Those of `i` and of `j`.
        family: What this and its other views were filled in with, and its version then.
        table: If it is a slice of a stored tensor, that tensor and its version.
    """

    line: Tensor
    dims: tuple[int, int]
    lengths: tuple[Length, Length]
    family: list[tuple[Tensor, int]]
    table: tuple[Tensor, int] | None
    home: torch.device
    filled: tuple[Tensor, int] | None = None

    def __new__(
        cls,
        line: Tensor,
        dims: tuple[int, int],
        lengths: tuple[Length, Length],
        device: torch.device,
        axis: Axis | None = None,
        base: LazyMask | None = None,
    ) -> LazyMask:
        sizes = wrapper_sizes((0 if d in dims else n for d, n in enumerate(line.shape)), axis)
        self = cls._new(sizes, line.dtype, device, line=line, dims=dims, lengths=lengths)
        self.family, self.table = ([], None) if base is None else (base.family, base.table)
        self.axis, self.home = axis, device
        return self

    @property
    def count(self) -> Size:
        return self.lengths[0].count

    @property
    def reach(self) -> int:
        return self.line.shape[self.dims[1]] // 2

    def sizes_for_one(self) -> list[Number]:
        if self.filled is not None:
            return super().sizes_for_one()
        with without_any_torch_function():
            sizes: list[Number] = list(self.line.shape)
        sizes[self.dims[0]], sizes[self.dims[1]] = self.lengths
        return sizes

    def dim(self) -> int:
        return self.line.ndim if self.filled is None else self.filled[0].ndim - 1

    dtype: torch.dtype = property(lambda self: self.line.dtype)  # type: ignore[assignment]
    device: torch.device = property(lambda self: self.home)  # type: ignore[assignment]
    is_filled: bool = property(lambda self: self.filled is not None)  # type: ignore[assignment]

    def rebind(self, held: Tensor, axis: Axis | None) -> None:
        self.filled, self.axis, self.family = (held, -1), axis, []

    @property
    def is_written(self) -> bool:
        with self.scope.reopened():
            return self.filled is not None and self.filled[1] != changes_to(self.filled[0])

    def require_fresh(self) -> None:
        others = [each for each in (self.table, *self.family) if each and each is not self.filled]
        with self.scope.reopened():
            is_stale = any(version != changes_to(x) for x, version in others)
        if is_stale:
            raise RuntimeError(
                "this mask is a view of a tensor that has since been changed in place. Take it "
                "again, or clone() it"
            )

    @property
    def held(self) -> Tensor:
        self.require_fresh()
        if self.filled is None:
            with self.scope.reopened():
                cells = self._cells()
                self.filled = cells, changes_to(cells)
                self.family.append(self.filled)
                if self.table is not None:
                    note_copy(cells, self.table[0])
        return self.filled[0]

    @held.setter
    def held(self, held: Tensor) -> None:
        self.rebind(held, self.axis)

    def _cells(self) -> Tensor:
        # Cells go in the order of the dims, as those of scores do, so that the two add as they lie.
        turn = 1 if self.dims[0] < self.dims[1] else -1
        with on_the_host(self.lengths):
            line = self.line.movedim(self.dims, (0, 1))[0]
            line = line if turn == 1 else line.flip(0)
            listed = line.tolist() if is_in_a_graph(self.lengths) else None
        if listed is not None:
            require_within_reach(self)
            line = torch.tensor(listed, dtype=self.dtype)
        grid = Grid.of(*(length.structure(self.home) for length in self.lengths[::turn]))
        # Each row of cells reads a stretch of the line.
        firsts = self.reach - grid.major.positions - grid.lines.starts
        places = segment_broadcast(firsts, grid.lines.offsets, grid.total)
        places = places + torch.arange(grid.total, device=self.home)
        cells = upload(line, self.home).index_select(0, places)
        stack = wrap(cells[None, :, None], Layout.of_grid(grid, 1, 2))
        return stack.movedim((1, 2), [dim + 1 for dim in self.dims[::turn]])


def is_in_a_graph(lengths: tuple[Length, ...]) -> bool:
    return lengths[0].base.traced  # type: ignore[union-attr]


def on_the_host(lengths: tuple[Length, ...]) -> contextlib.AbstractContextManager:
    """A line has real values even while a graph is traced."""
    return outside_transforms() if is_in_a_graph(lengths) else contextlib.nullcontext()


def reach_for(lengths: tuple[Length, ...]) -> int | None:
    """The largest distance from the main diagonal. None where the host cannot bound it."""
    if any(length.base is None or length.scale < 0 for length in lengths):
        return None
    if is_in_a_graph(lengths):
        return _REACH_IN_A_GRAPH
    longest = (length.base.max_length * length.scale + length.shift for length in lengths)  # type: ignore[union-attr]
    return max(*longest, 1) - 1


def require_within_reach(x: LazyMask) -> None:
    """In a graph. The message is the same for all batches."""
    reach = x.reach
    for length in x.lengths:
        message = f"a compiled graph cannot serve this mask beyond {reach + 1} tokens"
        length.structure().require(lambda lengths: lengths <= reach + 1, message)


def distances(reach: int, dims: tuple[int, int], ndim: int) -> Tensor:
    """The line of `j - i`."""
    shape = [-1 if dim == dims[1] else 1 for dim in range(ndim)]
    return torch.arange(-reach, reach + 1, device="cpu").view(shape)
