"""Pooling. Over several dims it pools one at a time, from the last, which breaks ties as dense."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd import wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.kernels.dtypes import autocast_to_float32, upcast_to_float32
from njt.kernels.indices import as_column
from njt.ops.common.dims import AlongRaggedDim, rows_to_packed
from njt.ops.common.per_sequence import run_per_sequence
from njt.ops.common.pooling import (
    along_dense_dim,
    as_channels,
    as_rows,
    in_each_rank,
    on_each_token,
    pooled_by_length_class,
    pooled_dims,
    pooling_indices,
    window_means,
)
from njt.ops.common.windows import Window, per_dim


def _window(size: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Window:
    if min(size, stride, dilation) < 1 or not 0 <= padding <= size // 2:
        raise RuntimeError(
            "kernel_size, stride and dilation must be positive, and padding at most half the kernel"
        )
    return Window(dilation * (size - 1) + 1, stride, padding, padding, ceil_mode)


def _per_dim_options(dims: range, kernel_size: Any, stride: Any, *others: Any) -> list[Any]:
    """Each dim and its options, from the last dim to the first."""
    stride = kernel_size if stride is None or stride in ([], ()) else stride
    options = (per_dim(option, len(dims)) for option in (kernel_size, stride, *others))
    return list(zip(dims, zip(*options)))[::-1]


@rule(*in_each_rank("avg_pool{}d"))
def _avg_pool(
    op: Op,
    x: JaggedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    x = autocast_to_float32(name_of(op), x)
    dims, layout = pooled_dims(op, x), x._layout
    options = [kernel_size, stride or [], padding, ceil_mode, count_include_pad]
    options += [divisor_override] * (divisor_override is not None)
    if max(layout.dims) not in dims:
        return on_each_token(op, x, *options)
    if layout.grid is not None or divisor_override is not None or not x.dtype.is_floating_point:
        return run_per_sequence(op, (x, *options), {})
    result: Any = upcast_to_float32(x)
    for dim, own in _per_dim_options(dims, kernel_size, stride, padding):
        if dim == layout.dim:
            window = _window(own[0], own[1], own[2], 1, ceil_mode)
            result = _ragged_avg_pool(result, dim, window, count_include_pad)
        else:
            result = along_dense_dim(result, dim, F.avg_pool1d, *own, ceil_mode, count_include_pad)
    return result.to(x.dtype)


def _ragged_avg_pool(x: JaggedTensor, dim: int, window: Window, counts_padding: bool) -> Tensor:
    along = AlongRaggedDim(x, dim)
    source, target = along.segments, window.outputs(along.segments)
    means = window_means(along.rows, source, target, window)
    if window.ceil_mode or (window.before and not counts_padding):
        margin = window.before * counts_padding
        starts = target.positions * window.stride - window.before
        ends = (starts + window.span).minimum(source.lengths.index_select(0, target.ids) + margin)
        means = means * as_column(window.span / (ends - starts.clamp_min(-margin)).to(means), means)
    return wrap(rows_to_packed(means, dim), Layout(target, dim))


@rule(*in_each_rank("lp_pool{}d"))
def _lp_pool(
    op: Op,
    x: JaggedTensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Tensor:
    dims = pooled_dims(op, x)
    if max(x._layout.dims) not in dims:
        return on_each_token(op, x, norm_type, kernel_size, stride, ceil_mode)
    if abs(norm_type) == math.inf:
        sign, pool = math.copysign(1, norm_type), getattr(torch, f"max_pool{len(dims)}d")
        return sign * pool(sign * x.abs(), kernel_size, stride or [], ceil_mode=ceil_mode)
    if norm_type == 0:
        raise ValueError("norm_type cannot be 0")
    pool = getattr(F, f"avg_pool{len(dims)}d")
    means = pool(x.pow(norm_type), kernel_size, stride or [], 0, ceil_mode)
    # The detour keeps the root's infinite slope at 0 out of the gradient.
    sums = means.sign() * means.abs().relu() * math.prod(per_dim(kernel_size, len(dims)))
    return sums.pow(1 / norm_type)


# Maxima


@rule(*in_each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    op: Op,
    x: JaggedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    x = autocast_to_float32(name_of(op), x)
    dims, layout = pooled_dims(op, x), x._layout
    options = kernel_size, stride or [], padding, dilation, ceil_mode
    with_indices = name_of(op).endswith("indices")
    if max(layout.dims) not in dims:
        return on_each_token(op, x, *options)
    if layout.grid is not None:
        return run_per_sequence(op, (x, *options), {})
    result: Any = x
    indices = None
    for dim, own in _per_dim_options(dims, kernel_size, stride, padding, dilation):
        own = (*own, ceil_mode)
        if dim == layout.dim:
            result, found = _ragged_max_pool(result, dim, _window(*own), own[0], own[3])
        else:
            result, found = along_dense_dim(result, dim, torch.max_pool1d_with_indices, *own)
        if with_indices:
            indices = pooling_indices(x, dim, found, indices)
    return (result, indices) if with_indices else result


def _ragged_max_pool(
    x: JaggedTensor, dim: int, window: Window, size: int, dilation: int
) -> tuple[Tensor, Tensor]:
    along = AlongRaggedDim(x, dim)
    rows, source, target = along.rows, along.segments, window.outputs(along.segments)
    lowest = -math.inf if rows.is_floating_point() else torch.iinfo(rows.dtype).min

    def find(batch: Tensor, padding: int = 0, ceil_mode: bool = False) -> Tensor:
        options = size, window.stride, padding, dilation, ceil_mode
        return torch.max_pool1d_with_indices(batch, *options)[1]

    if window.is_too_wide(source, target):
        padded = partial(find, padding=window.before, ceil_mode=window.ceil_mode)
        positions = pooled_by_length_class(rows.detach(), source, target, lowest, padded)
    else:
        apart, wanted = window.set_apart(rows.detach(), 0, source, target, lowest)
        origins = (wanted - target.positions) * window.stride + window.before
        positions = as_rows(find(as_channels(apart)), wanted, rows) - as_column(origins, rows)
    if window.before:  # where all are lowest, the filler comes first: take the first real tap
        positions = positions.maximum(positions % dilation)
    sources = positions + as_column(source.offsets.index_select(0, target.ids), rows)
    if dilation > 1:  # a window may straddle a short sequence without touching it
        is_real = positions < as_column(source.lengths.index_select(0, target.ids), rows)
        maxima = rows.gather(0, sources * is_real).where(is_real, lowest)
    else:
        maxima = rows.gather(0, sources)
    layout = Layout(target, dim)
    return wrap(rows_to_packed(maxima, dim), layout), wrap(rows_to_packed(positions, dim), layout)
