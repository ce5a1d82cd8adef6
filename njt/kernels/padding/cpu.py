"""Calls to the C++ kernels, which copy any dtype."""

from torch import Tensor

from njt.kernels.common import native
from njt.kernels.common.native import array, empty
from njt.kernels.common.native_calls import as_rows, if_built
from njt.kernels.define import TensorSpec


@if_built
def to_padded(
    spec: TensorSpec, values: Tensor, offsets: Tensor, length: int, fill: complex
) -> Tensor:
    values, offsets, filler = as_rows(values), offsets.contiguous(), values.new_full((1, 1), fill)
    out = empty(*spec)
    native.C.to_padded(
        array(values), array(offsets), array(filler), array(as_rows(out, 2)), out.itemsize
    )
    return out


@if_built
def from_padded(spec: TensorSpec, padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    padded, offsets, out = as_rows(padded, 2), offsets.contiguous(), empty(*spec)
    native.C.from_padded(array(padded), array(offsets), array(as_rows(out)), out.itemsize)
    return out
