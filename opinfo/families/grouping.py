"""`njt.compress` and `njt.group_by`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import njt
from opinfo.batches import MISMATCH, STANDARD, Batch, names_sequence
from opinfo.entry import Op
from opinfo.operands import B, J, Sequences
from opinfo.references import each_sequence
from opinfo.sample import Sample, call

GROUPS = 5


def compress(b: Batch) -> Iterator[Sample]:
    def dense(x: Tensor, mask: Tensor) -> Tensor:
        return x[(*[slice(None)] * b.ragged, mask[0])]

    for mask in (b.mask((B, J)), b.jagged((B, J), torch.bool, edit=torch.zeros_like)):
        yield call(b.jagged(), mask).using(lambda _, *rest: each_sequence(dense, *rest)).jagged()
    if b.plain:
        yield call(b.jagged(), b.mismatched((B, J), torch.bool)).raises(MISMATCH)
        yield call(b.jagged(), b.ids(2, (B, J))).raises("boolean")
        yield call(b.jagged(), b.mask()).raises(r"shape \(B, j\)")


def grouped_and_back(values: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    batch, indices = njt.group_by(values, keys, GROUPS)
    return batch, batch.values()[indices]


def by_masks(values: Any, keys: Any) -> tuple[Sequences, Any]:
    is_jagged = isinstance(values, Sequences)
    dense, numbers = (values.packed()[0], keys.packed()[0]) if is_jagged else (values, keys)
    dense = dense.expand(*numbers.shape, *dense.shape[numbers.ndim :])
    back = Sequences(list(dense.split(values.lengths)), probe=dense) if is_jagged else dense
    return Sequences([dense[numbers == key] for key in range(GROUPS)]), back


def group_by(b: Batch) -> Iterator[Sample]:
    def sample(values: Any, keys: Any) -> Sample:
        return call(values, keys).gives(by_masks).jagged()

    yield sample(b.jagged((B, J, 3)), b.ids(GROUPS, (B, J)))
    yield sample(b.jagged((B, J, 1, 3)), b.other((B, J, 2), torch.int32, 1, 3))
    if b.plain:
        yield sample(b.dense((9, 3)), torch.randint(GROUPS, (9,)))
        yield sample(b.dense((9, 1, 3)), torch.randint(GROUPS, (9, 2)))
        beyond = b.each(lambda n: torch.full((n,), GROUPS * (n == 7)))
        yield sample(b.jagged(), beyond).raises(names_sequence(2))
        yield sample(b.dense((9, 3)), torch.randint(GROUPS, (9, 2))).raises("first dims")
        yield sample(b.jagged(), b.mismatched((B, J), torch.int64, 0, 2)).raises(MISMATCH)


OPS = [
    Op("", compress, title="njt.compress", call=njt.compress),
    Op("", group_by, title="njt.group_by", call=grouped_and_back, layouts=STANDARD),
]
