"""Reductions on PyTorch's own segment kernels, which need no atomics and no float64."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.common.dtypes import upcast_to_float32, without_autocast
from njt.kernels.common.host_lengths import host_lengths_of
from njt.kernels.common.indices import as_column, lengths_of
from njt.kernels.define import TensorSpec
from njt.kernels.scans import reference as scans
from njt.kernels.segments import reference

# One thread walks a segment, so a long sequence would be slow and lose precision. Then the rows are
# first reduced in blocks.
_LONGEST_WALK = 2048
_BLOCK = 256


def fold(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    """As `reference.reduce`."""
    count = offsets.shape[0] - 1
    if not (count and values.numel()):
        return reference.reduce(values.real if values.is_complex() else values, offsets, how)
    if not values.is_floating_point():
        if how == "prod":  # CUDA's scatter has none for complex numbers, nor a deterministic one
            return scans.last_product(values, offsets)
        if values.is_complex():
            parts = torch.view_as_real(values.resolve_conj())
            return torch.view_as_complex(upcast_to_float32(fold(parts, offsets, how)))
        return reference.reduce(values, offsets, how)
    known = host_lengths_of(offsets)
    is_short = (len(values) if known is None else known.max_length_bound) <= _LONGEST_WALK
    if how in ("amax", "amin"):
        return _segments(values, offsets, how[1:], is_short)
    # A sum in float16 can overflow where the mean does not.
    may_stay_half = how == "sum" or (how == "mean" and values.dtype is torch.bfloat16)
    if is_short and values.itemsize == 2 and may_stay_half:
        result = _sum_of_bags(values, offsets)
    else:
        result = _segments(upcast_to_float32(values), offsets, how.replace("mean", "sum"), is_short)
    if how == "mean":
        return upcast_to_float32(result) / as_column(lengths_of(offsets), result)
    return result


def _sum_of_bags(values: Tensor, offsets: Tensor) -> Tensor:
    """This kernel reads half precision and adds in float32, which spares a copy."""
    rows, table = torch.arange(len(values), device=values.device), values.reshape(len(values), -1)
    sums = F.embedding_bag(rows, table, offsets, mode="sum", include_last_offset=True)
    return sums.view(-1, *values.shape[1:])


def _segments(values: Tensor, offsets: Tensor, how: str, is_short: bool) -> Tensor:
    if not is_short:
        blocks = torch.arange(0, len(values), _BLOCK, device=offsets.device)
        cuts = torch.cat([offsets, blocks]).sort().values
        values = torch.segment_reduce(values, how, offsets=cuts, unsafe=True)
        # Before a sequence's own cut lie those of the sequences and the blocks that start earlier.
        offsets = torch.arange(len(offsets), device=cuts.device) + (offsets + _BLOCK - 1) // _BLOCK
    return torch.segment_reduce(values, how, offsets=offsets.contiguous(), unsafe=True)


def _kernel(function: Callable[..., Tensor], *extra: Any) -> Callable[..., Tensor]:
    def kernel(spec: TensorSpec, *args: Any) -> Tensor:
        with torch.no_grad(), without_autocast(args[0].device.type):
            return function(*args, *extra).to(spec[1]).contiguous().detach()

    return kernel


reduce = _kernel(fold)
argreduce = _kernel(reference.argreduce, fold)
extremum_backward = _kernel(reference.extremum_backward, fold)
softmax = _kernel(reference.softmax, fold)
softmax_backward = _kernel(reference.softmax_backward, fold)
