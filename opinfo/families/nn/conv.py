"""Convolutions with a ragged spatial dim."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opinfo.batches import Batch, names_sequence
from opinfo.common.layers import CHANNELS, ON_GRIDS, ON_IMAGES, ROOMY, grids, layer_op
from opinfo.entry import Generator, Op
from opinfo.sample import Sample, call


def conv1d(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS), b.dense((5, 4, 3)), b.dense((5,)))
    yield call(b.jagged(CHANNELS), b.dense((5, 4, 3)), None, 2, 1)
    yield call(b.jagged(CHANNELS), b.dense((4, 1, 3)), padding="same", groups=4)
    if b.thorough:
        yield call(b.jagged(CHANNELS), b.dense((5, 4, 1)))
        yield call(b.jagged(CHANNELS), b.dense((6, 2, 4)), padding="same", groups=2)
        yield call(b.jagged(CHANNELS), b.dense((6, 2, 2)), None, [3], [4], [2], 2)
        yield call(b.jagged(CHANNELS, lengths=(1, 2, 1)), b.dense((5, 4, 5)), padding=2)
    if b.plain:
        short = b.jagged(CHANNELS, lengths=(5, 2, 4))
        yield call(short, b.dense((5, 4, 3))).raises(names_sequence(1))


def convolution(op: Any, x: Any, w: Any, b: Any = None, stride: int = 1, padding: int = 0) -> Any:
    return op(x, w, b, [stride], [padding], [1], False, [0], 1)


def conv_transpose1d(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS), b.dense((4, 5, 3)), b.dense((5,)))
    yield call(b.jagged(CHANNELS), b.dense((4, 3, 3)), None, 2, 1, 1, 2)


def grid_convolution(dims: int) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        for stride, x in enumerate(grids(b, dims), 1):
            yield call(x, b.dense((2, 2, *[3] * dims)), b.dense((2,)), stride, 1)

    return generate


OPS = [
    layer_op("conv1d", conv1d, layouts=ROOMY, aten={"convolution": convolution}),
    layer_op("conv_transpose1d", conv_transpose1d),
    *(Op(f"conv{kind}2d", grid_convolution(2), **ON_IMAGES) for kind in ("", "_transpose")),
    *(Op(f"conv{kind}3d", grid_convolution(3), **ON_GRIDS) for kind in ("", "_transpose")),
]
