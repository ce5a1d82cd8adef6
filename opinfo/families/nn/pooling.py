"""Average, max and power-average pooling."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opinfo.batches import Batch, names_sequence
from opinfo.common.layers import CHANNELS, ON_GRIDS, ON_IMAGES, layer_op, on_grids
from opinfo.entry import Generator, Op, Skip
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def pooling(*choices: dict[str, Any]) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(CHANNELS), 2)
        yield call(b.jagged(CHANNELS), 3, 2, 1)
        yield call(b.jagged((B, J, 6)), 2)
        if b.thorough:
            for kwargs in ({"ceil_mode": True}, *choices):
                yield call(b.jagged(CHANNELS), 3, 2, 1, **kwargs)
        if b.plain:
            yield call(b.jagged(CHANNELS, lengths=(5, 2, 4)), 3).raises(names_sequence(1))

    return generate


def grid_pools(dims: int) -> Iterator[Op]:
    windows = on_grids(dims, 3, 2, 1)
    yield Op(f"avg_pool{dims}d", windows, marks=[STRIDED_OUT] * (dims == 3), **ON_GRIDS)
    yield Op(f"max_pool{dims}d", windows, **(ON_IMAGES if dims == 2 else ON_GRIDS))
    yield Op(f"max_pool{dims}d_with_indices", windows, **ON_GRIDS)
    yield Op(f"lp_pool{dims}d", on_grids(dims, 2, 2), **ON_GRIDS)


STRIDED_OUT = Skip("the dense op fills a strided `out` in the wrong order", r"\(out=\)")

OPS = [
    layer_op("avg_pool1d", pooling({"count_include_pad": False})),
    layer_op("max_pool1d", pooling({"dilation": 2}, {"return_indices": True})),
    layer_op("max_pool1d_with_indices", pooling()),
    layer_op("lp_pool1d", lambda b: [call(b.jagged(CHANNELS), 2, 3, 2)]),
    *grid_pools(2),
    *grid_pools(3),
]
