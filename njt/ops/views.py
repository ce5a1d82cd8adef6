"""Views that move, add, drop or expand dims. They act on the stored data, gaps and all."""

from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import stored, view_of, wrap
from njt.core.layout import Layout
from njt.core.nested_int import is_ragged_size
from njt.core.rules import Op, rule
from njt.core.sequence_first import swap_first_dims
from njt.core.sizes import as_sizes, known, require, wrap_dim, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.ops.factories import layout_for, structure_of
from njt.ops.operands import align, broadcast, stretched_to

_BATCH_FIRST = "the batch dim must stay first"


@rule("alias conj _conj _neg_view Tensor.real.__get__ Tensor.imag.__get__ real imag view_as_real")
def _same_dims(op: Op, x: JaggedTensor) -> Tensor:
    data = stored(x)
    view = op(data)
    return x if view is data else view_of(x, view, x._layout)


@rule("view_as_complex")
def _view_as_complex(op: Op, x: JaggedTensor) -> Tensor:
    if x.ndim - 1 in x._layout.dims:
        raise RuntimeError("the last dim must have size 2, but it is ragged")
    return _same_dims(op, x)


# Moving dims


@rule("transpose swapdims swapaxes")
def _transpose(op: Op, x: JaggedTensor, dim0: Any = None, dim1: Any = None, **axes: int) -> Tensor:
    layout, ndim = x._layout, x._data.ndim
    if axes:
        dim0, dim1 = axes.get("axis0", dim0), axes["axis1"]
    a, b = wrap_dim(dim0, ndim), wrap_dim(dim1, ndim)
    if a + b == 1:
        return swap_first_dims(x)
    if layout.sequence_first or (not (a and b) and a != b):
        raise RuntimeError(_BATCH_FIRST)
    if layout.grid is not None:
        layout = layout.moved(lambda dim: b if dim == a else a if dim == b else dim)
    elif layout.dim == a or layout.dim == b:
        layout = Layout(layout.ragged, a + b - layout.dim, layout.gaps)
    return view_of(x, stored(x).transpose(a, b), layout)


def permuted(x: JaggedTensor, order: list[int]) -> JaggedTensor:
    if order[0] != 0:
        raise RuntimeError(_BATCH_FIRST)
    return view_of(x, stored(x).permute(order), x._layout.moved(order.index))


@rule("permute")
def _permute(op: Op, x: JaggedTensor, *order: Any, dims: Any = None) -> Tensor:
    wrapped = wrap_dims(as_sizes(order) if dims is None else dims, x.ndim)
    if len(wrapped) != x.ndim:
        raise RuntimeError(f"expected an order of all {x.ndim} dims")
    return permuted(x, wrapped)


@rule("movedim moveaxis")
def _movedim(op: Op, x: JaggedTensor, source: Any, destination: Any) -> Tensor:
    sources, destinations = wrap_dims(source, x.ndim), wrap_dims(destination, x.ndim)
    if len(sources) != len(destinations):
        raise RuntimeError("source and destination must name as many dims")
    order = [dim for dim in range(x.ndim) if dim not in sources]
    for place, dim in sorted(zip(destinations, sources)):
        order.insert(place, dim)
    return permuted(x, order)


@rule("Tensor.mT.__get__ aten.mT")
def _matrix_transpose(op: Op, x: JaggedTensor) -> Tensor:
    if x.ndim == 2:
        raise RuntimeError(_BATCH_FIRST)
    return x.transpose(-2, -1)


@rule("Tensor.mH.__get__ aten.mH adjoint")
def _adjoint(op: Op, x: JaggedTensor) -> Tensor:
    return x.mT.conj()


@rule("t Tensor.T.__get__ Tensor.H.__get__")
def _reverse_dims(op: Op, x: JaggedTensor) -> Tensor:
    raise RuntimeError(f"{_BATCH_FIRST}; to transpose each sequence, use x.mT")


# Adding and dropping dims


@rule("unsqueeze")
def _unsqueeze(op: Op, x: JaggedTensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, x.ndim + 1)
    if dim == 0:
        raise RuntimeError(_BATCH_FIRST)
    return view_of(x, stored(x).unsqueeze(dim), x._layout.moved(lambda old: old + (old >= dim)))


