"""The forward kernel: a running softmax over the keys that a tile of queries sees.

When queries are too few to fill the GPU, the grid's second dim splits their keys into parts. Each
part writes its own results, one whole batch after another, and `merge_kernel` joins them.
"""

import triton
import triton.language as tl

from njt.kernels.attention.triton.memory import Strided, load_columns, load_rows, padded, store_rows
from njt.kernels.attention.triton.scores import (
    INF,
    exponent,
    power,
    score,
    survivors,
    units_per_nat,
)
from njt.kernels.attention.triton.tiles import Geometry, Side, column_steps, run_tile

# New values of these must not compile a new kernel.
SIZES = ("q_size", "k_size", "sequences", "heads", "left", "right", "bottom_right")


@triton.jit(do_not_specialize=SIZES)
def forward_kernel(
    q, k, v, out, lse, max_scores, sinks,
    q_offsets, k_offsets, k_lengths, q_size, k_size, sequences, heads, left, right, bottom_right,
    scoring, SPEC: tl.constexpr,
):  # fmt: skip
    queries, keys = Side(q_offsets, None, q_size), Side(k_offsets, k_lengths, k_size)
    geometry = Geometry(queries, keys, sequences, heads, left, right, bottom_right)
    run_tile(_attend, (q, k, v, out, lse, max_scores, sinks, q_size, scoring), geometry, SPEC)


@triton.jit
def _attend(tile, q, k, v, out, lse, max_scores, sinks, q_size, scoring, SPEC: tl.constexpr):
    key_head = tile.first_head // SPEC.group
    queries = load_rows(q, tile, SPEC.size, SPEC)
    peak = tl.full([SPEC.rows], -INF, tl.float32)
    total = tl.full([SPEC.rows], 0.0, tl.float32)
    mixed = tl.full([SPEC.rows, padded(SPEC.value_size)], 0.0, tl.float32)

    first_column, steps = column_steps(tile, SPEC)
    part = tl.program_id(1) if SPEC.split else 0
    if SPEC.split:
        each = tl.cdiv(steps, tl.num_programs(1))
        first_column += part * each * SPEC.columns
        steps = tl.minimum(each, steps - part * each)
    for step in range(steps):
        column = first_column + step * SPEC.columns
        keys = load_columns(k, tile, column, key_head, SPEC.size, SPEC)
        products = tl.dot(queries, keys.T, input_precision=SPEC.precision)
        scores, _ = score(products, tile, column, tile.head, scoring, SPEC)

        new_peak = tl.maximum(peak, exponent(tl.max(scores, 1), scoring, SPEC))
        level = tl.where(new_peak == -INF, 0.0, new_peak)  # Avoids -inf - -inf.
        weights = power(exponent(scores, scoring, SPEC) - level[:, None], SPEC)
        decay = power(peak - level, SPEC)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

        if scoring.dropout is not None:
            kept = survivors(tile, column, tile.head, scoring.dropout, SPEC)
            weights = tl.where(kept, weights, 0.0)
        values = load_columns(v, tile, column, key_head, SPEC.value_size, SPEC)
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision=SPEC.precision)

    peak *= 1 / units_per_nat(SPEC.modified)
    blind = total == 0
    places = (tile.rows + part * q_size).to(tl.int64) * tile.heads + tile.head
    if max_scores is not None:
        # `tl.max` skips NaN, but the total does not.
        highest = tl.where((total != total) & (peak != INF), total, peak)
        tl.store(max_scores + places, highest, tile.owned)

    share = 1.0
    if sinks is not None:
        # A sink is one more score, whose value is zero.
        sink = tl.where(part == 0, tl.load(sinks + tile.head), -INF)
        level = tl.maximum(peak, sink)
        level = tl.where(level == -INF, 0.0, level)
        share = tl.exp(peak - level)
        total = total * share + tl.exp(sink - level)
        peak = level
    if lse is not None:
        tl.store(lse + places, peak + tl.log(total), tile.owned)
    if scoring.dropout is not None:
        share *= scoring.dropout.rescale
    result = tl.where(blind[:, None], 0.0, mixed * (share / total)[:, None])
    if SPEC.split:
        base = out.base + part * q_size * out.token_stride
        out = Strided(base, out.token_stride, out.head_stride)
    store_rows(out, tile, result, SPEC.value_size, SPEC)
    return tl.sum(tl.sum(mixed, 1))


@triton.jit(do_not_specialize=("heads", "parts"))
def merge_kernel(
    part_out, part_lse, part_max_scores, out, lse, max_scores, heads, parts,
    MOST_PARTS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Joins the parts of one head of one query, weighting each by its share of the softmax."""
    place = tl.program_id(0).to(tl.int64)
    places = place + tl.arange(0, MOST_PARTS).to(tl.int64) * tl.num_programs(0)
    present = tl.arange(0, MOST_PARTS) < parts
    levels = tl.load(part_lse + places, present, other=-INF)
    peak = tl.max(levels)
    shares = tl.exp(levels - tl.where(peak == -INF, 0.0, peak))
    total = tl.sum(shares)

    features = tl.arange(0, padded(SIZE))
    wanted = present[:, None] & (features < SIZE)
    results = tl.load(part_out + places[:, None] * SIZE + features, wanted, other=0.0)
    result = tl.sum(results * shares[:, None], 0) / tl.where(total == 0, 1.0, total)
    start = out.base + place // heads * out.token_stride + place % heads * out.head_stride
    tl.store(start + features, result, features < SIZE)
    if lse is not None:
        tl.store(lse + place, peak + tl.log(total))
    if max_scores is not None:
        highest = tl.load(part_max_scores + places, present, other=-INF)
        nan_or_zero = tl.sum(tl.where(highest != highest, highest, 0.0))  # `tl.max` skips NaN.
        tl.store(max_scores + place, tl.max(highest) + nan_or_zero)
