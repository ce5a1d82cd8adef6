"""Linear layers, and the layers that drop or move whole channels."""

from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.layout import Layout
from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.ops.along import with_spare_rows
from njt.ops.operands import broadcast
from njt.ops.pointwise import in_place, pointwise


@rule("linear")
def _linear(op: Op, x: JaggedTensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, JaggedTensor) or isinstance(bias, JaggedTensor):
        raise RuntimeError("the weight and bias must be dense")
    data, layout = unpack(x)
    if data.ndim - 1 in layout.dims:
        raise RuntimeError("the last dim holds the features, so it cannot be ragged")
    if bias is not None and bias.ndim > 1:
        return wrap(op(data, weight), layout) + bias
    return wrap(op(data, weight, bias), layout)


@rule("bilinear")
def _bilinear(op: Op, x: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    if isinstance(weight, JaggedTensor) or isinstance(bias, JaggedTensor):
        raise RuntimeError("the weight and bias must be dense")
    (first, second), layout = broadcast((x, input2))
    if max(first.ndim, second.ndim) - 1 in layout.dims:
        raise RuntimeError("the last dim holds the features, so it cannot be ragged")
    return wrap(op(first, second, weight, bias), layout)


@rule(
    "dropout1d dropout2d dropout3d feature_dropout feature_dropout_",
    "feature_alpha_dropout feature_alpha_dropout_",
)
def _channel_dropout(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """One draw for each sequence and channel."""
    name = name_of(op)
    options = {**dict(zip(("p", "train"), args)), **kwargs}
    is_in_place = name.endswith("_") or options.get("inplace", False)
    # These take dim 0 as the channels when they get too few dims.
    has_channels = x.ndim >= {"dropout1d": 3, "dropout3d": 5}.get(name, 0)
    is_active = options.get("train", options.get("training")) and options["p"] != 0
    if not is_active:
        return (in_place if is_in_place else pointwise)(op, x, *args, **kwargs)

    # The dense op draws on a stand-in that has one element for each channel of each sequence.
    shape = [x.size(0), 1, *[1] * (x.ndim - 2)]
    tokens = x._layout.ragged_at(1) if has_channels and 1 in x._layout.dims else None
    if tokens is not None:
        shape[:2] = 1, tokens.total
    elif has_channels:
        shape[1] = x.size(1)

    def batched(draws: Tensor) -> Tensor:
        return draws if tokens is None else wrap(draws, Layout(tokens, 1))

    if "alpha" in name:  # affine, so its results for 0 and 1 tell it all
        ends = torch.arange(2, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
        drawn = op(ends.repeat(*shape, 1), *args, **kwargs)
        shift, scale = drawn[..., 0], drawn[..., 1] - drawn[..., 0]
        result = (x * batched(scale) + batched(shift)).to(x.dtype)
        return x.copy_(result) if is_in_place else result
    scale = batched(op(torch.ones(shape, dtype=x.dtype, device=x.device), *args, **kwargs))
    return x.mul_(scale) if is_in_place else x * scale


@rule("channel_shuffle native_channel_shuffle")
def _channel_shuffle(op: Op, x: JaggedTensor, groups: int) -> Tensor:
    data, layout = unpack(x)
    if 1 in layout.dims:
        raise RuntimeError("dim 1 holds the channels, so it cannot be ragged")
    return wrap(with_spare_rows(op, layout)(data, groups), layout)


@rule("pixel_shuffle pixel_unshuffle")
def _move_pixels(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Between the channels and the last two dims, of which either may be ragged."""
    (factor,) = *args, *kwargs.values()
    if x.ndim < 4 or x.ndim - 3 in x._layout.dims or factor <= 0:
        raise RuntimeError("expected (B, ..., C, H, W) with a regular C, and a positive factor")
    if name_of(op) == "pixel_shuffle":
        blocks = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
        moved = blocks.flatten(-2).flatten(-3, -2)
    else:
        blocks = x.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor))
        moved = blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)
    return moved.clone()
