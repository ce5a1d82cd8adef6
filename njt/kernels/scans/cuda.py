"""Scans and sorting in few launches of PyTorch's own kernels. None reads the device."""

import torch
from torch import Tensor

from njt.kernels.common.host_lengths import host_lengths_of
from njt.kernels.common.indices import as_column, segment_ids
from njt.kernels.define import TensorSpec
from njt.kernels.scans import reference


def scan(
    spec: TensorSpec, values: Tensor, offsets: Tensor, how: str, reverse: bool
) -> Tensor | None:
    """Where the host has the lengths, a sum is the dense op on classes of length, in float32."""
    known = host_lengths_of(offsets)
    is_planned = how == "sum" and known is not None and known.is_on_host
    # PyTorch's cumsum of floats is not deterministic on CUDA.
    if not is_planned or torch.are_deterministic_algorithms_enabled():
        return None
    with torch.no_grad():
        return reference.dense_scan(values, offsets, torch.cumsum, reverse).to(spec[1])


def argsort(spec: TensorSpec, values: Tensor, offsets: Tensor, descending: bool) -> Tensor | None:
    """One sort, of a key that leads with the sequence. Values of 64 bits leave no room for that."""
    if values.itemsize > 4:
        return None
    if values.is_floating_point():
        bits = values.float().view(torch.int32)
        magnitude = bits & 0x7FFFFFFF  # rises with the absolute value, and makes -0.0 equal 0.0
        rank = torch.where(bits < 0, -magnitude, magnitude).masked_fill_(values.isnan(), 2**31 - 1)
    else:
        rank = values.long()
    ids = segment_ids(offsets, values.shape[0])
    keys = torch.add(~rank if descending else rank, as_column(ids, values), alpha=2**33)
    order = keys.argsort(dim=0, stable=True) - as_column(offsets[ids], values)
    return order.contiguous()
