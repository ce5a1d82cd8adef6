"""`softmax` and its kin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opinfo.batches import EVERY_ORDER, STANDARD
from opinfo.common.calls import given
from opinfo.common.dims import along
from opinfo.common.edits import with_large, with_nans
from opinfo.common.random import random_op, varied_within
from opinfo.entry import FLOATS, WIDE_FLOATS, Op


def with_masked(values: torch.Tensor) -> torch.Tensor:
    values.view(-1)[::3] = -torch.inf
    return values


def with_aten(name: str) -> dict[str, Callable[..., Any]]:
    return {name: lambda op, x, dim: op(x, dim, False)}


SOFTMAX = along({"dtype": torch.float64}, edits=(with_masked, with_large, with_nans))

OPS = [
    Op("softmax special_softmax", SOFTMAX, aten=with_aten("_softmax"), dtypes=FLOATS,
       layouts=EVERY_ORDER),
    Op("log_softmax special_log_softmax", SOFTMAX, aten=with_aten("_log_softmax"), dtypes=FLOATS,
       layouts=EVERY_ORDER),
    Op("softmin", along(), dtypes=WIDE_FLOATS),
    random_op("gumbel_softmax", given(), varied_within(0, 1), layouts=STANDARD),
]  # fmt: skip
