"""A batch seen along one of its ragged dims, in the form that the kernels take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.layout import Layout
from njt.core.ragged import Ragged
from njt.core.sizes import depends_on_data
from njt.core.tensor import JaggedTensor


def to_rows(joined: Tensor, dim: int) -> Tensor:
    """`(1, ..., total, ...)` to `(total, ...)`."""
    return joined.squeeze(0) if dim == 1 else joined.squeeze(0).movedim(dim - 1, 0)


def to_joined(rows: Tensor, dim: int) -> Tensor:
    return (rows if dim == 1 else rows.movedim(0, dim - 1)).unsqueeze(0)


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


class Along:
    """`rows` is `(total, ...)`, and each of `segments` is one run of `x` along the ragged `dim`.

    With one ragged dim a segment is a sequence. With two it is a line of a sequence's block, and
    `rows` keeps a dim of size 1 in the place of `dim`.
    """

    __slots__ = ("dim", "layout", "rows", "segments")

    def __init__(self, x: JaggedTensor, dim: int) -> None:
        data, layout = unpack(x)
        self.segments: Ragged = layout.ragged
        if layout.grid is not None:
            data, layout = layout.with_major(layout.dim + layout.minor_dim - dim, data)
            self.segments = layout.grid.lines  # type: ignore[union-attr]
        self.dim, self.layout, self.rows = dim, layout, to_rows(data, layout.dim)

    def each_row(self, rows: Tensor) -> JaggedTensor:
        """The batch that has these rows instead."""
        return wrap(to_joined(rows, self.layout.dim), self.layout)

    def each_segment(self, results: Tensor) -> Tensor:
        """One result per segment, as the tensor that has size 1 in `dim`."""
        layout = self.layout
        if layout.grid is None:
            return results.unsqueeze(self.dim)
        return wrap(to_joined(results, layout.dim), Layout(layout.ragged, layout.dim))
