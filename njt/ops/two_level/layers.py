"""Pointwise ops, and the layers and products that work on the last dims."""

from typing import Any

from torch import Tensor

from njt.core import rules
from njt.core.rules import Op
from njt.core.tensor import JaggedTensor
from njt.core.two_level.tensor import TwoLevelTensor, two_level_rule
from njt.ops.common.pointwise import in_place, pointwise
from njt.ops.common.two_level import call_aligned, first_with_two_levels


def _names_served_by(function: rules.Rule) -> list[str]:
    ops = {op for served, op in rules.RULES.values() if served is function}
    # Two operators may be one function, which has only one name in the table.
    operators = [name for name in dir(Tensor) if name.endswith(("div__", "pow__"))]
    return [*map(rules.name_of, ops), *(name for name in operators if getattr(Tensor, name) in ops)]


@two_level_rule(
    *_names_served_by(pointwise),
    "sgn logsigmoid log_sigmoid allclose",
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
def _pointwise(op: Op, *args: Any, **kwargs: Any) -> Any:
    return call_aligned(op, first_with_two_levels([*args, *kwargs.values()]), args, kwargs)


@two_level_rule(*_names_served_by(in_place), "copy_ sgn_ normal_ uniform_ bernoulli_")
def _in_place(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, TwoLevelTensor):
        raise RuntimeError(
            "the result has two levels, so the tensor that holds it must have two levels too"
        )
    return call_aligned(op, x, [x, *args], kwargs)


@two_level_rule("where")
def _where(op: Op, first: Any, *args: Any, **kwargs: Any) -> Any:
    if not args and not kwargs:
        raise NotImplementedError("on two levels, where needs the values to choose between")
    return _pointwise(op, first, *args, **kwargs)


@two_level_rule("matmul __matmul__ __rmatmul__ linear scaled_dot_product_attention tril triu")
def _on_matrices(op: Op, *args: Any, **kwargs: Any) -> Any:
    x = first_with_two_levels([*args, *kwargs.values()])
    if x.ndim < 4:
        raise RuntimeError("on two levels, the last two dims must both come after dim 1")
    return call_aligned(op, x, args, kwargs)


def _with_parameters(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    others = [*args, *kwargs.values()]
    if not isinstance(x, TwoLevelTensor) or any(
        isinstance(other, (JaggedTensor, TwoLevelTensor)) for other in others
    ):
        raise RuntimeError("only the first argument can be jagged")
    return x._around(op(x._inner, *args, **kwargs))


two_level_rule("embedding one_hot isin bucketize")(_with_parameters)


@two_level_rule("layer_norm rms_norm")
def _norm(op: Op, x: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    if len(normalized_shape) > x.ndim - 2:
        raise RuntimeError("on two levels, only the dims from 2 on can be normalized")
    return _with_parameters(op, x, normalized_shape, *args, **kwargs)


@two_level_rule("pad")
def _pad(op: Op, x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if len(pad) > 2 * (x.ndim - 2):
        raise RuntimeError("on two levels, only the dims from 2 on can be padded")
    return _with_parameters(op, x, pad, mode, value)
