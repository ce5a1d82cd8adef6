"""Adaptive average and max pooling."""

from typing import Any

import torch
import torch.nn.functional as F

from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32, upcast_to_float32
from njt.ops.common.fallback import run_per_sequence
from njt.ops.common.large import loop_is_faster, on_each_sequence
from njt.ops.common.windows.images import needs_a_loop
from njt.ops.common.windows.pooling import (
    along_dense_dim,
    in_each_rank,
    on_each_token,
    pooled_dims,
    pooling_indices,
)
from njt.ops.common.windows.resampling import Resampling
from njt.ops.common.windows.sliding import per_dim


@rule(
    *in_each_rank(
        "adaptive_avg_pool{}d", "adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices"
    ),
    "_adaptive_avg_pool2d _adaptive_avg_pool3d",
)
def _adaptive_pool(op: Op, x: JaggedTensor, output_size: Any, return_indices: bool = False) -> Any:
    dims, name = pooled_dims(op, x), name_of(op)
    is_max = "max" in name
    with_indices = is_max and (name.endswith("indices") or op is not getattr(F, name))
    x = autocast_to_float32(name.lstrip("_").removesuffix("_with_indices"), x)
    layout = x._layout
    if max(layout.dims) not in dims:
        return on_each_token(op, x, output_size)
    if needs_a_loop(x):
        return run_per_sequence(op, (x, output_size), {})
    if not x.dtype.is_floating_point:
        raise RuntimeError(f"expected a floating dtype, got {x.dtype}")
    sizes = per_dim(output_size, len(dims))
    is_global = all(type(size) is int and size == 1 for size in sizes)
    gives_a_dense_batch = min(layout.dims) in dims and all(type(size) is int for size in sizes)
    if gives_a_dense_batch and loop_is_faster(
        x, 0.3 if is_global and not is_max else 4 * len(dims)
    ):
        return on_each_sequence(lambda own: op(own, output_size), None, x)
    if layout.grid is not None and not is_max and min(layout.dims) in dims and is_global:
        for dim in layout.dims:
            layout.ragged_at(dim).require_at_least(1, "pooling needs at least one element")
        return x.mean(list(dims), keepdim=True)
    result: Any = upcast_to_float32(x) if len(dims) > 1 else x
    indices = None
    for dim, size in list(zip(dims, sizes))[::-1]:
        size = x.size(dim) if size is None else size
        if dim in layout.dims:
            resampling = Resampling(result, dim, size)
            if is_max:
                result, found, indices = resampling.maxima(indices)
            else:
                result = resampling.means()
        elif is_max:
            result, found = along_dense_dim(result, dim, torch.adaptive_max_pool1d, size)
            indices = None if indices is None else indices.gather(dim, found)
        else:
            result = along_dense_dim(result, dim, torch.adaptive_avg_pool1d, size)
        if with_indices:
            indices = pooling_indices(x, dim, found, indices)
    return (result.to(x.dtype), indices) if with_indices else result.to(x.dtype)
