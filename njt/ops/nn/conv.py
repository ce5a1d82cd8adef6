"""Convolutions with one or two ragged spatial dims."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import packed_values, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, depends_on_data, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.kernels.common.results import unviewed
from njt.kernels.images import image_conv
from njt.kernels.products.dense import linear, pays_off
from njt.ops.common.dims import cells_to_rows, rows_to_cells
from njt.ops.common.fallback import run_per_sequence
from njt.ops.common.large import HEAVY_CALL, loop_is_faster, on_each_sequence
from njt.ops.common.layouts import with_affine_lengths
from njt.ops.common.windows.images import image_geometry, may_use_cpu_kernels, needs_a_loop
from njt.ops.common.windows.sliding import (
    Window,
    by_length_class,
    is_mostly_filler,
    per_dim,
    picked,
    placed,
)
from njt.ops.common.windows.taps import (
    run_on_taps,
    tap_positions,
    taps_are_smaller,
    transposed_tap_positions,
)
from njt.ops.common.windows.tiles import Cut, ImageTiles, tile_size, tiles_for, windowed

MOST_DIRECT_WEIGHTS = 128 * 128 * 9

_CONVOLUTIONS: dict[int, Op] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_TRANSPOSED: dict[int, Op] = {
    1: torch.conv_transpose1d,
    2: torch.conv_transpose2d,
    3: torch.conv_transpose3d,
}


def _spatial_dims(op: Op, x: JaggedTensor, weight: Tensor, bias: Tensor | None) -> int:
    if isinstance(weight, JaggedTensor) or isinstance(bias, JaggedTensor):
        raise RuntimeError("the weight and bias must be dense")
    count = int(name_of(op)[-2])
    if x.ndim != count + 2 or weight.ndim != count + 2:
        raise RuntimeError(f"the input and the weight must have {count + 2} dims")
    if 1 in x._layout.dims:
        raise RuntimeError(
            "dim 1 holds the channels, as in a dense batch, so it cannot be ragged: pass "
            "x.transpose(1, 2)"
        )
    return count


def _require_valid(strides: list[int], dilations: list[int], *paddings: int) -> None:
    if min(strides + dilations) < 1 or min(paddings) < 0:
        raise RuntimeError("stride and dilation must be positive, and padding not negative")


def _dense_convolution(
    op: Op, batch: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """The dense op, made to compile even if the size of the batch depends on data.

    The compiler (torch 2.13) then expects a contiguous result, while on the CPU Inductor makes that
    of every 2-D convolution channels last, and fails. It leaves a 3-D one alone.
    """
    if not depends_on_data(batch.shape[0]) or torch.compiler.is_exporting():
        return op(batch, weight, bias, *options)
    batch, weight = batch.contiguous(), weight.contiguous()
    if batch.ndim != 4 or not batch.is_cpu:
        return op(batch, weight, bias, *options)
    in_3d, neutral = (
        (_TRANSPOSED[3], (1, 0, 0, 0, 1))
        if "transpose" in name_of(op)
        else (_CONVOLUTIONS[3], (1, 0, 1, 0))
    )
    deeper = [[n, *own] if isinstance(own, list) else own for n, own in zip(neutral, options)]
    result = in_3d(batch.unsqueeze(2), weight.unsqueeze(2), bias, *deeper).squeeze(2)
    # This makes the gradient contiguous. From any other, torch 2.11 predicts the wrong strides.
    return result.flatten(1).unflatten(1, result.shape[1:])


@rule("conv1d conv2d conv3d")
def _convolve(
    op: Op,
    x: JaggedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    count = _spatial_dims(op, x, weight, bias)
    if needs_a_loop(x):
        return run_per_sequence(op, (x, weight, bias, stride, padding, dilation, groups), {})
    if x._layout.grid is not None:
        return _convolve_tiles(op, x, weight, bias, stride, padding, dilation, groups)
    layout = x._layout
    dim, axis, source = layout.dim, layout.dim - 2, layout.ragged
    strides, dilations = per_dim(stride, count), per_dim(dilation, count)
    span = dilations[axis] * (weight.shape[dim] - 1) + 1
    if isinstance(padding, str):
        # The dense op checks the word and pads the other dims. Its padding here is left unused.
        before, after = ((span - 1) // 2, span // 2) if padding == "same" else (0, 0)
        unused = before
    else:
        padding = per_dim(padding, count)
        before = after = padding[axis]
        unused = 0
    _require_valid(strides, dilations, before)
    window = Window(span, strides[axis], before, after)
    target = window.outputs(source)

    def dense(batch: Tensor) -> Tensor:
        return op(batch, weight, bias, strides, padding, dilations, groups)

    if _loop_is_faster(x, weight, target.total, 0.5):
        return on_each_sequence(dense, Layout(target, dim), x)
    data = packed_values(x)
    if window.is_too_wide(source, target):
        return wrap(by_length_class(data, dim, source, target, 0, dense), Layout(target, dim))
    if not isinstance(padding, str):
        padding[axis] = 0
    apart, firsts = window.set_apart(data, dim, source, 0)
    return wrap(picked(dense(apart), dim, target, firsts + unused), Layout(target, dim))


def _loop_is_faster(x: JaggedTensor, weight: Tensor, outputs: Size, excess: float) -> bool:
    """The packed routes copy the input and the result. A loop rearranges the weight each time."""
    if x._layout.ragged.traced:
        return False
    across = prod(size for dim, size in enumerate(x._data.shape[2:], 2) if dim != x._layout.dim)
    elements = (x._layout.total * x._data.shape[1] + outputs * weight.shape[0]) * across
    return loop_is_faster(x, excess, HEAVY_CALL + weight.numel(), elements)


def _convolve_tiles(
    op: Op,
    x: JaggedTensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    (data, layout), dims = to_packed(x), range(2, x.ndim)
    strides, dilations = per_dim(stride, len(dims)), per_dim(dilation, len(dims))
    spans = [apart * (size - 1) + 1 for apart, size in zip(dilations, weight.shape[2:])]
    if padding == "same" and max(strides) == 1:
        widths = [((span - 1) // 2, span // 2) for span in spans]
    elif isinstance(padding, str) and padding != "valid":
        raise RuntimeError(
            "padding must be numbers, 'valid' or 'same', and 'same' needs a stride of 1"
        )
    else:
        widths = [(n, n) for n in per_dim(0 if padding == "valid" else padding, len(dims))]
    _require_valid(strides, dilations, *map(min, widths))
    windows = {
        dim: Window(int(span), step, int(before), int(after))
        for dim, span, step, (before, after) in zip(dims, spans, strides, widths)
        if dim in layout.dims
    }
    pairs = [(0, 0) if dim in windows else pair for dim, pair in zip(dims, widths)]

    def dense(batch: Tensor) -> Tensor:
        if any(before != after for before, after in pairs):
            batch = F.pad(batch, [n for before, after in pairs[::-1] for n in (0, after - before)])
        paddings = [before for before, _ in pairs]
        return _dense_convolution(op, batch, weight, bias, strides, paddings, dilations, groups)

    result = windowed(layout, windows)
    is_pointwise = (
        not layout.ragged.traced and spans == [1, 1] and widths == [(0, 0)] * 2 and groups == 1
    )
    if is_pointwise and _is_a_large_linear_layer(data, weight, bias, result):
        rows = cells_to_rows(*to_packed(x[:, :, :: strides[0], :: strides[1]]))  # type: ignore[arg-type]
        cells = rows_to_cells(linear(rows, weight.flatten(1), bias), result)
        return wrap(unviewed(cells), result)
    if set(windows.values()) == {Window(1, 1, 0, 0)} and guard_or_false(layout.total > 0):
        return wrap(dense(data), result)  # each cell is on its own
    if groups == 1:
        direct = _convolve_directly(data, weight, bias, layout, result, windows, dilations, False)
        if direct is not None:
            return direct
    if _loop_is_faster(x, weight, result.total, 2):
        options = stride, padding, dilation, groups
        return on_each_sequence(lambda image: op(image, weight, bias, *options), result, x)
    tiles = tiles_for(layout, windows, result)
    if not _suits_taps(tiles, weight, dilations):
        return tiles.run(dense, data)
    positions = tap_positions(windows, dict(zip(dims, dilations)))
    for dim in windows:
        strides[dim - 2] = dilations[dim - 2] = 1
    return run_on_taps(dense, data, tiles, positions)


def _is_a_large_linear_layer(
    data: Tensor, weight: Tensor, bias: Tensor | None, result: Layout
) -> bool:
    """The dense op gives a kernel of size 1 to MKL, even where oneDNN is the faster."""
    fits = data.shape[1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    return fits and data.is_cpu and pays_off(result.total, weight.numel())


def _suits_taps(tiles: ImageTiles, weight: Tensor, dilations: list[int]) -> bool:
    dims = tiles.source.dims
    is_dilated = any(dilations[dim - 2] > 1 for dim in dims)
    return is_dilated and taps_are_smaller(tiles, prod(int(weight.shape[dim]) for dim in dims))


def _convolve_directly(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: Layout,
    result: Layout,
    windows: dict[int, Window],
    dilations: list[int],
    transposed: bool,
) -> Tensor | None:
    """Convolves with njt's CPU kernel, or gives None. With many channels, tiles cost little."""
    channels = weight.shape[:2]
    if not may_use_cpu_kernels(data, weight, bias) or not 0 < weight.numel() <= MOST_DIRECT_WEIGHTS:
        return None
    inputs, outputs = channels if transposed else channels[::-1]
    if data.shape[1] != inputs or (bias is not None and bias.shape != (outputs,)):
        return None  # the dense op says what is wrong
    layouts = (result, layout) if transposed else (layout, result)
    geometry = image_geometry(data, *layouts, windows, dilations, max(channels))
    if geometry is None:
        return None
    weight = weight if layout.dim == 2 else weight.mT
    rows = image_conv(
        cells_to_rows(data, layout), weight, bias, *geometry, result.total, transposed
    )
    return wrap(rows_to_cells(rows, result), result)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolve_transposed(
    op: Op,
    x: JaggedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    count = _spatial_dims(op, x, weight, bias)
    if needs_a_loop(x):
        options = stride, padding, output_padding, groups, dilation
        return run_per_sequence(op, (x, weight, bias, *options), {})
    data, layout = to_packed(x)
    strides, paddings, additions, dilations = (
        per_dim(option, count) for option in (stride, padding, output_padding, dilation)
    )
    _require_valid(strides, dilations, *paddings, *additions)
    result, windows = layout, {}
    for dim in layout.dims:
        step, trimmed, added = strides[dim - 2], paddings[dim - 2], additions[dim - 2]
        span = dilations[dim - 2] * (weight.shape[dim] - 1) + 1
        extra = span - step - 2 * trimmed + added
        shortest = max(1, -extra // step + 1)
        requirement = f"the padding needs a length of at least {shortest}"
        layout.ragged_at(dim).require_at_least(shortest, requirement)
        result = with_affine_lengths(result, dim, step, extra)
        windows[dim] = Window(span, step, trimmed, trimmed)

    def dense(batch: Tensor) -> Tensor:
        return _dense_convolution(
            op, batch, weight, bias, strides, paddings, additions, groups, dilations
        )

    if layout.grid is not None:
        is_valid = all(n < max(pair) for n, *pair in zip(additions, strides, dilations))
        if groups == 1 and is_valid:
            direct = _convolve_directly(
                data, weight, bias, layout, result, windows, dilations, True
            )
            if direct is not None:
                return direct
        if _loop_is_faster(x, weight, result.total, 2):
            return on_each_sequence(dense, result, x)
        tiles, unused = _spread_tiles(layout, result, windows)
        if is_valid and _suits_taps(tiles, weight, dilations):
            positions = transposed_tap_positions(windows, dict(enumerate(dilations, 2)))
            for dim in windows:
                strides[dim - 2] = dilations[dim - 2] = 1
                paddings[dim - 2], additions[dim - 2] = weight.shape[dim] - 1, 0
            return run_on_taps(dense, data, tiles, positions)
        for dim in layout.dims:
            paddings[dim - 2] = 0
        outputs = dense(tiles.of(data))
        for dim in layout.dims:
            outputs = outputs.narrow(dim, unused[dim], tiles.sizes[dim])
        return tiles.joined(outputs)
    if _loop_is_faster(x, weight, result.total, 0.5):
        return on_each_sequence(dense, result, x)
    source, target = layout.ragged, result.ragged
    gap = (span + max(0, added - trimmed) - 1) // step
    if is_mostly_filler(source, target, gap * step):
        return wrap(by_length_class(data, dim, source, target, 0, dense), result)
    starts = source.starts + gap * torch.arange(source.count, device=data.device)
    size = source.total + source.count * gap + 2
    paddings[dim - 2] = 0
    apart = placed(data, dim, source, starts, size, 0)
    return wrap(picked(dense(apart), dim, target, starts * step + trimmed), result)


def _spread_tiles(
    layout: Layout, result: Layout, windows: dict[int, Window]
) -> tuple[ImageTiles, dict[int, int]]:
    """The tiles of a transposed convolution, and how many outputs at the start of each are unused.

    Input `i` reaches `span` outputs from `i * stride` on.
    """
    cuts, sizes, unused = {}, {}, {}
    for dim, (span, stride, trimmed, *_) in windows.items():
        source = layout.ragged_at(dim)
        # The outputs of a tile need the inputs from `first` to `size + last`.
        first = min(-((span - 1 - trimmed) // stride), trimmed // stride)
        last = max((trimmed - 1) // stride, -((span - trimmed) // stride))
        size = tile_size(source, 1, last + 1 - first)
        cuts[dim] = Cut(first, size, size + last + 1 - first, source.lengths)
        sizes[dim], unused[dim] = size * stride, trimmed - first * stride
    return ImageTiles(layout, cuts, result, sizes), unused


@rule("convolution")
def _convolution(
    op: Op,
    x: JaggedTensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    count = weight.ndim - 2
    if count not in _CONVOLUTIONS:
        raise RuntimeError("the weight must have 3, 4 or 5 dims")
    if transposed:
        options = stride, padding, output_padding, groups, dilation
        return _convolve_transposed(_TRANSPOSED[count], x, weight, bias, *options)
    return _convolve(_CONVOLUTIONS[count], x, weight, bias, stride, padding, dilation, groups)
