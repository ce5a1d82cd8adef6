"""`channel_shuffle`, `pixel_shuffle` and `pixel_unshuffle`."""

from typing import Any

from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.ops.common.dims import with_spare_rows
from njt.ops.common.large import loop_is_faster, on_each_sequence
from njt.ops.common.layouts import with_affine_lengths


@rule("channel_shuffle native_channel_shuffle")
def _channel_shuffle(op: Op, x: JaggedTensor, groups: int) -> Tensor:
    data, layout = to_packed(x)
    if 1 in layout.dims:
        raise RuntimeError("dim 1 holds the channels, so it cannot be ragged")
    return wrap(with_spare_rows(op, layout)(data, groups), layout)


@rule("pixel_shuffle pixel_unshuffle")
def _move_pixels(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Between the channels and the last two dims, of which either may be ragged."""
    (factor,) = *args, *kwargs.values()
    if x.ndim < 4 or x.ndim - 3 in x._layout.dims or factor <= 0:
        raise RuntimeError("expected (B, ..., C, H, W) with a regular C, and a positive factor")
    is_spatial = min(x._layout.dims) >= x.ndim - 2
    if name_of(op) == "pixel_shuffle" and is_spatial and loop_is_faster(x, 8):
        result = x._layout
        for dim in result.dims:
            result = with_affine_lengths(result, dim, factor, 0)
        return on_each_sequence(lambda image: op(image, factor), result, x)
    if name_of(op) == "pixel_shuffle":
        blocks = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
        moved = blocks.flatten(-2).flatten(-3, -2)
    else:
        blocks = x.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor))
        moved = blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)
    return moved.clone()
