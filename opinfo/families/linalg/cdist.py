"""`cdist`."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import STORAGES, Batch
from opinfo.entry import WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def cdist(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((B, J, 6)), b.dense((B, 3, 6)), 2.0)
    yield call(b.dense((3, 6)), b.jagged((B, J, 6)), 1.0)
    yield call(b.jagged((B, J, 6)), b.other((B, J, 6), lengths=b.other_lengths), 2.0)


OPS = [
    Op("cdist", cdist, dtypes=WIDE_FLOATS, layouts=STORAGES,
       aten={"_cdist_forward": lambda op, *args: op(*args, None)}),
]  # fmt: skip
