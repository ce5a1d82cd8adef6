"""Flex attention in plain PyTorch, a tile of scores at a time. It takes any functions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from njt.attention.flex.plan import FlexPlan, FlexTile, Side, wide_dtype
from njt.kernels.attention.inputs import Incoming


def _times(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    """(n, H, rows, inner) @ (n, Hkv, inner, size), where groups of heads share a matrix."""
    n, heads, rows, _ = per_query_head.shape
    product = _stack_groups(per_query_head, per_key_head.shape[1]) @ per_key_head
    return product.view(n, heads, rows, per_key_head.shape[3])


def _stack_groups(tile: Tensor, key_heads: int) -> Tensor:
    n, heads, rows, size = tile.shape
    return tile.reshape(n, key_heads, heads // key_heads * rows, size)


def _hidden(plan: FlexPlan, tile: FlexTile, keys: Side) -> Tensor | None:
    visible = keys.real[:, None, None, tile.columns] if tile.mask is None else tile.mask
    if plan.key_ranges is not None:
        first, end = plan.key_ranges[tile.queries.rows][:, None].split(1, -1)
        j = torch.arange(tile.columns.start, tile.columns.stop, device=first.device)
        visible = (first <= j) & (j < end)
    return None if visible.all() else ~visible


def _hide(scores: Tensor, hidden: Tensor | None, fill: float) -> Tensor:
    return scores if hidden is None else scores.masked_fill(hidden, fill)


def _modify(plan: FlexPlan, scores: Tensor, tile: FlexTile, captured: Sequence[Tensor]) -> Tensor:
    if plan.score_mod is None:
        return scores
    modified = plan.score_mod.on_tile(captured[: plan.score_captures], scores, *tile.indices)
    return modified.to(scores.dtype)


def _finite(shift: Tensor) -> Tensor:
    """What to subtract from scores before `exp`: -inf would make NaN of a row with no key."""
    return shift.masked_fill(shift == -math.inf, 0)[..., None]


def forward(
    plan: FlexPlan, q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    wide = wide_dtype(q.dtype)
    out = q.new_zeros((*q.shape[:2], v.shape[2]))
    lse = q.new_full(q.shape[:2], -math.inf, dtype=wide)
    max_scores = lse.clone()
    for members, queries, keys in plan.groups(q.shape[2]):
        k_group, v_group = keys.take(k, wide), keys.take(v, wide)
        for tile in plan.tiles(members, queries, keys, captured):
            q_tile = tile.queries.take(q, wide) * plan.scale
            scores = _times(q_tile, k_group[:, :, tile.columns].mT)
            scores = _modify(plan, scores, tile, captured)
            scores = _hide(scores, _hidden(plan, tile, keys), -math.inf)
            top = scores.amax(-1)
            weights = (scores - _finite(top)).exp_()
            total = weights.sum(-1)
            mixed = _times(weights, v_group[:, :, tile.columns])
            tile.queries.put(out, mixed / total.masked_fill(total == 0, 1)[..., None])
            tile.queries.put(lse, top + total.log())
            tile.queries.put(max_scores, top)
    return out, lse, max_scores


def backward(
    plan: FlexPlan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    captured: Sequence[Tensor],
    incoming: Incoming,
    sums: dict[Tensor, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. Those of the captured tensors in `sums` are added there."""
    grad, grad_lse, _, lse = incoming
    assert grad_lse is not None
    wide, key_heads = wide_dtype(q.dtype), k.shape[1]
    dq, dk, dv = q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for members, queries, keys in plan.groups(q.shape[2]):
        k_group, v_group = keys.take(k, wide), keys.take(v, wide)
        dk_group, dv_group = torch.zeros_like(k_group), torch.zeros_like(v_group)
        for tile in plan.tiles(members, queries, keys, captured):
            rows, k_tile = tile.queries, k_group[:, :, tile.columns]
            q_tile, hidden = rows.take(q, wide) * plan.scale, _hidden(plan, tile, keys)
            scores = _times(q_tile, k_tile.mT).requires_grad_()
            with torch.enable_grad():
                modified = _modify(plan, scores, tile, captured)
            # Rows that only fill the tile get an lse of +inf, and so weights of zero.
            row_lse = rows.take(lse, wide).masked_fill_(~rows.real[:, None], math.inf)
            weights = (_hide(modified, hidden, -math.inf) - _finite(row_lse)).exp_()
            grad_tile = rows.take(grad, wide)
            dv_group[:, :, tile.columns] += _stack_groups(weights, key_heads).mT @ _stack_groups(
                grad_tile, key_heads
            )
            if not modified.requires_grad:  # score_mod ignores the score, and learns nothing
                continue
            d_weights = _times(grad_tile, v_group[:, :, tile.columns].mT)
            shift = (d_weights * weights).sum(-1) - rows.take(grad_lse, wide)
            d_scores = d_weights.sub_(shift[..., None]).mul_(weights)
            if plan.score_mod is not None:
                d_scores, *parts = torch.autograd.grad(
                    modified, [scores, *sums], d_scores, materialize_grads=True
                )
                for total, part in zip(sums.values(), parts):
                    total += part
                d_scores = _hide(d_scores, hidden, 0.0)  # score_mod may be NaN where it is hidden
            rows.put(dq, _times(d_scores, k_tile) * plan.scale)
            dk_group[:, :, tile.columns] += _stack_groups(d_scores, key_heads).mT @ _stack_groups(
                q_tile, key_heads
            )
        keys.put(dk, dk_group)
        keys.put(dv, dv_group)
    return dq, dk, dv
