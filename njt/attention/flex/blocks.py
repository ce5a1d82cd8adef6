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
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_mask, flex_attention

from njt._torch import dynamo
from njt.core.structure.ragged import Ragged
from njt.kernels.common.streams import upload

Mod = Callable[..., Tensor]

BLOCK = 128
_MIN_HEAD_SIZE = 16  # Triton's smallest matrix product
_PAIRS_AT_ONCE = 1 << 26  # of a query and a key, in the search for blocks to skip


def has_work(q: Tensor, v: Tensor, queries: Ragged, keys: Ragged) -> bool:
    return bool(q.numel() and v.numel() and (queries.host_lengths * keys.host_lengths).any())


def _sequences_in_blocks(ragged: Ragged) -> tuple[Tensor, Tensor, Tensor]:
    """On the host, each block's first and last sequence, and whether one sequence fills it."""
    starts = torch.arange(0, ragged.total, BLOCK, device="cpu")
    ends = (starts + BLOCK).clamp(max=ragged.total)
    first, last = (
        torch.searchsorted(ragged.host_offsets, rows, right=True) - 1 for rows in (starts, ends - 1)
    )
    return first, last, (first == last) & (ends - starts == BLOCK)


def _neighbours(rows: Ragged, columns: Ragged) -> tuple[Tensor, Tensor, Tensor]:
    """For each block of rows, the run of blocks of columns that may share a sequence with it.

    Gives the run's first block, its length, and for each place whether one sequence fills both.
    """
    first, last, is_whole = _sequences_in_blocks(rows)
    other_first, other_last, other_is_whole = _sequences_in_blocks(columns)
    begin = torch.searchsorted(other_last, first)
    count = (torch.searchsorted(other_first, last, right=True) - begin).clamp(min=0)
    run = begin[:, None] + torch.arange(int(count.max()), device="cpu")
    return begin, count, is_whole[:, None] & other_is_whole[run.clamp(max=len(other_first) - 1)]


def _listed(begin: Tensor, chosen: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """Some places (heads, blocks, run) as FlexAttention lists them: a count, and their blocks."""
    order = chosen.byte().argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1).int()[None], (begin[:, None] + order).clamp(max=blocks - 1).int()[None]


def _any_and_all(mask: Mod, heads: int, rows: Tensor, columns: Tensor, ends: Tensor) -> Tensor:
    """(2, heads, pairs): whether `mask` shows any, and all, of each pair of blocks."""

    def in_pair(pair: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        row = torch.minimum(rows[pair] * BLOCK + i, ends[0])
        return mask(pair, h, row, torch.minimum(columns[pair] * BLOCK + j, ends[1]))

    shown = create_mask(in_pair, rows.shape[0], heads, BLOCK, BLOCK, rows.device).flatten(2)
    return torch.stack([shown.any(2), shown.all(2)]).mT


def block_mask(
    queries: Ragged, keys: Ragged, mask: Mod, heads: int, search: Callable[..., Tensor] | None
) -> BlockMask:
    """Only blocks that share a sequence are listed, or looked at by `search`, if that is given."""
    device = queries.device
    begin, count, is_full = _neighbours(queries, keys)
    is_seen = torch.arange(is_full.shape[1], device="cpu") < count[:, None]
    rows, places = (upload(index, device) for index in is_seen.nonzero(as_tuple=True))
    begin, kinds = upload(begin, device), upload(torch.stack([is_seen, is_seen & is_full]), device)
    kinds = kinds[:, None]
    if search is not None:
        ends = upload(torch.tensor([queries.total - 1, keys.total - 1], device="cpu"), device)
        step = max(2, _PAIRS_AT_ONCE // (heads * BLOCK**2))
        pairs = zip(rows.split(step), (begin[rows] + places).split(step))
        found = torch.cat([search(mask, heads, *pair, ends) for pair in pairs], 2)
        kinds = kinds.repeat(1, heads, 1, 1)
        kinds[:, :, rows, places] &= found
    is_seen, is_full = kinds
    kinds = torch.stack([is_seen & ~is_full, is_full])

    # Backward needs the same pairs, listed for each block of keys.
    back_begin, _, back_run = _neighbours(keys, queries)
    back_begin, columns = upload(back_begin, device), begin[rows] + places
    back_kinds = kinds.new_zeros((*kinds.shape[:2], *back_run.shape))
    back_kinds[:, :, columns, rows - back_begin[columns]] = kinds[:, :, rows, places]
    by_query = [part for kind in kinds for part in _listed(begin, kind, len(back_begin))]
    by_key = [part for kind in back_kinds for part in _listed(back_begin, kind, len(begin))]
    return BlockMask((queries.total, keys.total), *by_query, *by_key, (BLOCK, BLOCK), mask)  # type: ignore[call-arg, arg-type]


def _call_flex(*args: Any, **kwargs: Any) -> Any:
    return flex_attention(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], *users: object) -> Callable[..., Any]:
    """`function` compiled for one pair of mods, so that a call tries few guards."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return dynamo.without_recompile_limit(torch.compile(copy, fullgraph=True))


def _identity_of(mod: Callable[..., Tensor] | None) -> object:
    return getattr(getattr(mod, "func", mod), "__code__", type(mod))


def _places(ragged: Ragged) -> tuple[Tensor, Tensor]:
    """Each row's sequence and position, in tables of at least two entries.

    Inductor reads a table of one entry as a scalar, and then cannot compile the gradient of a
    tensor that `score_mod` indexes by it.
    """
    if ragged.total == 1:
        return ragged.ids.repeat(2), ragged.positions.repeat(2)
    return ragged.ids, ragged.positions


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Ragged,
    keys: Ragged,
    score_mod: Callable[..., Tensor] | None,
    mask_mod: Callable[..., Tensor] | None,
    scale: float,
    want_lse: bool,
    want_max_scores: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, lse and max scores of packed (rows, heads, size) tensors that `has_work`."""
    (q_ids, q_positions), (k_ids, k_positions) = _places(queries), _places(keys)
    paired = q_ids.new_full((), int((queries.host_lengths * keys.host_lengths).argmax()))

    def locate(row: Tensor, column: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        together = q_ids[row] == k_ids[column]
        # Across sequences, the user's function is given a query and a key that do exist.
        b = torch.where(together, q_ids[row], paired)
        i, j = (
            torch.where(together, q_positions[row], 0),
            torch.where(together, k_positions[column], 0),
        )
        return together, b, i, j

    def packed_mask(_: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        together, b, i, j = locate(row, column)
        return together if mask_mod is None else together & mask_mod(b, h.long(), i, j)

    def packed_score(score: Tensor, _: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        _, b, i, j = locate(row, column)
        return score if score_mod is None else score_mod(score, b, h.long(), i, j)

    flex, search = _call_flex, _any_and_all
    if q.is_cuda:  # uncompiled, both hold every score at once
        flex = _compiled(flex, _identity_of(score_mod), _identity_of(mask_mod))
        search = _compiled(search, _identity_of(mask_mod))
    blocks = block_mask(
        queries, keys, packed_mask, q.shape[1], None if mask_mod is None else search
    )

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
