"""Fourier transforms and integrals."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import wrap_dim, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.ops.per_sequence import run_per_sequence
from njt.ops.rearranging import remapped
from njt.ops.slicing import slice_view

_TRANSFORMS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


def _within_sequences(x: JaggedTensor, dims: Any) -> list[int]:
    """The dims of a `dim` argument, in which None names them all."""
    chosen = wrap_dims(range(x.ndim) if dims is None else dims, x.ndim)
    if 0 in chosen or not chosen:
        raise RuntimeError("this op cannot run along the batch dim: give dim")
    return chosen


def _transform(op: Op, x: JaggedTensor, sizes: Any, dims: Any, norm: Any) -> Tensor:
    if set(_within_sequences(x, dims)) & set(x._layout.dims):
        return run_per_sequence(op, (x, sizes, dims, norm), {})
    data, layout = unpack(x)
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
    for each in _within_sequences(x, dim):
        x = remapped(x, each, lambda position, length: (position + sign * (length // 2)) % length)
    return x


@rule("trapezoid trapz cumulative_trapezoid")
def _trapezoid(op: Op, y: Tensor, x: Any = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    if not isinstance(y, JaggedTensor):
        raise RuntimeError("if x is jagged, y must be too")
    if y.dtype is torch.bool or (x is not None and (dx is not None or x.dtype is torch.bool)):
        raise RuntimeError("expected numbers, and at most one of x and dx")
    (dim,) = _within_sequences(y, wrap_dim(dim, y.ndim))
    sums = slice_view(y, dim, slice(1, None)) + slice_view(y, dim, slice(-1))
    if x is None:
        widths = 1 if dx is None else dx
    elif x.ndim == 1:
        if dim in y._layout.dims or y.size(dim) != len(x):
            raise RuntimeError(f"a 1-D x needs one value for each position of dim {dim}")
        widths = x.diff().view(-1, *[1] * (y.ndim - 1 - dim))
    else:
        widths = x[(*[None] * (y.ndim - x.ndim), ...)].diff(dim=dim)
    areas = sums * widths
    return (areas.cumsum(dim) if name_of(op).startswith("cumulative") else areas.sum(dim)) / 2
