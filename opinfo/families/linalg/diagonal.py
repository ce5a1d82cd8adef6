"""`diagonal`, `diag_embed`, `tril` and `triu`, of each sequence's matrices."""

from __future__ import annotations

from opinfo.batches import FEATURES_LAST, MATRICES, STORAGES, Batch
from opinfo.common.calls import alone
from opinfo.entry import Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def diagonal_scatter(b: Batch) -> list[Sample]:
    return [call(b.jagged((B, J, 3, 4)), b.other((B, J, 3)), 1, -2, -1)]


def triangle(b: Batch) -> list[Sample]:
    return [call(b.jagged()), call(b.jagged(), 1), call(b.jagged(), diagonal=-1)]


OPS = [
    Op("diagonal_scatter", diagonal_scatter, layouts=STORAGES),
    Op("tril", triangle, layouts=MATRICES),
    Op("triu", triangle, layouts=MATRICES),
    Op("diag_embed", alone, layouts=FEATURES_LAST),
    Op("diagonal", lambda b: [call(b.jagged((B, J, 3, 4)), 1, -2, -1)], layouts=STORAGES),
    Op("linalg_diagonal", lambda b: [call(b.jagged((B, J, 3, 4)))], layouts=STORAGES),
]
