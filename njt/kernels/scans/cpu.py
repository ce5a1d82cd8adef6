"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference."""

from torch import Tensor

from njt.kernels import native
from njt.kernels.define import TensorSpec
from njt.kernels.native_calls import NUMBER_DTYPES, if_built, run_for_positions, run_unary


@if_built
def argsort(spec: TensorSpec, values: Tensor, offsets: Tensor, descending: bool) -> Tensor | None:
    return run_for_positions(native.C.segment_argsort, spec, values, offsets, descending)


@if_built
def scan(
    spec: TensorSpec, values: Tensor, offsets: Tensor, how: str, reverse: bool
) -> Tensor | None:
    if values.dtype not in NUMBER_DTYPES or how != "sum":
        return None
    return run_unary(native.C.segment_cumsum, spec, values, offsets, reverse)
