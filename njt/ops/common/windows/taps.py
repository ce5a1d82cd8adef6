"""Dilated windows over two ragged dims, where tiles would be mostly the space between the taps.

Each cell of the result gets an entry of a dense batch, which holds only the cells under its taps.
"""

from collections.abc import Callable
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.tensor import JaggedTensor
from njt.ops.common.dims import cells_to_rows, rows_to_cells
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.windows.sliding import Window
from njt.ops.common.windows.tiles import ImageTiles

# A dim and a column of output positions -> for each a row of the input positions under its taps.
# A position outside the sequence reads zero.
Positions = Callable[[int, Tensor], Tensor]


def tap_positions(windows: dict[int, Window], dilations: dict[int, int]) -> Positions:
    def positions(dim: int, outputs: Tensor) -> Tensor:
        taps = torch.arange(0, windows[dim].span, dilations[dim], device=outputs.device)
        return outputs * windows[dim].stride + (taps - windows[dim].before)

    return positions


def transposed_tap_positions(windows: dict[int, Window], dilations: dict[int, int]) -> Positions:
    """For a transposed convolution, last tap first."""

    def positions(dim: int, outputs: Tensor) -> Tensor:
        span, stride, trimmed, *_ = windows[dim]
        taps = torch.arange(span - 1, -1, -dilations[dim], device=outputs.device)
        spread = outputs + (trimmed - taps)
        return torch.where(spread % stride == 0, spread // stride, -1)

    return positions


def taps_are_smaller(tiles: ImageTiles, taps: int) -> bool:
    """Whether `taps` cells for each result are much less to copy than the `tiles`."""
    copied, results = prod(cut.size for cut in tiles.cuts.values()), prod(tiles.sizes.values())
    if type(tiles.count) is int and type(tiles.result.total) is int:
        copied, results = copied * tiles.count, tiles.result.total
    return copied > 2 * taps * results


def run_on_taps(
    dense: Callable[[Tensor], Tensor],
    packed: Tensor,
    tiles: ImageTiles,
    positions: Positions,
) -> JaggedTensor:
    """In place of `tiles.run`. `dense` must turn the taps of both ragged dims into one position."""
    source, result = tiles.source, tiles.result
    coords = {dim: coord.unsqueeze(1) for dim, coord in coordinates_of(result).items()}
    taps, inside = {0: coords[0].unsqueeze(1)}, []
    for dim, spare_dim in zip(source.dims, (2, 1)):
        taps[dim] = positions(dim, coords[dim]).unsqueeze(spare_dim)
        inside.append(
            (taps[dim] >= 0) & (taps[dim] < look_up(source.ragged_at(dim).lengths, taps[0]))
        )
    index = torch.where(inside[0] & inside[1], flat_index(source, taps), source.total)
    # In a graph, two spare entries settle that there are several.
    index = torch.cat([index, index.new_full((2, *index.shape[1:]), source.total)])
    rows = cells_to_rows(packed, source)
    rows = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, 1))
    outputs = dense(look_up(rows, index).movedim((1, 2), source.dims))
    return wrap(
        rows_to_cells(outputs.squeeze(source.dims).narrow(0, 0, result.total), result), result
    )
