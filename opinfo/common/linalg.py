"""Entries for linear algebra, Fourier transforms and integrals."""

from __future__ import annotations

from typing import Any

from opinfo.batches import NONEMPTY_STORAGES, longer
from opinfo.entry import WIDE_FLOATS, Generator, Op
from opinfo.operands import B, J
from opinfo.variants import as_given

SQUARES = (B, J, 3, 3)
PER_SEQUENCE: dict[str, Any] = {
    "call": as_given,
    "per_sequence": True,
    "layouts": longer(NONEMPTY_STORAGES, 3),
    "note": "runs once per sequence, with a warning",
}


def linalg_op(names: str, generate: Generator, **fields: Any) -> Op:
    defaults = {"dtypes": WIDE_FLOATS[:1], "layouts": NONEMPTY_STORAGES}
    return Op(names, generate, **{**defaults, **fields})
