"""Views that keep the dims in place: `alias`, `conj`, `real`, `imag` and their kin."""

from torch import Tensor

from njt.core.autograd.link import buffer_of
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import view_of


@rule("alias conj _conj _neg_view Tensor.real.__get__ Tensor.imag.__get__ real imag view_as_real")
def _same_dims(op: Op, x: JaggedTensor) -> Tensor:
    data = buffer_of(x)
    view = op(data)
    return x if view is data else view_of(x, view, x._layout)


@rule("view_as_complex")
def _view_as_complex(op: Op, x: JaggedTensor) -> Tensor:
    if x.ndim - 1 in x._layout.dims:
        raise RuntimeError("the last dim must have size 2, but it is ragged")
    return _same_dims(op, x)
