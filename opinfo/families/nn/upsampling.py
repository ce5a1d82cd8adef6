"""`interpolate`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opinfo.batches import Batch
from opinfo.common.layers import CHANNELS, layer_op
from opinfo.entry import Generator
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def interpolate(b: Batch) -> Iterator[Sample]:
    for mode in ("nearest", "linear", "nearest-exact", "area") if b.thorough else ("linear",):
        yield call(b.jagged(CHANNELS), size=6, mode=mode)
        yield call(b.jagged(CHANNELS), scale_factor=2, mode=mode)
        yield call(b.jagged(CHANNELS), scale_factor=0.7, mode=mode)
    yield call(b.jagged(CHANNELS), scale_factor=1.5, mode="linear", align_corners=True)
    yield call(b.jagged((B, J, 6)), scale_factor=2)


def upsampling(*args: Any) -> Generator:
    return lambda b: [call(b.jagged(CHANNELS), [6], *args), call(b.jagged((B, J, 6)), [4], *args)]


OPS = [
    layer_op("interpolate", interpolate),
    layer_op("upsample_nearest1d _upsample_nearest_exact1d", upsampling()),
    layer_op("upsample_linear1d", upsampling(False)),
]
