"""Ops that read or write the slices of one dim that a vector of indices, or a slice, names."""

from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import mutate, mutate_stored, stored, unpack, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.ops.indexing import ALL, as_value, put
from njt.ops.picking import Picked, layout_of_sequences, pick_sequences
from njt.ops.places import address, as_positions, coordinates, in_range, look_up, ragged_in
from njt.ops.slicing import as_int


def _as_vector(x: Tensor, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise IndexError("index must be a vector; for jagged indices, use x[index] or gather")
    if not isinstance(x, JaggedTensor):
        raise RuntimeError("a dense tensor cannot hold a jagged source; use scatter")
    return as_positions(index if index.ndim else index.unsqueeze(0), x.device)


@rule("index_select")
def _index_select(op: Op, x: JaggedTensor, dim: int, index: Tensor) -> Tensor:
    index, dim = _as_vector(x, index), wrap_dim(dim, x.ndim)
    layout = x._layout
    if dim == 0:
        sequences = in_range(index, layout.ragged.count, 0, None, from_end=False)
        return pick_sequences(stored(x), layout, sequences)
    if dim in layout.dims:
        data = stored(x)
        return Picked(data, layout, {dim: index}, from_end=False).read(data)
    data, layout = unpack(x)
    return wrap(data.index_select(dim, index), layout)


def _target(op: Op, x: JaggedTensor) -> tuple[Any, Op]:
    """The tensor to change, and the method that does it in place."""
    name = name_of(op)
    return x if name.endswith("_") else x.clone(), getattr(Tensor, f"{name.removesuffix('_')}_")


@rule("index_fill index_fill_")
def _index_fill(op: Op, x: JaggedTensor, dim: int, index: Tensor, value: Any) -> Tensor:
    index, dim = _as_vector(x, index), wrap_dim(dim, x.ndim)
    x, fill = _target(op, x)
    layout = x._layout
    if dim and dim not in layout.dims:
        return mutate(x, lambda data: fill(data, dim, index, value))
    rows = Picked(x._data, layout, {dim: index}).rows.flatten()
    return mutate_stored(x, lambda data: fill(data, layout.dim, rows, value))


@rule("index_add index_copy index_reduce index_add_ index_copy_ index_reduce_")
def _index_write(
    op: Op, x: JaggedTensor, dim: int, index: Tensor, source: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    index, dim = _as_vector(x, index), wrap_dim(dim, x.ndim)
    if source.ndim != x.ndim:
        raise RuntimeError(f"source must have {x.ndim} dims")
    x, write = _target(op, x)
    layout, count = x._layout, x._layout.ragged.count
    rows, own = ragged_in(source, layout.dims)
    if dim == 0:
        index = in_range(index, count, 0, None, from_end=False)
        own.require_same(layout_of_sequences(layout, index, {d: d for d in layout.dims}))
    elif dim not in layout.dims:
        own.require_same(layout)
        return mutate(x, lambda data: write(data, dim, index, rows, *args, **kwargs))
    else:
        require(own.ragged.count == count, lambda: "source must have the same batch size")
        own.ragged_at(dim).require(
            lambda lengths: lengths == index.shape[0], "source needs one slice for each index"
        )
        for other in set(layout.dims) - {dim}:
            own.ragged_at(other).require_same(layout.ragged_at(other))
        sequences = torch.arange(count, device=index.device).unsqueeze(1)
        in_range(index, layout.ragged_at(dim).lengths.unsqueeze(1), dim, sequences, from_end=False)
    if len(own.dims) > len(layout.dims):
        raise RuntimeError("source is ragged in a dim in which the batch is not")
    places = coordinates(own)
    places[dim] = look_up(index, places[dim])
    at = address(layout, places)
    return mutate_stored(x, lambda data: write(data, layout.dim, at, rows, *args, **kwargs))


def require_shape_of(target: Tensor, src: Tensor) -> None:
    """Refuse a `src` that would only fit by broadcasting. Assigning it compares the lengths."""
    if src.ndim != target.ndim:
        raise RuntimeError(f"src must have {target.ndim} dims")
    ragged = {d for t in (target, src) if isinstance(t, JaggedTensor) for d in t._layout.dims}
    for dim in set(range(src.ndim)) - ragged:
        require(src.size(dim) == target.size(dim), lambda: f"src must be {list(target.shape)}")
    if isinstance(target, JaggedTensor):
        target._layout.require_same(ragged_in(src.detach(), target._layout.dims)[1])


def _replaced(x: Tensor, src: Tensor, dim: int, item: Any) -> Tensor:
    key = (*[ALL] * wrap_dim(dim, x.ndim), item)
    require_shape_of(x.detach()[key], src)
    return put(x.clone(), key, as_value(src, x))


@rule("select_scatter")
def _select_scatter(op: Op, x: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    return _replaced(x, src, dim, as_int(index))


@rule("slice_scatter")
def _slice_scatter(
    op: Op, x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    return _replaced(x, src, dim, slice(start, end, step))
