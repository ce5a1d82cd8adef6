"""`transpose`, `permute` and `movedim`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, permutations

import torch

from opinfo.batches import EVERY_ORDER, MATRICES, PACKED, WITH_FEATURES, Batch
from opinfo.common.calls import alone, refused
from opinfo.common.queries import query_op
from opinfo.entry import FIXED_SHAPE, Op
from opinfo.sample import Sample, call


def transpose(b: Batch) -> Iterator[Sample]:
    for first, second in combinations(b.inner, 2):
        yield call(b.jagged(), first, second)
        yield call(b.jagged(), second - b.ndim, first)
    yield call(b.jagged(), 1, 1)
    if b.plain:
        yield call(b.jagged(), 0, 2).raises()


def permute(b: Batch) -> Iterator[Sample]:
    for order in permutations(b.inner):
        yield call(b.jagged(), (0, *order))
    if b.plain:
        yield call(b.jagged(), (0, -1, -2))
        yield call(b.jagged(), (1, 0, 2)).raises()


def movedim(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.ragged, -1)
    yield call(b.jagged(), -1, 1)
    if b.ndim == 4:
        yield call(b.jagged(), (1, 2), (3, 1))


OPS = [
    Op("transpose swapaxes swapdims", transpose, layouts=EVERY_ORDER, marks=[FIXED_SHAPE]),
    Op("mT", alone, layouts=MATRICES),
    Op("mH adjoint", alone, layouts=WITH_FEATURES, dtypes=(torch.complex128, torch.float32)),
    Op("permute", permute),
    Op("movedim moveaxis", movedim),
    query_op("t T H", refused, layouts=[PACKED], note="refused, since the batch dim stays first"),
]
