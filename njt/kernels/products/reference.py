"""Per-sequence matrix products in plain PyTorch: one dense product for each class of lengths."""

from collections.abc import Iterator

import torch
from torch import Tensor

from njt.kernels.common.checks import check_offsets
from njt.kernels.common.host_lengths import read_lengths
from njt.kernels.common.indices import lengths_of
from njt.kernels.common.length_classes import class_rows, length_classes, put_padded, take_padded

# Packed positions, padded to a class's longest sequence, and which of them are real.
Padded = tuple[Tensor, Tensor]


def matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    out = x.new_empty((*x.shape[:2], w.shape[3]))
    for members, rows in _classes(offsets, x.shape[0]):
        put_padded(out, *rows, (_matrices(x, rows) @ w[members]).transpose(1, 2))
    return out


def contract(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    out = a.new_zeros((offsets.shape[0] - 1, *a.shape[1:], b.shape[2]))
    for members, rows in _classes(offsets, a.shape[0]):
        out[members] = _matrices(a, rows).mT @ _matrices(b, rows)
    return out


def pair_product(
    a: Tensor, b: Tensor, row_offsets: Tensor, col_offsets: Tensor, cells: int
) -> Tensor:
    out = a.new_empty((a.shape[1], cells))
    for rows, cols, block in _pair_classes(row_offsets, col_offsets, len(a), len(b), cells):
        scores = _matrices(a, rows) @ _matrices(b, cols).mT
        put_padded(out.T, *block, scores.movedim(1, -1))
    return out


def pair_apply(
    p: Tensor, x: Tensor, row_offsets: Tensor, col_offsets: Tensor, out_rows: int, transpose: bool
) -> Tensor:
    out = x.new_zeros((out_rows, *x.shape[1:]))
    totals = (len(x), out_rows) if transpose else (out_rows, len(x))
    for rows, cols, block in _pair_classes(row_offsets, col_offsets, *totals, p.shape[1]):
        weights = take_padded(p.T, *block).movedim(-1, 1)
        if transpose:
            weights, rows, cols = weights.mT, cols, rows
        put_padded(out, *rows, (weights @ _matrices(x, cols)).transpose(1, 2))
    return out


def _matrices(values: Tensor, rows: Padded) -> Tensor:
    """(T, G, K) -> (members, G, length, K), padded with zeros."""
    return take_padded(values, *rows).transpose(1, 2)


def _classes(offsets: Tensor, total: int) -> Iterator[tuple[Tensor, Padded]]:
    check_offsets(offsets, total)
    for members, (length,) in length_classes(read_lengths(offsets), device=offsets.device):
        yield members, class_rows(offsets, members, length)


def _pair_classes(
    row_offsets: Tensor, col_offsets: Tensor, total_rows: int, total_cols: int, cells: int
) -> Iterator[tuple[Padded, Padded, Padded]]:
    """The rows, the columns and the cells (members, rows, columns) of each class."""
    check_offsets(row_offsets, total_rows)
    check_offsets(col_offsets, total_cols)
    on_host = read_lengths(row_offsets), read_lengths(col_offsets)
    if (described := int(torch.dot(*on_host))) != cells:
        raise ValueError(f"the offsets describe {described} cells, not {cells}")
    widths = lengths_of(col_offsets)
    sizes = lengths_of(row_offsets) * widths
    firsts = sizes.cumsum(0) - sizes
    for members, (height, width) in length_classes(*on_host, device=sizes.device):
        rows = class_rows(row_offsets, members, height)
        cols = class_rows(col_offsets, members, width)
        down = torch.arange(height, device=sizes.device) * widths[members, None]
        block = (firsts[members, None] + down)[..., None] + torch.arange(width, device=sizes.device)
        yield rows, cols, (block, rows[1][:, :, None] & cols[1][:, None, :])
