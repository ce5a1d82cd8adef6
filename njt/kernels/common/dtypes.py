"""Upcasting and autocast."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from njt._torch.dispatch import has_autocast_kernel

_T = TypeVar("_T", bound=Tensor)
_LACK_FLOAT64 = {"mps"}


def is_autocast(operand: Tensor) -> bool:
    """Whether autocast is on, and would change the dtype of `operand` for an op that it covers."""
    device = "cpu" if operand.is_cpu else operand.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return False
    return operand.dtype.is_floating_point and operand.dtype is not torch.float64


def autocast_operand(operand: Tensor) -> Tensor:
    """`operand` as autocast would hand it to a matrix product, or to attention."""
    if is_autocast(operand):
        return operand.to(torch.get_autocast_dtype(operand.device.type))
    return operand


def autocast_to_float32(name: str, operand: _T) -> _T:
    """`operand` as autocast would hand it to `aten.<name>`, which on some devices runs in float32.

    For a rule that builds that op out of others, which autocast leaves alone. `name` includes the
    overload's name, as in "softmax.int".
    """
    is_widened = operand.dtype is not torch.float32 and autocast_takes_whole(name, operand)
    return operand.float() if is_widened else operand  # type: ignore[return-value]


def autocast_takes_whole(name: str, operand: Tensor) -> bool:
    """Whether autocast casts the operands of `aten.<name>`, and then leaves its parts alone."""
    return is_autocast(operand) and has_autocast_kernel(name, operand.device.type)


def autocast_to_widest(operands: Sequence[Tensor]) -> list[Tensor]:
    """`operands` as autocast would hand them to an op that it promotes, such as CUDA's `dot`."""
    if any(operand.dtype is torch.float32 for operand in operands):
        return [operand.float() if is_autocast(operand) else operand for operand in operands]
    return [*map(autocast_operand, operands)]


def without_autocast(device_type: str) -> torch.autocast:
    is_available = torch.amp.is_autocast_available(device_type)
    return torch.autocast(device_type if is_available else "cpu", enabled=False)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """`tensor`, in 32-bit floats if it has fewer bits."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _LACK_FLOAT64 else torch.float64


def upcast_to_widest(tensor: Tensor) -> Tensor:
    """`tensor` in the widest dtype of its kind that its device has."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.long()
    return tensor.to(torch.promote_types(tensor.dtype, widest_float(tensor.device)))
