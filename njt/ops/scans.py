"""The cumulative ops: `cumsum`, `cumprod`, `logcumsumexp`, `cummax` and `cummin`."""

from typing import Any

import torch
from torch import Tensor

from njt.core.rules import Op, name_of, rule
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32
from njt.kernels.scans import segment_argscan, segment_scan
from njt.ops.common.dims import along_dim, take_within, with_spare_rows
from njt.ops.common.reduction import accumulated


@rule("cumsum cumprod")
def _running_total(op: Op, x: JaggedTensor, dim: int, dtype: Any = None) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        how = name_of(op).removeprefix("cum")
        rows = autocast_to_float32(name_of(op), rows) if dtype is None else rows
        return segment_scan(accumulated(rows, dtype), segments.offsets, how)

    dense = with_spare_rows(lambda data, dim: op(data, dim, dtype=dtype), x._layout)
    return along_dim(x, dim, dense, per_segment)


@rule("cumsum_ cumprod_")
def _running_total_in_place(op: Op, x: JaggedTensor, dim: int, dtype: Any = None) -> Tensor:
    if dtype not in (None, x.dtype):
        raise RuntimeError(f"dtype must be the tensor's own, {x.dtype}")
    return x.copy_(getattr(x.clone(), name_of(op)[:-1])(dim, dtype=x.dtype))


@rule("logcumsumexp")
def _running_logsumexp(op: Op, x: JaggedTensor, dim: int) -> Tensor:
    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        return segment_scan(rows, segments.offsets, "logsumexp")

    return along_dim(x, dim, with_spare_rows(op, x._layout), per_segment)


@rule("cummax cummin")
def _running_extremum(op: Op, x: JaggedTensor, dim: int) -> Any:
    name = name_of(op)

    def per_segment(rows: Tensor, segments: Ragged) -> tuple[Tensor, Tensor]:
        positions = segment_argscan(rows, segments.offsets, name.replace("cum", "a"))
        return take_within(rows, segments, positions), positions

    results = along_dim(x, dim, with_spare_rows(op, x._layout), per_segment)
    return getattr(torch.return_types, name)(results)
