"""Ops that fold each sequence into a state (a, b) for every column.

Reductions store a result made from the state. Softmax and the gradients spread it back over the
rows, in the same program, while the rows are still in the cache. The pieces of a long sequence
leave their states in a workspace, and a launch of its own joins them in a fixed order.

    op                      a                       b
    sum, mean, prod         the sum or product
    amax, amin              the extremum
    argmax, argmin          the extremum            its first position
    softmax, log_softmax    the maximum             the sum of exp(x - a)
    softmax_backward        the sum of x * y                            x: grad, y: result
    log_softmax_backward    the sum of x                                x: grad, y: result
    extremum_backward       the count of x == y                         x: values, y: result
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt.kernels.common.native_calls import as_rows
from njt.kernels.common.triton import tiles
from njt.kernels.common.triton.spans import (
    RowLaunch,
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

_LAST = tl.constexpr(2**63 - 1)  # The position of a masked row, which thus loses every tie.


@triton.jit
def _multiply(left, right):
    return left * right


@triton.jit
def _larger(left, right):
    return tl.maximum(left, right, tl.PropagateNan.ALL)


@triton.jit
def _smaller(left, right):
    return tl.minimum(left, right, tl.PropagateNan.ALL)


@triton.jit
def _winner(left_wins, left, left_at, right, right_at):
    """NaN beats any number, and the earlier of two equals wins."""
    tied = (left == right) | ((left != left) & (right != right))
    keep = tl.where(tied, left_at < right_at, left_wins | (left != left))
    return tl.where(keep, left, right), tl.where(keep, left_at, right_at)


@triton.jit
def _first_larger(left, left_at, right, right_at):
    return _winner(left > right, left, left_at, right, right_at)


@triton.jit
def _first_smaller(left, left_at, right, right_at):
    return _winner(left < right, left, left_at, right, right_at)


@triton.jit
def _empty_state(x, OP: tl.constexpr, NEUTRAL: tl.constexpr, SPANS, COLS):
    a = tl.full((SPANS, 1, COLS), NEUTRAL, widen(tl.zeros((1,), x.dtype.element_ty)).dtype)
    if OP == "argmax" or OP == "argmin":
        b = tl.zeros((SPANS, 1, COLS), tl.int64) + _LAST
    else:
        b = tl.zeros_like(a)
    return a, b


@triton.jit
def _absorb(a, b, tile_a, tile_b, OP: tl.constexpr):
    """The state (a, b), joined with a tile of states along its rows."""
    if OP == "prod":
        a *= tl.reduce(tile_a, 1, _multiply, keep_dims=True)
    elif OP == "amax":
        a = _larger(a, tl.reduce(tile_a, 1, _larger, keep_dims=True))
    elif OP == "amin":
        a = _smaller(a, tl.reduce(tile_a, 1, _smaller, keep_dims=True))
    elif OP == "argmax":
        best, at = tl.reduce((tile_a, tile_b), 1, _first_larger, keep_dims=True)
        a, b = _first_larger(a, b, best, at)
    elif OP == "argmin":
        best, at = tl.reduce((tile_a, tile_b), 1, _first_smaller, keep_dims=True)
        a, b = _first_smaller(a, b, best, at)
    elif OP == "softmax" or OP == "log_softmax":
        peak = tl.maximum(a, tl.max(tile_a, 1, keep_dims=True))  # NaN reaches b instead.
        shift = tl.where(peak == float("-inf"), 0, peak)
        added = tl.sum(tile_b * tl.exp(tile_a - shift), 1, keep_dims=True)
        a, b = peak, b * tl.exp(a - shift) + added
    else:
        a += tl.sum(tile_a, 1, keep_dims=True)
    return a, b


@triton.jit
def _fold_span(x, y, x_stride, y_stride, span, cols, width, OP, NEUTRAL, ROWS):
    a, b = _empty_state(x, OP, NEUTRAL, span.rows.shape[0], cols.shape[0])
    if OP == "extremum_backward":
        best = widen(tl.load(y + span.sequence * y_stride + cols, span.live & (cols < width)))
    for step in range(0, tl.max(span.rows), ROWS):
        index = step + tl.arange(0, ROWS)[None, :, None]
        row, real = span.start + span.skip + index, (index < span.rows) & (cols < width)
        tile_a, tile_b = widen(tl.load(x + row * x_stride + cols, real, NEUTRAL)), 1
        if OP == "argmax" or OP == "argmin":
            tile_b = tl.broadcast_to(index, tile_a.shape)  # Masked rows come last and lose ties.
        elif OP == "softmax_backward":
            tile_a *= widen(tl.load(y + row * y_stride + cols, real, 0))
        elif OP == "extremum_backward":
            tile_a = (real & (tile_a == best)).to(a.dtype)
        a, b = _absorb(a, b, tile_a, tile_b, OP)
    if OP == "argmax" or OP == "argmin":
        b = tl.where(span.rows > 0, b, 0) + span.skip
    return a, b


@triton.jit
def _result(a, b, length, OP: tl.constexpr):
    if OP == "mean":
        a /= length.to(a.dtype)
    elif OP == "argmax" or OP == "argmin":
        a = b
    return a


@batch_kernel
def _fold_kernel(
    x, y, out, x_stride, y_stride, states_a, states_b, owners,
    offsets, count: tl.int64, total: tl.int64, slots: tl.int64, chunk, width,
    OP: tl.constexpr, NEUTRAL: tl.constexpr,
    ROWS: tl.constexpr, SPANS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Stores the state of each piece, and the result of each whole sequence."""
    group, cols = place(width, COLS)
    span = locate(offsets, count, total, slots, chunk, group, SPANS)
    a, b = _fold_span(x, y, x_stride, y_stride, span, cols, width, OP, NEUTRAL, ROWS)
    kept = span.live & (cols < width)
    if span.is_piece:
        announce(owners, span)
        tl.store(states_a + span.slot * width + cols, a, kept)
        if states_b is not None:
            tl.store(states_b + span.slot * width + cols, b, kept)
    elif out is not None:
        tl.store(out + span.sequence * width + cols, _result(a, b, span.length, OP), kept)


