"""`vecdot` and `cross`."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import STORAGES, Batch
from opinfo.common.dims import along_any_dim
from opinfo.entry import WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def cross(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((B, J, 3)), b.other((B, J, 3)), dim=-1)
    yield call(b.jagged((B, 3, J)), b.dense((B, 3, 1)), dim=1)


OPS = [
    Op("linalg_vecdot", along_any_dim, dtypes=WIDE_FLOATS),
    Op("linalg_cross cross", cross, dtypes=WIDE_FLOATS, layouts=STORAGES),
]
