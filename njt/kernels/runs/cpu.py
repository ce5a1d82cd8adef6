"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference."""

from torch import Tensor

from njt.kernels.common import native
from njt.kernels.common.native import FLOATING_DTYPES, array, empty
from njt.kernels.common.native_calls import as_rows, if_built
from njt.kernels.define import TensorSpec


@if_built
def gather(spec: TensorSpec, values: Tensor, runs: Tensor, width: int, clamp: bool) -> Tensor:
    values, runs, out = as_rows(values).contiguous(), runs.contiguous(), empty(*spec)
    native.C.gather_runs(array(values), array(runs), array(as_rows(out, 2)), clamp, out.itemsize)
    return out


@if_built
def scatter(
    spec: TensorSpec, lines: Tensor, runs: Tensor, total: int, clamp: bool
) -> Tensor | None:
    if lines.dtype not in FLOATING_DTYPES:
        return None
    lines, runs, out = as_rows(lines, 2).contiguous(), runs.contiguous(), empty(*spec)
    native.C.scatter_runs(array(lines), array(runs), array(as_rows(out)), clamp)
    return out
