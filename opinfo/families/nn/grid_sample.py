"""`F.grid_sample`."""

from __future__ import annotations

from collections.abc import Iterator

import torch.nn.functional as F

from opinfo.batches import Batch
from opinfo.common.layers import ON_GRIDS, grids, images
from opinfo.entry import Op, Skip
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def points(b: Batch) -> Iterator[Sample]:
    for x in grids(b, 2):
        yield call(x, b.dense((B, 3, 2, 2)), align_corners=False)
    yield call(images(b), b.jagged((B, J, 3, 2)), "bicubic", "border", True)
    yield call(b.dense((B, 2, 3, 4)), b.jagged((B, 3, J, 2)), "bilinear", "reflection", False)


COARSE = Skip("the dense CPU kernel rounds each coordinate to bfloat16", "bfloat16", ("autocast",))
OPS = [
    Op("grid_sample", points, title="F.grid_sample", call=F.grid_sample, marks=[COARSE], **ON_GRIDS)
]
