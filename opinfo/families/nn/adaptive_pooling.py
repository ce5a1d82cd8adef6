"""Adaptive average and max pooling."""

from __future__ import annotations

from collections.abc import Iterator

import torch.nn.functional as F

from opinfo.batches import Batch
from opinfo.common.layers import CHANNELS, ON_GRIDS, layer_op, on_grids
from opinfo.entry import Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call
from opinfo.variants import as_given


def adaptive_pooling(b: Batch) -> Iterator[Sample]:
    for size in (1, 3, 8):
        yield call(b.jagged(CHANNELS), size)
    yield call(b.jagged((B, J, 6)), 4)


def adaptive_grid_pools(dims: int) -> Iterator[Op]:
    adaptive = on_grids(dims, [3] * dims)
    yield Op(f"adaptive_avg_pool{dims}d _adaptive_avg_pool{dims}d", adaptive, **ON_GRIDS)
    name = f"adaptive_max_pool{dims}d"
    yield Op(name, adaptive, title=name, call=getattr(F, name), **ON_GRIDS)
    yield Op(f"{name}_with_indices", adaptive, aten={name: as_given}, **ON_GRIDS)


OPS = [
    layer_op("adaptive_avg_pool1d", adaptive_pooling),
    layer_op("adaptive_max_pool1d", adaptive_pooling),
    layer_op("adaptive_max_pool1d_with_indices", adaptive_pooling),
    *adaptive_grid_pools(2),
    *adaptive_grid_pools(3),
]
