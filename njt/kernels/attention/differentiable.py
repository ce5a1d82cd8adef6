"""Attention on all its scores at once, held as (H, cells): one block for each sequence."""

import math

import torch
from torch import Tensor

from njt.kernels.attention.inputs import Inputs, draw_seed
from njt.kernels.attention.ops import Results
from njt.kernels.attention.options import Options
from njt.kernels.attention.sinks import absorb
from njt.kernels.common.indices import lengths_of, offsets_of, positions_of, segment_ids
from njt.kernels.common.sizes import read_size, require
from njt.kernels.products.ops import pair_apply, pair_product
from njt.kernels.segments.ops import segment_reduce


def differentiable_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    options: Options,
    *,
    k_lengths: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_bias: Tensor | None = None,
    pair_bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Results:
    """`attention` from ops that can be differentiated any number of times, slopes included.

    It holds every score, so memory follows the sum of Lq * Lk over the sequences. Without
    `k_lengths`, `k_offsets` must run from 0 to Tk.

    Args:
        pair_bias: (H or 1, cells), added last: each sequence's (Lq, Lk) block in row-major order.
    """
    seed = draw_seed(options.dropout_p, q)
    inputs = Inputs(q, k, v, q_offsets, k_offsets, k_lengths, alibi_slopes, key_bias, seed, options)
    inputs._replace(sinks=sinks).check()
    if pair_bias is not None:
        heads, shape = q.shape[1], pair_bias.shape
        require(
            pair_bias.is_floating_point() and len(shape) == 2 and shape[0] in (1, heads),
            lambda: f"attention: pair_bias must be floating, of shape ({heads} or 1, cells)",
        )
    out, lse, max_scores = _attend(inputs, pair_bias)
    if sinks is not None:
        out, lse = absorb(out, lse, sinks)
    out = out.to(q.dtype).contiguous()
    return out, lse if options.want_lse else None, max_scores if options.want_max_scores else None


def _attend(inputs: Inputs, pair_bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and max_scores, all in the accumulator's dtype."""
    q, k, v, q_offsets, k_offsets = inputs[:5]
    rows, heads, _ = q.shape
    key_bias, k_lengths = inputs.key_bias, inputs.key_lengths()
    if inputs.k_lengths is not None:
        k_offsets = offsets_of(k_lengths)
        owners = segment_ids(k_offsets, read_size(k_offsets[-1]))
        kept = inputs.k_offsets.index_select(0, owners) + positions_of(k_offsets, owners)
        k, v = k.index_select(0, kept), v.index_select(0, kept)
        key_bias = None if key_bias is None else key_bias.index_select(0, kept)
    q, k, v = (x.to(inputs.accumulator) for x in (q, k, v))
    if heads != k.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))

    sequence_of_row = segment_ids(q_offsets, rows)
    row_offsets = offsets_of(k_lengths.index_select(0, sequence_of_row))
    cells = read_size(row_offsets[-1]) if pair_bias is None else pair_bias.shape[1]
    row = segment_ids(row_offsets, cells)
    sequence, column = sequence_of_row.index_select(0, row), positions_of(row_offsets, row)
    distance = column - row + q_offsets.index_select(0, sequence)
    if inputs.options.bottom_right:
        distance = distance - (k_lengths - lengths_of(q_offsets)).index_select(0, sequence)

    # From here to the weights, scores are (cells, H), as the segment ops want them.
    slopes = inputs.alibi_slopes
    if slopes is not None and slopes.ndim == 2:
        slopes = slopes.index_select(0, sequence)
    if key_bias is not None:
        key_bias = key_bias.index_select(0, k_offsets.index_select(0, sequence) + column)
    products = pair_product(q, k, q_offsets, k_offsets, cells).T
    scores = inputs.modify(products, distance[:, None], slopes, key_bias)
    if pair_bias is not None:
        scores = scores + pair_bias.T.to(scores.dtype)
    if inputs.options.left >= 0 or inputs.options.right >= 0:
        scores = scores.masked_fill(~inputs.in_window(distance)[:, None], -math.inf)

    highest = segment_reduce(scores.detach(), row_offsets, "amax")
    blind = highest == -math.inf
    weights = (scores - highest.masked_fill(blind, 0).index_select(0, row)).exp()
    total = segment_reduce(weights, row_offsets, "sum").masked_fill(blind, 1)
    weights = weights / total.index_select(0, row)
    if inputs.options.dropout_p:
        every_head = torch.arange(heads, device=q.device)
        weights = weights * inputs.dropout_factors(row[:, None], every_head, column[:, None])
    out = pair_apply(weights.T, v, q_offsets, k_offsets, rows)
    return out, torch.where(highest == math.inf, highest, highest + total.log()), highest
