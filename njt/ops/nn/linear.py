"""`linear` and `bilinear`."""

from typing import Any

from torch import Tensor

from njt.core.autograd.link import as_view, to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.kernels.products import dense
from njt.ops.common.broadcasting import broadcast


@rule("linear")
def _linear(op: Op, x: JaggedTensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, JaggedTensor) or isinstance(bias, JaggedTensor):
        raise RuntimeError("the weight and bias must be dense")
    data, layout = to_packed(x)
    if data.ndim - 1 in layout.dims:
        raise RuntimeError("the last dim holds the features, so it cannot be ragged")
    if bias is not None and bias.ndim > 1:
        return wrap(op(data, weight), layout) + bias
    return as_view(wrap(dense.linear(data, weight, bias), layout))  # the dense result is one too


@rule("quantized.linear_dynamic quantized.linear_dynamic_fp16 quantized.linear_relu_dynamic")
def _dynamically_quantized(op: Op, x: JaggedTensor, *args: object, **kwargs: object) -> Tensor:
    """As on a dense batch, the input's scale is taken from all its real elements."""
    data, layout = to_packed(x)
    if data.ndim - 1 in layout.dims:
        raise RuntimeError("the last dim holds the features, so it cannot be ragged")
    return wrap(op(data, *args, **kwargs), layout)


@rule("bilinear")
def _bilinear(op: Op, x: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    if isinstance(weight, JaggedTensor) or isinstance(bias, JaggedTensor):
        raise RuntimeError("the weight and bias must be dense")
    (first, second), layout = broadcast((x, input2))
    if max(first.ndim, second.ndim) - 1 in layout.dims:
        raise RuntimeError("the last dim holds the features, so it cannot be ragged")
    return wrap(op(first, second, weight, bias), layout)
