"""Running dense code along a feature dim, and kernels along a ragged one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import depends_on_data, wrap_dim, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.kernels.common.indexing import gather_rows
from njt.kernels.common.indices import as_column
from njt.kernels.moves import suits_moves


def packed_to_rows(packed: Tensor, dim: int) -> Tensor:
    """`(1, ..., total, ...)` to `(total, ...)`."""
    return packed.squeeze(0) if dim == 1 else packed.squeeze(0).movedim(dim - 1, 0)


def rows_to_packed(rows: Tensor, dim: int) -> Tensor:
    return (rows if dim == 1 else rows.movedim(0, dim - 1)).unsqueeze(0)


def cells_to_rows(packed: Tensor, layout: Layout) -> Tensor:
    """As `packed_to_rows`, but no dim of size 1 is left in the place of a second ragged one."""
    if layout.grid is None:
        return packed_to_rows(packed, layout.dim)
    return packed.movedim(layout.dims, (1, 2)).squeeze((0, 2))


def rows_to_cells(rows: Tensor, layout: Layout) -> Tensor:
    if layout.grid is None:
        return rows_to_packed(rows, layout.dim)
    return rows.unsqueeze(1).unsqueeze(0).movedim((1, 2), layout.dims)


def with_spare_rows(dense: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
    """`dense`, made to compile even if the number of rows depends on data. It must keep them apart.

    Some of PyTorch's formulas ask whether a tensor is empty or has one element. Two more rows
    settle that.
    """
    if not depends_on_data(layout.total):
        return dense

    def trimmed(result: Tensor) -> Tensor:
        return result.narrow(layout.dim, 0, layout.total).clone()

    def run(data: Tensor, *args: Any, **kwargs: Any) -> Any:
        shape = [2 if dim == layout.dim else size for dim, size in enumerate(data.shape)]
        results = dense(torch.cat([data, data.new_ones(shape)], layout.dim), *args, **kwargs)
        return trimmed(results) if isinstance(results, Tensor) else [*map(trimmed, results)]

    return run


def as_one_feature(rows: Tensor, segments: Ragged) -> tuple[Tensor, Ragged] | None:
    """Rows that lie one feature after another in memory, as a vector with a segment for each
    feature of each segment. The kernels would otherwise transpose them. None if they do not.
    """
    if rows.ndim < 2 or not suits_moves(rows) or rows.stride(0) != 1 or rows.numel() == len(rows):
        return None
    if not (planes := rows.movedim(0, -1)).is_contiguous():
        return None
    firsts = torch.arange(0, rows.numel(), len(rows), device=rows.device).unsqueeze(1)
    offsets = F.pad((firsts + segments.starts).flatten(), (0, 1), value=rows.numel())
    return planes.flatten(), Ragged(offsets, rows.numel())


class AlongRaggedDim:
    """`rows` is `(total, ...)`, and each of `segments` is one run of `x` along the ragged `dim`.

    With one ragged dim a segment is a sequence. With two it is a line of a sequence's block, and
    `rows` keeps a dim of size 1 in the place of `dim`.
    """

    __slots__ = ("dim", "layout", "rows", "segments")

    def __init__(self, x: JaggedTensor, dim: int) -> None:
        data, layout = to_packed(x)
        self.segments: Ragged = layout.ragged
        if layout.grid is not None:
            data, layout = layout.with_major(layout.dim + layout.minor_dim - dim, data)
            self.segments = layout.grid.lines  # type: ignore[union-attr]
        self.dim, self.layout, self.rows = dim, layout, packed_to_rows(data, layout.dim)

    def each_row(self, rows: Tensor) -> JaggedTensor:
        """The batch that has these rows instead."""
        return wrap(rows_to_packed(rows, self.layout.dim), self.layout)

    def each_segment(self, results: Tensor) -> Tensor:
        """One result per segment, as the tensor that has size 1 in `dim`."""
        layout = self.layout
        if layout.grid is None:
            return results.unsqueeze(self.dim)
        return wrap(rows_to_packed(results, layout.dim), Layout(layout.ragged, layout.dim))


def on_features(x: JaggedTensor, dense: Callable[[Tensor], Tensor]) -> JaggedTensor:
    data, layout = to_packed(x)
    return wrap(dense(data), layout)


def is_feature(x: JaggedTensor, dim: int) -> bool:
    return dim > 0 and dim not in x._layout.dims


def take_positions(rows: Tensor, segments: Ragged, positions: Tensor) -> Tensor:
    """For each segment and feature, the element at the given position of the segment."""
    return gather_rows(rows, positions + as_column(segments.starts, positions))


def dims_within_sequences(x: JaggedTensor, dims: Any) -> list[int]:
    """The dims of a `dim` argument, in which None names them all."""
    chosen = wrap_dims(range(x.ndim) if dims is None else dims, x.ndim)
    if 0 in chosen or not chosen:
        raise RuntimeError("this op cannot run along the batch dim: give dim")
    return chosen


def along_dim(
    x: JaggedTensor,
    dim: Any,
    dense: Callable[[Tensor, int], Any],
    per_segment: Callable[[Tensor, Ragged], Any],
) -> Any:
    """Run `dense` along a feature dim, or `per_segment` along a ragged one. Tuples may result."""
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError("this op cannot run along the batch dim: the sequences do not line up")
    if dim in x._layout.dims:
        along = AlongRaggedDim(x, dim)
        flat, shape = as_one_feature(along.rows, along.segments), along.rows.shape
        results = per_segment(*flat or (along.rows, along.segments))

        def finish(rows: Tensor) -> Tensor:
            return along.each_row(rows.view(*shape[1:], -1).movedim(-1, 0) if flat else rows)

        return finish(results) if isinstance(results, Tensor) else [*map(finish, results)]
    data, layout = to_packed(x)
    results = dense(data, dim)
    return (
        wrap(results, layout) if isinstance(results, Tensor) else [wrap(t, layout) for t in results]
    )


def take_within(rows: Tensor, segments: Ragged, positions: Tensor) -> Tensor:
    """For each row and feature, the element at the given position of the row's own segment."""
    starts = segments.offsets.index_select(0, segments.ids)
    return gather_rows(rows, positions + as_column(starts, rows))


BATCH_FIRST = "the batch dim must stay first"
