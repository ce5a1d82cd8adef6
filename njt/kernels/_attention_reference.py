"""Attention in plain PyTorch, on any device, a bounded tile of scores at a time.

Sequences of similar length are padded into a batch, which at most doubles each of them.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from njt.kernels._attention_padded import Keys, Rows, Tile
from njt.kernels._attention_problem import Problem
from njt.kernels._indices import length_classes, lengths_of, put_padded

_TILE_ELEMENTS = 1 << 20
_MOST_TILE_ROWS = 256


def forward(problem: Problem, out: Tensor, lse: Tensor | None, max_scores: Tensor | None) -> None:
    """Fills the last three arguments."""
    out.zero_()
    targets = [out, *(x if x is None else x.fill_(-math.inf)[..., None] for x in (lse, max_scores))]
    for _, tiles in _batches(problem):
        for tile, _ in tiles:
            for target, padded in zip(targets, tile.forward()):
                _put(target, tile.rows, padded)


def backward(
    problem: Problem,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_bias: Tensor | None,
) -> None:
    """Fills the last four arguments. `grad_bias` has a column for each head."""
    targets = [grad_k, grad_v] if grad_bias is None else [grad_k, grad_v, grad_bias[..., None]]
    for grad in (grad_q, *targets):
        grad.zero_()
    for keys, tiles in _batches(problem):
        totals = [keys.rows.take(problem, target) for target in targets]
        for tile, span in tiles:
            for_q, *for_keys = tile.backward(grad_out, grad_lse, out, lse)
            _put(grad_q, tile.rows, for_q)
            for total, share in zip(totals, for_keys):
                total[..., span, :] += share
        for target, total in zip(targets, totals):
            _put(target, keys.rows, total)


def _put(target: Tensor | None, rows: Rows, padded: Tensor) -> None:
    if target is not None:
        by_row = padded.flatten(1, 2).transpose(1, 2)
        put_padded(target, rows.packed, rows.real, by_row.to(target.dtype))


def _batches(problem: Problem) -> Iterator[tuple[Keys, Iterator[tuple[Tile, slice]]]]:
    lengths = torch.stack([lengths_of(problem.q_offsets), problem.key_lengths()])
    _, heads, size = problem.q.shape
    if heads == 0:
        return
    for members, (height, width) in length_classes(*lengths):
        depth = max(min(height, _MOST_TILE_ROWS), size, problem.v.shape[2])
        for some in members.split(max(1, _TILE_ELEMENTS // (heads * max(height, width) * depth))):
            keys = Keys.of(problem, Rows.of(problem.k_offsets[some], lengths[1, some], 0, width))
            yield keys, _tiles(problem, some, lengths[:, some], height, keys)


def _tiles(
    problem: Problem, members: Tensor, lengths: Tensor, height: int, keys: Keys
) -> Iterator[tuple[Tile, slice]]:
    """A few queries at a time, each with the span of keys that their windows cover."""
    count, width = keys.rows.real.shape
    step = max(1, min(_MOST_TILE_ROWS, _TILE_ELEMENTS // (count * problem.q.shape[1] * width)))
    starts, excess = problem.q_offsets[members], lengths[1] - lengths[0]
    least, most = torch.stack(excess.aminmax()).tolist() if problem.bottom_right else (0, 0)
    for first in range(0, height, step):
        stop = min(first + step, height)
        begin = 0 if problem.left < 0 else max(0, first + least - problem.left)
        end = width if problem.right < 0 else min(width, stop + most + problem.right)
        if begin < end:
            rows, span = Rows.of(starts, lengths[0], first, stop), slice(begin, end)
            yield Tile(problem, members, excess, rows, keys.part(span)), span
