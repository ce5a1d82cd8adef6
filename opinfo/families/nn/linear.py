"""`linear`, `bilinear`, and stock modules chained in `nn.Sequential`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from opinfo.batches import FEATURES_LAST, Batch
from opinfo.common.layers import CHANNELS, layer_op
from opinfo.entry import FLOATS, WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.references import Reference, each_sequence, real_elements_then_split
from opinfo.sample import Sample, call
from opinfo.variants import as_given


def linear(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.dense((3, 6)), b.dense((3,)))
    yield call(b.jagged(), b.dense((3, 6)))
    if b.plain:
        yield call(b.jagged(), b.dense((6,)))
        yield call(b.jagged(), b.dense((3, 5))).raises()
        yield call(b.jagged((B, 6, J)), b.dense((3, sum(b.lengths)))).raises()


def bilinear(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.other(b.resized(-1, 4)), b.dense((3, 6, 4)), b.dense((3,)))


def _int8(weight: Tensor, bias: Tensor | None) -> torch.ScriptObject:
    quantized = torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8)
    return torch.ops.quantized.linear_prepack(quantized, bias)


def _fp16(weight: Tensor, bias: Tensor | None) -> torch.ScriptObject:
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def quantized_op(
    name: str,
    prepack: Callable[[Tensor, Tensor | None], torch.ScriptObject],
    reference: Reference,
    note: str = "",
) -> Op:
    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: bool) -> Tensor:
        return getattr(torch.ops.quantized, name)(x, prepack(weight, bias), **options)

    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(), b.dense((3, 6)), b.dense((3,))).using(reference)
        if b.plain:
            yield call(b.jagged(), b.dense((3, 6))).using(reference)
            if prepack is _int8:
                yield call(b.jagged(), b.dense((3, 6)), reduce_range=True).using(reference)
            ragged_last = call(b.jagged((B, 6, J)), b.dense((3, sum(b.lengths))))
            yield ragged_last.raises("cannot be ragged")

    return Op(
        name,
        generate,
        call=run,
        is_cpu_only=True,
        title=f"quantized.{name}",
        dtypes=(torch.float32,),
        layouts=FEATURES_LAST,
        differentiable=False,
        note=note,
    )


def stock_modules(b: Batch) -> Iterator[Sample]:
    block = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.RMSNorm(8), nn.Softmax(1))
    yield call(block.to(b.dtype), b.jagged((B, J, 6)))
    yield call(nn.Embedding(7, 3, padding_idx=1, dtype=b.dtype), b.ids(7, (B, J)))
    stem = [nn.Conv1d(4, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.PReLU(6), nn.MaxPool1d(2)]
    yield call(nn.Sequential(*stem, nn.AdaptiveAvgPool1d(1)).to(b.dtype), b.jagged(CHANNELS))
    reflecting = nn.Conv1d(4, 2, 3, padding=1, padding_mode="reflect", dtype=b.dtype)
    yield call(reflecting, b.jagged(CHANNELS))


ONE_SCALE = "one scale for all real elements, as in a dense batch"

OPS = [
    Op("linear", linear, dtypes=FLOATS, layouts=FEATURES_LAST),
    Op("bilinear", bilinear, dtypes=WIDE_FLOATS, layouts=FEATURES_LAST),
    quantized_op("linear_dynamic", _int8, real_elements_then_split, ONE_SCALE),
    quantized_op("linear_relu_dynamic", _int8, real_elements_then_split, ONE_SCALE),
    quantized_op("linear_dynamic_fp16", _fp16, each_sequence),
    layer_op("", stock_modules, title="stock modules in sequence", call=as_given),
]
