"""Activation functions. Those that `torch` has too, such as `tanh`, are pointwise ops."""

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.ops.common.dims import is_feature, on_features, with_spare_rows
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.layouts import with_lengths
from njt.ops.common.pointwise import in_place, pointwise

_WITH_IN_PLACE_FORM = """
    celu elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 rrelu selu silu
    threshold
""".split()
# What the derivatives of these ops call, when autograd runs on the jagged tensor itself.
_DERIVATIVES = """
    elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish silu softplus softshrink
    threshold
""".split()

rule(
    *_WITH_IN_PLACE_FORM,
    "hardshrink softplus softshrink softsign tanhshrink",
    *(f"aten.{name}_backward" for name in _DERIVATIVES),
)(pointwise)
rule(*(f"{name}_" for name in _WITH_IN_PLACE_FORM))(in_place)


@rule("glu")
def _glu(op: Op, x: JaggedTensor, dim: int = -1) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError("this op cannot run along the batch dim: the sequences do not line up")
    if is_feature(x, dim):
        return on_features(x, lambda data: op(data, dim))
    whole = x._layout.ragged_at(dim)
    whole.require(lambda lengths: lengths % 2 == 0, f"dim {dim} must have an even size")
    halves = whole.map_lengths(lambda lengths: lengths // 2, whole.total // 2)
    result = with_lengths(x._layout, dim, halves, x._layout.total // 2)
    first = coordinates_of(result)
    second = {**first, dim: first[dim] + look_up(halves.lengths, first[0])}
    rows = torch.cat([flat_index(x._layout, first), flat_index(x._layout, second)])
    return wrap(op(buffer_of(x).index_select(result.dim, rows), result.dim), result)


@rule("logsigmoid log_sigmoid")
def _log_sigmoid(op: Op, x: JaggedTensor) -> Tensor:
    data, layout = to_packed(x)
    return wrap(with_spare_rows(op, layout)(data), layout)


@rule("prelu")
def _prelu(op: Op, x: JaggedTensor, weight: Tensor) -> Tensor:
    if isinstance(weight, JaggedTensor):
        raise RuntimeError("the weight must be dense")
    data, layout = to_packed(x)
    if weight.numel() != 1 and 1 in layout.dims:
        raise RuntimeError("there is a weight for each index of dim 1, so it cannot be ragged")
    return wrap(op(data, weight), layout)
