"""`index_select`, `index_fill`, `index_add`, `index_copy` and `index_reduce`."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.sizes import require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import mutate, mutate_buffer
from njt.ops.common.indexing.advanced_index import (
    AdvancedIndex,
    layout_of_sequences,
    pick_sequences,
)
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.indexing.indices import (
    as_positions,
    host_or_device,
    in_sequences,
    on_device,
    require_positions,
    whole_sequences,
)
from njt.ops.common.layouts import ragged_in


def _as_vector(x: Tensor, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise IndexError("index must be a vector; for jagged indices, use x[index] or gather")
    if not isinstance(x, JaggedTensor):
        raise RuntimeError("a dense tensor cannot hold a jagged source; use scatter")
    return host_or_device(as_positions(index if index.ndim else index.unsqueeze(0)), x)


@rule("index_select")
def _index_select(op: Op, x: JaggedTensor, dim: int, index: Tensor) -> Tensor:
    index, dim = _as_vector(x, index), wrap_dim(dim, x.ndim)
    layout = x._layout
    if dim == 0:
        sequences = whole_sequences(index, layout.ragged, from_end=False)
        return pick_sequences(buffer_of(x), layout, sequences)
    if dim in layout.dims:
        data = buffer_of(x)
        return AdvancedIndex(data, layout, {dim: index}, from_end=False).read(data)
    data, layout = to_packed(x)
    return wrap(data.index_select(dim, on_device(index, data.device)), layout)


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
        return mutate(x, lambda data: fill(data, dim, on_device(index, data.device), value))
    rows = AdvancedIndex(x._data, layout, {dim: index}).rows.flatten()
    return mutate_buffer(x, lambda data: fill(data, layout.dim, rows, value))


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
        index = whole_sequences(index, layout.ragged, from_end=False)
        own.require_same(layout_of_sequences(layout, index, {d: d for d in layout.dims}))
    elif dim not in layout.dims:
        own.require_same(layout)
        index = on_device(index, x.device)
        return mutate(x, lambda data: write(data, dim, index, rows, *args, **kwargs))
    else:
        require(own.ragged.count == count, lambda: "source must have the same batch size")
        own.ragged_at(dim).require(
            lambda lengths: lengths == index.shape[0], "source needs one slice for each index"
        )
        for other in set(layout.dims) - {dim}:
            own.ragged_at(other).require_same(layout.ragged_at(other))
        sequences = torch.arange(count, device=index.device).unsqueeze(1)
        require_positions(layout.ragged_at(dim), dim, index)
        in_sequences(index, layout.ragged_at(dim), dim, sequences, from_end=False)
    if len(own.dims) > len(layout.dims):
        raise RuntimeError("source is ragged in a dim in which the batch is not")
    coords = coordinates_of(own)
    coords[dim] = look_up(on_device(index, x.device), coords[dim])
    at = flat_index(layout, coords)
    return mutate_buffer(x, lambda data: write(data, layout.dim, at, rows, *args, **kwargs))
