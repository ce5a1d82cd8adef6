"""The backward kernels. Each gradient has one writer, so no atomics are needed and runs agree.

The price is that both kernels compute the weights again. The one for the queries runs first, and
leaves a (heads, queries, 4) `summary` for the other. It holds each query's level, which is `lse`
ready to subtract, and its delta, the part of a score's gradient that the whole row shares.
"""

import triton
import triton.language as tl

from njt.kernels.attention.triton.forward import SIZES
from njt.kernels.attention.triton.memory import load_columns, load_rows, padded, store_rows
from njt.kernels.attention.triton.scores import (
    INF,
    exponent,
    power,
    score,
    survivors,
    units_per_nat,
)
from njt.kernels.attention.triton.tiles import Geometry, Side, column_steps, run_tile


@triton.jit(do_not_specialize=SIZES)
def query_gradient_kernel(
    q, k, v, out, grad_out, grad_q, lse, grad_lse, summary,
    q_offsets, k_offsets, k_lengths, q_size, k_size, sequences, heads, left, right, bottom_right,
    scoring, SPEC: tl.constexpr,
):  # fmt: skip
    queries, keys = Side(q_offsets, None, q_size), Side(k_offsets, k_lengths, k_size)
    geometry = Geometry(queries, keys, sequences, heads, left, right, bottom_right)
    arguments = q, k, v, out, grad_out, grad_q, lse, grad_lse, summary, q_size, scoring
    run_tile(_query_gradient, arguments, geometry, SPEC)


@triton.jit(do_not_specialize=SIZES)
def key_gradient_kernel(
    q, k, v, grad_out, grad_k, grad_v, grad_bias, summary,
    q_offsets, k_offsets, k_lengths, q_size, k_size, sequences, heads, left, right, bottom_right,
    scoring, SPEC: tl.constexpr,
):  # fmt: skip
    queries, keys = Side(q_offsets, None, q_size), Side(k_offsets, k_lengths, k_size)
    # Seen from a key, the window is mirrored.
    geometry = Geometry(keys, queries, sequences, heads, right, left, bottom_right)
    arguments = q, k, v, grad_out, grad_k, grad_v, grad_bias, summary, q_size, scoring
    run_tile(_key_gradient, arguments, geometry, SPEC)


@triton.jit
def _query_gradient(
    tile, q, k, v, out, grad_out, grad_q, lse, grad_lse, summary, q_size,
    scoring, SPEC: tl.constexpr,
):  # fmt: skip
    key_head = tile.first_head // SPEC.group
    queries = load_rows(q, tile, SPEC.size, SPEC)
    upstream = load_rows(grad_out, tile, SPEC.value_size, SPEC)
    results = load_rows(out, tile, SPEC.value_size, SPEC)

    places = tile.rows.to(tl.int64) * tile.heads + tile.head
    level = tl.load(lse + places, tile.live, other=-INF)
    level = tl.where(level == -INF, INF, level * units_per_nat(SPEC.modified))  # No key, no weight.
    delta = tl.sum(upstream.to(tl.float32) * results.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + places, tile.live, other=0.0)
    pairs = summary + (tile.head.to(tl.int64) * q_size + tile.rows) * 4
    tl.store(pairs[:, None] + tl.arange(0, 2), tl.join(level, delta), tile.owned[:, None])

    for_queries = tl.full([SPEC.rows, padded(SPEC.size)], 0.0, tl.float32)
    first_column, steps = column_steps(tile, SPEC)
    for step in range(steps):
        column = first_column + step * SPEC.columns
        keys = load_columns(k, tile, column, key_head, SPEC.size, SPEC)
        values = load_columns(v, tile, column, key_head, SPEC.value_size, SPEC)
        products = tl.dot(queries, keys.T, input_precision=SPEC.precision)
        for_weights = tl.dot(upstream, values.T, input_precision=SPEC.precision)
        scores, cap_slope = score(products, tile, column, tile.head, scoring, SPEC)
        weights = power(exponent(scores, scoring, SPEC) - level[:, None], SPEC)
        if scoring.dropout is not None:
            kept = survivors(tile, column, tile.head, scoring.dropout, SPEC)
            for_weights = tl.where(kept, for_weights * scoring.dropout.rescale, 0.0)
        for_products = (weights * (for_weights - delta[:, None]) * cap_slope).to(keys.dtype)
        for_queries = tl.dot(for_products, keys, for_queries, input_precision=SPEC.precision)

    store_rows(grad_q, tile, for_queries * scoring.scale, SPEC.size, SPEC)
    return tl.sum(tl.sum(for_queries, 1))


