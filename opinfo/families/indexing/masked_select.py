"""`nonzero`, `masked_select` and `masked_scatter`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opinfo.batches import Batch
from opinfo.entry import Op
from opinfo.operands import Sequences
from opinfo.references import each_without_batch_dim
from opinfo.sample import Sample, call


def masked_select(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.mask()).using(each_without_batch_dim).jagged()


def nonzero(b: Batch) -> Iterator[Sample]:
    def expected(x: Sequences) -> torch.Tensor:
        return x.padded().nonzero()

    yield call(b.jagged()).gives(expected)


def masked_scatter(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.mask(), b.other())


OPS = [
    Op("masked_select", masked_select, note="keeps the sequences apart, as `torch.nested` does"),
    Op("nonzero argwhere", nonzero, dtypes=(torch.bool, torch.int64), differentiable=False),
    Op("masked_scatter", masked_scatter),
]
