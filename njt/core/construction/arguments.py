"""Checks the arguments that several constructors take."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor


def check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor) or isinstance(tensor, JaggedTensor) or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got the layout {tensor.layout}")


def padded_dim(dim: int, tensor: Tensor) -> int:
    if tensor.ndim < 2 or wrap_dim(dim, tensor.ndim) == 0:
        raise ValueError("the sequences must run along a dim that follows the batch dim")
    return wrap_dim(dim, tensor.ndim)


def named_dims(jagged_dim: Any) -> list[int]:
    """A `jagged_dim` argument as a list, which is empty for None."""
    if jagged_dim is None:
        return []
    dims = list(jagged_dim) if isinstance(jagged_dim, (tuple, list)) else [jagged_dim]
    if len(dims) not in (1, 2) or any(isinstance(dim, (bool, float, str)) for dim in dims):
        raise TypeError(f"jagged_dim must be an int or a pair of ints, got {jagged_dim!r}")
    return [index(dim) for dim in dims]


def ragged_dims(dims: Sequence[int], ndim: int) -> list[int]:
    """The named dims of a batch that has `ndim`, counted from the front and in order."""
    wrapped = sorted(dim % ndim for dim in dims)
    if not all(-ndim <= dim < ndim for dim in dims) or 0 in wrapped:
        raise ValueError(
            f"jagged_dim counts the batch dim, so it must be from 1 to {ndim - 1}, got {list(dims)}"
        )
    if len(set(wrapped)) < len(wrapped):
        raise ValueError(f"jagged_dim names dim {wrapped[0]} twice")
    return wrapped
