"""Attention on all its scores at once, held as (H, cells): one block for each sequence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.attention.inputs import Inputs, draw_seed
from njt.kernels.attention.ops import Results
from njt.kernels.attention.options import Options
from njt.kernels.attention.sinks import absorb
from njt.kernels.common.batch_cache import MOST_KEPT, once_for_batch
from njt.kernels.common.host_lengths import read_lengths
from njt.kernels.common.indices import lengths_of, offsets_of, positions_of, segment_ids
from njt.kernels.common.sizes import read_size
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
    inputs = inputs._replace(sinks=sinks, pair_bias=pair_bias)
    inputs.check()
    out, lse, max_scores = attend_to_all_scores(inputs)
    if sinks is not None:
        out, lse = absorb(out, lse, sinks)
    out = out.to(q.dtype).contiguous()
    return out, lse if options.want_lse else None, max_scores if options.want_max_scores else None


class _Cells(NamedTuple):
    """How the scores divide among the queries, and then the place of each score."""

    row_offsets: Tensor
    row: Tensor
    sequence: Tensor
    column: Tensor
    distance: Tensor


def _cells(inputs: Inputs, k_offsets: Tensor, count: int | None) -> _Cells:
    """`k_offsets` leave no gaps. `count` is the number of scores, if the caller knows it."""
    q_offsets, bottom_right = inputs.q_offsets, inputs.options.bottom_right
    is_symbolic = torch.compiler.is_compiling() or is_traced(q_offsets)

    def plan() -> _Cells:
        k_lengths, sequence_of_row = inputs.key_lengths(), segment_ids(q_offsets, inputs.q.shape[0])
        row_offsets, total = offsets_of(k_lengths.index_select(0, sequence_of_row)), count
        if total is None and is_symbolic:
            total = read_size(row_offsets[-1])
        elif total is None:
            total = int(read_lengths(q_offsets) @ read_lengths(k_offsets))
        row = segment_ids(row_offsets, total)
        sequence, column = sequence_of_row.index_select(0, row), positions_of(row_offsets, row)
        distance = column - row + q_offsets.index_select(0, sequence)
        if bottom_right:
            distance = distance - (k_lengths - lengths_of(q_offsets)).index_select(0, sequence)
        return _Cells(row_offsets, row, sequence, column, distance)

    if is_symbolic or q_offsets.is_meta:
        return plan()
    key = "math", bottom_right, count
    return once_for_batch([q_offsets, k_offsets], key, plan, lambda c: 4 * len(c.row) <= MOST_KEPT)


def attend_to_all_scores(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and max_scores, all in the accumulator's dtype, without sinks."""
    q, k, v, q_offsets, k_offsets = inputs[:5]
    rows, heads, _ = q.shape
    key_bias, pair_bias = inputs.key_bias, inputs.pair_bias
    if inputs.k_lengths is not None:
        k_offsets = offsets_of(inputs.key_lengths())
        owners = segment_ids(k_offsets, read_size(k_offsets[-1]))
        kept = inputs.k_offsets.index_select(0, owners) + positions_of(k_offsets, owners)
        k, v = k.index_select(0, kept), v.index_select(0, kept)
        key_bias = None if key_bias is None else key_bias.index_select(0, kept)
    q, k, v = (x.to(inputs.accumulator) for x in (q, k, v))
    if heads != k.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))

    count = None if pair_bias is None else pair_bias.shape[1]
    row_offsets, row, sequence, column, distance = _cells(inputs, k_offsets, count)
    cells = row.shape[0]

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
