"""Indices that derive from offsets."""

import functools
import math

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.common.batch_cache import MOST_KEPT, once_for_batch
from njt.kernels.common.checks import check_offsets


def segment_ids(offsets: Tensor, total: int) -> Tensor:
    """The sequence that each of the `total` rows belongs to, as int64. Reads nothing back."""
    starts = offsets.new_zeros(total + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    return starts.cumsum(0).narrow(0, 0, total) - 1


def checked_ids(offsets: Tensor, total: int) -> Tensor:
    """`segment_ids`, which off the CPU are made once for a batch. Callers must not change them."""
    check_offsets(offsets, total)
    if offsets.is_cpu or is_traced(offsets):
        return segment_ids(offsets, total)
    make = functools.partial(segment_ids, offsets, total)
    return once_for_batch([offsets], ("ids", total), make, lambda ids: total <= MOST_KEPT)


def lengths_of(offsets: Tensor) -> Tensor:
    count = offsets.shape[0] - 1
    return offsets.narrow(0, 1, count) - offsets.narrow(0, 0, count)


def positions_of(offsets: Tensor, ids: Tensor) -> Tensor:
    """Each row's position within its sequence."""
    return torch.arange(ids.shape[0], device=ids.device) - offsets.index_select(0, ids)


def as_column(vector: Tensor, like: Tensor) -> Tensor:
    """`vector` shaped to broadcast along the first dim of `like`."""
    return vector[(..., *[None] * (like.ndim - 1))]


def offsets_of(lengths: Tensor) -> Tensor:
    """Offsets from lengths.

    The zero is added first, because tracing a cumsum guards on two elements, which would rule out a
    batch of one.
    """
    return torch.cat([lengths.new_zeros(1), lengths]).cumsum(0)


def select_along(values: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, which on the CPU is ten times slower on single elements of an inner dim."""
    if not values.is_cpu or is_traced(values) or math.prod(values.shape[dim + 1 :]) != 1:
        return values.index_select(dim, index)
    before, size, after = values.shape[:dim], values.shape[dim], values.shape[dim + 1 :]
    rows = values.reshape(math.prod(before), size).contiguous()
    if rows.requires_grad:  # `gather` would save the rows, which may yet change in place
        found = rows.index_select(1, index)
    else:
        found = rows.gather(1, index.expand(rows.shape[0], -1))
    return found.view(*before, index.shape[0], *after)
