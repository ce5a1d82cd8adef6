"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference."""

from torch import Tensor

from njt.kernels.common import native
from njt.kernels.common.native import FLOATING_DTYPES, array, empty
from njt.kernels.common.native_calls import (
    NUMBER_DTYPES,
    as_rows,
    if_built,
    run_for_positions,
    run_unary,
)
from njt.kernels.define import TensorSpec
from njt.kernels.scans.cpu import product

# The search for an extremum holds positions in 32 bits.
_MOST_SEARCHED_ROWS = 1 << 30


@if_built
def reduce(spec: TensorSpec, values: Tensor, offsets: Tensor, how: str) -> Tensor | None:
    if values.dtype not in NUMBER_DTYPES:
        return None
    if how == "prod":
        return product(spec, values, offsets)
    if how == "sum" or how == "mean":
        return run_unary(native.C.segment_sum, spec, values, offsets, how == "mean")
    return run_unary(native.C.segment_extremum, spec, values, offsets, how == "amax")


@if_built
def argreduce(spec: TensorSpec, values: Tensor, offsets: Tensor, how: str) -> Tensor | None:
    if values.shape[0] > _MOST_SEARCHED_ROWS:
        return None
    return run_for_positions(native.C.segment_arg_extremum, spec, values, offsets, how == "amax")


@if_built
def softmax(spec: TensorSpec, values: Tensor, offsets: Tensor, log: bool) -> Tensor | None:
    if values.dtype not in FLOATING_DTYPES:
        return None
    return run_unary(native.C.segment_softmax, spec, values, offsets, log)


@if_built
def extremum_backward(
    spec: TensorSpec, grad: Tensor, values: Tensor, result: Tensor, offsets: Tensor
) -> Tensor | None:
    if values.dtype not in FLOATING_DTYPES:
        return None
    out = empty(*spec)
    tensors = as_rows(grad), as_rows(values), as_rows(result), offsets.contiguous(), as_rows(out)
    native.C.segment_extremum_backward(*map(array, tensors))
    return out


@if_built
def softmax_backward(
    spec: TensorSpec, grad: Tensor, result: Tensor, offsets: Tensor, log: bool
) -> Tensor | None:
    if grad.dtype not in FLOATING_DTYPES:
        return None
    grad, result, offsets = as_rows(grad), as_rows(result), offsets.contiguous()
    out = empty(*spec)
    native.C.segment_softmax_backward(
        array(grad), array(result), array(offsets), array(as_rows(out)), log
    )
    return out


@if_built
def broadcast(spec: TensorSpec, rows: Tensor, offsets: Tensor, total: int) -> Tensor:
    rows, offsets, out = as_rows(rows), offsets.contiguous(), empty(*spec)
    native.C.segment_broadcast(array(rows), array(offsets), array(as_rows(out)), out.itemsize)
    return out