@triton.jit
def _key_gradient(
    tile, q, k, v, grad_out, grad_k, grad_v, grad_bias, summary, q_size,
    scoring, SPEC: tl.constexpr,
):  # fmt: skip
    keys = load_rows(k, tile, SPEC.size, SPEC)
    values = load_rows(v, tile, SPEC.value_size, SPEC)
    for_keys = tl.full([SPEC.rows, padded(SPEC.size)], 0.0, tl.float32)
    for_values = tl.full([SPEC.rows, padded(SPEC.value_size)], 0.0, tl.float32)
    members = tl.arange(0, triton.next_power_of_2(SPEC.group))[None, :]
    for_bias = tl.full([SPEC.rows, members.shape[1]], 0.0, tl.float32)

    # One loop over the steps and the group's query heads, so that the pipeline fills only once.
    first_column, steps = column_steps(tile, SPEC)
    for turn in range(steps * SPEC.group):
        column = first_column + turn // SPEC.group * SPEC.columns
        member = turn % SPEC.group
        head = tile.head * SPEC.group + member
        queries = load_columns(q, tile, column, head, SPEC.size, SPEC)
        upstream = load_columns(grad_out, tile, column, head, SPEC.value_size, SPEC)
        products = tl.dot(keys, queries.T, input_precision=SPEC.precision)
        scores, cap_slope = score(products, tile, column, head, scoring, SPEC)
        level, delta = _load_summary(summary, q_size, tile, column, head, SPEC)
        weights = power(exponent(scores, scoring, SPEC) - level[None, :], SPEC)
        used = weights
        if scoring.dropout is not None:
            kept = survivors(tile, column, head, scoring.dropout, SPEC)
            used = tl.where(kept, weights * scoring.dropout.rescale, 0.0)
        used = used.to(upstream.dtype)
        for_values = tl.dot(used, upstream, for_values, input_precision=SPEC.precision)

        # Done any earlier, this product would hold more registers.
        for_weights = tl.dot(values, upstream.T, input_precision=SPEC.precision)
        if scoring.dropout is not None:
            for_weights = tl.where(kept, for_weights * scoring.dropout.rescale, 0.0)
        for_scores = weights * (for_weights - delta[None, :])
        if grad_bias is not None:
            for_bias += tl.where(members == member, tl.sum(for_scores, 1)[:, None], 0.0)
        for_products = (for_scores * cap_slope).to(queries.dtype)
        for_keys = tl.dot(for_products, queries, for_keys, input_precision=SPEC.precision)

    store_rows(grad_k, tile, for_keys * scoring.scale, SPEC.size, SPEC)
    store_rows(grad_v, tile, for_values, SPEC.value_size, SPEC)
    if grad_bias is not None:
        places = tile.rows.to(tl.int64)[:, None] * tile.heads + tile.head * SPEC.group + members
        wanted = tile.owned[:, None] & (members < SPEC.group)
        tl.store(grad_bias + places, tl.where(tile.live[:, None], for_bias, 0.0), wanted)
    return tl.sum(tl.sum(for_keys, 1) + tl.sum(for_values, 1))


@triton.jit
def _load_summary(summary, q_size, tile, column, head, SPEC: tl.constexpr):
    # Two of the four floats are padding. If a load has fewer elements than there are threads,
    # Triton makes every thread fetch all that it needs, which takes 32 copies in place of one.
    columns = column + tl.arange(0, SPEC.columns)
    records = summary + (head.to(tl.int64) * q_size + columns) * 4
    block = tl.load(records[:, None] + tl.arange(0, 4), (columns >= tile.start)[:, None], other=0.0)
    pairs, _ = tl.split(block.reshape(SPEC.columns, 2, 2).permute(0, 2, 1))
    return tl.split(pairs)
