"""From `q . k` to attention weights: scale, soft cap, ALiBi, key bias, mask and dropout.

Plain scores stay unscaled and are exponentiated in base 2, so that scaling one and subtracting its
row's peak is a single FMA. Modified scores use natural units and subtract first, since a bias such
as -1e9 or the lowest float would not survive the change of base.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))


class Matrix(NamedTuple):
    """A float32 tensor with a column for each query head."""

    base: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor


class Dropout(NamedTuple):
    seed: tl.tensor
    threshold: tl.tensor  # A weight is kept if its 32-bit hash is at least this.
    rescale: tl.tensor


class Scoring(NamedTuple):
    """Whatever is None is compiled out."""

    scale: tl.tensor
    softcap: tl.tensor | None
    slopes: Matrix | None
    bias: Matrix | None
    dropout: Dropout | None


@triton.constexpr_function
def units_per_nat(modified: bool) -> float:
    return 1.0 if modified else LOG2_E.value


@triton.jit
def exponent(scores, scoring, SPEC: tl.constexpr):
    """What `score` gave, in the units that `power` takes."""
    if not SPEC.modified:
        scores = scores * (scoring.scale * LOG2_E)
    return scores


@triton.jit
def power(exponents, SPEC: tl.constexpr):
    if SPEC.modified:
        exponents = exponents * LOG2_E
    return tl.exp2(exponents)


@triton.jit
def score(products, tile, column, head, scoring, SPEC: tl.constexpr):
    """One step's scores, -inf where hidden, and the derivative of the soft cap."""
    columns = column + tl.arange(0, SPEC.columns)
    scores = products
    cap_slope = 1.0
    if scoring.softcap is not None:
        # tanh, from the exponential: the interpreter has no other, and tanh.approx keeps 11 bits.
        growth = tl.exp2(products * (2 * LOG2_E * scoring.scale / scoring.softcap))
        ratio = 1 - 2 / (1 + growth)
        scores = ratio * scoring.softcap
        cap_slope = 1 - ratio * ratio
    elif SPEC.modified:
        scores = products * scoring.scale

    if scoring.slopes is not None:
        slopes = tl.load(_element(scoring.slopes, tile.sequence + tl.zeros_like(tile.rows), head))
        distance = (columns[None, :] - tile.diagonal[:, None]).to(tl.float32)
        scores -= slopes[:, None] * tl.abs(distance)

    if scoring.bias is not None:
        if SPEC.rows_are_keys:
            scores += tl.load(_element(scoring.bias, tile.rows, head), tile.live, 0.0)[:, None]
        else:
            read = columns >= tile.start
            scores += tl.load(_element(scoring.bias, columns, head), read, 0.0)[None, :]

    if (column < tile.inner_start) | (column + SPEC.columns > tile.inner_stop):
        # Unsigned, one comparison checks both bounds.
        past_low = (columns[None, :] - tile.low[:, None]).to(tl.uint32)
        visible = past_low < (tile.high - tile.low).to(tl.uint32)[:, None]
        scores = tl.where(visible, scores, -INF)
    return scores, cap_slope


@triton.jit
def survivors(tile, column, head, dropout, SPEC: tl.constexpr):
    """Which of one step's weights dropout keeps: the hash of `Inputs.dropout_factors`."""
    columns = column + tl.arange(0, SPEC.columns)
    if SPEC.rows_are_keys:
        counter = (columns.to(tl.int64) * tile.heads + head)[None, :]
        position = (tile.rows - tile.row_origin)[:, None]
    else:
        counter = (tile.rows.to(tl.int64) * tile.heads + head)[:, None]
        position = columns[None, :] - tile.column_origin[:, None]
    seed = tl.load(dropout.seed)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    query_key = _mix(_mix(counter.to(tl.uint32) ^ low) ^ (counter >> 32).to(tl.uint32) ^ high)
    bits = _mix(query_key ^ _mix(position.to(tl.uint32) ^ high))
    return bits >= tl.cast(dropout.threshold, tl.uint32)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    return (bits ^ (bits >> 15)) * 0x735A2D97


@triton.jit
def _element(matrix, row, head):
    offset = row.to(tl.int64) * matrix.row_stride + head.to(tl.int64) * matrix.head_stride
    return matrix.base + offset
