"""Checks of arguments that the kernel ops share."""

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.common.sizes import require


def sequence_count(name: str, offsets: Tensor) -> int:
    """The number of sequences that `offsets` describes, once its form is checked."""
    if offsets.dtype is not torch.int64 or offsets.ndim != 1:
        raise RuntimeError(
            f"{name}: offsets must be a 1-D int64 tensor, got {offsets.dtype} of shape "
            f"{tuple(offsets.shape)}"
        )
    size = offsets.shape[0]
    require(size >= 1, lambda: f"{name}: offsets must hold at least the first 0")
    return size - 1


def packed_shape(name: str, values: Tensor, offsets: Tensor) -> torch.Size:
    """The shape of `values`, once it is known to have a packed dim and well-formed offsets."""
    sequence_count(name, offsets)
    if values.ndim == 0:
        raise RuntimeError(f"{name}: values must have at least one dim")
    return values.shape


def check_choice(name: str, how: str, choices: tuple[str, ...]) -> None:
    if how not in choices:
        raise ValueError(f"{name}: how must be one of {', '.join(choices)}, got {how!r}")


def check_dtype(name: str, tensor: Tensor, accepted: bool) -> None:
    if not accepted:
        raise RuntimeError(f"{name} is not defined for {tensor.dtype}")


def check_alike(name: str, first: Tensor, second: Tensor) -> None:
    """Raise unless the two tensors have one dtype and one shape."""

    def message() -> str:
        return (
            f"{name}: expected tensors of one dtype and shape, got {first.dtype} "
            f"{tuple(first.shape)} and {second.dtype} {tuple(second.shape)}"
        )

    require(first.dtype is second.dtype and first.ndim == second.ndim, message)
    for first_size, second_size in zip(first.shape, second.shape):
        require(first_size == second_size, message)


def check_offsets(offsets: Tensor, total: int) -> None:
    """Raise unless offsets rise from 0 to `total`. Only on the CPU, where reading is free."""
    if not offsets.is_cpu or is_traced(offsets):
        return
    if offsets[0] != 0 or offsets[-1] != total or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"offsets must rise from 0 to the {total} packed rows, got {offsets}")
