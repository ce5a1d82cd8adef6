"""The running sum, prod and logsumexp, and the linear recurrence, in either direction.

A whole sequence is scanned in one pass. A long one takes three launches: the total of each piece,
a scan of those totals, and each piece again from the total of the pieces before it. All three run
`_scan_rows`. It never puts in a neutral element, so infinities meet only the sequence's own data.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt.kernels.common.native_calls import as_rows
from njt.kernels.common.triton import tiles
from njt.kernels.common.triton.spans import (
    accumulator_of,
    announce,
    batch_kernel,
    cdiv,
    extent,
    locate,
    place,
    plan,
    widen,
)
from njt.kernels.define import TensorSpec


@triton.jit
def _log_add_exp(left, right):
    gap = tl.where(left == right, 0, -tl.abs(left - right))  # Equal infinities have no difference.
    return tl.maximum(left, right) + tl.log(1 + tl.exp(gap))


@triton.jit
def _compose(left_term, left_factor, right_term, right_factor):
    return left_term * right_factor + right_term, left_factor * right_factor


@triton.jit
def _last_row(tile):
    is_last = tl.arange(0, tile.shape[1])[None, :, None] == tile.shape[1] - 1
    return tl.sum(tl.where(is_last, tile, 0), 1, keep_dims=True)


@triton.jit
def _scan_rows(
    x, factors, out, x_stride, factor_stride, first, rows, cols, width, carry, skip,
    OP: tl.constexpr, DIRECTION: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Scans `rows` rows from row `first` on, after `skip` rows whose total is `carry`.

    Gives the new total and the product of the factors, if the rows fill their last tile.
    """
    gain = tl.zeros_like(carry) + 1
    for step in range(0, tl.max(rows), ROWS):
        index = step + tl.arange(0, ROWS)[None, :, None]
        row = first + index if DIRECTION > 0 else first - index
        real = (index < rows) & (cols < width)
        tile = widen(tl.load(x + row * x_stride + cols, real, 0))
        if OP == "recurrence":
            factor = widen(tl.load(factors + row * factor_stride + cols, real, 0))
            tile, factor = tl.associative_scan((tile, factor), 1, _compose)
            carried = carry * factor + tile
            gain *= _last_row(factor)
        elif OP == "logsumexp":
            tile = tl.associative_scan(tile, 1, _log_add_exp)
            carried = _log_add_exp(carry, tile)
        elif OP == "prod":
            tile = tl.cumprod(tile, 1)
            carried = carry * tile
        else:
            tile = tl.cumsum(tile, 1)
            carried = carry + tile
        tile = tl.where(skip + index >= ROWS, carried, tile)
        carry = _last_row(tile)
        if out is not None:
            tl.store(out + row * width + cols, tile, real)
    return carry, gain


@batch_kernel
def _scan_kernel(
    x, factors, out, x_stride, factor_stride, totals, gains, owners,
    offsets, count: tl.int64, total: tl.int64, slots: tl.int64, chunk, width,
    OP: tl.constexpr, DIRECTION: tl.constexpr,
    ROWS: tl.constexpr, SPANS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Scans each span into `out`. Without one, it stores the total of each piece instead."""
    group, cols = place(width, COLS)
    span = locate(offsets, count, total, slots, chunk, group, SPANS)
    first = span.start + (span.skip if DIRECTION > 0 else span.length - 1 - span.skip)
    at, rows, skip = span.slot * width + cols, span.rows, tl.minimum(span.skip, ROWS).to(tl.int32)
    if out is None:
        rows = tl.where(span.skip + rows < span.length, rows, 0)  # Nothing follows the last piece.
        skip *= 0
    carry = tl.load(totals + at - width, span.live & (skip > 0) & (cols < width), 0)
    carry, gain = _scan_rows(
        x, factors, out, x_stride, factor_stride, first, rows, cols, width, carry, skip,
        OP, DIRECTION, ROWS,
    )  # fmt: skip
    if out is None:
        announce(owners, span)
        tl.store(totals + at, carry, (rows > 0) & (cols < width))
        if gains is not None:
            tl.store(gains + at, gain, (rows > 0) & (cols < width))


@batch_kernel
def _carry_kernel(
    totals, gains, owners,
    offsets, count: tl.int64, total: tl.int64, slots: tl.int64, chunk, width,
    OP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Scans the totals of each long sequence's pieces, in place."""
    group, cols = place(width, COLS)
    for slot in range(group * SLOTS, tl.minimum(group * SLOTS + SLOTS, slots)):
        sequence = tl.load(owners + slot)
        if sequence >= 0:
            _, length = extent(offsets, sequence, count, total)
            rows = tl.full((1, 1, 1), length // chunk - 1, tl.int32)
            carry = tl.zeros((1, 1, COLS), totals.dtype.element_ty)
            _scan_rows(
                totals, gains, totals, width, width, slot, rows, cols, width, carry, 0, OP, 1, ROWS,
            )  # fmt: skip


def scan(spec: TensorSpec, values: Tensor, offsets: Tensor, how: str, reverse: bool) -> Tensor:
    return _scan(how, values, None, offsets, reverse)


def recurrence(
    spec: TensorSpec, factors: Tensor, terms: Tensor, offsets: Tensor, reverse: bool
) -> Tensor:
    return _scan("recurrence", terms, as_rows(factors), offsets, reverse)


def _scan(op: str, x: Tensor, factors: Tensor | None, offsets: Tensor, reverse: bool) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel() == 0:
        return out
    x = as_rows(x)
    launch = plan("scan", offsets, x)
    slots, width = launch.slots, x.shape[1]
    totals = x.new_empty((slots, width), dtype=accumulator_of(x.dtype))
    gains = None if factors is None else totals.new_empty(totals.shape)
    workspace = totals, gains, x.new_empty(slots, dtype=torch.int64)
    strides = x.stride(0), 0 if factors is None else factors.stride(0)
    rest = *strides, *workspace, *launch.batch, op, -1 if reverse else 1, *launch.block
    if slots:
        _scan_kernel[launch.pieces](x, factors, None, *rest, num_warps=launch.warps)
        rows, cols, warps, each = tiles.for_joins("scan", width)
        grid = (cdiv(slots, each) * cdiv(width, cols),)
        _carry_kernel[grid](*workspace, *launch.batch, op, rows, cols, each, num_warps=warps)
    _scan_kernel[launch.everything](x, factors, out, *rest, num_warps=launch.warps)
    return out
