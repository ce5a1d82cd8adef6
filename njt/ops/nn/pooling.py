"""Pooling. With one ragged dim it pools a dim at a time, from the last, to break ties as dense."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import packed_values, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32, upcast_to_float32
from njt.kernels.common.indices import as_column
from njt.kernels.images import image_max_pool
from njt.kernels.moves import suits_moves
from njt.ops.common.dims import AlongRaggedDim, cells_to_rows, rows_to_cells, rows_to_packed
from njt.ops.common.fallback import run_per_sequence
from njt.ops.common.indexing.coordinates import element_coordinates, look_up, lying_along
from njt.ops.common.indexing.remapping import remapped
from njt.ops.common.large import loop_is_faster, on_each_sequence
from njt.ops.common.windows.images import image_geometry, may_use_cpu_kernels, needs_a_loop
from njt.ops.common.windows.pooling import (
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
from njt.ops.common.windows.sliding import Window, per_dim, picked
from njt.ops.common.windows.tiles import tiles_for, windowed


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
    options: list[Any] = [kernel_size, stride or [], padding, ceil_mode, count_include_pad]
    options += [divisor_override] * (divisor_override is not None)
    if max(layout.dims) not in dims:
        return on_each_token(op, x, *options)
    lacks_a_route = layout.grid is None and divisor_override is not None
    if lacks_a_route or needs_a_loop(x) or not x.dtype.is_floating_point:
        return run_per_sequence(op, (x, *options), {})
    if not layout.ragged.traced:
        windows, others = _for_tiles(layout, dims, ceil_mode, kernel_size, stride, padding)
        if loop_is_faster(x, 1):
            return on_each_sequence(lambda own: op(own, *options), windowed(layout, windows), x)
        if _suits_one_call(x, dims, windows, may_pad=count_include_pad):
            options[2] = others
            return _in_one_call(lambda apart: op(apart, *options), x, windows, 0)
    if layout.grid is not None:
        return _tiled_avg_pool(op, x, dims, *options)
    result: Any = upcast_to_float32(x)
    for dim, own in _per_dim_options(dims, kernel_size, stride, padding):
        if dim == layout.dim:
            window = _window(own[0], own[1], own[2], 1, ceil_mode)
            result = _ragged_avg_pool(result, dim, window, count_include_pad)
        else:
            result = along_dense_dim(result, dim, F.avg_pool1d, *own, ceil_mode, count_include_pad)
    return result.to(x.dtype)


def _suits_one_call(
    x: JaggedTensor, dims: range, windows: dict[int, Window], may_pad: bool
) -> bool:
    """Whether the dense op gives the same on filler as on its own padding, if there is any."""
    if x._layout.grid is not None or dims[0] < 2 or not suits_moves(x._data):
        return False
    window, source = windows[x._layout.dim], x._layout.ragged
    is_alike = not window.ceil_mode and (may_pad or not window.before)
    return is_alike and not window.is_too_wide(source, window.outputs(source))


def _in_one_call(dense: Op, x: JaggedTensor, windows: dict[int, Window], fill: float) -> Tensor:
    (data, layout), ((dim, window),) = to_packed(x), windows.items()
    target = window.outputs(layout.ragged)
    apart, firsts = window.set_apart(data, dim, layout.ragged, fill)
    return wrap(picked(dense(apart), dim, target, firsts), Layout(target, dim))


def _ragged_avg_pool(x: JaggedTensor, dim: int, window: Window, counts_padding: bool) -> Tensor:
    along = AlongRaggedDim(x, dim)
    source, target = along.segments, window.outputs(along.segments)
    means = window_means(along.rows, source, target, window)
    if (factors := _corrections(source, target, window, counts_padding, means.dtype)) is not None:
        means = means * as_column(factors, means)
    return wrap(rows_to_packed(means, dim), Layout(target, dim))


def _corrections(
    source: Ragged, target: Ragged, window: Window, counts_padding: bool, dtype: torch.dtype
) -> Tensor | None:
    """For each window, the factor that corrects its mean for filler that dense would not count."""
    if not window.ceil_mode and (counts_padding or not window.before):
        return None
    margin = window.before * counts_padding
    starts = target.positions * window.stride - window.before
    ends = (starts + window.span).minimum(source.lengths.index_select(0, target.ids) + margin)
    return window.span / (ends - starts.clamp_min(-margin)).to(dtype)


def _for_tiles(
    layout: Layout,
    dims: range,
    ceil_mode: bool,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
) -> tuple[dict[int, Window], list[int]]:
    """The window of each ragged dim that is pooled, and the padding left to the dense op."""
    options = dict(_per_dim_options(dims, kernel_size, stride, padding, dilation))
    windows = {dim: _window(*options[dim], ceil_mode) for dim in dims if dim in layout.dims}  # type: ignore[call-arg]
    return windows, [0 if dim in windows else options[dim][2] for dim in dims]


def _tiled_avg_pool(
    op: Op,
    x: JaggedTensor,
    dims: range,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    *divisor: int,
) -> Tensor:
    data, layout = to_packed(x)
    windows, padding = _for_tiles(layout, dims, ceil_mode, kernel_size, stride, padding)
    tiles, options = tiles_for(layout, windows), (padding, ceil_mode, counts_padding, *divisor)
    result: Tensor = tiles.run(
        lambda t: op(t, kernel_size, stride, *options), upcast_to_float32(data)
    )
    for dim, window in {} if divisor else windows.items():
        source, target = layout.ragged_at(dim), tiles.result.ragged_at(dim)
        factors = _corrections(source, target, window, counts_padding, result.dtype)
        if factors is not None:
            result = result * wrap(lying_along(factors, dim, x.ndim), Layout(target, dim))
    return result.to(x.dtype)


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
    if needs_a_loop(x):
        return run_per_sequence(op, (x, *options), {})
    if not layout.ragged.traced:
        windows, others = _for_tiles(layout, dims, ceil_mode, *options[:4])
        has_a_kernel = layout.dims == tuple(dims) == (2, 3) and may_use_cpu_kernels(x._data)
        if (with_indices or not has_a_kernel) and loop_is_faster(x, 5 if with_indices else 0.5):
            return on_each_sequence(lambda own: op(own, *options), windowed(layout, windows), x)
        # Among values of -inf the filler would win, and take the gradient.
        is_plain = x.dtype.is_floating_point and not with_indices
        if is_plain and _suits_one_call(x, dims, windows, may_pad=not x.requires_grad):
            unpadded = kernel_size, stride or [], others, dilation
            return _in_one_call(lambda apart: op(apart, *unpadded), x, windows, -math.inf)
    if layout.grid is not None:
        return _tiled_max_pool(op, x, dims, *options)
    result: Any = x
    indices = None
    for dim, own in _per_dim_options(dims, kernel_size, stride, padding, dilation):
        own = (*own, ceil_mode)
        if dim == layout.dim:
            result, found = _ragged_max_pool(result, dim, _window(*own), own[0], own[3])
        else:
            result, found = along_dense_dim(result, dim, torch.max_pool1d_with_indices, *own)
        if with_indices:
            later = None if indices is None else indices.gather(dim, found)
            indices = pooling_indices(x, dim, found, later)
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
        apart, firsts = window.set_apart(rows.detach(), 0, source, lowest)
        origins = firsts.index_select(0, target.ids) * window.stride + window.before
        found = as_rows(find(as_channels(apart)), target, firsts, rows)
        positions = found - as_column(origins, rows)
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


def _tiled_max_pool(
    op: Op,
    x: JaggedTensor,
    dims: range,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Any:
    """The filler repeats a window's nearest real tap, so that it never wins alone, even at -inf."""
    windows, padding = _for_tiles(
        x._layout, dims, ceil_mode, kernel_size, stride, padding, dilation
    )
    result = windowed(x._layout, windows)
    with_indices, dilations = name_of(op).endswith("indices"), per_dim(dilation, len(dims))
    # The kernel breaks ties in the order of the cells, which must be that of the dims.
    if x._layout.dims == tuple(dims) and not with_indices and may_use_cpu_kernels(x._data):
        geometry = image_geometry(x._data, x._layout, result, windows, dilations, x.size(1))
        if geometry is not None:
            rows = image_max_pool(cells_to_rows(*to_packed(x)), *geometry, result.total)
            return wrap(rows_to_cells(rows, result), result)
    batches = [x, _spatial_indices(x, dims)] if with_indices else [x]
    for dim, apart in zip(dims, dilations):
        if dim in windows and apart > 1 and windows[dim].before + windows[dim].reach > 0:
            batches = [_with_nearest_taps(batch, dim, windows[dim], apart) for batch in batches]
            windows[dim] = windows[dim]._replace(before=0)
    tiles = tiles_for(batches[0]._layout.packed, windows, result)
    values, *indices = (tiles.of(packed_values(batch), clamp=True) for batch in batches)
    if len(dims) == x.ndim - 1:  # without a batch dim, the dense op may refuse channels last
        values = values.contiguous()
    pooled = op(values, kernel_size, stride, padding, dilation, ceil_mode)
    if not indices:
        return tiles.joined(pooled)
    maxima, found = pooled
    picked = indices[0].expand_as(values).flatten(dims[0]).gather(-1, found.flatten(dims[0]))
    return tiles.joined(maxima), tiles.joined(picked.view(found.shape))


def _spatial_indices(x: JaggedTensor, dims: range) -> JaggedTensor:
    """Each element's index in `dims`, flattened."""
    layout = x._layout.packed
    coords = element_coordinates(x._data, layout)
    index = torch.zeros_like(coords[0])
    for dim in dims:
        size = (
            look_up(layout.ragged_at(dim).lengths, coords[0]) if dim in layout.dims else x.size(dim)
        )
        index = index * size + coords[dim]
    return wrap(index, layout)


def _with_nearest_taps(x: JaggedTensor, dim: int, window: Window, dilation: int) -> JaggedTensor:
    """`x` with its padding, which repeats the nearest element that is whole dilations away."""
    starts = range(-window.before, 0, window.stride)
    shortest = max((start % dilation + 1 for start in starts), default=1)
    x._layout.ragged_at(dim).require_at_least(shortest, "each window must touch an element")

    def source(position: Tensor, length: Tensor) -> Tensor:
        position, last = position - window.before, length - 1
        inside = position.maximum(position % dilation).minimum(last - (last - position) % dilation)
        return inside.clamp_min(0)

    return remapped(x, dim, source, extra=window.before + window.reach)
