"""Reductions, broadcast and softmax in plain PyTorch. All scatter, so none reads the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from njt.kernels.common.dtypes import upcast_to_float32, upcast_to_widest
from njt.kernels.common.indices import as_column, checked_ids, lengths_of, positions_of

# `reduce`, or a faster function that gives the same.
Fold = Callable[[Tensor, Tensor, str], Tensor]

_BLOCK = 1024


def reduce(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    ids = checked_ids(offsets, values.shape[0])
    count = offsets.shape[0] - 1
    if how == "sum":
        return _sum(values, ids, count)
    if how == "mean":
        return _sum(values, ids, count) / as_column(lengths_of(offsets), values)
    if how == "prod":
        return _scatter(upcast_to_widest(values), ids, count, "prod", 1)
    return _extremum(values, ids, count, how)


def argreduce(values: Tensor, offsets: Tensor, how: str, fold: Fold = reduce) -> Tensor:
    total, count = values.shape[0], offsets.shape[0] - 1
    ids = checked_ids(offsets, total)
    wins = (values == fold(values, offsets, how).index_select(0, ids)) | (values != values)
    candidates = torch.where(wins, as_column(positions_of(offsets, ids), values), total)
    first = _scatter(candidates, ids, count, "amin", total)
    return first.masked_fill(first == total, 0)


def extremum_backward(
    grad: Tensor, values: Tensor, result: Tensor, offsets: Tensor, fold: Fold = reduce
) -> Tensor:
    ids, grad = checked_ids(offsets, values.shape[0]), upcast_to_float32(grad)
    ties = (values == result.index_select(0, ids)).to(grad.dtype)
    return (grad / fold(ties, offsets, "sum").to(grad.dtype)).index_select(0, ids) * ties


def broadcast(rows: Tensor, offsets: Tensor, total: int) -> Tensor:
    return rows[checked_ids(offsets, total)]


def softmax(values: Tensor, offsets: Tensor, log: bool, fold: Fold = reduce) -> Tensor:
    ids, values = checked_ids(offsets, values.shape[0]), upcast_to_float32(values)
    shifted = values - fold(values, offsets, "amax").index_select(0, ids)
    weights = shifted.exp()
    sums = fold(weights, offsets, "sum").to(values.dtype)
    if log:
        return shifted - sums.log().index_select(0, ids)
    return weights / sums.index_select(0, ids)


def softmax_backward(
    grad: Tensor, result: Tensor, offsets: Tensor, log: bool, fold: Fold = reduce
) -> Tensor:
    ids = checked_ids(offsets, grad.shape[0])
    grad, result = upcast_to_float32(grad), upcast_to_float32(result)
    sums = fold(grad if log else grad * result, offsets, "sum").to(grad.dtype).index_select(0, ids)
    return grad - result.exp() * sums if log else result * (grad - sums)


def _scatter(values: Tensor, ids: Tensor, count: int, how: str, start: float) -> Tensor:
    out = values.new_full((count, *values.shape[1:]), start)
    index = as_column(ids, values).expand_as(values)
    if how == "sum":
        return out.scatter_add(0, index, values)
    return out.scatter_reduce(0, index, values, how)


def _sum(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """Each sequence's sum, in the widest dtype."""
    wide = upcast_to_widest(values)
    if wide.dtype == values.dtype and wide.dtype != torch.int64:
        # With no wider dtype to absorb the rounding of a long sum, add it up in blocks.
        total = ids.shape[0]
        blocks = ids + torch.arange(total, device=ids.device) // _BLOCK
        block_count = count + total // _BLOCK
        if isinstance(count, torch.SymInt):  # a traced program guards that this is not 1
            block_count += count
        wide = _scatter(wide, blocks, block_count, "sum", 0)
        ids = ids.new_zeros(block_count).scatter(0, blocks, ids)
    return _scatter(wide, ids, count, "sum", 0)


def _extremum(values: Tensor, ids: Tensor, count: int, how: str) -> Tensor:
    if values.dtype == torch.bool:
        return _scatter(values.to(torch.uint8), ids, count, how, how == "amin").bool()
    if values.is_floating_point():
        lowest, highest = -torch.inf, torch.inf
    else:
        lowest, highest = torch.iinfo(values.dtype).min, torch.iinfo(values.dtype).max
    return _scatter(values, ids, count, how, lowest if how == "amax" else highest)
