"""Turns an `attn_mask` into a bias on packed keys, or on the cells of packed scores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.attention.call import Call
from njt.core.autograd.link import to_packed
from njt.core.structure.grid import Grid
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_operand


class BandMask(NamedTuple):
    """A mask that depends only on a key's distance from its query, which fused kernels take."""

    left: int
    right: int
    alibi_slopes: Tensor | None = None

    def applied_to(self, call: Call) -> Call:
        right = 0 if call.options.right == 0 else self.right
        options = call.options._replace(left=self.left, right=right)
        slopes = self.alibi_slopes
        slopes = None if slopes is None else slopes.expand(call.q.shape[1])
        return call._replace(options=options, alibi_slopes=slopes)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.device != like.device:
        raise RuntimeError(f"attn_mask is on {mask.device}, and query on {like.device}")
    if mask.dtype is torch.bool and mask.is_cpu and not is_traced(mask):
        return 1 - mask.to(like.dtype).reciprocal()  # masked_fill branches on each element
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(~mask, -math.inf)
    if mask.dtype not in (like.dtype, torch.float32):
        raise RuntimeError(f"attn_mask must be bool, float32 or {like.dtype}, got {mask.dtype}")
    return mask


def _one_dim_of_heads(mask: Tensor, heads: tuple[Size, ...]) -> Tensor:
    """(B, ..., rows, columns) -> (B, all heads or 1, rows, columns)"""
    own = mask.shape[1:-2]
    if all(guard_or_false(size == 1) for size in own):
        return mask.reshape(mask.shape[0], 1, *mask.shape[-2:])
    if not all(guard_or_false(size == 1) or size == wanted for size, wanted in zip(own, heads)):
        raise RuntimeError(
            f"attn_mask has heads {tuple(own)}, but the scores have heads {tuple(heads)}"
        )
    return mask.expand(-1, *heads, -1, -1).flatten(1, -3)


def _along(size: Size, sequences: Ragged, what: str) -> Tensor:
    """For each packed row, its index along a regular dim of a mask."""
    if guard_or_false(size == 1):
        return torch.zeros_like(sequences.ids)
    sequences.require(lambda lengths: lengths == size, f"attn_mask is made for {size} {what}")
    return sequences.positions


def to_bias(
    mask: Tensor, q: Tensor, queries: Ragged, keys: Ragged, heads: tuple[Size, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """A (keys, H or 1) bias if all queries share the mask, else an (H or 1, cells) one."""
    ndim = len(heads) + 3
    row_dim, column_dim = ndim - 2, ndim - 1
    ragged_dims: tuple[int, ...] = ()
    if isinstance(mask, JaggedTensor):
        data, layout = to_packed(mask)
        ragged_dims = layout.dims
        if data.ndim != ndim or min(ragged_dims) < row_dim or layout.sequence_first:
            raise RuntimeError(
                f"a jagged attn_mask must have {ndim} dims, and be ragged only in the last two"
            )
        for dim in ragged_dims:
            (queries if dim == row_dim else keys).require_same(layout.ragged_at(dim))
        if layout.grid is not None:
            data = layout.with_major(row_dim, data)[0]
    else:
        if mask.ndim > ndim:
            raise RuntimeError(f"attn_mask has more than the {ndim} dims of the scores")
        data = mask[(None,) * (ndim - mask.ndim)]
        if not guard_or_false(data.shape[0] == 1):
            require(data.shape[0] == queries.count, lambda: "attn_mask has another batch size")
    data = _one_dim_of_heads(_additive(autocast_operand(data), q), heads)

    if len(ragged_dims) == 2:
        return None, data.flatten(0, 1).squeeze(2)
    per_key = row_dim not in ragged_dims and guard_or_false(data.shape[2] == 1)
    if per_key and ragged_dims:
        return data.flatten(0, 2).mT, None
    one_for_all = guard_or_false(data.shape[0] == 1)
    if per_key:
        b = torch.zeros_like(keys.ids) if one_for_all else keys.ids
        return data[b, :, 0, _along(data.shape[3], keys, "keys")], None
    if column_dim not in ragged_dims and not (queries.traced or keys.traced) and data.shape[3] > 1:
        # All sequences have these keys, so the mask's rows are the cells as they lie.
        _along(data.shape[3], keys, "keys")
        if row_dim not in ragged_dims:
            _along(data.shape[2], queries, "queries")
            data = data.expand(queries.count, -1, -1, -1)
        return None, data.transpose(0, 1).flatten(1)
    grid = Grid.of(queries, keys)
    i, j = grid.major_rows, grid.minor_rows
    b = torch.zeros_like(i) if one_for_all else queries.ids[i]
    if row_dim not in ragged_dims:
        i = _along(data.shape[2], queries, "queries")[i]
    if column_dim not in ragged_dims:
        j = _along(data.shape[3], keys, "keys")[j]
    return None, data[b, :, i, j].mT
