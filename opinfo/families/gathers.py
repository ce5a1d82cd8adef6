"""The part of the indexing family that gathers or scatters by tensors of indices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..batches import NONEMPTY, STORAGES, Batch, names_sequence
from ..entry import WIDE_FLOATS, Generator, Op
from ..operands import B, J
from ..sample import Sample, call

SUMMABLE = (*WIDE_FLOATS, torch.int64)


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
        yield call(b.jagged(), 1, ones).raises(names_sequence(1))


def take_along_dim(b: Batch) -> Iterator[Sample]:
    for dim, index, length in gather_indices(b):
        yield b.needs(length, call(b.jagged(), index, dim))


def scatters(*args: Any, repeats: bool = True, **kwargs: Any) -> Generator:
    """Without `repeats`, no place is written twice, since which write wins is not defined."""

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
            yield call(b.jagged(), 1, ones, b.jagged(), *args).raises(names_sequence(1))

    return generate


def scatter(b: Batch) -> Iterator[Sample]:
    yield from scatters(repeats=False)(b)
    yield call(b.jagged(), b.ragged, positions(b, b.shape), 1)


def scatter_reduce(b: Batch) -> Iterator[Sample]:
    yield from scatters("amax")(b)
    if b.thorough:
        yield from scatters("mean", include_self=False)(b)


def index_writes(source: bool) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        for dim in b.features:
            value = b.other(b.resized(dim, 2)) if source else 1
            yield call(b.jagged(), dim, torch.tensor([1, 0]), value)
        value = b.dense(b.resized(b.ragged, 1)) if source else 1
        if all(b.lengths):
            yield call(b.jagged(), b.ragged, torch.tensor([0]), value)
        if b.plain:
            yield b.needs(2, call(b.jagged(), b.ragged, torch.tensor([1]), value))

    return generate


def index_reduce(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), dim, torch.tensor([1, 1]), b.other(b.resized(dim, 2)), "amax")
    source = b.dense(b.resized(b.ragged, 2))
    yield call(b.jagged(), b.ragged, torch.tensor([0, 0]), source, "mean", include_self=b.plain)


def masked_scatter(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.mask(), b.other())


def select_scatter(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        shape = (*b.shape[:dim], *b.shape[dim + 1 :])
        sample = call(b.jagged(), b.other(shape) if J in shape else b.dense(shape), dim, -1)
        yield b.needs(dim == b.ragged, sample)


def slice_scatter(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), b.other(b.resized(dim, 1)), dim, 1, 2)
    yield call(b.jagged(), b.other(lengths=tuple(n - 1 for n in b.lengths)), b.ragged, 1)


def diagonal_scatter(b: Batch) -> list[Sample]:
    return [call(b.jagged((B, J, 3, 4)), b.other((B, J, 3)), 1, -2, -1)]


OPS = [
    Op("gather", gather),
    Op("take_along_dim", take_along_dim),
    Op("scatter", scatter),
    Op("scatter_add", scatters(), dtypes=SUMMABLE),
    Op("scatter_reduce", scatter_reduce, dtypes=WIDE_FLOATS),
    Op("index_add", index_writes(source=True), dtypes=SUMMABLE),
    Op("index_copy", index_writes(source=True)),
    Op("index_fill", index_writes(source=False)),
    Op("index_reduce", index_reduce, dtypes=WIDE_FLOATS, layouts=NONEMPTY),
    Op("masked_scatter", masked_scatter),
    Op("select_scatter", select_scatter),
    Op("slice_scatter", slice_scatter, layouts=NONEMPTY),
    Op("diagonal_scatter", diagonal_scatter, layouts=STORAGES),
    Op("take", lambda b: [call(b.dense((7, 3)), b.ids(21))], note="from a dense table"),
]
