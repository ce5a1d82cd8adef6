"""`gather` and the scatters, in which every element has an index of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import Batch, names_sequence
from opinfo.entry import SUMMABLE, WIDE_FLOATS, Generator, Op
from opinfo.operands import J
from opinfo.sample import Sample, call


def positions(b: Batch, shape: Any, lengths: Any = None, unique: bool = False) -> Any:
    """Jagged indices into the ragged dim, as long as `lengths` says."""
    limits = iter(b.lengths or [5])

    def make(n: int) -> torch.Tensor:
        limit = next(limits)
        sizes = b.sequence_shape(n, shape)
        if unique:
            return torch.rand(b.sequence_shape(limit, shape)).argsort(shape.index(J) - 1)
        return torch.randint(max(limit, 1), sizes)

    return b.each(make, shape.index(J), lengths)


def row_positions(b: Batch, count: int) -> Any:
    """Dense indices: `count` for each sequence."""
    return b.rows(lambda n: torch.randint(max(n, 1), b.sequence_shape(count)))


def gather_indices(b: Batch) -> Iterator[tuple[int, Any, int]]:
    for dim in b.features:
        yield dim, b.ids(b.shape[dim], b.resized(dim, 3)), 0
    yield b.ragged, positions(b, b.shape), 0
    yield b.ragged, positions(b, b.shape, b.other_lengths), 0
    yield b.ragged, row_positions(b, 2), 1


def gather(b: Batch) -> Iterator[Sample]:
    for dim, index, length in gather_indices(b):
        yield b.needs(length, call(b.jagged(), dim, index))
    yield call(b.dense(b.resized(b.ragged, 5)), b.ragged, b.ids(5))
    if b.plain:
        # In range for the buffer and for the longest sequence, but not for sequence 1.
        ones = b.each(lambda n: torch.ones(n, 6, dtype=torch.int64))
        yield call(b.jagged(), 1, ones).raises(names_sequence(1)).bad_index()


def take_along_dim(b: Batch) -> Iterator[Sample]:
    for dim, index, length in gather_indices(b):
        yield b.needs(length, call(b.jagged(), index, dim))


def scatters(*args: Any, repeats: bool = True, **kwargs: Any) -> Generator:
    """Without `repeats`, no element is written twice, since which write wins is not defined."""

    def generate(b: Batch) -> Iterator[Sample]:
        for dim in b.features:
            shape = b.resized(dim, 3 if repeats else 1)
            yield call(b.jagged(), dim, b.ids(b.shape[dim], shape), b.other(shape), *args, **kwargs)
        index = positions(b, b.shape, unique=not repeats)
        yield call(b.jagged(), b.ragged, index, b.other(), *args, **kwargs)
        count = 3 if repeats else 1
        source = b.dense(b.resized(b.ragged, count))
        yield b.needs(
            1, call(b.jagged(), b.ragged, row_positions(b, count), source, *args, **kwargs)
        )
        if repeats:
            bins = b.dense(b.resized(b.ragged, 3))
            yield call(bins, b.ragged, b.ids(3), b.other(), *args, **kwargs)
        if b.plain:
            ones = b.each(lambda n: torch.ones(n, 6, dtype=torch.int64))
            yield call(b.jagged(), 1, ones, b.jagged(), *args).raises(names_sequence(1)).bad_index()

    return generate


def scatter(b: Batch) -> Iterator[Sample]:
    yield from scatters(repeats=False)(b)
    yield call(b.jagged(), b.ragged, positions(b, b.shape), 1)


def scatter_reduce(b: Batch) -> Iterator[Sample]:
    yield from scatters("amax")(b)
    if b.thorough:
        yield from scatters("mean", include_self=False)(b)


OPS = [
    Op("gather", gather),
    Op("take_along_dim", take_along_dim),
    Op("scatter", scatter),
    Op("scatter_add", scatters(), dtypes=SUMMABLE),
    Op("scatter_reduce", scatter_reduce, dtypes=WIDE_FLOATS),
]
