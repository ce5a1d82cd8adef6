"""Entries that ask a question of a batch, or read its structure."""

from __future__ import annotations

from typing import Any

import torch

from opinfo.batches import Batch
from opinfo.common.calls import alone
from opinfo.entry import EACH_KIND, Generator, Op
from opinfo.sample import Sample, call


def cut_from_values(x: Any, dim: int) -> list[torch.Tensor]:
    """`values()`, `offsets()` and `lengths()` together describe the sequences."""
    spans = zip(x.offsets().tolist(), x.lengths().tolist())
    return [x.values().narrow(dim - 1, *span) for span in spans]


def with_ragged_dim(b: Batch) -> list[Sample]:
    return [call(b.jagged(), b.ragged).gives(lambda x, dim: x.parts)]


def query_op(names: str, generate: Generator = alone, **fields: Any) -> Op:
    defaults = {"dtypes": EACH_KIND[::2], "differentiable": False}
    return Op(names, generate, **{**defaults, **fields})
