"""Flex attention on packed tensors through PyTorch's FlexAttention, for GPUs.

All the tokens form one long sequence, and a block mask keeps the real sequences apart. Importing
this module imports Dynamo.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

from njt.kernels.indices import positions_of, segment_ids

BLOCK = 128
_MIN_HEAD_SIZE = 16  # Triton's smallest matrix product


def _sequence_and_position(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    ids = segment_ids(offsets, total)
    return ids.int(), positions_of(offsets, ids).int()


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """A boolean grid of blocks as FlexAttention lists it: a count, and columns, for each row."""
    ones = blocks.int()[None, None]
    return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()


def blocks_between_sequences(
    q_ids: Tensor, k_ids: Tensor, mask_mod: Callable[..., Tensor]
) -> BlockMask:
    """The block mask of attention within sequences, from the first and last row of each block."""

    def ends(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        last_rows = torch.arange(BLOCK - 1, len(ids) + BLOCK - 1, BLOCK, device=ids.device)
        first, last = ids[::BLOCK], ids[last_rows.clamp(max=len(ids) - 1)]
        return first, last, (first == last) & (last_rows < len(ids))

    q_first, q_last, q_whole = (column[:, None] for column in ends(q_ids))
    k_first, k_last, k_whole = ends(k_ids)
    touched = (q_first <= k_last) & (k_first <= q_last)
    full = touched & q_whole & k_whole
    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full), *_listed(full), BLOCK, mask_mod, (len(q_ids), len(k_ids))
    )


def _call_flex(*args: Any, **kwargs: Any) -> Any:
    return flex_attention(*args, **kwargs)


def _call_create_block_mask(*args: Any) -> BlockMask:
    return create_block_mask(*args)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], *users: object) -> Callable[..., Any]:
    """`function` compiled for one pair of mods. Dynamo limits the versions of a code object."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True)


def _identity_of(mod: Callable[..., Tensor] | None) -> object:
    return getattr(mod, "__code__", type(mod))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    score_mod: Callable[..., Tensor] | None,
    mask_mod: Callable[..., Tensor] | None,
    scale: float,
    want_lse: bool,
    want_max_scores: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, lse and max scores of packed (rows, heads, size) tensors that have rows."""
    q_ids, q_positions = _sequence_and_position(q_offsets, q.shape[0])
    k_ids, k_positions = _sequence_and_position(k_offsets, k.shape[0])

    def locate(row: Tensor, column: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        b = q_ids[row]
        together = b == k_ids[column]
        # Another sequence's position could lie outside a tensor that the user's function indexes.
        return together, b, q_positions[row], torch.where(together, k_positions[column], 0)

    def packed_mask(_: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        together, b, i, j = locate(row, column)
        return together if mask_mod is None else together & mask_mod(b, h, i, j)

    def packed_score(score: Tensor, _: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        _, b, i, j = locate(row, column)
        return score if score_mod is None else score_mod(score, b, h, i, j)

    flex, create = _call_flex, _call_create_block_mask
    if q.is_cuda:  # uncompiled, both hold every score at once
        flex = _compiled(flex, _identity_of(score_mod), _identity_of(mask_mod))
        create = _compiled(create, _identity_of(mask_mod))
    if mask_mod is None:
        blocks = blocks_between_sequences(q_ids, k_ids, packed_mask)
    else:
        blocks = create(packed_mask, 1, q.shape[1], q.shape[0], k.shape[0], q.device)

    def as_one_sequence(tensor: Tensor) -> Tensor:
        missing = _MIN_HEAD_SIZE - tensor.shape[2]
        return (F.pad(tensor, (0, missing)) if missing > 0 else tensor).transpose(0, 1)[None]

    out, aux = flex(
        *map(as_one_sequence, (q, k, v)),
        packed_score,
        blocks,
        scale,
        enable_gqa=q.shape[1] != k.shape[1],
        return_aux=AuxRequest(lse=want_lse, max_scores=want_max_scores),
    )
    lse, max_scores = (None if t is None else t[0].mT for t in (aux.lse, aux.max_scores))
    if max_scores is not None:
        max_scores = max_scores.detach()
    return out[0, ..., : v.shape[2]].transpose(0, 1), lse, max_scores
