"""The per-sequence products as one `bmm` over tiles, with no size that depends on the data.

Each sequence is cut into tiles of 32 rows. Their number depends on the lengths, so the graph makes
room for the most that the sizes allow, and the surplus tiles hold zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from njt.kernels.common.dtypes import upcast_to_float32
from njt.kernels.common.indices import lengths_of, offsets_of, positions_of, segment_ids

_TILE = 32


class _Tiles(NamedTuple):
    sequence: Tensor  # Of each tile. Surplus tiles belong to an empty sequence after the last.
    number: Tensor  # Of each tile, within its sequence.
    firsts: Tensor  # The first tile of each sequence.


def matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    tiles, rows = _row_tiles(offsets, x.shape[0])
    own = _or_zero(w).index_select(0, tiles.sequence)
    result = _multiply(_take(x, rows), upcast_to_float32(own))
    ids = segment_ids(offsets, x.shape[0])
    positions = positions_of(offsets, ids)
    return result[tiles.firsts[ids] + positions // _TILE, :, positions % _TILE]


def contract(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    tiles, rows = _row_tiles(offsets, a.shape[0])
    result = _multiply(_take(a, rows).mT, _take(b, rows))
    return _add_up(result, tiles.sequence, offsets.shape[0] - 1)


def pair_product(
    a: Tensor, b: Tensor, row_offsets: Tensor, col_offsets: Tensor, cells: int
) -> Tensor:
    totals = a.shape[0], b.shape[0]
    tiles, rows, cols = _pair_tiles(row_offsets, col_offsets, *totals, cells)
    result = _multiply(_take(a, rows), _take(b, cols).mT)
    widths = lengths_of(col_offsets)
    cell_offsets = offsets_of(lengths_of(row_offsets) * widths)
    ids = segment_ids(cell_offsets, cells)
    positions, width = positions_of(cell_offsets, ids), widths[ids]
    row, col = positions // width, positions % width
    tile = tiles.firsts[ids] + row // _TILE * _tile_counts(width) + col // _TILE
    return result[tile, :, row % _TILE, col % _TILE].T


def pair_apply(
    p: Tensor, x: Tensor, row_offsets: Tensor, col_offsets: Tensor, out_rows: int, transpose: bool
) -> Tensor:
    totals = (x.shape[0], out_rows) if transpose else (out_rows, x.shape[0])
    tiles, rows, cols = _pair_tiles(row_offsets, col_offsets, *totals, p.shape[1])
    widths = lengths_of(col_offsets)
    first_cell = offsets_of(lengths_of(row_offsets) * widths)[tiles.sequence, None]
    down = (rows - row_offsets[tiles.sequence, None]) * _or_zero(widths)[tiles.sequence, None]
    across = cols - col_offsets[tiles.sequence, None]
    real = (rows < totals[0])[:, :, None] & (cols < totals[1])[:, None, :]
    cell = torch.where(real, (first_cell + down)[:, :, None] + across[:, None, :], p.shape[1])
    weights = _or_zero(upcast_to_float32(p.T))[cell].permute(0, 3, 1, 2)
    if transpose:
        weights, rows, cols = weights.mT, cols, rows
    result = _multiply(weights, _take(x, cols)).transpose(1, 2)
    return _add_up(result.flatten(0, 1), rows.flatten(), out_rows)


def _row_tiles(offsets: Tensor, total: int) -> tuple[_Tiles, Tensor]:
    """The tiles of a batch, and the packed rows (tiles, 32) of each."""
    most = total // _TILE + offsets.shape[0]
    tiles = _tiles(_tile_counts(lengths_of(offsets)), most)
    return tiles, _rows(offsets, tiles.sequence, tiles.number, total)


def _pair_tiles(
    row_offsets: Tensor, col_offsets: Tensor, total_rows: int, total_cols: int, cells: int
) -> tuple[_Tiles, Tensor, Tensor]:
    """The square tiles of a batch with two ragged dims, and the packed rows and columns of each."""
    down, across = _tile_counts(lengths_of(row_offsets)), _tile_counts(lengths_of(col_offsets))
    # A sequence has at most (rows + 32) * (columns + 32) / 32^2 of them.
    most = (cells + _TILE * (total_rows + total_cols)) // _TILE**2 + row_offsets.shape[0]
    tiles = _tiles(down * across, most)
    across = _or_zero(across).clamp(min=1)[tiles.sequence]
    rows = _rows(row_offsets, tiles.sequence, tiles.number // across, total_rows)
    return tiles, rows, _rows(col_offsets, tiles.sequence, tiles.number % across, total_cols)


def _tile_counts(lengths: Tensor) -> Tensor:
    return (lengths + (_TILE - 1)) // _TILE


def _tiles(counts: Tensor, most: int) -> _Tiles:
    firsts = offsets_of(counts)
    sequence = segment_ids(firsts, most)
    return _Tiles(sequence, positions_of(firsts, sequence), firsts)


def _rows(offsets: Tensor, sequence: Tensor, index: Tensor, total: int) -> Tensor:
    """The packed rows of the `index`th tile of each `sequence`, and `total` past its end."""
    start, length = offsets[sequence, None], _or_zero(lengths_of(offsets))[sequence, None]
    positions = index[:, None] * _TILE + torch.arange(_TILE, device=offsets.device)
    return torch.where(positions < length, start + positions, total)


def _or_zero(tensor: Tensor) -> Tensor:
    """`tensor` with a row of zeros appended, for indices that name nothing."""
    return torch.cat([tensor, tensor.new_zeros((1, *tensor.shape[1:]))])


def _take(values: Tensor, rows: Tensor) -> Tensor:
    """(T, G, K) -> (tiles, G, 32, K)."""
    return _or_zero(upcast_to_float32(values))[rows].transpose(1, 2)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left.flatten(0, 1), right.flatten(0, 1)).unflatten(0, left.shape[:2])


def _add_up(terms: Tensor, targets: Tensor, count: int) -> Tensor:
    """The sum of the terms for each target below `count`. The target `count` is dropped."""
    sums = terms.new_zeros((count + 1, *terms.shape[1:]))
    return sums.index_put((targets,), terms, accumulate=True).narrow(0, 0, count)
