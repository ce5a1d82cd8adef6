"""Moves elements by index, and keeps only the index for backward.

`gather` and `index_copy` keep their data, to read its sizes. An op built on them would hold that
memory, and forbid a later change in place to its input that the dense op allows. In a graph they
are given a clone, which the compiler drops once it has read the sizes.
"""

from math import prod

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced


def _would_be_kept(data: Tensor) -> bool:
    return data.requires_grad and torch.is_grad_enabled()


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows.gather(0, index)`, for an index with the same features."""
    if not _would_be_kept(rows):
        return rows.gather(0, index)
    if is_traced(rows):
        return rows.clone().gather(0, index)
    width = prod(rows.shape[1:])
    features = torch.arange(width, device=rows.device).view(rows.shape[1:])
    flat_index = features.add(index, alpha=width)
    return rows.flatten().index_select(0, flat_index.flatten()).view(index.shape)


def copy_to_rows_(target: Tensor, dim: int, rows: Tensor, source: Tensor) -> Tensor:
    """`target.index_copy_(dim, rows, source)`, for distinct rows."""
    if not _would_be_kept(source):
        return target.index_copy_(dim, rows, source)
    if is_traced(source):
        return target.index_copy_(dim, rows, source.clone())
    key: list[slice | Tensor] = [*[slice(None)] * dim, rows]
    target[tuple(key)] = source
    return target
