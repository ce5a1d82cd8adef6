"""Products on `F.grouped_mm`, which pads nothing. Each gives None for what its fast kernel lacks.

On any other GPU or dtype that function reads the offsets back and loops.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.common.batch_cache import once_for_batch
from njt.kernels.common.host_lengths import host_lengths_of

_MOST_SEQUENCES = 1023  # one block of threads prepares the groups
_ALIGNMENT = 16  # bytes, of each pointer and of each stride but that of adjacent elements
_MOST_ELEMENTS = 2**31 - 1


@functools.cache
def has_fast_kernel(device: torch.device) -> bool:
    """Whether `F.grouped_mm` is fast here. Tests replace this, to run the route on a CPU."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10)


def matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor | None:
    if not _fits(x, w, offsets):
        return None
    matrices = _aligned(w[:, 0].mT).mT if w.stride(2) == 1 else _aligned(w[:, 0])  # either order
    return F.grouped_mm(_aligned(x[:, 0]), matrices, offs=_ends(offsets))[:, None]


def contract(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor | None:
    known = host_lengths_of(offsets)
    # The kernel need not write the sum of no terms.
    if not _fits(a, b, offsets) or known is None or known.may_have_empty:
        return None
    return F.grouped_mm(_aligned(a[:, 0]).T, _aligned(b[:, 0]), offs=_ends(offsets))[:, None]


def _fits(first: Tensor, second: Tensor, offsets: Tensor) -> bool:
    """With several heads, the rows of one would not lie together without a copy."""
    if (
        first.dtype is not torch.bfloat16
        or first.shape[1] != 1
        or not has_fast_kernel(first.device)
    ):
        return False
    count, sizes = len(offsets) - 1, (first.shape[-1], second.shape[-1])
    return (
        0 < count <= _MOST_SEQUENCES
        and all(size and size * first.itemsize % _ALIGNMENT == 0 for size in sizes)
        and 0 < len(first) * max(sizes) <= _MOST_ELEMENTS
        and count * sizes[0] * sizes[1] <= _MOST_ELEMENTS
    )


def _aligned(matrices: Tensor) -> Tensor:
    """Row-major, so the sequences divide the outer dim. Only there is any length allowed."""
    rows, columns = matrices.shape[-2:]
    is_packed = matrices.stride() == (rows * columns, columns, 1)[-matrices.ndim :]
    if is_packed and matrices.data_ptr() % _ALIGNMENT == 0:
        return matrices
    return matrices.clone(memory_format=torch.contiguous_format)


def _ends(offsets: Tensor) -> Tensor:
    return once_for_batch([offsets], "ends", lambda: offsets[1:].int(), lambda ends: True)
