"""Attention on all its scores at once, held as (H, cells): one block for each sequence."""

import math

import torch
from torch import Tensor

from njt._torch import check_size
from njt._torch_subclass import allow_unused_symbol
from njt.kernels._attention_problem import Problem
from njt.kernels._indices import lengths_of, positions_of, segment_ids
from njt.kernels.products import pair_apply, pair_product
from njt.kernels.segments import segment_reduce


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def total_of(offsets: Tensor) -> int:
    """The last offset as a size, which a compiler treats as unknown."""
    total = offsets[-1].item()
    if isinstance(total, torch.SymInt):
        allow_unused_symbol(total)
    check_size(total >= 0, lambda: "attention: lengths must not be negative")
    return total  # type: ignore[return-value]


def attend(
    problem: Problem, pair_bias: Tensor | None, cells: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and max_scores, all in the accumulator's dtype."""
    q, k, v, q_offsets, k_offsets = problem[:5]
    rows, heads, _ = q.shape
    key_bias, k_lengths = problem.key_bias, problem.key_lengths()
    if problem.k_lengths is not None:
        k_offsets = offsets_of(k_lengths)
        owners = segment_ids(k_offsets, total_of(k_offsets))
        kept = problem.k_offsets.index_select(0, owners) + positions_of(k_offsets, owners)
        k, v = k.index_select(0, kept), v.index_select(0, kept)
        key_bias = None if key_bias is None else key_bias.index_select(0, kept)
    q, k, v = (x.to(problem.accumulator) for x in (q, k, v))
    if heads != k.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))

    sequence_of_row = segment_ids(q_offsets, rows)
    row_offsets = offsets_of(k_lengths.index_select(0, sequence_of_row))
    if cells is None:
        cells = total_of(row_offsets) if pair_bias is None else pair_bias.shape[1]
    row = segment_ids(row_offsets, cells)
    sequence, column = sequence_of_row.index_select(0, row), positions_of(row_offsets, row)
    distance = column - row + q_offsets.index_select(0, sequence)
    if problem.bottom_right:
        distance = distance - (k_lengths - lengths_of(q_offsets)).index_select(0, sequence)

    # From here to the weights, scores are (cells, H), as the segment ops want them.
    slopes = problem.alibi_slopes
    if slopes is not None and slopes.ndim == 2:
        slopes = slopes.index_select(0, sequence)
    if key_bias is not None:
        key_bias = key_bias.index_select(0, k_offsets.index_select(0, sequence) + column)
    products = pair_product(q, k, q_offsets, k_offsets, cells).T
    scores = problem.modify(products, distance[:, None], slopes, key_bias)
    if pair_bias is not None:
        scores = scores + pair_bias.T.to(scores.dtype)
    if problem.left >= 0 or problem.right >= 0:
        scores = scores.masked_fill(~problem.in_window(distance)[:, None], -math.inf)

    highest = segment_reduce(scores.detach(), row_offsets, "amax")
    blind = highest == -math.inf
    weights = (scores - highest.masked_fill(blind, 0).index_select(0, row)).exp()
    total = segment_reduce(weights, row_offsets, "sum").masked_fill(blind, 1)
    weights = weights / total.index_select(0, row)
    if problem.dropout_p:
        every_head = torch.arange(heads, device=q.device)
        weights = weights * problem.dropout_factors(row[:, None], every_head, column[:, None])
    out = pair_apply(weights.T, v, q_offsets, k_offsets, rows)
    return out, torch.where(highest == math.inf, highest, highest + total.log()), highest
