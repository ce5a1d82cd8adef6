"""`diff` and the trapezoid rule."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import Batch
from opinfo.common.linalg import linalg_op
from opinfo.entry import Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def diff(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), dim=dim)
    yield call(b.jagged(), 2, b.ragged).jagged()
    if b.thorough:
        edge = b.resized(b.ragged, 1)
        yield call(b.jagged(), dim=b.ragged, prepend=b.dense(edge))
        yield call(b.jagged(), dim=b.ragged, append=b.other(lengths=b.other_lengths))


def integrals(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), dim=dim)
        yield call(b.jagged(), b.other(), dim=dim)
    yield call(b.jagged((B, J, 3)), dx=0.25)
    yield call(b.jagged((B, 3, J)), b.dense((3,)), dim=1)


OPS = [
    Op("diff", diff),
    *(linalg_op(names, integrals) for names in ("trapezoid trapz", "cumulative_trapezoid")),
]
