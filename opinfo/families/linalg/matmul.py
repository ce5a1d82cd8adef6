"""Matrix products: by a shared matrix, by one per sequence, and over the ragged dim."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import FEATURES_LAST, MISMATCH, STORAGES, TWO_RAGGED, Batch
from opinfo.entry import FLOATS, WIDE_FLOATS, Op, Skip
from opinfo.operands import B, J
from opinfo.sample import Sample, call

DTYPES = (*FLOATS[:3], torch.int64, torch.complex128)


def three_dim_pairs(b: Batch) -> Iterator[tuple[Any, Any]]:
    """Operands that `bmm` takes too."""
    yield b.jagged((B, J, 6)), b.dense((B, 6, 3))
    yield b.dense((B, 3, 6)), b.jagged((B, 6, J))
    yield b.jagged((B, 3, J)), b.other((B, J, 5))
    yield b.jagged((B, J, 6)), b.other((B, 6, J), lengths=b.other_lengths)
    same = b.jagged((B, J, 6))
    yield same, b.other((B, 6, J))


def bmm(b: Batch) -> Iterator[Sample]:
    for pair in three_dim_pairs(b):
        yield call(*pair)
    if b.plain:
        yield call(b.jagged((B, 3, J)), b.mismatched((B, J, 5))).raises(MISMATCH)
        yield call(b.jagged((B, J, 6)), b.dense((B, 5, 3))).raises()
        yield call(b.jagged((B, 3, J)), b.dense((B, sum(b.lengths), 3))).raises()


def matmul(b: Batch) -> Iterator[Sample]:
    yield from bmm(b)
    yield call(b.jagged((B, J, 6)), b.dense((6, 3)))
    yield call(b.jagged((B, J, 6)), b.dense((6,)))
    yield call(b.dense((3, 6)), b.jagged((B, 6, J)))
    yield call(b.dense((6,)), b.jagged((B, 6, J)))
    yield call(b.jagged((B, 2, J, 6)), b.dense((2, 6, 3)))
    yield call(b.jagged((B, 2, J, 6)), b.dense((B, 2, 6, 3)))
    yield call(b.jagged((B, J, 2, 6)), b.other((B, J, 6, 3)))
    yield call(b.jagged((B, 2, 3, J)), b.other((B, 1, J, 5)))
    yield call(b.jagged((B, 2, J, 6)), b.other((B, 2, 6, J), lengths=b.other_lengths))
    if b.thorough:
        yield call(b.jagged((B, J, 6)), b.dense((1, 6, 3)))
        yield call(b.jagged((B, J, 2, 6)), b.dense((6, 3)))
        yield call(b.jagged((B, J, 2, 6)), b.dense((B, 1, 6, 3)))
        yield call(b.jagged((B, 2, J, 6)), b.dense((B, 1, 6, 3)))
        yield call(
            b.jagged((B, J, 37), lengths=(1, 70, 18, 33, *b.lengths[4:])), b.dense((B, 37, 19))
        )
    if b.plain:
        yield call(b.jagged((B, J)), b.dense((sum(b.lengths), 3))).raises()


def two_ragged_products(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.jagged((B, 2, J, 5), lengths=b.other_lengths))
    yield call(b.jagged((B, 2, 5, J)), b.jagged())
    yield call(b.jagged(), b.jagged((B, 1, J, 5), lengths=b.other_lengths))
    yield call(b.jagged(), b.jagged((B, 2, J, 5))).raises()


def attention_inputs(b: Batch) -> Iterator[Sample]:
    for lengths in (b.lengths, b.other_lengths):
        k, v = b.other((B, 2, J, 4), lengths=lengths), b.jagged((B, 2, J, 3), lengths=lengths)
        yield call(b.jagged((B, 2, J, 4)), k, v)


def attention_by_hand(q: Any, k: Any, v: Any) -> Any:
    scores = q @ k.mT / 2
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def baddbmm(b: Batch) -> Iterator[Sample]:
    yield call(b.other((B, J, 3)), b.jagged((B, J, 6)), b.dense((B, 6, 3)), beta=2, alpha=3)
    yield call(b.dense((B, 3, 5)), b.jagged((B, 3, J)), b.other((B, J, 5)))


def tensordot(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((B, J, 6)), b.dense((6, 3)), 1)
    yield call(b.jagged((B, J, 2, 6)), b.dense((6, 3, 2)), ([2, 3], [2, 0]))
    yield call(b.jagged((B, 6, J)), b.dense((3, 6)), ([1], [1]))


def inner(b: Batch) -> list[Sample]:
    return [call(b.jagged(), b.dense(shape)) for shape in ((6,), (3, 6))]


EQUAL_BY_CHANCE = Skip(
    "a ragged dim never matches a fixed size, even if every sequence has that length",
    r"__rmatmul__ \[square",
)

OPS = [
    Op("matmul linalg_matmul __matmul__", matmul, dtypes=DTYPES, layouts=STORAGES,
       marks=[EQUAL_BY_CHANCE]),
    Op("matmul", two_ragged_products, title="matmul with two ragged dims", dtypes=DTYPES[:3],
       layouts=[TWO_RAGGED]),
    Op("", attention_inputs, title="attention by hand", call=attention_by_hand, dtypes=WIDE_FLOATS,
       layouts=STORAGES, note="`(q @ k.mT).masked_fill(...).softmax(-1) @ v`"),
    Op("bmm", bmm, dtypes=DTYPES, layouts=STORAGES),
    Op("baddbmm", baddbmm, dtypes=WIDE_FLOATS, layouts=STORAGES),
    Op("tensordot", tensordot, dtypes=WIDE_FLOATS, layouts=STORAGES),
    Op("inner", inner, dtypes=WIDE_FLOATS, layouts=FEATURES_LAST),
]  # fmt: skip
