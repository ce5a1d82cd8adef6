"""Padding on PyTorch's own kernel, which spares the reference's copy of the values."""

from torch import Tensor

from njt._torch.tensors import jagged_to_padded
from njt.kernels.common.native import FLOATING_DTYPES
from njt.kernels.define import TensorSpec

_MOST_ELEMENTS = 2**31 - 1  # it indexes with 32 bits


def to_padded(
    spec: TensorSpec, values: Tensor, offsets: Tensor, length: int, fill: complex
) -> Tensor | None:
    if values.dtype not in FLOATING_DTYPES or isinstance(fill, complex) or not values.numel():
        return None
    rows = values.detach().reshape(len(values), -1).contiguous()
    padded_size = (len(offsets) - 1) * length * rows.shape[1]
    if not 0 < padded_size <= _MOST_ELEMENTS or rows.numel() > _MOST_ELEMENTS:
        return None
    padded = jagged_to_padded(rows, [offsets.contiguous()], [length], float(fill))
    return padded.view(spec[0]).detach()
