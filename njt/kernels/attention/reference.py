"""Attention in plain PyTorch, on any device, a bounded tile of scores at a time.

Sequences of similar length are padded into a batch, which at most doubles each of them.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from njt.kernels.attention.blocks import blocks_of
from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.tile import Keys, Rows, ScoreTile
from njt.kernels.common.host_lengths import read_lengths
from njt.kernels.common.indices import lengths_of
from njt.kernels.common.length_classes import length_classes, put_padded
from njt.kernels.common.streams import upload

_TILE_ELEMENTS = 1 << 20
_DEVICE_TILE_ELEMENTS = 1 << 25  # there a launch costs more than a miss in the cache
_MOST_TILE_ROWS = 256


def forward(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and max_scores. A statistic that is not wanted has no rows."""
    q, options = inputs.q, inputs.options
    rows, heads, _ = q.shape
    out = q.new_zeros((rows, heads, inputs.v.shape[2]))
    lse, max_scores = (
        q.new_full((rows if wanted else 0, heads), -math.inf, dtype=inputs.accumulator)
        for wanted in (options.want_lse, options.want_max_scores)
    )
    targets = [out, *(x[..., None] if x.shape[0] else None for x in (lse, max_scores))]
    for _, tiles in _batches(inputs):
        for tile, _ in tiles:
            for target, padded in zip(targets, tile.forward()):
                _put(target, tile.rows, padded)
    return out, lse, max_scores


def backward(inputs: Inputs, incoming: Incoming, want_bias_grad: bool) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and that of `key_bias` with a column for each head."""
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape) for x in (inputs.q, inputs.k, inputs.v))
    bias_shape = grad_k.shape[0] if want_bias_grad else 0, grad_q.shape[1]
    grad_bias = grad_q.new_zeros(bias_shape, dtype=inputs.accumulator)
    targets = [grad_k, grad_v, grad_bias[..., None]] if want_bias_grad else [grad_k, grad_v]
    for keys, tiles in _batches(inputs):
        totals = [keys.rows.take(inputs, target) for target in targets]
        for tile, span in tiles:
            for_q, for_k, for_v, for_scores = tile.backward(*incoming)
            _put(grad_q, tile.rows, for_q)
            for total, share in zip(totals, (for_k, for_v, for_scores.sum(-2)[..., None])):
                total[..., span, :] += share
        for target, total in zip(targets, totals):
            _put(target, keys.rows, total)
    return grad_q, grad_k, grad_v, grad_bias


def _put(target: Tensor | None, rows: Rows, padded: Tensor) -> None:
    if target is not None:
        by_row = padded.flatten(1, 2).transpose(1, 2)
        put_padded(target, rows.packed, rows.real, by_row.to(target.dtype))


def _batches(inputs: Inputs) -> Iterator[tuple[Keys, Iterator[tuple[ScoreTile, slice]]]]:
    lengths = torch.stack([lengths_of(inputs.q_offsets), inputs.key_lengths()])
    _, heads, size = inputs.q.shape
    if heads == 0:
        return
    on_host = read_lengths(inputs.q_offsets), read_lengths(inputs.k_offsets, inputs.k_lengths)
    for members, (height, width) in length_classes(*on_host):
        depth = max(min(height, _MOST_TILE_ROWS), size, inputs.v.shape[2])
        most = max(1, _tile_elements(inputs) // (heads * max(height, width) * depth))
        for some in members.split(most):
            excess, some = on_host[1][some] - on_host[0][some], upload(some, lengths.device)
            keys = Keys.of(inputs, Rows.of(inputs.k_offsets[some], lengths[1, some], 0, width))
            yield keys, _tiles(inputs, some, lengths[:, some], excess, height, keys)


def _tile_elements(inputs: Inputs) -> int:
    return _TILE_ELEMENTS if inputs.q.is_cpu else _DEVICE_TILE_ELEMENTS


def _tiles(
    inputs: Inputs, members: Tensor, lengths: Tensor, host_excess: Tensor, height: int, keys: Keys
) -> Iterator[tuple[ScoreTile, slice]]:
    """The tiles of one batch, each with its span of the keys."""
    count, width = keys.rows.real.shape
    step = max(
        1, min(_MOST_TILE_ROWS, _tile_elements(inputs) // (count * inputs.q.shape[1] * width))
    )
    starts, excess = inputs.q_offsets[members], lengths[1] - lengths[0]
    for block in blocks_of(members, host_excess, height, width, step, inputs.options):
        rows = Rows.of(starts, lengths[0], block.rows.start, block.rows.stop)
        span = slice(block.columns.start, block.columns.stop)
        yield ScoreTile(inputs, members, excess, rows, keys.part(span)), span
