"""`softmax` and its kin."""

from typing import Any

import torch
from torch import Tensor

from njt.core.rules import Op, name_of, rule
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32
from njt.kernels.segments import segment_softmax
from njt.ops.common.dims import along_dim


@rule("softmax log_softmax special_softmax special_log_softmax")
def _softmax(op: Op | None, x: JaggedTensor, dim: Any, dtype: Any = None, log: bool = False) -> Any:
    name = "" if op is None else name_of(op)
    log = log or "log" in name

    def per_segment(rows: Tensor, segments: Ragged) -> Tensor:
        overload = "log_softmax.int" if log else "softmax.int"
        rows = autocast_to_float32(overload, rows) if dtype is None else rows.to(dtype)
        return segment_softmax(rows, segments.offsets, log)

    dense = torch.log_softmax if log else torch.softmax
    return along_dim(x, dim, lambda data, dim: dense(data, dim, dtype), per_segment)


@rule("F.softmax F.log_softmax F.softmin")
def _functional_softmax(
    op: Op, x: JaggedTensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    if dim is None:
        raise RuntimeError("give dim")
    name = name_of(op)
    return _softmax(None, -x if name == "softmin" else x, dim, dtype, name == "log_softmax")  # type: ignore[arg-type]


@rule("_softmax _log_softmax")
def _aten_softmax(op: Op, x: JaggedTensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(op, x, dim, torch.float32 if half_to_float else x.dtype)


@rule("F.gumbel_softmax")
def _gumbel_softmax(
    op: Op, x: JaggedTensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    noise = torch.empty_like(x).exponential_().log()
    soft = ((x - noise) / tau).softmax(dim)
    if not hard:
        return soft
    largest = soft.detach() == soft.detach().amax(dim, keepdim=True)
    return (largest & (largest.cumsum(dim) == 1)).to(soft.dtype) - soft.detach() + soft
