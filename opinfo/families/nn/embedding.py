"""Looking up jagged ids in a dense table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from opinfo.batches import STORAGES, Batch
from opinfo.common.layers import layer_op
from opinfo.entry import FLOATS, Op, Skip
from opinfo.operands import B, J, Sequences
from opinfo.sample import Sample, call


def embedding(b: Batch) -> Iterator[Sample]:
    yield call(b.ids(7), b.dense((7, 3)))
    if b.thorough:
        yield call(b.ids(7), b.dense((7, 3)), padding_idx=2)
        yield call(b.jagged(None, torch.int32, 0, 7), b.dense((7, 3)))
    if b.plain:
        yield call(b.jagged(None, torch.int64, 7, 9), b.dense((7, 3))).raises().bad_index()


def embedding_bag(b: Batch) -> Iterator[Sample]:
    def expected(ids: Sequences, weight: Any, per_sample_weights: Any = None, **kwargs: Any) -> Any:
        # The 1-D form with offsets is dense PyTorch's own way to give bags different lengths.
        offsets = torch.tensor([0, *ids.lengths], device=weight.device).cumsum(0)
        scale = per_sample_weights.packed()[0] if per_sample_weights is not None else None
        kwargs.update(per_sample_weights=scale, include_last_offset=True)
        return F.embedding_bag(ids.packed()[0], weight, offsets, **kwargs)

    samples = [call(b.ids(7, (B, J)), b.dense((7, 3)), mode=m) for m in ("sum", "mean", "max")]
    samples.append(call(b.ids(7, (B, J)), b.dense((7, 3)), padding_idx=2))
    weights = b.other((B, J))
    samples.append(call(b.ids(7, (B, J)), b.dense((7, 3)), mode="sum", per_sample_weights=weights))
    yield from (sample.gives(expected) for sample in samples)


NO_SECOND_GRADIENT_OF_NOTHING = Skip(
    "the dense op's double backward fails on an empty input",
    r"empty\]|no sequences",
    modes=("double_backward",),
)

OPS = [
    Op("embedding", embedding, dtypes=FLOATS[:3], marks=[NO_SECOND_GRADIENT_OF_NOTHING],
       aten={"embedding": lambda op, ids, weight: op(weight, ids)}),
    layer_op("embedding_bag", embedding_bag, layouts=STORAGES, note="each sequence is a bag"),
    Op("one_hot", lambda b: [call(b.ids(5), 5)], dtypes=(torch.int64,), differentiable=False),
]  # fmt: skip
