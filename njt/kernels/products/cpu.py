"""Calls to the C++ kernels. Each gives None for a case that it leaves to the reference."""

from collections.abc import Callable

from torch import Tensor

from njt.kernels.common import native
from njt.kernels.common.native import FLOATING_DTYPES, array, empty
from njt.kernels.common.native_calls import if_built
from njt.kernels.define import TensorSpec


def product(name: str, offset_count: int, *, flags: int = 0) -> Callable[..., Tensor | None]:
    """The call of a product, whose arguments are two operands, offsets, sizes and flags."""

    @if_built
    def call(spec: TensorSpec, first: Tensor, second: Tensor, *rest: Tensor) -> Tensor | None:
        if first.dtype not in FLOATING_DTYPES:
            return None
        out = empty(*spec)
        tensors = first, second, *[offsets.contiguous() for offsets in rest[:offset_count]], out
        getattr(native.C, name)(*map(array, tensors), *rest[len(rest) - flags :])
        return out

    return call
