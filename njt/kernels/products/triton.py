"""Matrix products with one matrix, or one pair of operands, for each sequence.

Each kernel finds its sequence and its tile of the result, and leaves the work to `_product`.
Operands may have any strides, so a transposed one is never copied.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt.kernels.common.triton import tiles
from njt.kernels.common.triton.spans import announce, batch_kernel, cdiv, cut, extent, search
from njt.kernels.define import TensorSpec
from njt.kernels.segments.triton import join

# `contract` cuts long sequences so that the pieces would make about this many programs.
_PIECE_PROGRAMS = 512
_LEAST_CHUNK = 512


@triton.jit
def _product(a, a_m, a_k, b, b_k, b_n, rows, cols, m, n, k, DOT: tl.constexpr, K: tl.constexpr):
    """The `rows` and `cols` of a @ b, for an (m, k) and a (k, n) matrix with the given strides.

    Both operands are masked along k: zeros in one would not stop a neighbour's NaN in the other.
    """
    inner = tl.arange(0, K)
    a += rows.to(tl.int64) * a_m + inner[None, :].to(tl.int64) * a_k
    b += cols.to(tl.int64) * b_n + inner[:, None].to(tl.int64) * b_k
    result = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    for step in range(0, k, K):
        left = tl.load(a, (rows < m) & (inner[None, :] < k - step), 0)
        right = tl.load(b, (cols < n) & (inner[:, None] < k - step), 0)
        result = tl.dot(left, right, result, input_precision=DOT)
        a += tl.cast(a_k, tl.int64) * K
        b += tl.cast(b_k, tl.int64) * K
    return result


@triton.jit
def _split(index, size):
    return index // size, index % size


@triton.jit
def _row_tile(offsets, count, total, slot, M: tl.constexpr):
    """The sequence of a slot, its extent, and how many of its rows come before the slot's tile.

    With M - 1 imagined rows after it, a sequence covers a multiple of M for each of its tiles.
    """
    sequence = search(offsets, count, slot * M, M - 1)
    start, length = extent(offsets, sequence, count, total)
    skip = (slot - tl.cdiv(start + sequence * (M - 1), M)) * M
    return sequence, start, length, tl.where(skip < 0, length, skip)


@batch_kernel
def _matmul_kernel(
    x, w, out, x_t, x_g, x_k, w_b, w_g, w_k, w_n, groups, n, k,
    offsets, count: tl.int64, total: tl.int64,
    DOT: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    rest, block = _split(tl.program_id(0), tl.cdiv(n, N))
    slot, group = _split(rest.to(tl.int64), groups)
    sequence, start, length, skip = _row_tile(offsets, count, total, slot, M)
    if skip < length:
        first, m = start + skip, tl.minimum(length - skip, M).to(tl.int32)
        rows, cols = tl.arange(0, M)[:, None], block * N + tl.arange(0, N)[None, :]
        x += first * x_t + group * x_g
        w += sequence * w_b + group * w_g
        result = _product(x, x_t, x_k, w, w_k, w_n, rows, cols, m, n, k, DOT, K)
        at = ((first + rows) * groups + group) * n + cols
        tl.store(out + at, result, (rows < m) & (cols < n))


@batch_kernel
def _contract_kernel(
    a, b, out, a_t, a_g, a_m, b_t, b_g, b_n, groups, m, n, states, owners,
    offsets, count: tl.int64, total: tl.int64, slots: tl.int64, chunk: tl.int64,
    DOT: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The sum runs along the rows, so it is cut into spans, as a reduction is."""
    rest, col_block = _split(tl.program_id(0), tl.cdiv(n, N))
    rest, row_block = _split(rest, tl.cdiv(m, M))
    slot, group = _split(rest.to(tl.int64), groups)
    sequence = slot - slots
    if slot < slots:
        sequence = search(offsets, count, slot * chunk, 0)
    span = cut(offsets, count, total, chunk, sequence, slot, slot < slots)
    if span.is_piece:
        announce(owners, span)
    if span.live:
        rows = row_block * M + tl.arange(0, M)[:, None]
        cols = col_block * N + tl.arange(0, N)[None, :]
        a += (span.start + span.skip) * a_t + group * a_g
        b += (span.start + span.skip) * b_t + group * b_g
        result = _product(a, a_m, a_t, b, b_t, b_n, rows, cols, m, n, span.rows, DOT, K)
        matrix = tl.where(span.is_piece, slot, sequence) * groups + group
        at, real = (matrix * m + rows) * n + cols, (rows < m) & (cols < n)
        if states is not None and span.is_piece:
            tl.store(states + at, result, real)
        else:
            tl.store(out + at, result, real)


