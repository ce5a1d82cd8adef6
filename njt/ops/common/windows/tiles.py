"""Windows that slide along two ragged dims, for convolution and pooling.

Each sequence's result is cut into tiles of one size. What a tile needs of the input, its border
included, becomes one entry of a dense batch. One dense call then serves all the sequences, and no
two of them share an entry. The parts of tiles that overhang their sequence are dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import depends_on_data, read_size, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.indices import offsets_of
from njt.kernels.runs import gather_runs, scatter_runs
from njt.ops.common.dims import cells_to_rows, rows_to_cells
from njt.ops.common.layouts import with_affine_lengths, with_lengths
from njt.ops.common.windows.sliding import Window

TILE_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 64)


class Cut(NamedTuple):
    """Along one dim, tile `t` holds `size` positions from `start + t * step` on.

    Those before 0, or from the sequence's entry in `ends` on, are filler.
    """

    start: int
    step: int
    size: int
    ends: Tensor


def tile_size(ragged: Ragged, stride: int, overlap: int) -> int:
    """How many of the lengths of `ragged` to put in a tile, each of which takes `stride` inputs.

    Large tiles overhang more, and small ones copy the `overlap` between them more often.
    """
    if not ragged.is_readable:
        return 8 if overlap > 0 else max(1, 16 // stride)
    sizes = torch.tensor([*TILE_SIZES, max(ragged.max_length, 1)], device="cpu")
    counts = _tiles_in(ragged.host_lengths.unsqueeze(1), sizes).sum(0)
    # A position is copied in and out, and one of the overlap only in. A line costs about two more.
    return read_size(sizes[(counts * (sizes * (2 * stride) + overlap + 2)).argmin()])


def _tiles_in(lengths: Tensor, size: int | Tensor) -> Tensor:
    return (lengths + (size - 1)) // size


class ImageTiles:
    """Cuts the cells of `source` as `cuts` says, for tiles of `result` that have `sizes`."""

    def __init__(
        self, source: Layout, cuts: dict[int, Cut], result: Layout, sizes: dict[int, int]
    ) -> None:
        self.source, self.cuts, self.result, self.sizes = source, cuts, result, sizes
        height, width = (sizes[dim] for dim in result.dims)
        major, minor = (result.ragged_at(dim) for dim in result.dims)
        across = _tiles_in(minor.lengths, width)
        offsets = offsets_of(_tiles_in(major.lengths, height) * across)
        # In a graph, spare tiles settle that there are several. They belong to an empty sequence.
        if major.is_readable and minor.is_readable:
            on_host = _tiles_in(major.host_lengths, height) * _tiles_in(minor.host_lengths, width)
            self.count = read_size(on_host.sum())
        elif any(map(depends_on_data, (result.total, major.total, minor.total))):
            self.count = read_size(offsets[-1] + 2)
            require(self.count >= 2, str)
        else:  # a bound, so that nothing is read back
            area = result.total + (height - 1) * minor.total + (width - 1) * major.total
            self.count = (area + major.count * (height - 1) * (width - 1)) // (height * width) + 2
        tiles = Ragged(torch.cat([offsets, offsets.new_full((1,), self.count)]), self.count)
        self.ids, positions = tiles.ids, tiles.positions
        across = self._per_tile(across).clamp_min(1)
        self.down, self.along = positions.unsqueeze(1) // across, positions.unsqueeze(1) % across

    def _per_tile(self, per_sequence: Tensor) -> Tensor:
        return F.pad(per_sequence, (0, 1)).index_select(0, self.ids).unsqueeze(1)

    def _runs(self, layout: Layout, major: Cut, minor: Cut, clamp: bool) -> Tensor:
        """Which cells of `layout` each line of each tile holds."""
        height, width = self._per_tile(major.ends), self._per_tile(minor.ends)
        lines = self.down * major.step + major.start + torch.arange(major.size, device=width.device)
        nearest = lines.minimum(height - 1).clamp_min(0)
        left = self.along * minor.step + minor.start
        begin, end = left.clamp_min(0), (left + minor.size).minimum(width)
        has_cells = (height > 0) & (end > begin)
        if not clamp:
            has_cells = has_cells & (lines == nearest)
        pitch = self._per_tile(layout.ragged_at(layout.minor_dim).lengths)
        firsts = self._per_tile(layout.blocks.starts) + nearest * pitch + begin
        columns = torch.broadcast_tensors(firsts, end - begin, begin - left)
        return (torch.stack(columns, -1) * has_cells.unsqueeze(-1)).flatten(0, 1)

    def of(self, packed: Tensor, clamp: bool = False) -> Tensor:
        """The dense batch of tiles. The filler is zero, or with `clamp` the nearest real cell."""
        layout = self.source
        major, minor = (self.cuts[dim] for dim in layout.dims)
        runs = self._runs(layout, major, minor, clamp)
        lines = gather_runs(cells_to_rows(packed, layout), runs, minor.size, clamp)
        return lines.unflatten(0, (self.count, major.size)).movedim((1, 2), layout.dims)

    def joined(self, tiles: Tensor) -> JaggedTensor:
        """The batch that these tiles of the result make."""
        layout = self.result
        major, minor = (
            Cut(0, self.sizes[dim], self.sizes[dim], layout.ragged_at(dim).lengths)
            for dim in layout.dims
        )
        lines = tiles.movedim(layout.dims, (1, 2)).flatten(0, 1)
        rows = scatter_runs(lines, self._runs(layout, major, minor, False), layout.total)
        return wrap(rows_to_cells(rows, layout), layout)

    def run(self, dense: Callable[[Tensor], Tensor], packed: Tensor) -> JaggedTensor:
        return self.joined(dense(self.of(packed)))


def windowed(layout: Layout, windows: dict[int, Window]) -> Layout:
    """The packed layout that has a position for each window."""
    layout = layout.packed
    for dim, window in windows.items():
        source = layout.ragged_at(dim)
        if window.stride == 1:  # this reads no size
            window.require_room(source)
            layout = with_affine_lengths(layout, dim, 1, window.slack + 1)
        else:
            layout = with_lengths(layout, dim, window.outputs(source))
    return layout


def tiles_for(
    source: Layout, windows: dict[int, Window], result: Layout | None = None
) -> ImageTiles:
    """For a dense op that slides `windows`, without their padding. Other ragged dims stay as is."""
    result = windowed(source, windows) if result is None else result
    cuts, sizes = {}, {}
    for dim in source.dims:
        span, stride, before, *_ = windows.get(dim, Window(1, 1, 0, 0))
        target = result.ragged_at(dim)
        size = sizes[dim] = tile_size(target, stride, span - stride)
        # What no real window reaches is left out: a NaN there must not reach the weight's gradient.
        ends = (target.lengths * stride + (span - stride - before)).minimum(
            source.ragged_at(dim).lengths
        )
        cuts[dim] = Cut(-before, size * stride, (size - 1) * stride + span, ends)
    return ImageTiles(source, cuts, result, sizes)
