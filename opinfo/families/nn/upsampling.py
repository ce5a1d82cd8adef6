"""`interpolate`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F

from opinfo.batches import Batch
from opinfo.common.layers import CHANNELS, ON_GRIDS, grids, images, layer_op, on_grids
from opinfo.entry import Generator, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def interpolate(b: Batch) -> Iterator[Sample]:
    for mode in ("nearest", "linear", "nearest-exact", "area") if b.thorough else ("linear",):
        yield call(b.jagged(CHANNELS), size=6, mode=mode)
        yield call(b.jagged(CHANNELS), scale_factor=2, mode=mode)
        yield call(b.jagged(CHANNELS), scale_factor=0.7, mode=mode)
    yield call(b.jagged(CHANNELS), scale_factor=1.5, mode="linear", align_corners=True)
    yield call(b.jagged((B, J, 6)), scale_factor=2)


def resize(b: Batch) -> Iterator[Sample]:
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
        yield call(images(b), size=(4, 9), mode=mode)
        yield call(images(b), scale_factor=(2, 0.7), mode=mode)
    for mode, x in zip(("bilinear", "bicubic", "bilinear"), grids(b, 2)):
        yield call(x, scale_factor=1.5, mode=mode, align_corners=True)
        yield call(x, size=(3, 2), mode=mode, antialias=True)


def upsampling(*args: Any) -> Generator:
    return lambda b: [call(b.jagged(CHANNELS), [6], *args), call(b.jagged((B, J, 6)), [4], *args)]


OPS = [
    layer_op("interpolate", interpolate),
    layer_op("upsample_nearest1d _upsample_nearest_exact1d", upsampling()),
    layer_op("upsample_linear1d", upsampling(False)),
    Op("interpolate", resize, title="interpolate of images", call=F.interpolate, **ON_GRIDS),
    Op("upsample_nearest2d _upsample_nearest_exact2d", on_grids(2, [6, 5]), **ON_GRIDS),
    *(
        Op(f"upsample_{kind}2d", on_grids(2, [6, 5], False), **ON_GRIDS)
        for kind in ("bilinear", "bicubic")
    ),
]