@triton.jit
def _block(ends, sequence, size, cells):
    """Where a sequence's block of cells begins, and whether it lies inside the tensor."""
    end = tl.load(ends + sequence)
    return end - size, (end >= size) & (end <= cells)


@batch_kernel
def _pair_product_kernel(
    a, b, out, a_t, a_g, a_k, b_t, b_g, b_k, groups, k, ends, cells: tl.int64,
    offsets, inner_offsets, count: tl.int64, total: tl.int64, inner_total: tl.int64,
    DOT: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """A program has a tile of rows, and walks all of its sequence's columns."""
    slot, group = _split(tl.program_id(0).to(tl.int64), groups)
    sequence, start, length, skip = _row_tile(offsets, count, total, slot, M)
    inner_start, n = extent(inner_offsets, sequence, count, inner_total)
    corner, inside = _block(ends, sequence, length * n, cells)
    if inside & (skip < length):
        rows, m = tl.arange(0, M)[:, None], tl.minimum(length - skip, M).to(tl.int32)
        a += (start + skip) * a_t + group * a_g
        b += inner_start * b_t + group * b_g
        out += group * cells + corner + skip * n
        for step in range(0, n, N):
            cols = step + tl.arange(0, N)[None, :]
            result = _product(a, a_t, a_k, b, b_k, b_t, rows, cols, m, n, k, DOT, K)
            tl.store(out + rows * n + cols, result, (rows < m) & (cols < n))


@batch_kernel
def _pair_apply_kernel(
    p, x, out, p_g: tl.int64, x_t, x_g, x_n, groups, n, ends, cells: tl.int64,
    offsets, inner_offsets, count: tl.int64, total: tl.int64, inner_total: tl.int64,
    TRANSPOSE: tl.constexpr, DOT: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """`offsets` describes the result, and `inner_offsets` describes `x`."""
    rest, block = _split(tl.program_id(0), tl.cdiv(n, N))
    slot, group = _split(rest.to(tl.int64), groups)
    sequence, start, height, skip = _row_tile(offsets, count, total, slot, M)
    inner_start, k = extent(inner_offsets, sequence, count, inner_total)
    corner, inside = _block(ends, sequence, height * k, cells)
    if inside & (skip < height):
        m = tl.minimum(height - skip, M).to(tl.int32)
        rows, cols = tl.arange(0, M)[:, None], block * N + tl.arange(0, N)[None, :]
        p += group * p_g + corner
        x += inner_start * x_t + group * x_g
        if TRANSPOSE:
            result = _product(p + skip, 1, height, x, x_t, x_n, rows, cols, m, n, k, DOT, K)
        else:
            result = _product(p + skip * k, k, 1, x, x_t, x_n, rows, cols, m, n, k, DOT, K)
        at = ((start + skip + rows) * groups + group) * n + cols
        tl.store(out + at, result, (rows < m) & (cols < n))


def matmul(spec: TensorSpec, x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    total, (count, groups, k, n) = x.shape[0], w.shape
    out = x.new_empty((total, groups, n))
    if out.numel() == 0:
        return out
    tile = tiles.for_products("matmul", None, n, x.itemsize, total >= tiles.TALL * count)
    grid = (_row_slots(total, count, tile.m) * groups * cdiv(n, tile.n),)
    _launch(
        _matmul_kernel[grid], tile, x, w, out, *x.stride(), *w.stride(), groups, n, k,
        offsets.contiguous(), count, total,
    )  # fmt: skip
    return out


def contract(spec: TensorSpec, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    (total, groups, m), n, count = a.shape, b.shape[2], offsets.shape[0] - 1
    out = a.new_empty((count, groups, m, n))
    if out.numel() == 0:
        return out
    tile = tiles.for_products("contract", m, n, a.itemsize, total >= tiles.TALL * count)
    blocks = groups * cdiv(m, tile.m) * cdiv(n, tile.n)
    chunk, slots, states = total + 1, 0, None
    if blocks <= _PIECE_PROGRAMS // 16:  # With more, any one sequence keeps the device busy.
        chunk = max(_LEAST_CHUNK, total * blocks // _PIECE_PROGRAMS)
        slots = cdiv(total, chunk) if total >= 2 * chunk else 0
        states = a.new_empty((slots, groups * m * n), dtype=torch.float32)
    owners, batch = offsets.new_empty(slots), (offsets.contiguous(), count, total, slots, chunk)
    _launch(
        _contract_kernel[((slots + count) * blocks,)], tile, a, b, out, *a.stride(), *b.stride(),
        groups, m, n, states, owners, *batch,
    )  # fmt: skip
    if slots:
        join("contract", 0, out, (states, None, owners), (*batch, groups * m * n))
    return out


def pair_product(
    spec: TensorSpec, a: Tensor, b: Tensor, row_offsets: Tensor, col_offsets: Tensor, cells: int
) -> Tensor:
    (total, groups, k), count = a.shape, row_offsets.shape[0] - 1
    out = a.new_empty((groups, cells))
    if out.numel() == 0:
        return out
    tile = tiles.for_products("pair_product", None, None, a.itemsize, False)
    _launch(
        _pair_product_kernel[(_row_slots(total, count, tile.m) * groups,)], tile, a, b, out,
        *a.stride(), *b.stride(), groups, k, _block_ends(row_offsets, col_offsets), cells,
        row_offsets.contiguous(), col_offsets.contiguous(), count, total, b.shape[0],
    )  # fmt: skip
    return out


def pair_apply(
    spec: TensorSpec,
    p: Tensor,
    x: Tensor,
    row_offsets: Tensor,
    col_offsets: Tensor,
    out_rows: int,
    transpose: bool,
) -> Tensor:
    (inner_total, groups, n), count = x.shape, row_offsets.shape[0] - 1
    out = x.new_empty((out_rows, groups, n))
    if out.numel() == 0:
        return out
    outer, inner = (col_offsets, row_offsets) if transpose else (row_offsets, col_offsets)
    p = p if p.stride(1) == 1 else p.contiguous()
    tile = tiles.for_products("pair_apply", None, n, x.itemsize, False)
    grid = (_row_slots(out_rows, count, tile.m) * groups * cdiv(n, tile.n),)
    _launch(
        _pair_apply_kernel[grid], tile, p, x, out, p.stride(0), *x.stride(), groups, n,
        _block_ends(outer, inner), p.shape[1], outer.contiguous(), inner.contiguous(),
        count, out_rows, inner_total, transpose,
    )  # fmt: skip
    return out


def _row_slots(total: int, count: int, rows: int) -> int:
    return cdiv(total + count * (rows - 1), rows)


def _block_ends(row_offsets: Tensor, col_offsets: Tensor) -> Tensor:
    return (row_offsets.diff() * col_offsets.diff()).cumsum(0)


def _launch(kernel: Callable, tile: tiles.ProductTile, first: Tensor, *args: object) -> None:
    # Triton's default for float32 is TF32. PyTorch's is not, unless the user asks.
    exact = first.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    dot = "ieee" if exact else "tf32"
    kernel(first, *args, dot, tile.m, tile.n, tile.k, num_warps=tile.warps, num_stages=tile.stages)
