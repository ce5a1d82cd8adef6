"""`squeeze`, `unsqueeze` and `atleast_3d`."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import Batch
from opinfo.common.calls import alone
from opinfo.entry import FIXED_SHAPE, Op
from opinfo.operands import B, J, Sequences
from opinfo.sample import Sample, call


def squeeze(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((*b.shape, 1)), -1)
    yield call(b.jagged((B, 1, *b.shape[1:])), 1)
    yield call(b.jagged((B, 1, *b.shape[1:], 1)), (1, -1))
    if b.features:
        yield call(b.jagged(), b.features[0])
    if b.plain:
        ones_gone = call(b.jagged((B, 1, J, 1, 6), lengths=(2, 3, 5)))
        yield ones_gone.gives(lambda x: Sequences([part.squeeze() for part in x.parts]))


def unsqueeze(b: Batch) -> list[Sample]:
    return [call(b.jagged(), dim) for dim in (*b.inner, -1)]


OPS = [
    Op("squeeze", squeeze, marks=[FIXED_SHAPE]),
    Op("unsqueeze", unsqueeze, marks=[FIXED_SHAPE]),
    Op("atleast_1d atleast_2d atleast_3d", alone),
]
