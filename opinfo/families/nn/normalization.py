"""Normalisation layers, and `F.normalize`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from opinfo.batches import FEATURES_LAST, NONEMPTY_STORAGES, SOME_EMPTY, STORAGES, Batch
from opinfo.common.dims import along
from opinfo.common.layers import CHANNELS, ROOMY, images, layer_op
from opinfo.entry import FLOATS, Generator, Op, Skip
from opinfo.operands import B, J
from opinfo.references import real_elements_then_split
from opinfo.sample import Sample, call
from opinfo.variants import as_given


def feature_norm(bias: bool) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        affine = [b.dense((6,)) for _ in range(1 + bias)]
        yield call(b.jagged(), (6,), *affine, 1e-3)
        yield call(b.jagged(), (6,))
        if b.shape[-2:] == (2, 6):
            yield call(b.jagged(), (2, 6), b.dense((2, 6)))
        if b.thorough:
            yield call(b.jagged(), b.shape[b.ragged :]).labelled("over the ragged dim too")
        if b.plain:
            yield call(b.jagged(), (5,)).raises()
            yield call(b.jagged((B, 6, J)), (sum(b.lengths),)).raises()

    return generate


def batch_norm(b: Batch) -> Iterator[Sample]:
    def statistics() -> list[Any]:
        return [b.dense((4,), low=0.5, high=2, grad=False) for _ in range(2)]

    for shape in (CHANNELS, (B, 4, J, 3)):
        affine = [b.dense((4,)), b.dense((4,))]
        yield call(b.jagged(shape), *statistics(), *affine, False)
        if any(b.lengths):
            training = call(b.jagged(shape), *statistics(), *affine, True, 0.3)
            yield training.using(real_elements_then_split)
            yield call(b.jagged(shape), None, None, training=True).using(real_elements_then_split)


def batch_norm_module(b: Batch) -> Iterator[Sample]:
    yield call(nn.BatchNorm1d(4, dtype=b.dtype), b.jagged(CHANNELS)).using(real_elements_then_split)
    yield call(nn.BatchNorm1d(4, dtype=b.dtype).eval(), b.jagged(CHANNELS))


def group_norm(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS), 2, b.dense((4,)), b.dense((4,)))
    yield call(b.jagged((B, 4, J, 3)), 1)
    if b.thorough:
        yield call(images(b, (4,)), 2, b.dense((4,)), b.dense((4,)))


def instance_norm(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(CHANNELS))
    yield call(b.jagged(CHANNELS), weight=b.dense((4,)), bias=b.dense((4,)), eps=1e-2)


def native_layer_norm(op: Any, x: Any, shape: Any, weight: Any = None, bias: Any = None) -> Any:
    return op(x, shape, weight, bias, 1e-5)[0]


def aten_batch_norm(op: Any, x: Any, mean: Any, var: Any, w: Any, bias: Any, *mode: Any) -> Any:
    return op(x, w, bias, mean, var, mode[0], mode[-1] or 0.1, 1e-5, False)


def native_batch_norm(op: Any, x: Any, mean: Any, var: Any, w: Any, bias: Any, *mode: Any) -> Any:
    return op(x, w, bias, mean, var, mode[0], mode[-1] or 0.1, 1e-5)[0]


def frozen_batch_norm(op: Any, x: Any, mean: Any, var: Any, w: Any, bias: Any, train: bool) -> Any:
    return op(x, w, bias, mean, var, 0.1, 1e-5)[0]


CRASHES_ON_NOTHING = Skip(
    "the backward of dense `aten.native_batch_norm` divides by zero on an empty input",
    r"native_batch_norm.*(empty\]|no sequences)",
    modes=("backward",),
)

# Dense group_norm on torch 2.16 refuses an empty sequence, which leaves nothing to compare with.
GROUP_NORM_LAYOUTS = (*ROOMY, SOME_EMPTY) if torch.__version__ < "2.16" else ROOMY

OPS = [
    Op("layer_norm", feature_norm(bias=True), dtypes=FLOATS, layouts=FEATURES_LAST,
       aten={"native_layer_norm": native_layer_norm}),
    Op("rms_norm", feature_norm(bias=False), dtypes=FLOATS, layouts=FEATURES_LAST,
       aten={"_fused_rms_norm": lambda op, x, shape, weight, eps: op(x, shape, weight, eps)[0]}),
    layer_op("batch_norm", batch_norm, layouts=STORAGES, note="statistics count real elements only",
             marks=[CRASHES_ON_NOTHING],
             aten={"batch_norm": aten_batch_norm, "native_batch_norm": native_batch_norm,
                   "_native_batch_norm_legit": native_batch_norm,
                   "_native_batch_norm_legit_no_training": frozen_batch_norm}),
    layer_op("", batch_norm_module, title="nn.BatchNorm1d", call=as_given,
             layouts=NONEMPTY_STORAGES),
    layer_op("group_norm", group_norm, layouts=GROUP_NORM_LAYOUTS),
    layer_op("instance_norm", instance_norm),
    layer_op("local_response_norm", lambda b: [call(b.jagged(CHANNELS), 2, 0.5)]),
    Op("normalize", along({"p": 1}, {"eps": 10.0}), dtypes=FLOATS),
]  # fmt: skip
