"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference."""

import torch
from torch import Tensor

from njt.kernels.common import native
from njt.kernels.common.native import array, empty
from njt.kernels.common.native_calls import as_rows, if_built
from njt.kernels.define import TensorSpec


@if_built
def group_norm(
    spec: TensorSpec, values: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, *options: float
) -> Tensor | None:
    if values.dtype is not torch.float32:
        return None
    out = empty(*spec)
    tensors = as_rows(values), torch.stack([weight, bias]), offsets.contiguous(), out
    native.C.segment_group_norm(*map(array, tensors), *options)
    return out


@if_built
def group_norm_backward(
    specs: list[TensorSpec],
    grad: Tensor,
    values: Tensor,
    weight: Tensor,
    offsets: Tensor,
    *options: float,
) -> tuple[Tensor, ...] | None:
    if values.dtype is not torch.float32:
        return None
    out, channels = empty(*specs[0]), values.shape[1]
    sums = out.new_zeros(offsets.shape[0] - 1, 2 * channels)
    tensors = *map(as_rows, (grad, values, weight.unsqueeze(0))), offsets.contiguous(), out, sums
    native.C.segment_group_norm_backward(*map(array, tensors), *options)
    return out, sums[:, :channels].sum(0), sums[:, channels:].sum(0)
