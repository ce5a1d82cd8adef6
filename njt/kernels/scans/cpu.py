"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference.

Those that take the rows in order have no 16-bit form, so they are given float32.
"""

import torch
from torch import Tensor

from njt.kernels.common import native
from njt.kernels.common.dtypes import upcast_to_float32
from njt.kernels.common.native import FLOATING_DTYPES, array, empty
from njt.kernels.common.native_calls import (
    NUMBER_DTYPES,
    as_rows,
    if_built,
    run_for_positions,
    run_unary,
)
from njt.kernels.define import TensorSpec


@if_built
def argsort(spec: TensorSpec, values: Tensor, offsets: Tensor, descending: bool) -> Tensor | None:
    return run_for_positions(native.C.segment_argsort, spec, values, offsets, descending)


@if_built
def argscan(spec: TensorSpec, values: Tensor, offsets: Tensor, how: str) -> Tensor | None:
    values = upcast_to_float32(values)
    return run_for_positions(native.C.segment_argscan, spec, values, offsets, how == "amax")


@if_built
def scan(
    spec: TensorSpec, values: Tensor, offsets: Tensor, how: str, reverse: bool
) -> Tensor | None:
    if values.dtype not in NUMBER_DTYPES:
        return None
    if how == "sum":
        return run_unary(native.C.segment_cumsum, spec, values, offsets, reverse)
    kernel = native.C.segment_cumprod if how == "prod" else native.C.segment_logcumsumexp
    wide = upcast_to_float32(values)
    return run_unary(kernel, (spec[0], wide.dtype), wide, offsets, reverse).to(spec[1])


def product(spec: TensorSpec, values: Tensor, offsets: Tensor) -> Tensor:
    values, offsets = as_rows(upcast_to_float32(values)), offsets.contiguous()
    out = torch.ones(spec[0], dtype=values.dtype, device="cpu")
    native.C.segment_prod(array(values), array(offsets), array(as_rows(out)), False)
    return out.to(spec[1])


@if_built
def recurrence(
    spec: TensorSpec, factors: Tensor, terms: Tensor, offsets: Tensor, reverse: bool
) -> Tensor | None:
    if terms.dtype not in FLOATING_DTYPES:
        return None
    factors, terms = (as_rows(upcast_to_float32(tensor)) for tensor in (factors, terms))
    out = empty(spec[0], terms.dtype)
    offsets, rows = offsets.contiguous(), as_rows(out)
    native.C.segment_recurrence(array(factors), array(terms), array(offsets), array(rows), reverse)
    return out.to(spec[1])
