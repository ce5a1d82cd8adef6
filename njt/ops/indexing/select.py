"""`select`, `narrow`, `slice`, and their scatters. A jagged result is a view."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of
from njt.core.rules import Op, rule
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.sizes import Size, is_negative, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_dense_view, copied_view
from njt.core.views.mutation import mutate_buffer, view_of
from njt.ops.common.indexing.advanced_index import AdvancedIndex
from njt.ops.common.indexing.indices import as_int
from njt.ops.common.indexing.slices import line_at, slice_view
from njt.ops.common.layouts import require_shape_of, structure_of
from njt.ops.common.sequences import sequence_of


def _replaced(x: Tensor, src: Tensor, dim: int, item: Any) -> Tensor:
    key = (*[slice(None)] * wrap_dim(dim, x.ndim), item)
    require_shape_of(x.detach()[key], src)
    result = x.clone()
    result[key] = src
    return result


@rule("select_scatter")
def _select_scatter(op: Op, x: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    return _replaced(x, src, dim, as_int(index))


@rule("slice_scatter")
def _slice_scatter(
    op: Op, x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    return _replaced(x, src, dim, slice(start, end, step))


@rule("aten.slice")
def _slice(
    op: Op, x: JaggedTensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    return slice_view(x, wrap_dim(dim, x.ndim), slice(start, end, step))


@rule("select")
def _select(op: Op, x: JaggedTensor, dim: int, index: Any) -> Tensor:
    data, layout, dim, index = buffer_of(x), x._layout, wrap_dim(dim, x.ndim), as_int(index)
    if dim == 0:
        return sequence_of(x, index)
    if dim not in layout.dims:
        return view_of(x, data.select(dim, index), layout.without_dims([dim]))
    if layout.grid is not None:
        return view_of(x, *line_at(data, layout, dim, index))
    return _at_positions(x, {}, {dim: index})


@rule("narrow")
def _narrow(op: Op, x: JaggedTensor, dim: int, start: Any, length: Any) -> Tensor:
    data, layout, dim = buffer_of(x), x._layout, wrap_dim(dim, x.ndim)
    start, length = as_int(start), as_int(length)
    if dim == 0:
        count = layout.ragged.count
        _ = data.new_empty(count, 0).narrow(0, start, length)  # for its checks
        start = start + count if is_negative(start) else start
        return slice_view(x, 0, slice(start, start + length))
    if dim not in layout.dims:
        return view_of(x, data.narrow(dim, start, length), layout)
    ragged = layout.ragged_at(dim)
    if is_ragged_size(length):
        wanted = structure_of(length)
        result = slice_view(x, dim, slice(start, None))
        result = slice_view(result, dim, slice(None, length))
        wanted.require_same(result._layout.ragged_at(dim))
        return result
    require(length >= 0, lambda: "length must not be negative")
    from_end = is_negative(start)
    if from_end:
        require(start + length <= 0, lambda: "start + length is past the end")
    needed = -start if from_end else start + length
    shown = needed if isinstance(needed, int) else "more"
    ragged.require_at_least(needed, f"each sequence needs {shown} elements in dim {dim}")
    positions = torch.arange(length, device=data.device) + start
    return _at_positions(x, {dim: positions}, {})


def _at_positions(x: JaggedTensor, indices: dict[int, Tensor], points: dict[int, Size]) -> Tensor:
    """The same positions of each sequence. They are a copy, which acts as a view."""

    def index(base: JaggedTensor) -> AdvancedIndex:
        return AdvancedIndex(buffer_of(base), base._layout, dict(indices), dict(points))

    def take(base: JaggedTensor) -> Tensor:
        return index(base).read(buffer_of(base))

    def put(base: JaggedTensor, value: Tensor) -> None:
        mutate_buffer(base, lambda data: index(base).write(data, value, False))

    return (copied_dense_view if x._layout.grid is None else copied_view)(x, take, put)  # type: ignore[arg-type]