@batch_kernel
def _join_kernel(
    out, states_a, states_b, owners,
    offsets, count: tl.int64, total: tl.int64, slots: tl.int64, chunk, width,
    OP: tl.constexpr, NEUTRAL: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Joins the states of each long sequence: into `out`, or else into its first slot."""
    group, cols = place(width, COLS)
    cols = cols[None, None, :]
    for slot in range(group * SLOTS, tl.minimum(group * SLOTS + SLOTS, slots)):
        sequence = tl.load(owners + slot)
        if sequence >= 0:
            _, length = extent(offsets, sequence, count, total)
            pieces = length // chunk
            a, b = _empty_state(states_a, OP, NEUTRAL, 1, COLS)
            for step in range(0, pieces, ROWS):
                index = step + tl.arange(0, ROWS)[None, :, None]
                at, real = (slot + index) * width + cols, (index < pieces) & (cols < width)
                tile_b = 1
                if states_b is not None:
                    tile_b = tl.load(states_b + at, real, _LAST if b.dtype.is_int() else 0)
                a, b = _absorb(a, b, tl.load(states_a + at, real, NEUTRAL), tile_b, OP)
            if out is not None:
                tl.store(out + sequence * width + cols, _result(a, b, length, OP), cols < width)
            else:
                tl.store(states_a + slot * width + cols, a, cols < width)
                if states_b is not None:
                    tl.store(states_b + slot * width + cols, b, cols < width)


@batch_kernel
def _spread_kernel(
    x, y, grad, out, x_stride, y_stride, states_a, states_b,
    offsets, count: tl.int64, total: tl.int64, slots: tl.int64, chunk, width,
    OP: tl.constexpr, NEUTRAL: tl.constexpr,
    ROWS: tl.constexpr, SPANS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Stores each row's result, given the joined states of the long sequences."""
    group, cols = place(width, COLS)
    span = locate(offsets, count, total, slots, chunk, group, SPANS)
    kept = span.live & (cols < width)
    if span.is_piece:
        at = tl.cdiv(span.start, chunk) * width + cols
        a = tl.load(states_a + at, kept, 0)
        b = a if states_b is None else tl.load(states_b + at, kept, 1)
    else:
        a, b = _fold_span(x, y, x_stride, y_stride, span, cols, width, OP, NEUTRAL, ROWS)

    if OP == "softmax":
        b = 1 / b
    elif OP == "log_softmax":
        b = tl.log(b)
    elif OP == "extremum_backward":
        a = widen(tl.load(grad + span.sequence * width + cols, kept)) / a
        b = widen(tl.load(y + span.sequence * y_stride + cols, kept))
    # Backwards, because the rows that were read last are the likeliest to be cached.
    steps = tl.cdiv(tl.max(span.rows), ROWS)
    for step in range(steps):
        index = (steps - 1 - step) * ROWS + tl.arange(0, ROWS)[None, :, None]
        row, real = span.start + span.skip + index, (index < span.rows) & (cols < width)
        tile = widen(tl.load(x + row * x_stride + cols, real, eviction_policy="evict_first"))
        if OP == "softmax":
            tile = tl.exp(tile - a) * b
        elif OP == "log_softmax":
            tile = tile - a - b
        elif OP == "extremum_backward":
            tile = a * (tile == b).to(a.dtype)
        else:
            result = widen(tl.load(y + row * y_stride + cols, real, eviction_policy="evict_first"))
            tile = result * (tile - a) if OP == "softmax_backward" else tile - tl.exp(result) * a
        tl.store(out + row * width + cols, tile, real, eviction_policy="evict_first")


def reduce(spec: TensorSpec, values: Tensor, offsets: Tensor, how: str) -> Tensor:
    return _reduce(values, offsets, how, values.dtype)


def argreduce(spec: TensorSpec, values: Tensor, offsets: Tensor, how: str) -> Tensor:
    return _reduce(values, offsets, "argmax" if how == "amax" else "argmin", torch.int64)


def softmax(spec: TensorSpec, values: Tensor, offsets: Tensor, log: bool) -> Tensor:
    return _spread("log_softmax" if log else "softmax", offsets, values)


def softmax_backward(
    spec: TensorSpec, grad: Tensor, result: Tensor, offsets: Tensor, log: bool
) -> Tensor:
    return _spread("log_softmax_backward" if log else "softmax_backward", offsets, grad, result)


def extremum_backward(
    spec: TensorSpec, grad: Tensor, values: Tensor, result: Tensor, offsets: Tensor
) -> Tensor:
    return _spread("extremum_backward", offsets, values, result, grad.contiguous())


def join(op: str, neutral: float, out: Tensor | None, workspace: tuple, batch: tuple) -> None:
    """Join the states that the pieces left in `workspace`."""
    slots, width = workspace[0].shape
    rows, cols, warps, each = tiles.for_joins("contract" if op == "contract" else "fold", width)
    grid = (cdiv(slots, each) * cdiv(width, cols),)
    _join_kernel[grid](out, *workspace, *batch, op, neutral, rows, cols, each, num_warps=warps)


def _neutral(op: str, dtype: torch.dtype) -> float:
    if op in ("amax", "argmax", "softmax", "log_softmax"):
        return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    if op in ("amin", "argmin"):
        return torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    return int(op == "prod")


def _workspace(op: str, x: Tensor, launch: RowLaunch) -> tuple[Tensor, Tensor | None, Tensor]:
    a, b = x.new_empty((launch.slots, x.shape[1]), dtype=accumulator_of(x.dtype)), None
    if op in ("argmax", "argmin"):
        b = a.new_empty(a.shape, dtype=torch.int64)
    elif op in ("softmax", "log_softmax"):
        b = a.new_empty(a.shape)
    return a, b, x.new_empty(launch.slots, dtype=torch.int64)


def _reduce(values: Tensor, offsets: Tensor, op: str, dtype: torch.dtype) -> Tensor:
    out = values.new_empty((offsets.shape[0] - 1, *values.shape[1:]), dtype=dtype)
    if out.numel() == 0:
        return out
    x = as_rows(values)
    launch = plan("reduce", offsets, x)
    workspace, neutral = _workspace(op, x, launch), _neutral(op, x.dtype)
    _fold_kernel[launch.everything](
        x, None, out, x.stride(0), 0, *workspace, *launch.batch,
        op, neutral, *launch.block, num_warps=launch.warps,
    )  # fmt: skip
    if launch.slots:
        join(op, neutral, out, workspace, launch.batch)
    return out


def _spread(
    op: str, offsets: Tensor, x: Tensor, y: Tensor | None = None, grad: Tensor | None = None
) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel() == 0:
        return out
    x, y = as_rows(x), None if y is None else as_rows(y)
    strides = x.stride(0), 0 if y is None else y.stride(0)
    launch = plan("spread", offsets, x)
    workspace, neutral = _workspace(op, x, launch), _neutral(op, x.dtype)
    rest = *launch.batch, op, neutral, *launch.block
    if launch.slots:
        _fold_kernel[launch.pieces](x, y, None, *strides, *workspace, *rest, num_warps=launch.warps)
        join(op, neutral, None, workspace, launch.batch)
    _spread_kernel[launch.everything](
        x, y, grad, out, *strides, *workspace[:2], *rest, num_warps=launch.warps
    )
    return out
