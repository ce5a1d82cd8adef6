"""`select`, `narrow`, `slice`, and their scatters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

import njt
from opinfo.batches import EVERY_ORDER, NONEMPTY, Batch, names_sequence
from opinfo.entry import Op
from opinfo.operands import J
from opinfo.references import each_sequence, picks_sequences
from opinfo.sample import Sample, call


def narrow(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), dim, 1, 1)
    yield b.needs(1, call(b.jagged(), b.ragged, 0, 1))
    yield b.needs(1, call(b.jagged(), b.ragged, -1, 1))
    yield b.needs(3, call(b.jagged(), b.ragged, 1, 2))
    if b.size:
        yield call(b.jagged(), 0, 1, b.size - 1).using(picks_sequences)


def windows(b: Batch) -> Iterator[Sample]:
    def dense(x: Any, dim: int, start: Any, length: Any) -> Any:
        return x.narrow(dim, int(start), int(length))

    def window(start: Callable[[int], int], length: Callable[[int], int]) -> Sample:
        bounds = (b.rows(lambda n, own=own: torch.tensor(own(n))) for own in (start, length))
        sample = call(b.jagged(), b.ragged, *bounds).jagged()
        return sample.using(lambda _, *rest: each_sequence(dense, *rest))

    yield window(lambda n: n // 2, lambda n: n - n // 2)
    yield window(lambda n: -n + n // 3, lambda n: n // 2)
    yield window(lambda n: 0, lambda n: n)
    if b.plain:
        yield window(lambda n: 1, lambda n: 1).raises(names_sequence(1))
        yield window(lambda n: -2, lambda n: 1).raises(names_sequence(1))
        yield window(lambda n: 0, lambda n: 6 - n).raises(names_sequence(1))
        yield call(b.jagged(), 2, 0, 1).raises("ragged dim")


def select(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), dim, -1)
    yield b.needs(1, call(b.jagged(), b.ragged, 0))
    yield b.needs(2, call(b.jagged(), b.ragged - b.ndim, -2))
    if b.size:
        yield call(b.jagged(), 0, -1).using(picks_sequences)


def slices(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), dim, 1, 2**63 - 1, 2).jagged()
    yield call(b.jagged(), 0, 1, 3).using(picks_sequences)


def select_scatter(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        shape = (*b.shape[:dim], *b.shape[dim + 1 :])
        sample = call(b.jagged(), b.other(shape) if J in shape else b.dense(shape), dim, -1)
        yield b.needs(dim == b.ragged, sample)


def slice_scatter(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), b.other(b.resized(dim, 1)), dim, 1, 2)
    yield call(b.jagged(), b.other(lengths=tuple(n - 1 for n in b.lengths)), b.ragged, 1)


OPS = [
    Op("narrow", narrow, layouts=EVERY_ORDER),
    Op("", windows, title="njt.narrow", call=njt.narrow, layouts=EVERY_ORDER),
    Op("select", select, layouts=EVERY_ORDER),
    Op("slice", slices, layouts=EVERY_ORDER),
    Op("select_scatter", select_scatter),
    Op("slice_scatter", slice_scatter, layouts=NONEMPTY),
]
