"""How the row kernels share out a packed tensor, knowing only its shape.

A span is the run of rows that one lane of a program walks. It is either a whole sequence, or a
piece of a long one: a sequence of at least two chunks is cut into `length // chunk` pieces, and
the last takes the remainder. So no span has as many as two chunks of rows.

There is a slot for every multiple of `chunk` among the packed rows. A long sequence covers at
least as many multiples as it has pieces, so its pieces take its first slots, and the host needs
no lengths. A grid has the programs for the slots first, then those for the sequences.

Tiles are (SPANS, ROWS, COLS), and what describes a span is (SPANS, 1, 1). In this order Triton
deals threads to the columns, then the spans, then the rows, so a fold seldom crosses threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt.kernels.common.triton import tiles

# For kernels whose arguments change with every batch: none of these may cause a recompilation.
_VARYING = "offsets inner_offsets count total inner_total slots chunk length cells p_g fill"
batch_kernel = triton.jit(do_not_specialize=_VARYING.split())


class Span(NamedTuple):
    sequence: tl.tensor
    start: tl.tensor  # The sequence's first packed row.
    length: tl.tensor  # The sequence's length.
    skip: tl.tensor  # The sequence's rows before this span.
    rows: tl.tensor  # The span's own rows: 0 unless it is live.
    live: tl.tensor  # False for an unused slot, and for a sequence that is left to its pieces.
    slot: tl.tensor
    is_piece: tl.tensor  # A scalar: a program has pieces only, or whole sequences only.


@triton.jit
def widen(x):
    """`x` in the dtype that accumulates it."""
    if x.dtype.is_int():
        x = x.to(tl.int64)
    elif x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def extent(offsets, sequence, count, total):
    """A sequence's first row and length. The clamps keep wrong offsets inside the tensor."""
    start = tl.load(offsets + sequence, sequence < count, 0)
    end = tl.load(offsets + sequence + 1, sequence < count, 0)
    start = tl.minimum(tl.maximum(start, 0), total)
    return start, tl.minimum(tl.maximum(end, start), total) - start


@triton.jit
def search(offsets, count, row, GAP: tl.constexpr):
    """The sequence that holds `row`, were every sequence followed by GAP more rows.

    `row` is a scalar or (SPANS, 1, 1). Each step waits for memory, so it tries many places at
    once. For spans it stays under one for each thread: Triton would let a larger load choose the
    layout of all that follows from it, and convert whole tiles in every step of the main loop.
    """
    SCALAR: tl.constexpr = len(row.shape) == 0
    FAN: tl.constexpr = 128 if SCALAR else 2 if row.shape[0] > 8 else 16 // row.shape[0]
    found, reach = row * 0, count
    while reach > 1:
        reach = tl.cdiv(reach, FAN)
        tried = found + tl.arange(1, FAN + 1)[:, None] * reach
        start = tl.load(offsets + tried, tried < count, 0) + tried * GAP
        passed = ((tried < count) & (start <= row)).to(tl.int32)
        found += (tl.sum(passed) if SCALAR else tl.sum(passed, 1, keep_dims=True)) * reach
    return found


@triton.jit
def place(width, COLS: tl.constexpr):
    """This program's index along the rows, and its columns. Neighbours share rows, for DRAM."""
    blocks = tl.cdiv(width, COLS)
    cols = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)
    return (tl.program_id(0) // blocks).to(tl.int64), cols


@triton.jit
def cut(offsets, count, total, chunk, sequence, slot, is_piece):
    """The span that a slot has of the sequence under it, or else the sequence as one span."""
    start, length = extent(offsets, sequence, count, total)
    skip, rows, live = length * 0, length, (length < 2 * chunk) & (sequence < count)
    if is_piece:
        skip = (slot - tl.cdiv(start, chunk)) * chunk
        live = (length >= 2 * chunk) & (skip >= 0) & (length - skip >= chunk)
        rows = tl.where(length - skip < 2 * chunk, length - skip, chunk)
    rows = tl.where(live, rows, 0).to(tl.int32)
    return Span(sequence, start, length, skip, rows, live, slot, is_piece)


@triton.jit
def locate(offsets, count, total, slots, chunk, group, SPANS: tl.constexpr):
    """The spans of the program with index `group`. `slots` is a multiple of SPANS."""
    slot = group * SPANS + tl.arange(0, SPANS)[:, None, None]
    is_piece = group * SPANS < slots
    sequence = slot - slots
    if is_piece:
        sequence = search(offsets, count, slot * chunk, 0)
    return cut(offsets, count, total, chunk, sequence, slot, is_piece)


@triton.jit
def announce(owners, span):
    """Tell the next launch which long sequence begins at each slot: -1 for none."""
    tl.store(owners + span.slot, tl.where(span.live & (span.skip == 0), span.sequence, -1))


def cdiv(size: int, block: int) -> int:
    """`triton.cdiv`, without the microseconds that it costs on the host."""
    return -(-size // block)


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    """The host's twin of `widen`."""
    if not dtype.is_floating_point:
        return torch.int64
    return dtype if dtype is torch.float64 else torch.float32


class RowLaunch(NamedTuple):
    batch: tuple[Tensor, int, int, int, int, int]  # offsets, count, total, slots, chunk, width
    block: tuple[int, int, int]  # ROWS, SPANS, COLS
    warps: int
    slots: int  # 0 if no sequence can be long, which saves the launches that join pieces.
    pieces: tuple[int]  # The grid of the slots alone.
    everything: tuple[int]  # The grid of the slots and the sequences.


def plan(kind: str, offsets: Tensor, packed: Tensor) -> RowLaunch:
    """The launch of a row kernel of a `kind` that `tiles.for_rows` knows, on (rows, width)."""
    count, (total, width), itemsize = offsets.shape[0] - 1, packed.shape, packed.itemsize
    tall = total >= tiles.TALL * count
    rows, spans, cols, warps, chunk = tiles.for_rows(kind, width, itemsize, tall)
    groups = cdiv(total, chunk * spans) if total >= 2 * chunk else 0
    slots, blocks = groups * spans, cdiv(width, cols)
    batch = offsets.contiguous(), count, total, slots, chunk, width
    everything = (groups + cdiv(count, spans)) * blocks
    return RowLaunch(batch, (rows, spans, cols), warps, slots, (groups * blocks,), (everything,))
