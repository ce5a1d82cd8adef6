"""`repeat`, `tile` and `repeat_interleave`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opinfo.batches import Batch
from opinfo.entry import Op
from opinfo.references import picks_sequences
from opinfo.sample import Sample, call


def repeat(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), [2 if d == dim else 1 for d in range(b.ndim)])
    yield call(b.jagged(), [2] + [1] * len(b.inner)).using(picks_sequences)


def repeat_interleave(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), 2, dim)
    for dim in b.features:
        yield call(b.jagged(), torch.arange(b.shape[dim]) % 3, dim)
    yield call(b.jagged(), 2, 0).using(picks_sequences)
    yield call(b.jagged(), torch.arange(b.size) % 3, 0).using(picks_sequences)


OPS = [
    Op("repeat tile", repeat),
    Op("repeat_interleave", repeat_interleave),
]
