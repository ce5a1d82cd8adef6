"""Convolutions with a ragged spatial dim."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd import to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.ops.common.per_sequence import run_per_sequence
from njt.ops.common.windows import Window, by_length_class, is_mostly_filler, per_dim, placed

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
    if x._layout.grid is not None:
        return run_per_sequence(op, (x, weight, bias, stride, padding, dilation, groups), {})
    data, layout = to_packed(x)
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

    if window.is_too_wide(source, target):
        return wrap(by_length_class(data, dim, source, target, 0, dense), Layout(target, dim))
    if not isinstance(padding, str):
        padding[axis] = 0
    apart, wanted = window.set_apart(data, dim, source, target, 0)
    return wrap(dense(apart).index_select(dim, wanted + unused), Layout(target, dim))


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
    if x._layout.grid is not None:
        options = stride, padding, output_padding, groups, dilation
        return run_per_sequence(op, (x, weight, bias, *options), {})
    data, layout = to_packed(x)
    dim, axis, source = layout.dim, layout.dim - 2, layout.ragged
    strides, paddings, additions, dilations = (
        per_dim(option, count) for option in (stride, padding, output_padding, dilation)
    )
    _require_valid(strides, dilations, *paddings, *additions)
    step, trimmed, added = strides[axis], paddings[axis], additions[axis]
    span = dilations[axis] * (weight.shape[dim] - 1) + 1
    extra = span - step - 2 * trimmed + added
    shortest = max(1, -extra // step + 1)
    source.require_at_least(shortest, f"the padding needs a length of at least {shortest}")
    target = source.affine(step, extra)

    def dense(batch: Tensor) -> Tensor:
        return op(batch, weight, bias, strides, paddings, additions, groups, dilations)

    gap = (span + max(0, added - trimmed) - 1) // step
    if is_mostly_filler(source, target, gap * step):
        return wrap(by_length_class(data, dim, source, target, 0, dense), Layout(target, dim))
    starts = source.starts + gap * torch.arange(source.count, device=data.device)
    size = source.total + source.count * gap + 2
    paddings[axis] = 0
    apart = placed(data, dim, source.rows_from(starts), size, 0)
    wanted = target.rows_from(starts * step + trimmed)
    return wrap(dense(apart).index_select(dim, wanted), Layout(target, dim))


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
