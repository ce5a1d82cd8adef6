"""Calls to the C++ segment kernels.

Each takes the result's shape and the op's arguments, and gives None for a case that it leaves to
the reference.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from njt.kernels import native
from njt.kernels.native import FLOATING_DTYPES, array, empty

Shape = Sequence[int]

_NUMBER_DTYPES = (*FLOATING_DTYPES, torch.int64)
_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)
# The search for an extremum holds positions in 32 bits.
_MOST_SEARCHED_ROWS = 1 << 30


def reduce(shape: Shape, values: Tensor, offsets: Tensor, how: str) -> Tensor | None:
    if values.dtype not in _NUMBER_DTYPES or how == "prod":
        return None
    if how == "sum" or how == "mean":
        return _unary(native.C.segment_sum, shape, values.dtype, values, offsets, how == "mean")
    return _unary(native.C.segment_extremum, shape, values.dtype, values, offsets, how == "amax")


def argreduce(shape: Shape, values: Tensor, offsets: Tensor, how: str) -> Tensor | None:
    if values.shape[0] > _MOST_SEARCHED_ROWS:
        return None
    return _positions(native.C.segment_arg_extremum, shape, values, offsets, how == "amax")


def argsort(shape: Shape, values: Tensor, offsets: Tensor, descending: bool) -> Tensor | None:
    return _positions(native.C.segment_argsort, shape, values, offsets, descending)


def softmax(shape: Shape, values: Tensor, offsets: Tensor, log: bool) -> Tensor | None:
    if values.dtype not in FLOATING_DTYPES:
        return None
    return _unary(native.C.segment_softmax, shape, values.dtype, values, offsets, log)


def scan(shape: Shape, values: Tensor, offsets: Tensor, how: str, reverse: bool) -> Tensor | None:
    if values.dtype not in _NUMBER_DTYPES or how != "sum":
        return None
    return _unary(native.C.segment_cumsum, shape, values.dtype, values, offsets, reverse)


def extremum_backward(
    shape: Shape, grad: Tensor, values: Tensor, result: Tensor, offsets: Tensor
) -> Tensor | None:
    if values.dtype not in FLOATING_DTYPES:
        return None
    out = empty(shape, values.dtype)
    tensors = _rows(grad), _rows(values), _rows(result), offsets.contiguous(), _rows(out)
    native.C.segment_extremum_backward(*map(array, tensors))
    return out


def softmax_backward(
    shape: Shape, grad: Tensor, result: Tensor, offsets: Tensor, log: bool
) -> Tensor | None:
    if grad.dtype not in FLOATING_DTYPES:
        return None
    grad, result, offsets = _rows(grad), _rows(result), offsets.contiguous()
    out = empty(shape, grad.dtype)
    native.C.segment_softmax_backward(
        array(grad), array(result), array(offsets), array(_rows(out)), log
    )
    return out


def broadcast(shape: Shape, rows: Tensor, offsets: Tensor, total: int) -> Tensor:
    rows, offsets, out = _rows(rows), offsets.contiguous(), empty(shape, rows.dtype)
    native.C.segment_broadcast(array(rows), array(offsets), array(_rows(out)), out.itemsize)
    return out


def to_padded(shape: Shape, values: Tensor, offsets: Tensor, length: int, fill: complex) -> Tensor:
    values, offsets, filler = _rows(values), offsets.contiguous(), values.new_full((1, 1), fill)
    out = empty(shape, values.dtype)
    native.C.to_padded(
        array(values), array(offsets), array(filler), array(_rows(out, 2)), out.itemsize
    )
    return out


def from_padded(shape: Shape, padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    padded, offsets, out = _rows(padded, 2), offsets.contiguous(), empty(shape, padded.dtype)
    native.C.from_padded(array(padded), array(offsets), array(_rows(out)), out.itemsize)
    return out


def product(name: str, offset_count: int, *, flags: int = 0) -> Callable[..., Tensor | None]:
    """The call of a product, whose arguments are two operands, offsets, sizes and flags."""

    def call(shape: Shape, first: Tensor, second: Tensor, *rest: Tensor) -> Tensor | None:
        if first.dtype not in FLOATING_DTYPES:
            return None
        out = empty(shape, first.dtype)
        tensors = first, second, *[offsets.contiguous() for offsets in rest[:offset_count]], out
        getattr(native.C, name)(*map(array, tensors), *rest[len(rest) - flags :])
        return out

    return call


def _positions(
    kernel: Callable[..., None], shape: Shape, values: Tensor, offsets: Tensor, option: bool
) -> Tensor | None:
    if values.dtype in _NARROW_INTEGERS:
        values = values.long()
    if values.dtype not in _NUMBER_DTYPES:
        return None
    return _unary(kernel, shape, torch.int64, values, offsets, option)


def _unary(
    kernel: Callable[..., None],
    shape: Shape,
    dtype: torch.dtype,
    values: Tensor,
    offsets: Tensor,
    option: bool,
) -> Tensor:
    values, offsets, out = _rows(values), offsets.contiguous(), empty(shape, dtype)
    kernel(array(values), array(offsets), array(_rows(out)), option)
    return out


def _rows(tensor: Tensor, leading: int = 1) -> Tensor:
    """`tensor` with all dims after the `leading` ones merged into one of stride 1.

    This copies only if it must. Keep the result in a variable while C++ reads it.
    """
    if tensor.ndim != leading + 1:
        shape = tensor.shape
        tensor = tensor.reshape(*shape[:leading], math.prod(shape[leading:]))
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        tensor = tensor.contiguous()
    return tensor.resolve_conj()
