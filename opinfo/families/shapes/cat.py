"""`cat` and `stack`, of jagged and dense parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import MISMATCH, Batch
from opinfo.entry import Op
from opinfo.operands import B, J, Sequences
from opinfo.references import picks_sequences
from opinfo.sample import Sample, call


def cat(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call([b.jagged(), b.other(b.resized(dim, 3))], dim)
    other = b.other(lengths=b.other_lengths)
    yield call([b.jagged(), other, b.jagged()], b.ragged)
    yield call([b.dense(b.resized(b.ragged, 1)), b.jagged()], b.ragged - b.ndim)
    yield call([b.jagged(), b.dense(b.resized(b.ragged, 2)), other], dim=b.ragged)
    yield call([b.jagged(), b.other(lengths=(2, 0, 3))]).using(picks_sequences)
    if b.thorough:
        yield call([b.jagged()], -1)
        yield call([b.jagged(), b.other(dtype=torch.int32)], b.ragged)
        yield call((b.jagged(dtype=torch.int32), b.other()), b.features[0])
    if b.plain:

        def with_dense_rows(parts: Any, dim: int) -> Sequences:
            return Sequences([*parts[0].parts, *parts[1].unbind()])

        yield call([b.jagged(), b.dense((2, 3, 6))], 0).gives(with_dense_rows)
        yield call([b.jagged(), b.mismatched()], 2).raises(MISMATCH)
        yield call([b.jagged(), b.jagged(lengths=(1, 2))], 1).raises()
        yield call([b.jagged(), b.jagged((B, J, 5))], 1).raises()


def stack(b: Batch) -> Iterator[Sample]:
    for dim in (*b.inner, -1):
        yield call([b.jagged(), b.other()], dim)
    if b.plain:
        yield call([b.jagged(), b.mismatched()], 2).raises(MISMATCH)


OPS = [
    Op("cat concat concatenate", cat),
    Op("stack", stack),
    Op("vstack row_stack", lambda b: [call([b.jagged(), b.other()]).using(picks_sequences)]),
    Op("hstack column_stack", lambda b: [call([b.jagged(), b.other()])]),
    Op("dstack", lambda b: [call([b.jagged(), b.other()])]),
]
