"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.common import native
from njt.kernels.common.native import array, empty
from njt.kernels.common.native_calls import if_built
from njt.kernels.define import TensorSpec

_WEIGHT_COLUMNS = 16  # as in csrc/images/images.h
_MOST_SPAN, _MOST_CHANNELS = 64, 1 << 15
# The weights' gradient is summed in as many parts on any number of threads, for the same bits.
_MOST_PARTS, _CELLS_PER_PART = 32, 4096


def suits_the_kernels(values: Tensor, window: Sequence[int], channels: int) -> bool:
    """Whether C++ would run the ops. Their references take far more memory than tiles do."""
    spans = window[0] * window[3], window[4] * window[7]
    is_small = max(*window, *spans) <= _MOST_SPAN and channels <= _MOST_CHANNELS
    return values.dtype is torch.float32 and is_small


def _plain(*tensors: Tensor) -> list[Tensor]:
    return [tensor.resolve_neg().contiguous() for tensor in tensors]


def _padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % _WEIGHT_COLUMNS))


@if_built
def conv(
    spec: TensorSpec,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shapes: Tensor,
    window: Sequence[int],
    total: int,
    transposed: bool,
) -> Tensor | None:
    if not suits_the_kernels(values, window, max(weight.shape[:2])):
        return None
    out = empty(*spec)
    with torch.no_grad():
        matrix = (
            (weight if transposed else weight.transpose(0, 1)).permute(2, 3, 0, 1).flatten(0, 2)
        )
        bias = out.new_zeros(out.shape[1]) if bias is None else bias
        tensors = _plain(values, _padded(matrix), _padded(bias.unsqueeze(0)), out, shapes)
    native.C.image_conv(*map(array, tensors), *window, transposed)
    return out


@if_built
def conv_weight(
    spec: TensorSpec, values: Tensor, grad: Tensor, shapes: Tensor, window: Sequence[int]
) -> Tensor | None:
    outputs, inputs, height, width = spec[0]
    if not suits_the_kernels(values, window, max(outputs, inputs)):
        return None
    parts = min(grad.shape[0] // _CELLS_PER_PART + 1, _MOST_PARTS)
    shape = parts, height * width * inputs, outputs + -outputs % _WEIGHT_COLUMNS
    sums = torch.zeros(shape, dtype=spec[1], device="cpu")
    tensors = _plain(values, grad, sums, shapes)
    native.C.image_conv_weight(*map(array, tensors), *window, False)
    summed = sums.sum(0)[:, :outputs].view(height, width, inputs, outputs)
    return empty(*spec).copy_(summed.permute(3, 2, 0, 1))


@if_built
def max_pool(
    spec: TensorSpec,
    values: Tensor,
    keys: Tensor,
    shapes: Tensor,
    window: Sequence[int],
    total: int,
    transposed: bool,
) -> Tensor | None:
    if not suits_the_kernels(values, window, values.shape[1]):
        return None
    tensors = _plain(values, keys, empty(*spec), shapes)
    native.C.image_max_pool(*map(array, tensors), *window, transposed)
    return tensors[2]
