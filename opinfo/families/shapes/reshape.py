"""`view`, `reshape`, `flatten` and `unflatten`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import torch

from opinfo.batches import EVERY_ORDER, OTHER_ORDERS, WITH_FEATURES, Batch, names_sequence
from opinfo.common.layers import ON_GRIDS, images
from opinfo.entry import WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.references import concatenated
from opinfo.sample import Sample, call


def new_shapes(b: Batch) -> Iterator[tuple[Any, ...]]:
    """Shapes that any strides can be viewed as."""
    yield b.shape
    yield (*b.shape, 1)
    yield (B, 1, *b.shape[1:])
    if b.features:
        dim = b.features[-1]
        yield (*b.shape[:dim], 2, b.shape[dim] // 2, *b.shape[dim + 1 :])
        if all(b.lengths):
            yield (*b.shape[:dim], -1, 2, *b.shape[dim + 1 :])
    if all(b.lengths) and b.size and not b.pairs:
        yield b.resized(b.ragged, -1)


def view(b: Batch) -> Iterator[Sample]:
    for shape in new_shapes(b):
        yield call(b.jagged(), shape)
    if b.plain:
        yield call(b.jagged((B, J, 2, 6)), (B, J, 12))
        yield call(b.jagged(), (-1, 6)).using(concatenated)
        yield call(b.jagged(), (-1,)).using(concatenated)
        yield call(b.jagged(), (B, J, 5)).raises()
        yield call(b.jagged(), (2, -1, 6)).raises()


def reshape(b: Batch) -> Iterator[Sample]:
    yield from view(b)
    if b.ndim == 4 and b.ragged == 1 and not b.pairs:
        yield call(b.jagged(), (B, J, 12))
    if all(b.lengths) and b.size and not b.plain:
        yield call(b.jagged(), (-1,)).using(concatenated)
        yield call(b.jagged(), (B, -1))


def like_other(b: Batch) -> Iterator[Sample]:
    for shape in new_shapes(b):
        if -1 not in shape:
            yield call(b.jagged(), b.other(shape, grad=False))


def flatten(b: Batch) -> Iterator[Sample]:
    for start, end in combinations(b.inner, 2):
        yield call(b.jagged(), start, end)
    yield call(b.jagged(), -1)
    yield call(b.jagged()).using(concatenated)
    yield call(b.jagged(), 0, max(set(b.inner) - set(b.features))).using(concatenated)
    if b.plain:
        yield from (
            call(images(b, (2, 3)), *dims) for dims in ((1, 3), (2, 3), (3, 4), (2, 4), (1, 4))
        )


def unflatten(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), dim, (2, -1))
        yield call(b.jagged(), dim - b.ndim, (1, b.shape[dim]))
    if b.thorough:
        for dim, sizes in ((2, (-1, 2)), (3, (2, -1, 3)), (3, (-1,))):
            yield call(images(b, times=6), dim, sizes)
    if b.plain:
        yield call(b.jagged(), 2, (4, 2)).raises()
        yield call(images(b), 2, (-1, 3)).raises(names_sequence(1))


def as_images(tokens: Any, like: Any) -> Any:
    batch, _, height, width = like.shape
    return tokens.flatten(2).mT.reshape(batch, height, 2, width, -1) * like[:, 0, :, None, :, None]


def to_two_ragged_dims(b: Batch) -> Iterator[Sample]:
    yield call(images(b, (4,)), images(b))


OPS = [
    Op("view", view, layouts=EVERY_ORDER, aten={"_unsafe_view": lambda op, *args: op(*args)}),
    Op("view", lambda b: [call(b.jagged(), torch.int64)], title="view as a dtype",
       dtypes=WIDE_FLOATS[:1], differentiable=False),
    Op("reshape", reshape, layouts=EVERY_ORDER),
    Op("reshape", to_two_ragged_dims, title="reshape to two ragged dims", call=as_images,
       **ON_GRIDS),
    Op("view_as", like_other),
    Op("reshape_as", like_other),
    Op("flatten", flatten, layouts=EVERY_ORDER),
    Op("ravel", lambda b: [call(b.jagged()).using(concatenated)], layouts=EVERY_ORDER),
    Op("unflatten", unflatten, layouts=(*WITH_FEATURES, *OTHER_ORDERS)),
]  # fmt: skip
