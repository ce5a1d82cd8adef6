"""Vector and matrix norms, and `dist`."""

import math
from typing import Any

import torch
from torch import Tensor

from njt.core.rules import Op, rule
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32, upcast_to_float32
from njt.kernels.segments import segment_reduce
from njt.ops.common.reduction import (
    chosen_dims,
    reduce_dims,
    require_inexact,
    root,
    segment_sum,
    squared_magnitude,
)


@rule("linalg_vector_norm")
def _vector_norm(
    op: Op | None,
    x: JaggedTensor,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        require_inexact(rows)
        rows = autocast_to_float32("linalg_vector_norm", rows) if dtype is None else rows.to(dtype)
        wide = upcast_to_float32(rows)
        if ord == 2:
            norms = root(segment_sum(squared_magnitude(wide), segments))
        elif ord == 1:
            norms = segment_sum(wide.abs(), segments)
        elif ord == 0:
            norms = segment_sum(torch.linalg.vector_norm(wide.unsqueeze(-1), 0, -1), segments)
        elif math.isinf(ord):
            norms = segment_reduce(wide.abs(), segments.offsets, "amax" if ord > 0 else "amin")
        else:
            zero = wide == 0  # whose gradient is 0 for every order
            powers = wide.abs().masked_fill(zero, 1).pow(ord)
            norms = root(
                segment_sum(powers.masked_fill(zero, 0 if ord > 0 else math.inf), segments), ord
            )
        return norms.to(rows.dtype.to_real())

    def dense(data: Tensor, dims: list[int]) -> Tensor:
        return torch.linalg.vector_norm(data, ord, dims, True, dtype=dtype)

    return reduce_dims(x, dim, keepdim, dense, per_segment, ord < 0 or ord == math.inf)


@rule("norm")
def _norm(
    op: Op, x: JaggedTensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if p == "nuc":
        return _matrix_norm(None, x, p, (-2, -1) if dim is None else dim, keepdim, dtype)
    return _vector_norm(None, x, 2 if p in ("fro", None) else p, dim, keepdim, dtype)


@rule("linalg_norm")
def _linalg_norm(
    op: Op,
    x: JaggedTensor,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    dims = chosen_dims(x, dim)
    if len(dims) == 1 or (ord is None and (dim is None or len(dims) == 2)):
        return _vector_norm(None, x, 2 if ord is None else ord, dim, keepdim, dtype)
    return _matrix_norm(None, x, ord, dims if dim is None else dim, keepdim, dtype)


@rule("linalg_matrix_norm")
def _matrix_norm(
    op: Op | None,
    x: JaggedTensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    dims = [wrap_dim(each, x.ndim) for each in dim]
    if len(set(dims)) != 2 or 0 in dims:
        raise RuntimeError("a matrix norm needs two dims, neither of them the batch dim")
    if ord == "fro":
        return _vector_norm(None, x, 2, dims, keepdim, dtype)
    if ord in ("nuc", 2, -2):
        wide = autocast_to_float32("linalg_matrix_norm", x) if dtype is None else x.to(dtype)
        values = torch.linalg.svdvals(wide.movedim(dims, (-2, -1)))
        norms = values.sum(-1) if ord == "nuc" else values.amax(-1) if ord > 0 else values.amin(-1)
        return norms.unsqueeze(min(dims)).unsqueeze(max(dims)) if keepdim else norms
    if abs(ord) not in (1, math.inf):
        raise RuntimeError(f"there is no matrix norm of order {ord}")
    summed, compared = dims if abs(ord) == 1 else reversed(dims)
    sums = _vector_norm(None, x, 1, summed, True, dtype)
    norms = sums.amax(compared, True) if ord > 0 else sums.amin(compared, True)
    return norms if keepdim else norms.squeeze(dims)


@rule("dist")
def _distance(op: Op, x: Tensor, other: Tensor, p: Any = 2) -> Tensor:
    x, other = (autocast_to_float32("dist", operand) for operand in (x, other))
    return torch.linalg.vector_norm(x - other, p)
