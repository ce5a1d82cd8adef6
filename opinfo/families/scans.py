"""The cumulative ops: `cumsum`, `cumprod`, `logcumsumexp`, `cummax` and `cummin`."""

from __future__ import annotations

import torch

from opinfo.batches import EVERY_ORDER
from opinfo.common.dims import along
from opinfo.common.edits import with_large, with_nans, with_ties, with_zeros
from opinfo.entry import EVERY_DTYPE, REALS, WIDE_FLOATS, Op, Skip


def with_infinity_first(values: torch.Tensor) -> torch.Tensor:
    """It must not leak into later sequences, as it would from one scan over the buffer."""
    if values.is_floating_point():
        values.view(-1)[0] = torch.inf
    return values


def with_huge_first(values: torch.Tensor) -> torch.Tensor:
    """Later sequences must keep their precision."""
    if values.dtype in WIDE_FLOATS:
        values.view(-1)[0] = 1e18
    return values


SCANS = (with_nans, with_infinity_first, with_huge_first)
LOST_TO_ROUNDING = Skip(
    "the dense gradient is lost to rounding after a huge value",
    "huge",
    modes=("backward", "double_backward", "compile", "inductor"),
)

OPS = [
    Op("cumsum", along({"dtype": torch.float64}, edits=SCANS), dtypes=EVERY_DTYPE,
       layouts=EVERY_ORDER),
    Op("cumprod", along(edits=(with_zeros, with_nans), long=False),
       dtypes=(*WIDE_FLOATS, torch.int64)),
    Op("cummax", along(edits=(with_nans, with_ties)), dtypes=REALS),
    Op("cummin", along(edits=(with_nans, with_ties)), dtypes=REALS),
    Op("logcumsumexp", along(edits=(with_large, with_huge_first)), dtypes=WIDE_FLOATS,
       marks=[LOST_TO_ROUNDING]),
]  # fmt: skip
