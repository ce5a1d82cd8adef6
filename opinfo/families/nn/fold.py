"""`F.unfold` and `F.fold`."""

from __future__ import annotations

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from opinfo.batches import Batch, names_sequence
from opinfo.common.layers import ON_GRIDS, grids, images
from opinfo.entry import Op
from opinfo.sample import Sample, call
from opinfo.variants import as_given


def patches(b: Batch) -> Iterator[Sample]:
    for x in grids(b, 2):
        yield call(x, [2, 2], [1, 1], [0, 0], [2, 2])
        yield call(x, [3, 2], [1, 2], [1, 2], [2, 1])
    if b.plain:
        yield call(images(b), [6, 1], [1, 1], [0, 0], [1, 1]).raises(names_sequence(1))


def there_and_back(x: Tensor, *options: list[int]) -> Tensor:
    return F.fold(F.unfold(x, *options).sin(), x.shape[2:], *options)


OPS = [
    Op("", patches, title="F.unfold", call=F.unfold, aten={"im2col": as_given}, **ON_GRIDS),
    Op("fold", patches, title="F.fold", call=there_and_back, **ON_GRIDS),
]
