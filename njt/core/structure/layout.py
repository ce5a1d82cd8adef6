"""Where the sequences of a jagged tensor lie in the dense tensor that stores them.

That tensor is a batch of one, with the sequences laid end to end along the ragged dim: a
`(B, H, j, D)` batch is stored as `(1, H, total, D)`. So a dim has the same number in both. With two
ragged dims, `dim` runs over all the cells and `minor_dim` has size 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from njt.core.structure.derived import derived, derived_on_host, make_cacheable
from njt.core.structure.grid import Grid
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.kernels.common.indices import select_along
from njt.kernels.common.streams import upload
from njt.kernels.moves import moved, moves_of, suits_moves

MOST_PLANS = 16  # on one layout, which a loop over feature sizes would otherwise fill


class Lines(NamedTuple):
    """Runs of evenly spaced rows in a buffer. `ragged` says how many rows each has."""

    ragged: Ragged
    starts: Tensor
    step: int


class Gaps:
    """Which rows of a larger buffer are real.

    They rise, and within a sequence they are evenly spaced along each ragged dim.
    """

    is_piece = False  # of a split; see njt.core.autograd.piece_gradients

    def __init__(
        self,
        ragged: Ragged,
        *,
        offsets: Tensor | None = None,
        rows: Tensor | None = None,
        lines: Lines | None = None,
        from_slice: bool = False,
    ) -> None:
        """Give `offsets` (each start, then the last end) if each sequence is one run, else `rows`.

        In eager mode on the CPU, `lines` may stand for the rows, and are quicker to make.
        Offsets that are given on the host stay there too, so that `unbind` need not wait.
        """
        self.ragged, self.traced, self.device = ragged, ragged.traced, ragged.device
        self.is_replayed = ragged.is_replayed
        self.from_slice = from_slice  # so the gaps hold tokens that the user has dropped
        self.offsets = None if offsets is None else make_cacheable(offsets)
        if self.offsets is not None:
            if self.offsets.is_cpu and not self.traced:
                vars(self)["host_offsets"] = self.offsets
            if self.offsets.device != self.device:
                self.offsets = make_cacheable(upload(self.offsets, self.device))
        if lines is not None:
            vars(self)["lines"] = lines
        # The compiler asks a result for its rows when it is too late to trace anything.
        if rows is not None or self.traced:
            vars(self)["rows"] = make_cacheable(self.rows if rows is None else rows)

    @derived
    def rows(self) -> Tensor:
        """For each packed row, its row in the buffer."""
        if self.offsets is not None:
            return self.ragged.rows_from(self.offsets)
        assert self.lines is not None
        return self.lines.ragged.rows_from(self.lines.starts, self.lines.step)

    @derived
    def lines(self) -> Lines | None:
        return None if self.offsets is None else Lines(self.ragged, self.offsets[:-1], 1)

    @derived
    def moves(self) -> Tensor:
        """What packs the `lines`."""
        assert self.lines is not None
        ragged, starts, step = self.lines
        return moves_of(starts, step, ragged.starts, ragged.lengths)

    @derived_on_host
    def host_offsets(self) -> Tensor:
        """`offsets` on the CPU, or in a graph wherever they are."""
        assert self.offsets is not None
        return self.offsets if self.traced else self.offsets.cpu()

    @derived_on_host
    def host_rows(self) -> Tensor:
        """`rows` on the CPU. If they are on a device, that costs one read-back."""
        return self.rows if self.traced else self.rows.cpu()

    @property
    def are_the_user_s(self) -> bool:
        """Whether the user built the batch with these gaps, so that `values()` shows them."""
        return self.offsets is not None and not self.from_slice

    @property
    def is_on_host(self) -> bool:
        """Whether Python can read `offsets` without waiting."""
        return "host_offsets" in vars(self)


class Layout:
    """Immutable. `ragged` gives the lengths along `dim`."""

    __slots__ = (
        "dim",
        "dims",
        "gaps",
        "grid",
        "is_plain",
        "keeps_dense_strides",
        "minor_dim",
        "plans",
        "ragged",
        "recent_slices",
        "sequence_first",
    )

    def __init__(
        self,
        ragged: Ragged,
        dim: int,
        gaps: Gaps | None = None,
        grid: Grid | None = None,
        minor_dim: int = 0,
        sequence_first: bool = False,
    ) -> None:
        self.ragged, self.dim, self.gaps = ragged, dim, gaps
        self.grid, self.minor_dim = grid, minor_dim
        self.sequence_first = sequence_first  # see `SequenceFirst`
        self.dims = (dim,) if grid is None else (dim, minor_dim)
        self.plans: dict[Any, Any] = {}  # what follows from this layout and the key alone
        self.recent_slices: tuple[tuple[object, Layout], ...] = ()  # at most two
        self.is_plain = gaps is None and grid is None and not sequence_first
        # Whether data that is not contiguous is so by the user's choice, as it is when dense.
        self.keeps_dense_strides = False

    @classmethod
    def of_grid(cls, grid: Grid, major_dim: int, minor_dim: int) -> Layout:
        return cls(grid.major, major_dim, None, grid, minor_dim)

    @property
    def packed(self) -> Layout:
        """This layout without its gaps."""
        return self if self.gaps is None else self.with_gaps(None)

    @property
    def blocks(self) -> Ragged:
        """How `dim` of the packed values divides into sequences, with one ragged dim or two."""
        return self.ragged if self.grid is None else self.grid.cells

    @property
    def total(self) -> Size:
        """The size of `dim` in the packed values."""
        return self.ragged.total if self.grid is None else self.grid.total

    def ragged_at(self, dim: int) -> Ragged:
        """The lengths along one of `dims`."""
        return self.grid.minor if self.grid is not None and dim == self.minor_dim else self.ragged

    def with_gaps(self, gaps: Gaps | None) -> Layout:
        return Layout(self.ragged, self.dim, gaps, self.grid, self.minor_dim, self.sequence_first)

    def moved(self, new_place: Callable[[int], int]) -> Layout:
        """This layout after each ragged dim `d` has become dim `new_place(d)`."""
        minor_dim = 0 if self.grid is None else new_place(self.minor_dim)
        return Layout(self.ragged, new_place(self.dim), self.gaps, self.grid, minor_dim)

    def without_dims(self, removed: list[int]) -> Layout:
        """This layout after some dims that are not ragged have been removed."""
        return self.moved(lambda dim: dim - sum(other < dim for other in removed))

    def to(self, device: torch.device) -> Layout:
        """This layout, without its gaps, on another device."""
        if device == self.ragged.offsets.device:
            return self.packed
        grid = None if self.grid is None else self.grid.to(device)
        ragged = self.ragged.to(device) if grid is None else grid.major
        return Layout(ragged, self.dim, None, grid, self.minor_dim, self.sequence_first)

    def own_tensors(self) -> list[Tensor]:
        """The indices that all streams share. What derives from them is made on each stream."""
        tensors = [self.ragged_at(dim).offsets for dim in self.dims]
        if self.gaps is not None:
            tensors += [self.gaps.offsets, vars(self.gaps).get("rows")]  # type: ignore[list-item]
        return [tensor for tensor in tensors if tensor is not None]

    def require_same(self, other: Layout) -> None:
        """Raise unless the same dims are ragged, with equal lengths."""
        if sorted(self.dims) != sorted(other.dims) or self.sequence_first != other.sequence_first:
            raise RuntimeError("the batches are ragged in different dims")
        for dim in self.dims:
            self.ragged_at(dim).require_same(other.ragged_at(dim))

    # Moving data between layouts of the same lengths

    def is_read_by_moves(self, buffer: Tensor) -> bool:
        """They may first copy a strided buffer whole, so that must not be mostly gaps."""
        if not suits_moves(buffer):
            return False
        return buffer.is_contiguous() or buffer.shape[self.dim] <= 4 * self.total

    def pack(self, buffer: Tensor) -> Tensor:
        """The real rows of a buffer in this layout."""
        if self.gaps is None:
            return buffer
        if self.is_read_by_moves(buffer) and self.gaps.lines is not None:
            return moved(buffer, self.dim, self.gaps.moves, self.total, keeps_order=True)
        return buffer.index_select(self.dim, self.gaps.rows)

    def spread(self, packed: Tensor, buffer_rows: Size) -> Tensor:
        """The inverse of `pack`, with zeros in the gaps."""
        if self.gaps is None:
            return packed
        shape = list(packed.shape)
        shape[self.dim] = buffer_rows
        return packed.new_zeros(shape).index_copy(self.dim, self.gaps.rows, packed)

    def put(self, buffer: Tensor, packed: Tensor) -> None:
        """Write `packed` over the real rows of a buffer with gaps."""
        assert self.gaps is not None
        if self.ragged.traced:  # a graph may write to its inputs with copy_ alone
            buffer.copy_(buffer.index_copy(self.dim, self.gaps.rows, packed))
        else:
            buffer.index_copy_(self.dim, self.gaps.rows, packed)

    def with_major(self, dim: int, packed: Tensor) -> tuple[Tensor, Layout]:
        """The same elements, with the cells of two ragged dims reordered to make `dim` major."""
        if self.grid is None or dim == self.dim:
            return packed, self
        reordered = select_along(packed, self.dim, self.grid.transposing_order)
        layout = Layout.of_grid(self.grid.transposed, self.minor_dim, self.dim)
        return reordered.transpose(self.dim, self.minor_dim), layout
