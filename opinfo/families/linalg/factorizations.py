"""`svd`, `qr`, `inv`, `det` and the other functions of whole matrices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import Batch
from opinfo.common.linalg import PER_SEQUENCE, SQUARES, linalg_op
from opinfo.entry import Generator
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def positive_definite(values: torch.Tensor) -> torch.Tensor:
    return values @ values.mT + torch.eye(3, dtype=values.dtype)


def a_matrix_per_token(*args: Any) -> Generator:
    return lambda b: [call(b.jagged(SQUARES, edit=positive_definite), *args)]


def ragged_matrices(b: Batch) -> Iterator[Sample]:
    for op in (torch.linalg.svdvals, torch.linalg.pinv):
        yield call(op, b.jagged((B, J, 3))).jagged()


def triangular_systems(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(SQUARES, edit=positive_definite), b.other((B, J, 3, 2)), upper=True)
    system = b.jagged((B, 2, J, 3, 3))
    yield call(system, b.dense((B, 1, 1, 4, 3)), upper=False, left=False, unitriangular=True)


# Commas separate the entries, and spaces their aliases.
OF_ONE_MATRIX = """linalg_inv inverse, linalg_det det, logdet, linalg_slogdet slogdet,
    linalg_pinv pinverse, linalg_matrix_exp matrix_exp, linalg_cholesky, linalg_svd,
    linalg_svdvals, linalg_qr, linalg_eigh, linalg_eigvalsh"""

OPS = [
    *(linalg_op(names.strip(), a_matrix_per_token()) for names in OF_ONE_MATRIX.split(",")),
    linalg_op("linalg_matrix_power matrix_power", a_matrix_per_token(3)),
    linalg_op("linalg_solve_triangular", triangular_systems),
    linalg_op("linalg_matrix_rank", a_matrix_per_token(), differentiable=False),
    linalg_op("", ragged_matrices, title="linear algebra on ragged matrices", **PER_SEQUENCE),
]