def _has_one_element_each(layout: Layout) -> bool:
    ragged = layout.ragged
    return ragged.is_on_host and ragged.min_length == ragged.max_length == 1


@rule("squeeze")
def _squeeze(op: Op, x: JaggedTensor, *dims: Any, dim: Any = None) -> Tensor:
    """Without dims this drops feature dims only, so that its result does not depend on the data."""
    layout = x._layout
    if dim is None and not dims:
        chosen = [dim for dim in range(1, x.ndim) if dim not in layout.dims]
    else:
        chosen = wrap_dims(as_sizes(dims) if dim is None else dim, x.ndim)
    if layout.dim in chosen and layout.grid is None and _has_one_element_each(layout):
        rest = [dim - (dim > layout.dim) for dim in chosen if dim != layout.dim]
        return x.select(layout.dim, 0).squeeze(rest)
    for ragged_dim in set(chosen) & set(layout.dims):
        layout.ragged_at(ragged_dim).require(
            lambda lengths: lengths != 1, "a ragged dim cannot be dropped from some sequences only"
        )
    data = stored(x)
    dropped = [d for d in chosen if d and d not in layout.dims and known(data.shape[d] == 1)]
    result = view_of(x, data.squeeze(dropped), layout.without_dims(dropped))
    return result.select(0, 0) if 0 in chosen and known(x.size(0) == 1) else result


@rule("atleast_1d atleast_2d atleast_3d")
def _at_least(op: Op, *tensors: Any) -> Any:
    results = [
        op(tensor) if not isinstance(tensor, JaggedTensor)
        else tensor.unsqueeze(-1) if op(tensor._data.detach()).ndim > tensor.ndim
        else tensor
        for tensor in as_sizes(tensors)
    ]  # fmt: skip
    return results[0] if len(results) == 1 else tuple(results)


# Expanding


@rule("expand broadcast_to", takes_ragged_size=True)
def _expand(op: Op, x: Tensor, *args: Any, size: Any = None, implicit: bool = False) -> Tensor:
    sizes = as_sizes(args) if size is None else list(size)
    if isinstance(x, JaggedTensor):
        if len(sizes) != x.ndim:
            raise RuntimeError(f"expected {x.ndim} sizes, since {_BATCH_FIRST}")
        own = x._layout
        kept = [dim for dim in (0, *own.dims) if type(sizes[dim]) is int and sizes[dim] == -1]
        for dim in own.dims:
            if dim not in kept and not is_ragged_size(sizes[dim]):
                raise RuntimeError(f"dim {dim} is ragged, so it cannot expand to {sizes[dim]}")
        if not any(is_ragged_size(n) for dim, n in enumerate(sizes) if dim not in own.dims):
            return _expand_features(x, sizes, kept)
        sizes = [x.size(dim) if dim in kept else n for dim, n in enumerate(sizes)]
    elif type(sizes[0]) is int and sizes[0] == -1 and x.ndim == len(sizes):
        sizes[0] = x.shape[0]
    layout, shape = layout_for(sizes)
    layout = layout.to(x.device)
    return wrap(align(x, layout, len(sizes)).expand(shape), layout)


def _expand_features(x: JaggedTensor, sizes: list[Any], kept: list[int]) -> Tensor:
    layout = x._layout
    if 0 not in kept:
        require(sizes[0] == layout.ragged.count, lambda: "the batch size cannot change")
    for dim in layout.dims:
        if dim not in kept:
            wanted = structure_of(sizes[dim])
            x = stretched_to(x, Layout(wanted, dim))
            x._layout.ragged_at(dim).require_same(wanted)
    shape = [-1 if dim == 0 or dim in layout.dims else n for dim, n in enumerate(sizes)]
    return view_of(x, stored(x).expand(shape), x._layout)


@rule("expand_as")
def _expand_as(op: Op, x: Tensor, other: Tensor) -> Tensor:
    return _expand(op, x, other.shape)


@rule("broadcast_tensors")
def _broadcast_tensors(op: Op, *tensors: Any) -> tuple[Tensor, ...]:
    operands = as_sizes(tensors)
    dense, layout = broadcast(operands)
    expanded = torch.broadcast_tensors(*dense)
    sizes = list(wrap(expanded[0].detach(), layout).shape)
    return tuple(_expand(op, operand, sizes) for operand in operands)
