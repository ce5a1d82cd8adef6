"""Checks a user's indices."""

import operator
from typing import Any

import torch
from torch import SymInt, Tensor

from njt._torch import dynamo
from njt.core.structure.checks import require_all
from njt.core.structure.sizes import Size


def in_range(
    index: Tensor, size: Any, dim: int, sequences: Tensor | None, from_end: bool = True
) -> Tensor:
    """`index`, checked against `size` and counted from the front. `sequences` is for the error."""
    wrapped = torch.where(index < 0, index + size, index) if from_end else index

    def describe(index: int, size: int, sequence: int) -> str:
        if sequences is None:
            return f"index {index} is out of range for a batch of {size} sequences"
        return f"index {index} is out of range for sequence {sequence}: dim {dim} has size {size}"

    requirement = f"an index is out of range for dim {dim}"
    facts = index, size, 0 if sequences is None else sequences
    require_all((wrapped >= 0) & (wrapped < size), requirement, describe, *facts)
    return wrapped


def as_positions(index: Tensor, device: torch.device) -> Tensor:
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"indices must be int64 or int32, got {index.dtype}")
    return index.to(device, torch.int64)


def as_int(index: Any) -> Size:
    if isinstance(index, Tensor):
        if index.is_floating_point() or index.is_complex():
            raise IndexError(f"an index must be an integer, got {index.dtype}")
        index = index.item()
        if isinstance(index, SymInt):
            dynamo.allow_unused_symbol(index)
    return index if isinstance(index, SymInt) else operator.index(index)
