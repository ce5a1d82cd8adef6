"""`expand` and `broadcast_tensors`."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import MISMATCH, Batch
from opinfo.entry import Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def expand(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((*b.shape, 1)), (*b.shape, 3))
    yield call(b.jagged((B, 1, *b.shape[1:])), (-1, 3, *[-1] * len(b.inner)))
    yield call(b.jagged(), b.shape)
    if b.plain:
        yield call(b.jagged(), (B, J, 7)).raises()


def expand_as(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((*b.shape, 1)), b.other((*b.shape, 3), grad=False))
    for shape in b.broadcast_shapes():
        yield call(b.dense(shape), b.jagged(grad=False))
    if b.plain:
        yield call(b.jagged(), b.mismatched()).raises(MISMATCH)


def broadcast_tensors(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.dense(b.broadcast_shapes()[0]))
    yield call(b.jagged((*b.shape, 1)), b.dense((3,)), b.other((*b.shape, 3)))


OPS = [
    Op("expand broadcast_to", expand),
    Op("expand_as", expand_as),
    Op("broadcast_tensors", broadcast_tensors, aten={"broadcast_tensors": lambda op, *xs: op(xs)}),
]
