"""What the calls to the C++ kernels share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.kernels.common.native import FLOATING_DTYPES, array, available, empty
from njt.kernels.define import TensorSpec

NUMBER_DTYPES = (*FLOATING_DTYPES, torch.int64)
_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)


def if_built(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, made to leave every case to the reference where the extension is missing."""
    return lambda *args: kernel(*args) if available() else None


def run_for_positions(
    kernel: Callable[..., None], spec: TensorSpec, values: Tensor, offsets: Tensor, option: bool
) -> Tensor | None:
    if values.dtype in _NARROW_INTEGERS:
        values = values.long()
    if values.dtype not in NUMBER_DTYPES:
        return None
    return run_unary(kernel, spec, values, offsets, option)


def run_unary(
    kernel: Callable[..., None], spec: TensorSpec, values: Tensor, offsets: Tensor, option: bool
) -> Tensor:
    values, offsets, out = as_rows(values), offsets.contiguous(), empty(*spec)
    kernel(array(values), array(offsets), array(as_rows(out)), option)
    return out


def as_rows(tensor: Tensor, leading: int = 1) -> Tensor:
    """`tensor` with all dims after the `leading` ones merged into one of stride 1.

    This copies only if it must. Keep the result in a variable while C++ reads it.
    """
    if tensor.ndim != leading + 1:
        shape = tensor.shape
        tensor = tensor.reshape(*shape[:leading], math.prod(shape[leading:]))
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        tensor = tensor.contiguous()
    return tensor.resolve_conj()
