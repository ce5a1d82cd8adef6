"""`F.unfold`, which cuts images into patches, and `F.fold`, which adds them up again."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require
from njt.core.tensor import JaggedTensor
from njt.ops.common.indexing.coordinates import flat_index, look_up
from njt.ops.common.large import loop_is_faster, on_each_sequence
from njt.ops.common.layouts import layout_of, ragged_in, structure_of
from njt.ops.common.windows.sliding import Window, per_dim
from njt.ops.common.windows.taps import run_on_taps, tap_positions, taps_are_smaller
from njt.ops.common.windows.tiles import tiles_for, windowed


def _options(*options: Any) -> tuple[list[int], ...]:
    sizes, dilations, paddings, strides = (per_dim(option, 2) for option in options)
    if min(sizes + dilations + strides) < 1 or min(paddings) < 0:
        raise RuntimeError(
            "kernel_size, dilation and stride must be positive, and padding not negative"
        )
    return sizes, dilations, paddings, strides


def _lengths_of(x: JaggedTensor, dim: int) -> Ragged:
    if dim in x._layout.dims:
        return x._layout.ragged_at(dim)
    return Ragged.uniform(len(x), x.size(dim), x.device)


@rule("F.unfold im2col")
def _patches(
    op: Op, x: JaggedTensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    if x.ndim != 4 or 1 in x._layout.dims:
        raise RuntimeError("expected (B, C, H, W) with a regular C")
    sizes, dilations, paddings, strides = _options(kernel_size, dilation, padding, stride)
    windows = {
        dim: Window(apart * (size - 1) + 1, step, width, width)
        for dim, size, apart, width, step in zip((2, 3), sizes, dilations, paddings, strides)
    }
    if loop_is_faster(x, 4 if x._layout.grid is not None else 10):
        sides = {dim: _lengths_of(x, dim) for dim in windows}
        result = Layout(windowed(layout_of(sides), windows).blocks, 2)
        return on_each_sequence(lambda own: op(own, sizes, dilations, paddings, strides), result, x)
    data, layout = ragged_in(x, (2, 3))
    tiles = tiles_for(layout, windows)
    if max(dilations) > 1 and taps_are_smaller(tiles, sizes[0] * sizes[1]):
        positions = tap_positions(windows, dict(zip((2, 3), dilations)))
        taps = run_on_taps(lambda taps: taps.flatten(1)[..., None, None], data, tiles, positions)
        return taps.flatten(2)
    patches = op(tiles.of(data), sizes, dilations, [0, 0], strides)
    return tiles.joined(patches.unflatten(2, (tiles.sizes[2], tiles.sizes[3]))).flatten(2)


@rule("F.fold")
def _fold(
    op: Op,
    x: JaggedTensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    sides = per_dim(output_size, 2)
    if x.ndim != 3 or x._layout.dims != (2,) or not any(map(is_ragged_size, sides)):
        raise NotImplementedError("expected (B, C, patches), and a ragged size in output_size")
    sizes, dilations, paddings, strides = _options(kernel_size, dilation, padding, stride)
    (data, layout), taps = to_packed(x), sizes[0] * sizes[1]
    require(data.shape[1] % taps == 0, lambda: f"dim 1 must be a multiple of {taps}")
    patches = layout.ragged
    heights, widths = (
        structure_of(n).to(x.device)
        if is_ragged_size(n)
        else Ragged.uniform(patches.count, n, x.device)
        for n in sides
    )

    def steps(at: int, lengths: Tensor) -> Tensor:
        room = lengths + 2 * paddings[at] - dilations[at] * (sizes[at] - 1) - 1
        return (room // strides[at] + 1).clamp_min(0)

    patches.require(
        lambda n: (
            (n > 0)
            & (n == steps(0, heights.lengths_beside(n)) * steps(1, widths.lengths_beside(n)))
        ),
        "the number of patches must fit output_size",
    )
    if loop_is_faster(x, 15):
        shapes = zip(heights.length_list(), widths.length_list())

        def dense(own: Tensor) -> Tensor:
            return op(own, next(shapes), sizes, dilations, paddings, strides)

        return on_each_sequence(dense, layout_of({2: heights, 3: widths}), x)
    images, columns = (
        layout_of({2: heights, 3: widths}),
        look_up(steps(1, widths.lengths), patches.ids),
    )
    down, across = (
        corner * strides[at]
        - paddings[at]
        + torch.arange(sizes[at], device=x.device)[:, None] * dilations[at]
        for at, corner in enumerate((patches.positions // columns, patches.positions % columns))
    )
    down, height, width = (
        down[:, None],
        *(look_up(n.lengths, patches.ids) for n in (heights, widths)),
    )
    is_inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
    # What falls on the padding is added to a spare last cell.
    cells = flat_index(images, {0: patches.ids, 2: down, 3: across}).where(is_inside, images.total)
    terms = data.unflatten(1, (data.shape[1] // taps, taps)).flatten(2)
    sums = terms.new_zeros(*terms.shape[:2], images.total + 1).index_add(2, cells.flatten(), terms)
    return wrap(sums.narrow(2, 0, images.total).unsqueeze(3).clone(), images)
