"""`index_select`, `index_fill`, `index_add`, `index_copy` and `index_reduce`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opinfo.batches import NONEMPTY, Batch
from opinfo.entry import SUMMABLE, WIDE_FLOATS, Generator, Op
from opinfo.references import picks_sequences
from opinfo.sample import Sample, call


def index_select(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), dim, torch.tensor([1, 0, 1]))
    yield b.needs(1, call(b.jagged(), b.ragged, torch.tensor([0, 0])))
    yield b.needs(2, call(b.jagged(), b.ragged, torch.tensor([1, 0]))).bad_index()
    order = torch.randint(b.size, (5,)) if b.size else torch.arange(0)
    yield call(b.jagged(), 0, order).using(picks_sequences)


def index_writes(source: bool) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        for dim in b.features:
            value = b.other(b.resized(dim, 2)) if source else 1
            yield call(b.jagged(), dim, torch.tensor([1, 0]), value)
        value = b.dense(b.resized(b.ragged, 1)) if source else 1
        if all(b.lengths):
            yield call(b.jagged(), b.ragged, torch.tensor([0]), value)
        if b.plain:
            yield b.needs(2, call(b.jagged(), b.ragged, torch.tensor([1]), value)).bad_index()

    return generate


def index_reduce(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), dim, torch.tensor([1, 1]), b.other(b.resized(dim, 2)), "amax")
    source = b.dense(b.resized(b.ragged, 2))
    yield call(b.jagged(), b.ragged, torch.tensor([0, 0]), source, "mean", include_self=b.plain)


OPS = [
    Op("index_select", index_select),
    Op("index_add", index_writes(source=True), dtypes=SUMMABLE),
    Op("index_copy", index_writes(source=True)),
    Op("index_fill", index_writes(source=False)),
    Op("index_reduce", index_reduce, dtypes=WIDE_FLOATS, layouts=NONEMPTY),
]
