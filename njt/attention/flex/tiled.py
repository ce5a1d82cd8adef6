"""Flex attention on packed tensors, a bounded tile of scores at a time, forward and backward.

Sequences of about the same length share a tile. A shorter one repeats its last row to fill it, so
the user's functions only ever see positions that exist.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from njt.attention.flex.trace import Recording

TILE_CELLS = 1 << 20
_MAX_TILE_ROWS = 128  # few enough rows that a causal or windowed mask hides many columns of each
_MIN_TILE_ROWS = 8


class _Side(NamedTuple):
    """The queries or keys of a group of sequences. Each field is (sequences, longest)."""

    positions: Tensor
    rows: Tensor
    real: Tensor

    @classmethod
    def of(cls, offsets: Tensor, members: Tensor, longest: int) -> "_Side":
        starts = offsets[members, None]
        last = offsets[members + 1, None] - starts - 1
        steps = torch.arange(longest, device=offsets.device)
        positions = torch.minimum(steps, last)
        return cls(positions.int(), starts + positions, steps <= last)

    def cut(self, span: slice) -> "_Side":
        return _Side(*(field[:, span] for field in self))

    def take(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """(total, heads, ...) -> (sequences, heads, longest, ...)"""
        taken = values.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)
        return taken.transpose(1, 2).to(dtype).contiguous()

    def put(self, values: Tensor, tile: Tensor) -> None:
        values[self.rows[self.real]] = tile.transpose(1, 2)[self.real].to(values.dtype)


class _Tile(NamedTuple):
    queries: _Side
    columns: slice
    indices: tuple[Tensor, Tensor, Tensor, Tensor]  # b, h, i, j
    hidden: Tensor | None


class _Plan(NamedTuple):
    q_offsets: Tensor
    k_offsets: Tensor
    heads: int
    scale: float
    score_mod: Recording | None
    mask_mod: Recording | None

    def groups(self, features: int) -> Iterator[tuple[Tensor, _Side, _Side]]:
        """Sequences whose lengths differ by less than a factor of sqrt(2), a tile's worth each."""
        lengths = torch.stack((self.q_offsets.diff(), self.k_offsets.diff())).cpu()
        filled = (lengths > 0).all(0).nonzero().squeeze(1)
        classes = (2 * lengths[:, filled].double().log2()).ceil().long()
        keys, order = (classes[0] * 128 + classes[1]).sort(stable=True)
        for alike in filled[order].split(keys.unique_consecutive(return_counts=True)[1].tolist()):
            max_q, max_k = lengths[:, alike].amax(1).tolist()
            rows = min(max_q, _MAX_TILE_ROWS)
            cells = self.heads * max(rows * max_k, (rows + max_k) * features)
            for members in alike.to(self.q_offsets.device).split(max(1, TILE_CELLS // cells)):
                queries = _Side.of(self.q_offsets, members, max_q)
                yield members.int(), queries, _Side.of(self.k_offsets, members, max_k)

    def tiles(
        self, members: Tensor, queries: _Side, keys: _Side, captured: Sequence[Tensor]
    ) -> Iterator[_Tile]:
        """A group's blocks of rows, each with the span of columns that some row of it sees."""
        h = torch.arange(self.heads, dtype=torch.int32, device=members.device)
        step = TILE_CELLS // (self.heads * keys.rows.numel())
        step = min(max(step, _MIN_TILE_ROWS), _MAX_TILE_ROWS)
        for start in range(0, queries.rows.shape[1], step):
            block = queries.cut(slice(start, start + step))
            visible = keys.real[:, None, None]
            columns = slice(None)
            if self.mask_mod is not None:
                mask = self.mask_mod.on_tile(
                    captured[self.score_captures :],
                    None,
                    members,
                    h,
                    block.positions,
                    keys.positions,
                )
                visible = visible & (mask[:, :1] if mask.stride(1) == 0 else mask)
                seen = visible.flatten(0, 2).any(0).nonzero()
                if not len(seen):
                    continue
                columns = slice(int(seen[0]), int(seen[-1]) + 1)
                visible = visible[..., columns]
            indices = members, h, block.positions, keys.positions[:, columns]
            yield _Tile(block, columns, indices, None if visible.all() else ~visible)

    @property
    def score_captures(self) -> int:
        return 0 if self.score_mod is None else len(self.score_mod.captured)

    def modify(self, scores: Tensor, tile: _Tile, captured: Sequence[Tensor]) -> Tensor:
        if self.score_mod is None:
            return scores
        modified = self.score_mod.on_tile(captured[: self.score_captures], scores, *tile.indices)
        return modified.to(scores.dtype)


def _times(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    """(n, H, rows, inner) @ (n, Hkv, inner, size), where groups of heads share a matrix."""
    n, heads, rows, _ = per_query_head.shape
    product = _stack_groups(per_query_head, per_key_head.shape[1]) @ per_key_head
    return product.view(n, heads, rows, per_key_head.shape[3])


def _stack_groups(tile: Tensor, key_heads: int) -> Tensor:
    n, heads, rows, size = tile.shape
    return tile.reshape(n, key_heads, heads // key_heads * rows, size)


def _hide(scores: Tensor, tile: _Tile, fill: float) -> Tensor:
    return scores if tile.hidden is None else scores.masked_fill(tile.hidden, fill)


def _finite(shift: Tensor) -> Tensor:
    """What to subtract from scores before `exp`: -inf would make NaN of a row with no key."""
    return shift.masked_fill(shift == -math.inf, 0)[..., None]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _TiledFlex(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, q: Tensor, k: Tensor, v: Tensor, *captured: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = _wide(q.dtype)
        out = q.new_zeros((*q.shape[:2], v.shape[2]))
        lse = q.new_full(q.shape[:2], -math.inf, dtype=wide)
        max_scores = lse.clone()
        for members, queries, keys in plan.groups(q.shape[2]):
            k_group, v_group = keys.take(k, wide), keys.take(v, wide)
            for tile in plan.tiles(members, queries, keys, captured):
                q_tile = tile.queries.take(q, wide) * plan.scale
                scores = _times(q_tile, k_group[:, :, tile.columns].mT)
                scores = _hide(plan.modify(scores, tile, captured), tile, -math.inf)
                top = scores.amax(-1)
                weights = (scores - _finite(top)).exp_()
                total = weights.sum(-1)
                mixed = _times(weights, v_group[:, :, tile.columns])
                tile.queries.put(out, mixed / total.masked_fill(total == 0, 1)[..., None])
                tile.queries.put(lse, top + total.log())
                tile.queries.put(max_scores, top)
        ctx.plan = plan
        ctx.save_for_backward(q, k, v, lse, *captured)
        ctx.mark_non_differentiable(max_scores)
        return out, lse, max_scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):
            return None, *_gradients(ctx, grad, grad_lse)


def _gradients(ctx: Any, grad: Tensor, grad_lse: Tensor) -> list[Tensor | None]:
    plan: _Plan = ctx.plan
    q, k, v, lse, *saved = ctx.saved_tensors
    wide, key_heads = _wide(q.dtype), k.shape[1]
    captured = [t.detach().requires_grad_(need) for t, need in zip(saved, ctx.needs_input_grad[4:])]
    sums = {t: torch.zeros_like(t, dtype=_wide(t.dtype)) for t in captured if t.requires_grad}
    dq, dk, dv = q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for members, queries, keys in plan.groups(q.shape[2]):
        k_group, v_group = keys.take(k, wide), keys.take(v, wide)
        dk_group, dv_group = torch.zeros_like(k_group), torch.zeros_like(v_group)
        for tile in plan.tiles(members, queries, keys, captured):
            rows, k_tile = tile.queries, k_group[:, :, tile.columns]
            q_tile = rows.take(q, wide) * plan.scale
            scores = _times(q_tile, k_tile.mT).requires_grad_()
            with torch.enable_grad():
                modified = plan.modify(scores, tile, captured)
            # Rows that only fill the tile get an lse of +inf, and so weights of zero.
            row_lse = rows.take(lse, wide).masked_fill_(~rows.real[:, None], math.inf)
            weights = (_hide(modified, tile, -math.inf) - _finite(row_lse)).exp_()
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
                d_scores = _hide(d_scores, tile, 0.0)  # score_mod may be NaN where it is hidden
            rows.put(dq, _times(d_scores, k_tile) * plan.scale)
            dk_group[:, :, tile.columns] += _stack_groups(d_scores, key_heads).mT @ _stack_groups(
                q_tile, key_heads
            )
        keys.put(dk, dk_group)
        keys.put(dv, dv_group)
    return [dq, dk, dv, *(sums[t].to(t.dtype) if t.requires_grad else None for t in captured)]


def _window_of(
    mask: Recording, paired: Tensor, q_offsets: Tensor, k_offsets: Tensor
) -> tuple[int, int] | None:
    """How far to each side the mask sees, if that is all that it does."""
    if not mask.depends_only_on_distance():
        return None
    zero, window = torch.zeros(1, 1, dtype=torch.int32, device=paired.device), []
    for offsets, order in (q_offsets, 1), (k_offsets, -1):
        longest = int(offsets.diff()[paired].max())
        steps = torch.arange(longest, dtype=torch.int32, device=paired.device)[None]
        seen = mask.on_tile(
            mask.captured, None, zero[0], zero[0], *(steps, zero)[::order]
        ).flatten()
        count = int(seen.sum())
        if count == 0 or not seen[:count].all():
            return None
        window.append(-1 if count == longest else count - 1)
    return window[0], window[1]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    score_mod: Callable[..., Tensor] | None,
    mask_mod: Callable[..., Tensor] | None,
    scale: float,
    in_a_window: Callable[[int, int], Any] | None = None,
) -> Any:
    """The output, lse and max scores of packed (rows, heads, size) tensors.

    If the mask is a window and the scores stay, `in_a_window(left, right)` gives them instead.
    """
    paired = ((q_offsets.diff() > 0) & (k_offsets.diff() > 0)).nonzero()
    scores = mask = None
    with torch.autocast(q.device.type, enabled=False):
        if len(paired):  # else there is no position at which to try the functions
            zero = q.new_zeros((), dtype=torch.int32)
            first = paired[0, 0].int(), zero, zero.clone(), zero.clone()
            if score_mod is not None:
                score = q.new_zeros((), dtype=_wide(q.dtype))
                scores = Recording("score_mod", score_mod, (score, *first))
            if mask_mod is not None:
                mask = Recording("mask_mod", mask_mod, first)
                if mask.dtype is not torch.bool:
                    raise ValueError(f"mask_mod must give bool, got {mask.dtype}")
        if in_a_window is not None and scores is None and len(paired):
            window = (-1, -1) if mask is None else _window_of(mask, paired, q_offsets, k_offsets)
            if window is not None:
                return in_a_window(*window)
        captured = [t for mod in (scores, mask) if mod is not None for t in mod.captured]
        plan = _Plan(q_offsets, k_offsets, q.shape[1], scale, scores, mask)
        return _TiledFlex.apply(plan, q, k, v, *captured)
