"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference."""

from torch import Tensor
from torch.types import Number

from njt.kernels.common import native
from njt.kernels.common.native import FLOATING_DTYPES, array, empty
from njt.kernels.common.native_calls import as_rows, if_built
from njt.kernels.define import TensorSpec


@if_built
def copy(spec: TensorSpec, values: Tensor, moves: Tensor, rows: int, fill: Number) -> Tensor | None:
    if not values.numel():
        return None
    values, moves, out = as_rows(values, 2), moves.contiguous(), empty(*spec)
    filler = out.new_full((), fill)
    native.C.copy_moves(array(values), array(moves), array(out), array(filler), out.itemsize)
    return out


@if_built
def undo(spec: TensorSpec, values: Tensor, moves: Tensor, rows: int) -> Tensor | None:
    if values.dtype not in FLOATING_DTYPES or not values.numel():
        return None
    values, moves, out = as_rows(values, 2), moves.contiguous(), empty(*spec)
    native.C.undo_moves(array(values), array(moves), array(out))
    return out
