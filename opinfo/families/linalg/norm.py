"""Vector and matrix norms, and `dist`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opinfo.batches import STANDARD, Batch
from opinfo.common.dims import reduction, reduction_op
from opinfo.common.linalg import SQUARES, linalg_op
from opinfo.entry import INEXACT, WIDE_FLOATS
from opinfo.operands import B, J
from opinfo.references import real_elements
from opinfo.sample import Sample, call

ORDERS = (1, 3, 0, torch.inf, -torch.inf)


def matrix_norm(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(SQUARES))
    yield call(b.jagged(SQUARES), 1, keepdim=True)
    yield call(b.jagged((B, J, 3)))


OPS = [
    reduction_op("norm", reduction(*({"p": p} for p in ORDERS)), dtypes=INEXACT),
    reduction_op("linalg_vector_norm", reduction(*({"ord": p} for p in ORDERS)), dtypes=INEXACT),
    reduction_op("linalg_norm", reduction({"ord": 1}, {"ord": torch.inf}, several=False),
                 dtypes=INEXACT),
    reduction_op("dist",
                 lambda b: [call(b.jagged(), b.other(), p).using(real_elements) for p in (1, 2)],
                 dtypes=WIDE_FLOATS, layouts=STANDARD),
    linalg_op("linalg_matrix_norm", matrix_norm),
]  # fmt: skip
