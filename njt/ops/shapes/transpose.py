"""`transpose`, `permute` and `movedim`. They are views of the buffer, gaps and all."""

from typing import Any

from torch import Tensor

from njt.core.autograd.link import buffer_of
from njt.core.rules import Op, rule
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import as_sizes, wrap_dim, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import view_of
from njt.ops.common.dims import BATCH_FIRST

# Moving dims


@rule("transpose swapdims swapaxes")
def _transpose(op: Op, x: JaggedTensor, dim0: Any = None, dim1: Any = None, **axes: int) -> Tensor:
    layout, ndim = x._layout, x._data.ndim
    if axes:
        dim0, dim1 = axes.get("axis0", dim0), axes["axis1"]
    a, b = wrap_dim(dim0, ndim), wrap_dim(dim1, ndim)
    if a + b == 1:
        return _swap_first_dims(x)
    if layout.sequence_first or (not (a and b) and a != b):
        raise RuntimeError(BATCH_FIRST)
    if layout.grid is not None:
        layout = layout.moved(lambda dim: b if dim == a else a if dim == b else dim)
    elif layout.dim == a or layout.dim == b:
        layout = Layout(layout.ragged, a + b - layout.dim, layout.gaps)
    else:
        return view_of(x, buffer_of(x).transpose(a, b), layout)
    layout.keeps_dense_strides = True
    return view_of(x, buffer_of(x).transpose(a, b), layout)


def _swap_first_dims(x: JaggedTensor) -> JaggedTensor:
    """`x.transpose(0, 1)`, in either direction."""
    layout = x._layout
    if layout.dims != (1,):
        raise RuntimeError("the batch dim must stay first")
    swapped = Layout(layout.ragged, 1, layout.gaps, sequence_first=not layout.sequence_first)
    data = buffer_of(x)
    return view_of(x, data.view_as(data), swapped)


def _permuted(x: JaggedTensor, order: list[int]) -> JaggedTensor:
    if order[0] != 0:
        raise RuntimeError(BATCH_FIRST)
    layout = x._layout.moved(order.index)
    layout.keeps_dense_strides = True
    return view_of(x, buffer_of(x).permute(order), layout)


@rule("permute")
def _permute(op: Op, x: JaggedTensor, *order: Any, dims: Any = None) -> Tensor:
    wrapped = wrap_dims(as_sizes(order) if dims is None else dims, x.ndim)
    if len(wrapped) != x.ndim:
        raise RuntimeError(f"expected an order of all {x.ndim} dims")
    return _permuted(x, wrapped)


@rule("movedim moveaxis")
def _movedim(op: Op, x: JaggedTensor, source: Any, destination: Any) -> Tensor:
    sources, destinations = wrap_dims(source, x.ndim), wrap_dims(destination, x.ndim)
    if len(sources) != len(destinations):
        raise RuntimeError("source and destination must name as many dims")
    order = [dim for dim in range(x.ndim) if dim not in sources]
    for place, dim in sorted(zip(destinations, sources)):
        order.insert(place, dim)
    return _permuted(x, order)


@rule("Tensor.mT.__get__ aten.mT")
def _matrix_transpose(op: Op, x: JaggedTensor) -> Tensor:
    if x.ndim == 2:
        raise RuntimeError(BATCH_FIRST)
    return x.transpose(-2, -1)


@rule("Tensor.mH.__get__ aten.mH adjoint")
def _adjoint(op: Op, x: JaggedTensor) -> Tensor:
    return x.mT.conj()


@rule("t Tensor.T.__get__ Tensor.H.__get__")
def _reverse_dims(op: Op, x: JaggedTensor) -> Tensor:
    raise RuntimeError(f"{BATCH_FIRST}; to transpose each sequence, use x.mT")
