"""Turns an `attn_mask` into a bias on packed keys, or on the cells of packed scores."""

import math

import torch
from torch import Tensor

from njt.attention.operands import autocast
from njt.core.bridge import unpack
from njt.core.grid import Grid
from njt.core.ragged import Ragged
from njt.core.sizes import Size, known, require
from njt.core.tensor import JaggedTensor


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.device != like.device:
        raise RuntimeError(f"attn_mask is on {mask.device}, and query on {like.device}")
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(~mask, -math.inf)
    if mask.dtype not in (like.dtype, torch.float32):
        raise RuntimeError(f"attn_mask must be bool, float32 or {like.dtype}, got {mask.dtype}")
    return mask


def _one_dim_of_heads(mask: Tensor, heads: tuple[Size, ...]) -> Tensor:
    """(B, ..., rows, columns) -> (B, all heads or 1, rows, columns)"""
    own = mask.shape[1:-2]
    if all(known(size == 1) for size in own):
        return mask.reshape(mask.shape[0], 1, *mask.shape[-2:])
    if not all(known(size == 1) or size == wanted for size, wanted in zip(own, heads)):
        raise RuntimeError(f"attn_mask has heads {tuple(own)}, and the scores {tuple(heads)}")
    return mask.expand(-1, *heads, -1, -1).flatten(1, -3)


def _along(size: Size, sequences: Ragged, what: str) -> Tensor:
    """For each packed row, its index along a regular dim of a mask."""
    if known(size == 1):
        return torch.zeros_like(sequences.ids)
    sequences.require(lambda lengths: lengths == size, f"attn_mask is made for {size} {what}")
    return sequences.positions


def to_bias(
    mask: Tensor, q: Tensor, rows: Ragged, columns: Ragged, heads: tuple[Size, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """A (keys, H or 1) bias if all queries share the mask, else an (H or 1, cells) one."""
    ndim = len(heads) + 3
    row_dim, column_dim = ndim - 2, ndim - 1
    ragged_dims: tuple[int, ...] = ()
    if isinstance(mask, JaggedTensor):
        data, layout = unpack(mask)
        ragged_dims = layout.dims
        if data.ndim != ndim or min(ragged_dims) < row_dim or layout.sequence_first:
            raise RuntimeError(
                f"a jagged attn_mask must have {ndim} dims, and be ragged only in the last two"
            )
        for dim in ragged_dims:
            (rows if dim == row_dim else columns).require_same(layout.ragged_at(dim))
        if layout.grid is not None:
            data = layout.with_major(row_dim, data)[0]
    else:
        if mask.ndim > ndim:
            raise RuntimeError(f"attn_mask has more than the {ndim} dims of the scores")
        data = mask[(None,) * (ndim - mask.ndim)]
        if not known(data.shape[0] == 1):
            require(data.shape[0] == rows.count, lambda: "attn_mask has another batch size")
    data = _one_dim_of_heads(_additive(autocast(data)[0], q), heads)

    if len(ragged_dims) == 2:
        return None, data.flatten(0, 1).squeeze(2)
    per_key = row_dim not in ragged_dims and known(data.shape[2] == 1)
    if per_key and ragged_dims:
        return data.flatten(0, 2).mT, None
    one_for_all = known(data.shape[0] == 1)
    if per_key:
        b = torch.zeros_like(columns.ids) if one_for_all else columns.ids
        return data[b, :, 0, _along(data.shape[3], columns, "keys")], None
    grid = Grid(rows, columns)
    i, j = grid.major_rows, grid.minor_rows
    b = torch.zeros_like(i) if one_for_all else rows.ids[i]
    if row_dim not in ragged_dims:
        i = _along(data.shape[2], rows, "queries")[i]
    if column_dim not in ragged_dims:
        j = _along(data.shape[3], columns, "keys")[j]
    return None, data[b, :, i, j].mT
