"""Upcasting and autocast."""

from typing import TypeVar

import torch
from torch import Tensor

from njt._torch.dispatch import has_autocast_kernel

_T = TypeVar("_T", bound=Tensor)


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

    For a rule that builds that op out of others, which autocast leaves alone.
    """
    if not is_autocast(operand):
        return operand
    device = operand.device.type
    is_widened = device in ("cpu", "cuda") and has_autocast_kernel(name, device)
    return operand.float() if is_widened else operand  # type: ignore[return-value]


def without_autocast(device_type: str) -> torch.autocast:
    is_available = torch.amp.is_autocast_available(device_type)
    return torch.autocast(device_type if is_available else "cpu", enabled=False)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """`tensor`, in 32-bit floats if it has fewer bits."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor


def upcast_to_widest(tensor: Tensor) -> Tensor:
    """`tensor` in the widest dtype of its kind that its device has."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.long()
    if tensor.device.type == "mps":
        return upcast_to_float32(tensor)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
