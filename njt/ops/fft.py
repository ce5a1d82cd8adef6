"""`torch.fft`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.ops.common.dims import dims_within_sequences
from njt.ops.common.fallback import run_per_sequence
from njt.ops.common.indexing.remapping import remapped

_TRANSFORMS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


def _transform(op: Op, x: JaggedTensor, sizes: Any, dims: Any, norm: Any) -> Tensor:
    if set(dims_within_sequences(x, dims)) & set(x._layout.dims):
        return run_per_sequence(op, (x, sizes, dims, norm), {})
    data, layout = to_packed(x)
    return wrap(op(data, sizes, dims, norm), layout)


@rule(*(f"fft_{name}" for name in _TRANSFORMS))
def _along_one_dim(op: Op, x: JaggedTensor, n: Any = None, dim: int = -1, norm: Any = None) -> Any:
    return _transform(op, x, n, dim, norm)


@rule(*(f"fft_{name}{count}" for name in _TRANSFORMS for count in "2n"))
def _along_several(
    op: Op, x: JaggedTensor, s: Sequence[int] | None = None, dim: Any = ..., norm: Any = None
) -> Tensor:
    if dim is ...:
        dim = (-2, -1) if name_of(op).endswith("2") else None
    if dim is None and s is not None:
        dim = list(range(-len(s), 0))
    return _transform(op, x, s, dim, norm)


@rule("fft_fftshift fft_ifftshift")
def _shift(op: Op, x: JaggedTensor, dim: Any = None) -> Tensor:
    sign = 1 if name_of(op) == "fft_ifftshift" else -1
    for each in dims_within_sequences(x, dim):
        x = remapped(
            x,
            each,
            lambda position, length: (position + sign * (length // 2)) % length,
            breaks=lambda length: [-sign * (length // 2) % length],
        )
    return x
