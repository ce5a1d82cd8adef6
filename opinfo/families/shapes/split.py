"""`split`, `chunk`, `tensor_split` and `unbind`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import EVERY_ORDER, NONEMPTY, STORAGES, Batch
from opinfo.entry import Generator, Op
from opinfo.operands import B, J
from opinfo.references import picks_sequences
from opinfo.sample import Sample, call
from opinfo.variants import as_given


def unbind(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged()).gives(lambda x: x.parts)
    for dim in b.features:
        yield call(b.jagged(), dim)


def splitting(sections: Any, of_batch: Any) -> Generator:
    """`sections` and `of_batch` give the op's second argument from the size of the dim."""

    def generate(b: Batch) -> Iterator[Sample]:
        for dim in b.features:
            yield call(b.jagged(), sections(b.shape[dim]), dim)
        if b.size:
            yield call(b.jagged(), of_batch(b.size), 0).using(picks_sequences)

    return generate


def along_ragged(b: Batch) -> Iterator[Sample]:
    """Every sequence here is long enough to give as many pieces as the others."""
    x = b.jagged(lengths=tuple(5 + n % 4 for n in b.lengths))
    yield call(torch.chunk, x, 2, b.ragged).jagged()
    yield call(torch.tensor_split, x, 3, b.ragged).jagged()
    yield call(torch.tensor_split, x, [1, 4], b.ragged).jagged()
    yield call(torch.split, x, 4, b.ragged).jagged()


def uneven_sizes(size: int) -> list[int]:
    return [1, 0, size - 1]


OPS = [
    Op("vsplit", lambda b: [call(b.jagged(), [1, 3]).using(picks_sequences)]),
    Op("hsplit", lambda b: [call(b.jagged(), [1, 3]).jagged()]),
    Op("dsplit", lambda b: [call(b.jagged((B, J, 6)), 3)], layouts=STORAGES),
    Op("unbind", unbind, layouts=EVERY_ORDER),
    Op("chunk unsafe_chunk", splitting(lambda size: 4, lambda size: 3)),
    Op("split unsafe_split", splitting(lambda size: 4, lambda size: 3)),
    Op("split_with_sizes unsafe_split_with_sizes split", splitting(uneven_sizes, uneven_sizes)),
    Op("tensor_split", splitting(lambda size: 4, lambda size: [1, 3])),
    Op("", along_ragged, title="splitting the ragged dim", call=as_given, layouts=NONEMPTY,
       note="every sequence must give the same number of pieces"),
]  # fmt: skip
