"""`diagonal`, `diag_embed`, `tril` and `triu`, of each sequence's matrices."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_view
from njt.core.views.mutation import mutate, view_of
from njt.kernels.common.indexing import copy_to_rows_
from njt.ops.common.indexing.coordinates import coordinates_of, element_coordinates, flat_index
from njt.ops.common.indexing.slices import through_rows
from njt.ops.common.large import loop_is_faster, on_each_sequence
from njt.ops.common.layouts import layout_of, require_shape_of

_NOT_THE_BATCH_DIM = "the batch dim cannot be a dim of the matrices"


@rule("tril triu tril_ triu_")
def _triangle(op: Op, x: JaggedTensor, diagonal: Size = 0) -> Tensor:
    if x.ndim < 3:
        raise RuntimeError(_NOT_THE_BATCH_DIM)
    name, layout = name_of(op), x._layout.packed

    def outside(data: Tensor) -> Tensor:
        coords = element_coordinates(data, layout)
        above = coords[x.ndim - 1] - coords[x.ndim - 2]
        return above > diagonal if name.startswith("tril") else above < diagonal

    if name.endswith("_"):
        return mutate(x, lambda data: data.masked_fill_(outside(data), 0))
    if loop_is_faster(x, 1 if layout.grid is None else 8):
        return on_each_sequence(lambda own: op(own, diagonal), layout, x)
    data = to_packed(x)[0]
    return wrap(data.masked_fill(outside(data), 0), layout)


@rule("diagonal")
def _diagonal(
    op: Op | None, x: JaggedTensor, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> JaggedTensor:
    data, layout, dims = buffer_of(x), x._layout, wrap_dims([dim1, dim2], x.ndim)
    if 0 in dims:
        raise RuntimeError(f"{_NOT_THE_BATCH_DIM}: give dim1 and dim2")
    if not set(dims) & set(layout.dims):
        return view_of(x, data.diagonal(offset, *dims), layout.without_dims(dims))
    if not set(dims) >= set(layout.dims):
        raise RuntimeError("of two ragged dims, the matrices must have both or neither")
    skipped = dict(zip(dims, (torch.sym_max(-offset, 0), torch.sym_max(offset, 0))))
    (other,) = set(dims) - {layout.dim}
    width = data.shape[other]

    def diagonal_lengths(lengths: Tensor) -> Tensor:
        across: Any = width if layout.grid is None else layout.grid.minor.lengths_beside(lengths)
        return (lengths - skipped[layout.dim]).clamp_max(across - skipped[other]).clamp_min(0)

    result = Layout(layout.ragged.map_lengths(diagonal_lengths), x.ndim - 2)
    sequences, positions = coordinates_of(result).values()
    coords = {0: sequences, **{dim: positions + skip for dim, skip in skipped.items()}}
    rows = flat_index(layout, coords)
    if layout.grid is None:
        rows = rows * width + coords[other]
    order, result = (layout.dim, other), through_rows(result, rows)
    matrix = data.movedim(order, (-2, -1))
    can_merge = layout.ragged.traced or matrix.stride(-2) == width * matrix.stride(-1)
    if can_merge or min(matrix.shape[-2:]) <= 1:
        return view_of(x, matrix.flatten(-2), result)
    return copied_view(
        x, lambda base: wrap(buffer_of(base).movedim(order, (-2, -1)).flatten(-2), result)
    )


@rule("linalg_diagonal")
def _diagonal_of_last_dims(
    op: Op, x: JaggedTensor, offset: Size = 0, dim1: int = -2, dim2: int = -1
) -> Tensor:
    return _diagonal(None, x, offset, dim1, dim2)


@rule("diagonal_scatter")
def _diagonal_scatter(
    op: Op, x: JaggedTensor, src: Tensor, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    if not isinstance(x, JaggedTensor):
        raise RuntimeError("a dense tensor cannot hold a jagged source")
    # With the two dims last, ragged first, a contiguous copy's diagonal is sure to be a view.
    dims = wrap_dims([dim1, dim2], x.ndim)
    if 0 in dims:
        raise RuntimeError(f"{_NOT_THE_BATCH_DIM}: give dim1 and dim2")
    if dims[1] == x._layout.dim:
        dims, offset = dims[::-1], -offset
    result = x.movedim(dims, (-2, -1)).clone(memory_format=torch.contiguous_format)
    target = _diagonal(None, result, offset, -2, -1)  # type: ignore[arg-type]
    require_shape_of(target, src)
    target[...] = src
    return result.movedim((-2, -1), dims)


@rule("diag_embed")
def _diag_embed(
    op: Op, x: JaggedTensor, offset: Size = 0, dim1: int = -2, dim2: int = -1
) -> Tensor:
    dims = wrap_dims([dim1, dim2], x.ndim + 1)
    if 0 in dims:
        raise RuntimeError(_NOT_THE_BATCH_DIM)
    data, layout = to_packed(x)
    last = x.ndim - 1
    if last not in layout.dims:
        return wrap(torch.diag_embed(data, offset), layout).movedim((-2, -1), dims)
    if layout.grid is not None:
        raise RuntimeError("the result would have more than two ragged dims")
    extra, own = abs(offset), layout.ragged
    side = own.affine(1, extra)
    result = layout_of({last: side, last + 1: side})
    row, column = (own.positions + torch.sym_max(skip, 0) for skip in (-offset, offset))
    rows = flat_index(result, {0: own.ids, last: row, last + 1: column})
    cells = copy_to_rows_(data.new_zeros(*data.shape[:last], result.total), last, rows, data)
    return wrap(cells.unsqueeze(-1), result).movedim((-2, -1), dims)
