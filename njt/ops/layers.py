"""Layers that act on the last dims of each token."""

from typing import Any

from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor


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


@rule("layer_norm rms_norm")
def _token_norm(op: Op, x: JaggedTensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    data, layout = unpack(x)
    if max(layout.dims) >= data.ndim - len(normalized_shape):
        raise RuntimeError("normalized_shape cannot include a ragged dim")
    return wrap(op(data, normalized_shape, *args, **kwargs), layout)
