"""Adaptive average and max pooling."""

from typing import Any

import torch
import torch.nn.functional as F

from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.kernels.dtypes import autocast_to_float32, upcast_to_float32
from njt.ops.common.per_sequence import run_per_sequence
from njt.ops.common.pooling import (
    along_dense_dim,
    in_each_rank,
    on_each_token,
    pooled_dims,
    pooling_indices,
)
from njt.ops.common.resampling import Resampling
from njt.ops.common.windows import per_dim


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
    if layout.grid is not None:
        return run_per_sequence(op, (x, output_size), {})
    if not x.dtype.is_floating_point:
        raise RuntimeError(f"expected a floating dtype, got {x.dtype}")
    result: Any = upcast_to_float32(x) if len(dims) > 1 else x
    indices = None
    for dim, size in list(zip(dims, per_dim(output_size, len(dims))))[::-1]:
        size = x.size(dim) if size is None else size
        if dim == layout.dim:
            resampling = Resampling(result, dim, size)
            result = resampling.maxima() if is_max else resampling.means()
        else:
            pool = torch.adaptive_max_pool1d if is_max else torch.adaptive_avg_pool1d
            result = along_dense_dim(result, dim, pool, size)
        if is_max:
            result, found = result
            indices = pooling_indices(x, dim, found, indices) if with_indices else None
    return (result.to(x.dtype), indices) if with_indices else result.to(x.dtype)
