"""`flip` and `roll`."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import Batch
from opinfo.entry import Op
from opinfo.references import picks_sequences
from opinfo.sample import Sample, call


def flip(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), (dim,))
    yield call(b.jagged(), [d - b.ndim for d in b.inner])
    yield call(b.jagged(), (0,)).using(picks_sequences)


def roll(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), 1, dim)
    yield call(b.jagged(), -9, b.ragged)
    yield call(b.jagged(), [2] * len(b.inner), b.inner)
    yield call(b.jagged(), 1, 0).using(picks_sequences)


OPS = [
    Op("flip", flip),
    Op("fliplr", lambda b: [call(b.jagged())]),
    Op("flipud __reversed__", lambda b: [call(b.jagged()).using(picks_sequences)]),
    Op("roll", roll),
]
