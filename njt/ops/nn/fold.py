"""`F.unfold`, which cuts images into patches."""

from typing import Any

from torch import Tensor

from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.ops.common.layouts import ragged_in
from njt.ops.common.windows.sliding import Window, per_dim
from njt.ops.common.windows.taps import run_on_taps, tap_positions, taps_are_smaller
from njt.ops.common.windows.tiles import tiles_for


@rule("F.unfold im2col")
def _patches(
    op: Op, x: JaggedTensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    if x.ndim != 4 or 1 in x._layout.dims:
        raise RuntimeError("expected (B, C, H, W) with a regular C")
    sizes, dilations, paddings, strides = (
        per_dim(option, 2) for option in (kernel_size, dilation, padding, stride)
    )
    if min(sizes + dilations + strides) < 1 or min(paddings) < 0:
        raise RuntimeError(
            "kernel_size, dilation and stride must be positive, and padding not negative"
        )
    windows = {
        dim: Window(apart * (size - 1) + 1, step, width, width)
        for dim, size, apart, width, step in zip((2, 3), sizes, dilations, paddings, strides)
    }
    data, layout = ragged_in(x, (2, 3))
    tiles = tiles_for(layout, windows)
    if max(dilations) > 1 and taps_are_smaller(tiles, sizes[0] * sizes[1]):
        positions = tap_positions(windows, dict(zip((2, 3), dilations)))
        taps = run_on_taps(lambda taps: taps.flatten(1)[..., None, None], data, tiles, positions)
        return taps.flatten(2)
    patches = op(tiles.of(data), sizes, dilations, [0, 0], strides)
    return tiles.joined(patches.unflatten(2, (tiles.sizes[2], tiles.sizes[3]))).flatten(2)
