"""`x[key]` and `x[key] = value`, and the ops that spell them otherwise."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import MISMATCH, NONEMPTY, STORAGES, Batch, names_sequence
from opinfo.entry import SUMMABLE, Op
from opinfo.operands import B, J, Sequences
from opinfo.references import concatenated, picks_sequences, real_elements
from opinfo.sample import Sample, call
from opinfo.variants import as_given

ALL = slice(None)
RAGGED_SLICES = (
    slice(1, None), slice(None, -1), slice(None, 2), slice(-2, None), slice(None, None, 2),
    slice(1, 100, 3), slice(-100, 3), slice(4, 2),
)  # fmt: skip
FOUR_SEQUENCES = [layout for layout in STORAGES if len(layout.lengths) == 4]


def at(dim: int, index: Any) -> tuple[Any, ...]:
    return (*[ALL] * dim, index)


def basic_keys(b: Batch) -> Iterator[tuple[Any, int]]:
    """Keys that keep the batch dim, each with the length that it needs of a sequence."""
    for piece in RAGGED_SLICES if b.thorough else RAGGED_SLICES[:3]:
        yield at(b.ragged, piece), 0
    yield at(b.ragged, 0), 1
    yield at(b.ragged, -1), 1
    for dim in b.features:
        yield at(dim, -1), 0
        yield at(dim, slice(1, None, 2)), 0
    yield (..., slice(1, 3)), 0
    if b.thorough:
        yield ..., 0
        yield at(b.ragged, 1), 2
        yield at(b.features[0], [0, 3, 1]), 0
        yield at(b.features[0], torch.tensor([True, False] * 3)), 0
        yield (ALL, slice(1, None), slice(None, 2)), 0


def getitem(b: Batch) -> Iterator[Sample]:
    for key, length in basic_keys(b):
        yield b.needs(length, call(b.jagged(), key).jagged())
    yield call(b.jagged(), (ALL, None))
    yield call(b.jagged(), (..., None))
    yield b.needs(1, call(b.jagged(), at(b.ragged, [0, -1, 0])))
    for dim in b.features:
        yield call(b.jagged(), at(dim, torch.tensor([[1, 0], [1, 1]])))
    if b.plain:
        yield call(b.jagged(), (ALL, ALL, 6)).raises()


def getitem_batch(b: Batch) -> Iterator[Sample]:
    keys: list[Any] = [slice(1, None), slice(None, None, 2), slice(0, 0)]
    keys += [torch.arange(b.size) % 2 == 0]
    if b.size:
        keys += [0, -1, [b.size - 1, 0, 0], torch.tensor([-1, 0]), torch.tensor(0)]
    for key in keys:
        yield call(b.jagged(), key).using(picks_sequences)
    if b.plain:
        yield call(b.jagged(), (2, slice(1, 4), 0)).gives(lambda x, _: x.parts[2][1:4, 0])
        yield call(b.jagged(), (slice(1, 3), slice(1, None))).gives(
            lambda x, _: Sequences([part[1:] for part in x.parts[1:3]])
        )
        yield call(b.jagged(), (torch.tensor([0, 2, 2]), torch.tensor([1, 6, -1]))).gives(
            lambda x, key: torch.stack([x.parts[i][t] for i, t in zip(*key)])
        )
        yield call(b.jagged(), (torch.tensor([0, 1]), torch.tensor([1, 1]))).raises().bad_index()
        yield call(b.jagged(), b.size).raises()


def getitem_mask(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.mask()).using(concatenated)
    yield call(b.jagged(), b.mask(b.shape[: b.ragged + 1])).using(concatenated)
    if b.plain:
        yield call(b.jagged(), b.mismatched(dtype=torch.bool)).raises(MISMATCH)


def table_lookup(b: Batch) -> Iterator[Sample]:
    yield call(b.dense((7, 3)), b.ids(7))
    yield call(b.dense((7,)), b.jagged(None, torch.int32, -7, 7))
    if b.thorough:
        yield call(b.dense((7, 3)), (b.ids(7), slice(1, None)))
        yield call(b.dense((7, 3)), (b.ids(7), b.other(None, torch.int64, 0, 3)))


def setitem(b: Batch) -> Iterator[Sample]:
    for key, length in basic_keys(b):
        yield b.needs(length, call(b.jagged(), key, 1))
    yield call(b.jagged(), ..., b.other())
    yield call(b.jagged(), b.mask(), 0)
    yield call(b.jagged(), b.mask(b.shape[: b.ragged + 1]), b.dense(()))
    without_ragged = tuple(n for n in b.shape if n is not J)
    yield b.needs(1, call(b.jagged(), at(b.ragged, -1), b.dense(without_ragged)))
    shorter = b.other(lengths=tuple(max(n - 1, 0) for n in b.lengths))
    if b.size:
        yield call(b.jagged(), at(b.ragged, slice(1, None)), shorter)
    for dim in b.features:
        yield call(b.jagged(), at(dim, slice(0, 2)), b.other(b.resized(dim, 2)))
    if b.plain:
        yield call(b.jagged(), ..., b.mismatched()).raises(MISMATCH)


def assign(x: Any, key: Any, value: Any) -> Any:
    x[key] = value
    return x


def setitem_batch(b: Batch) -> Iterator[Sample]:
    def expected(x: Sequences, key: Any, value: Any) -> Sequences:
        for i in torch.arange(len(x))[key].flatten().tolist():
            x.parts[i][...] = value
        return x

    last = b.dense(tuple(b.sequence_shape(b.lengths[-1])))
    yield call(b.jagged(), -1, last).gives(expected)
    yield call(b.jagged(), slice(1, None), 1).gives(expected)
    yield call(b.jagged(), [0, b.size - 1], 0).gives(expected)


def write_through(x: Any, view: Any, *args: Any) -> Any:
    view(x, *args).mul_(3)
    return x


def views(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), operator.getitem, at(b.ragged, slice(1, None)))
    yield call(b.jagged(), operator.getitem, at(b.ragged, slice(None, 2)))
    yield call(b.jagged(), torch.transpose, 1, -1)
    yield call(b.jagged(), torch.unsqueeze, -1)
    for dim in b.features:
        yield call(b.jagged(), torch.select, dim, 1)
        yield call(b.jagged(), torch.narrow, dim, 1, 1)


def index_put(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), (b.mask(),), b.dense(()))
    yield call(b.jagged(), (b.mask(),), b.dense(()), accumulate=True)


def index_put_at(b: Batch) -> Iterator[Sample]:
    def expected(x: Sequences, indices: Any, values: Any, accumulate: bool = False) -> Sequences:
        parts = [part.clone() for part in x.parts]
        for i, t, value in zip(*indices, values):
            parts[i][t] = parts[i][t] + value if accumulate else value
        return Sequences(parts)

    def sample(rows: list[int], columns: list[int], **kwargs: Any) -> Sample:
        indices = (torch.tensor(rows), torch.tensor(columns))
        return call(b.jagged((B, J, 6)), indices, b.dense((len(rows), 6)), **kwargs).gives(expected)

    yield sample([0, 2, 3], [2, -1, 0])
    yield sample([2, 2, 0], [5, 5, 0], accumulate=True)
    if b.plain:
        yield sample([0, 1], [0, 1]).raises(names_sequence(1)).bad_index()


def index_put_in_place(b: Batch) -> Iterator[Sample]:
    def expected(x: Sequences, indices: Any, values: Any) -> Sequences:
        for i, t, value in zip(*indices, values):
            x.parts[i][t] = value
        return x

    indices = (torch.tensor([0, 2, 3]), torch.tensor([2, -1, 0]))
    yield call(b.jagged((B, J, 6)), indices, b.dense((3, 6))).gives(expected)


def contains(b: Batch) -> list[Sample]:
    """2**40 is what the gaps hold."""
    return [call(b.jagged(), value).using(real_elements) for value in (1, 2**40)]


def index_tensors(op: Any, x: Any, key: Any) -> Any:
    *leading, last = key if isinstance(key, tuple) else (key,)
    if any(item != ALL for item in leading) or not isinstance(last, torch.Tensor):
        raise TypeError("aten.index takes tensors only")
    return op(x, [*[None] * len(leading), last])


OPS = [
    Op("__getitem__", getitem, title="x[:, ...]",
       aten=dict.fromkeys(["index", "_unsafe_index"], index_tensors),
       note="ints, slices, `None`, ellipsis, lists and tensors"),
    Op("__getitem__", getitem_batch, title="x[i]", note="picks whole sequences"),
    Op("__getitem__", getitem_mask, title="x[mask]", note="gives the dense concatenation"),
    Op("__getitem__", table_lookup, title="table[ids]"),
    Op("__setitem__", setitem, title="x[:, ...] = v", call=assign, mutates=True),
    Op("__setitem__", setitem_batch, title="x[i] = v", call=assign, mutates=True, layouts=NONEMPTY),
    Op("", views, title="writing through a view", call=write_through, mutates=True,
       dtypes=SUMMABLE),
    Op("__contains__", contains, dtypes=[torch.int64], differentiable=False),
    Op("index_put", index_put, dtypes=SUMMABLE,
       aten=dict.fromkeys(["_unsafe_index_put", "_index_put_impl_"], as_given)),
    Op("index_put", index_put_at, title="index_put by position", dtypes=SUMMABLE,
       layouts=FOUR_SEQUENCES),
    Op("index_put_", index_put_in_place, mutates=True, layouts=FOUR_SEQUENCES),
    Op("take", lambda b: [call(b.dense((7, 3)), b.ids(21))], note="from a dense table"),
]  # fmt: skip
