"""The vmap rules that the kernel ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def mapped_to(position: int, size: int, tensor: Tensor, dim: int | None) -> Tensor:
    """`tensor` with vmap's dim at `position`, expanded to `size` if it has none."""
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(dim, position)


def refuse_mapped_offsets(*dims: int | None) -> None:
    if any(dim is not None for dim in dims):
        raise RuntimeError("vmap cannot map over offsets: every mapped batch needs equal lengths")


def vmap_as_feature(
    op: Callable[..., Tensor], size: int, dims: tuple[int | None, ...], *args: Any
) -> tuple[Tensor, int]:
    """The vmap rule of ops that treat all features alike, and whose last tensor is the offsets."""
    last = sum(isinstance(arg, Tensor) for arg in args) - 1
    refuse_mapped_offsets(dims[last])
    result = op(*(mapped_to(-1, size, args[i], dims[i]) for i in range(last)), *args[last:])
    return result, result.ndim - 1


def vmap_by_looping(
    op: Callable[..., Any], size: int, dims: tuple[int | None, ...], *args: Any
) -> tuple[Any, Any]:
    """The vmap rule of ops with no dim to spare."""
    each = [
        op(*(arg.select(dim, index) if type(dim) is int else arg for arg, dim in zip(args, dims)))
        for index in range(size)
    ]
    if isinstance(each[0], Tensor):
        return torch.stack(each), 0
    return tuple(map(torch.stack, zip(*each))), (0,) * len(each[0])
