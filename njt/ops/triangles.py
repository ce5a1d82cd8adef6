"""The diagonals and triangles of each sequence's matrices."""

from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import mutate, standing_for_a_view, stored, unpack, view_of, wrap
from njt.core.layout import Layout
from njt.core.ragged import Ragged
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import Size, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.kernels.moving import copy_to_rows_
from njt.ops.index_along import require_shape_of
from njt.ops.places import address, coordinates, element_coordinates, layout_of, resized
from njt.ops.slicing import through_rows

_NOT_THE_BATCH_DIM = "the batch dim cannot be a dim of the matrices"


@rule("tril triu tril_ triu_")
def _triangle(op: Op, x: JaggedTensor, diagonal: Size = 0) -> Tensor:
    if x.ndim < 3:
        raise RuntimeError(_NOT_THE_BATCH_DIM)
    name, layout = name_of(op), x._layout.packed

    def outside(data: Tensor) -> Tensor:
        places = element_coordinates(data, layout)
        above = places[x.ndim - 1] - places[x.ndim - 2]
        return above > diagonal if name.startswith("tril") else above < diagonal

    if name.endswith("_"):
        return mutate(x, lambda data: data.masked_fill_(outside(data), 0))
    data = unpack(x)[0]
    return wrap(data.masked_fill(outside(data), 0), layout)


@rule("diagonal")
def _diagonal(
    op: Op | None, x: JaggedTensor, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> JaggedTensor:
    data, layout, dims = stored(x), x._layout, wrap_dims([dim1, dim2], x.ndim)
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
        across: Any = width
        if layout.grid is not None:
            minor = layout.grid.minor
            across = minor.host_lengths if lengths.is_cpu else minor.lengths
        return (lengths - skipped[layout.dim]).clamp_max(across - skipped[other]).clamp_min(0)

    result = Layout(resized(layout.ragged, diagonal_lengths), x.ndim - 2)
    sequences, positions = coordinates(result).values()
    places = {0: sequences, **{dim: positions + skip for dim, skip in skipped.items()}}
    rows = address(layout, places)
    if layout.grid is None:
        rows = rows * width + places[other]
    matrix = data.movedim((layout.dim, other), (-2, -1))
    diagonal = view_of(x, matrix.flatten(-2), through_rows(result, rows))
    # That is a copy only if the ragged dim and a regular one cannot merge.
    can_merge = layout.ragged.traced or matrix.stride(-2) == width * matrix.stride(-1)
    if not (can_merge or min(matrix.shape[-2:]) <= 1):
        standing_for_a_view(diagonal)
    return diagonal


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
    data, layout = unpack(x)
    last = x.ndim - 1
    if last not in layout.dims:
        return wrap(torch.diag_embed(data, offset), layout).movedim((-2, -1), dims)
    if layout.grid is not None:
        raise RuntimeError("the result would have more than two ragged dims")
    extra, own = abs(offset), layout.ragged
    side: Ragged = (
        resized(own, lambda n: n + extra, own.total + own.count * extra) if extra else own
    )
    result = layout_of({last: side, last + 1: side})
    row, column = (own.positions + torch.sym_max(skip, 0) for skip in (-offset, offset))
    rows = address(result, {0: own.ids, last: row, last + 1: column})
    cells = copy_to_rows_(data.new_zeros(*data.shape[:last], result.total), last, rows, data)
    return wrap(cells.unsqueeze(-1), result).movedim((-2, -1), dims)
