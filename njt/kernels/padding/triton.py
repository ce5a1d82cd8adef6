"""Broadcast and padding, each in one launch.

Elements move as integers of their size, so one compiled kernel serves every dtype of that size.
"""

from functools import lru_cache

import torch
import triton.language as tl
from torch import Tensor

from njt.kernels.common.native_calls import as_rows
from njt.kernels.common.triton import tiles
from njt.kernels.common.triton.spans import batch_kernel, cdiv, extent, locate, place, plan
from njt.kernels.define import TensorSpec

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@batch_kernel
def _pack_kernel(
    source, out, sequence_stride, row_stride, length: tl.int64,
    offsets, count: tl.int64, total: tl.int64, slots: tl.int64, chunk, width,
    REPEAT: tl.constexpr, ROWS: tl.constexpr, SPANS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Fills each sequence from its padded rows or, with REPEAT, from its one row."""
    group, cols = place(width, COLS)
    span = locate(offsets, count, total, slots, chunk, group, SPANS)
    source += span.sequence * sequence_stride + cols
    if REPEAT:
        tile = tl.load(source, span.live & (cols < width))
    for step in range(0, tl.max(span.rows), ROWS):
        index = step + tl.arange(0, ROWS)[None, :, None]
        position, real = span.skip + index, (index < span.rows) & (cols < width)
        if not REPEAT:
            tile = tl.load(source + position * row_stride, real & (position < length), 0)
        tl.store(out + (span.start + position) * width + cols, tile, real)


@batch_kernel
def _pad_kernel(
    x, out, x_stride, fill: tl.int64, length: tl.int64,
    offsets, count: tl.int64, total: tl.int64, width, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """The padded rows are a regular grid, so this needs no spans."""
    group, cols = place(width, COLS)
    row = group * ROWS + tl.arange(0, ROWS)[:, None]
    sequence = row // length
    position = row - sequence * length
    start, rows = extent(offsets, sequence, count, total)
    real = (position < rows) & (cols < width)
    tile = tl.load(x + (start + position) * x_stride + cols, real, fill.to(x.dtype.element_ty))
    tl.store(out + row * width + cols, tile, (sequence < count) & (cols < width))


def broadcast(spec: TensorSpec, rows: Tensor, offsets: Tensor, total: int) -> Tensor:
    out = rows.new_empty((total, *rows.shape[1:]))
    source = _words(as_rows(rows))
    return _pack(source, out, (source.stride(0), 0, 0), offsets, True)


def from_padded(spec: TensorSpec, padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    out = padded.new_empty((total, *padded.shape[2:]))
    source = _words(as_rows(padded, 2))
    return _pack(source, out, (*source.stride()[:2], source.shape[1]), offsets, False)


def to_padded(
    spec: TensorSpec, values: Tensor, offsets: Tensor, length: int, fill: complex
) -> Tensor:
    count = offsets.shape[0] - 1
    out = values.new_empty((count, length, *values.shape[1:]))
    if out.numel() == 0:
        return out
    x = _words(as_rows(values))
    total, width = x.shape
    rows, cols, warps = tiles.for_padding(width, x.itemsize)
    _pad_kernel[(cdiv(count * length, rows) * cdiv(width, cols),)](
        x, _words(out), x.stride(0), _bits(fill, repr(fill), values.dtype), length,
        offsets.contiguous(), count, total, width, rows, cols, num_warps=warps,
    )  # fmt: skip
    return out


def _pack(source: Tensor, out: Tensor, form: tuple, offsets: Tensor, repeat: bool) -> Tensor:
    if out.numel():
        launch = plan("copy", offsets, as_rows(out))
        _pack_kernel[launch.everything](
            source, _words(out), *form, *launch.batch, repeat, *launch.block, num_warps=launch.warps
        )
    return out


def _words(tensor: Tensor) -> Tensor:
    return tensor.view(_WORDS[tensor.itemsize])


@lru_cache(maxsize=64)
def _bits(fill: complex, spelling: str, dtype: torch.dtype) -> int:
    """`fill` as `dtype` holds it. The spelling keeps 0.0 and -0.0 apart in the cache."""
    return int(_words(torch.full((), fill, dtype=dtype, device="cpu")))
