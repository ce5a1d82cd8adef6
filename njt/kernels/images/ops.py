"""Convolution and max pooling on packed images, which are (cells, channels), line after line.

`shapes` is int64 (B, 4): each image's height and width, and how many windows it has down and
across. `window` has the size, the stride, the padding in front and the dilation, first down and
then across. Taps outside their image are left out. An op goes from the images' cells to one row
for each window, or if `transposed` is the adjoint. `total` is the number of rows in the result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.kernels.common.sizes import Size, require
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op, no_flops
from njt.kernels.images import cpu, reference


def image_conv(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shapes: Tensor,
    window: Sequence[int],
    total: Size,
    transposed: bool,
) -> Tensor:
    """`weight` is as `conv2d` takes it, or `conv_transpose2d`."""
    return _conv(values, weight, bias, shapes, window, total, transposed)


def image_max_pool(values: Tensor, shapes: Tensor, window: Sequence[int], total: Size) -> Tensor:
    """The gradient goes to the first of equal maxima, or to the last NaN, as in dense."""
    return _max_pool(values, values.detach(), shapes, window, total, False)


def _check(name: str, shapes: Tensor, window: Sequence[int], *cells: Tensor) -> None:
    require(
        shapes.dtype is torch.int64 and shapes.ndim == 2 and shapes.shape[1] == 4,
        lambda: f"{name}: shapes must be int64 (B, 4), got {shapes.dtype} {tuple(shapes.shape)}",
    )
    if len(window) != 8 or any(n < (at % 4 != 2) for at, n in enumerate(window)):
        raise ValueError(f"{name}: expected two sizes, strides, paddings and dilations: {window}")
    if any(
        t.ndim != 2 or t.dtype is not cells[0].dtype or not t.is_floating_point() for t in cells
    ):
        raise RuntimeError(f"{name}: expected (cells, channels) tensors of one floating dtype")


# Convolution


def _conv_meta(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shapes: Tensor,
    window: Sequence[int],
    total: Size,
    transposed: bool,
) -> TensorSpec:
    _check("image_conv", shapes, window, values)

    def message() -> str:
        return f"image_conv: the weight and bias do not fit {values.dtype} {tuple(values.shape)}"

    require(weight.ndim == 4 and weight.dtype is values.dtype, message)
    outputs, inputs = (weight.shape[int(at ^ transposed)] for at in (False, True))
    require(inputs == values.shape[1] and weight.shape[2:] == (window[0], window[4]), message)
    require(bias is None or (bias.shape == (outputs,) and bias.dtype is values.dtype), message)
    return (total, outputs), values.dtype


def _conv_flops(values: Tensor, weight: Tensor, *args: Any) -> int:
    *_, total, transposed = args
    return 2 * weight.numel() * (values.shape[0] if transposed else total)


def _conv_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, weight, _, shapes, ctx.window, _, ctx.transposed = inputs
    ctx.total, needs = values.shape[0], ctx.needs_input_grad
    ctx.save_for_backward(values if needs[1] else None, weight if needs[0] else None, shapes)


def _conv_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, weight, shapes = ctx.saved_tensors
    for_values = for_weight = None
    if weight is not None:
        for_values = _conv(grad, weight, None, shapes, ctx.window, ctx.total, not ctx.transposed)
    if values is not None:
        operands = (grad, values) if ctx.transposed else (values, grad)
        for_weight = _conv_weight(*operands, shapes, ctx.window)
    return for_values, for_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, *[None] * 4


_conv = define_op(
    "image_conv(Tensor values, Tensor weight, Tensor? bias, Tensor shapes, int[] window, "
    "SymInt total, bool transposed) -> Tensor",
    meta=_conv_meta,
    reference=reference.conv,
    kernels={"cpu": cpu.conv},
    decomposition=reference.conv,
    flops=_conv_flops,
    vmap=vmap_by_looping,
    save=_conv_save,
    backward=_conv_backward,
)


# The gradient of the weight. Its own derivatives are convolutions again.


def _weight_meta(values: Tensor, grad: Tensor, shapes: Tensor, window: Sequence[int]) -> TensorSpec:
    _check("image_conv_weight", shapes, window, values, grad)
    return (grad.shape[1], values.shape[1], window[0], window[4]), values.dtype


def _weight_flops(values: Tensor, grad: Tensor, shapes: Tensor, window: Sequence[int]) -> int:
    return 2 * grad.numel() * values.shape[1] * window[0] * window[4]


def _weight_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.window = inputs
    ctx.save_for_backward(*tensors)


def _weight_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    values, grad, shapes = ctx.saved_tensors
    for_values = _conv(grad, weight, None, shapes, ctx.window, values.shape[0], True)
    return (
        for_values,
        _conv(values, weight, None, shapes, ctx.window, grad.shape[0], False),
        None,
        None,
    )


_conv_weight = define_op(
    "image_conv_weight(Tensor values, Tensor grad, Tensor shapes, int[] window) -> Tensor",
    meta=_weight_meta,
    reference=reference.conv_weight,
    kernels={"cpu": cpu.conv_weight},
    decomposition=reference.conv_weight,
    flops=_weight_flops,
    vmap=vmap_by_looping,
    save=_weight_save,
    backward=_weight_backward,
)


# Each window takes `values` at its largest key. That is linear in `values`, and needs no indices.


def _pool_meta(
    values: Tensor,
    keys: Tensor,
    shapes: Tensor,
    window: Sequence[int],
    total: Size,
    transposed: bool,
) -> TensorSpec:
    _check("image_max_pool", shapes, window, values, keys)
    for own, wanted in zip(keys.shape, (total if transposed else values.shape[0], values.shape[1])):
        require(own == wanted, lambda: "image_max_pool: expected a key for each element")
    return (total, values.shape[1]), values.dtype


def _pool_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, keys, shapes, ctx.window, _, ctx.transposed = inputs
    ctx.total = values.shape[0]
    ctx.save_for_backward(keys, shapes)


def _pool_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _max_pool(grad, *ctx.saved_tensors, ctx.window, ctx.total, not ctx.transposed), *[
        None
    ] * 5


_max_pool = define_op(
    "image_max_pool(Tensor values, Tensor keys, Tensor shapes, int[] window, SymInt total, "
    "bool transposed) -> Tensor",
    meta=_pool_meta,
    reference=reference.max_pool,
    kernels={"cpu": cpu.max_pool},
    decomposition=reference.max_pool,
    flops=no_flops,
    vmap=vmap_by_looping,
    save=_pool_save,
    backward=_pool_backward,
)
