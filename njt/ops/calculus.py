"""`diff` and the trapezoid rule."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_takes_whole
from njt.kernels.moves import suits_moves
from njt.ops.common.dims import dims_within_sequences, is_feature, on_features
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index
from njt.ops.common.indexing.slices import slice_view


@rule("diff")
def _diff(
    op: Op, x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError("this op cannot run along the batch dim: the sequences do not line up")
    if n < 0:
        raise RuntimeError(f"n must not be negative, got {n}")
    if n == 0:
        return x.clone()
    if prepend is not None or append is not None:
        x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    assert isinstance(x, JaggedTensor)
    if is_feature(x, dim):
        return on_features(x, lambda data: data.diff(n, dim))
    for _ in range(n):
        x = _differences(x, dim)
    return x


def _differences(x: JaggedTensor, dim: int) -> JaggedTensor:
    later, layout = to_packed(slice_view(x, dim, slice(1, None)))
    if suits_moves(later):
        earlier = to_packed(slice_view(x, dim, slice(-1)))[0]
    else:  # a graph could not know that two slices have the same lengths
        rows = flat_index(x._layout, coordinates_of(layout))
        earlier = buffer_of(x).index_select(layout.dim, rows)
    return wrap(later ^ earlier if x.dtype is torch.bool else later - earlier, layout)


@rule("trapezoid trapz cumulative_trapezoid")
def _trapezoid(op: Op, y: Tensor, x: Any = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    if not isinstance(y, JaggedTensor):
        raise RuntimeError("if x is jagged, y must be too")
    if y.dtype is torch.bool or (x is not None and (dx is not None or x.dtype is torch.bool)):
        raise RuntimeError("expected numbers, and at most one of x and dx")
    (dim,) = dims_within_sequences(y, wrap_dim(dim, y.ndim))
    dtype = y.dtype if x is None else torch.promote_types(y.dtype, x.dtype)
    if dtype in (torch.float16, torch.bfloat16):  # the sum of neighbours may overflow
        wide = (None if t is None else t.float() for t in (y, x))
        areas = _trapezoid(op, *wide, dx=dx, dim=dim)  # type: ignore[arg-type]
        return areas if autocast_takes_whole("sum", y) else areas.to(dtype)
    sums = slice_view(y, dim, slice(1, None)) + slice_view(y, dim, slice(-1))
    if x is None:
        widths = 1 if dx is None else dx
    elif x.ndim == 1:
        if dim in y._layout.dims or y.size(dim) != len(x):
            raise RuntimeError(f"a 1-D x needs one value for each position of dim {dim}")
        widths = x.diff().view(-1, *[1] * (y.ndim - 1 - dim))
    else:
        widths = x[(*[None] * (y.ndim - x.ndim), ...)].diff(dim=dim)
    areas = sums * widths
    return (areas.cumsum(dim) if name_of(op).startswith("cumulative") else areas.sum(dim)) / 2
