"""Reductions within the inner sequences, over whole documents, or over everything."""

from typing import Any

from torch import Tensor

from njt.core.rules import Op, Rule
from njt.core.structure.sizes import wrap_dim
from njt.core.two_level.tensor import TwoLevelTensor, two_level_rule
from njt.ops.common.two_level import call_aligned, first_with_two_levels, inner_dim, merged


def _reduction(at: int) -> Rule:
    """The rule of a reduction whose `dim` stands at position `at` after the input."""

    def run(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
        dim = args[at] if at < len(args) else kwargs.get("dim")

        def reduce(batch: Tensor, dims: Any) -> Any:
            if at < len(args):
                return op(batch, *args[:at], dims, *args[at + 1 :], **kwargs)
            return op(batch, *args, **{**kwargs, "dim": dims})

        if dim is None or isinstance(dim, bool):  # var(x, True) has no dim
            return _with_dim_1(op(x._inner, *args, **kwargs), x)
        dims = [wrap_dim(one, x.ndim) for one in dim] if isinstance(dim, (tuple, list)) else []
        if dims.count(1) != 1:
            return x._around(reduce(x._inner, inner_dim(dim, x.ndim)))
        others = [max(one - 1, 0) for one in dims if one != 1]
        return _with_dim_1(reduce(merged(x._inner, x._outer, others), others), x)

    return run


def _with_dim_1(result: Any, x: TwoLevelTensor) -> Any:
    """Under `keepdim`, the result lacks the one dim that the inner batch does."""
    if isinstance(result, tuple):
        return type(result)([_with_dim_1(item, x) for item in result])
    return result.unsqueeze(1).clone() if result.ndim == x.ndim - 1 else result


_reduce = _reduction(0)
two_level_rule(
    "sum mean prod nansum nanmean amax amin aminmax argmax argmin any all count_nonzero",
    "logsumexp special_logsumexp var std var_mean std_mean median nanmedian",
)(_reduce)
two_level_rule("norm linalg_vector_norm")(_reduction(1))


@two_level_rule("max min")
def _extremum(op: Op, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (len(args) > 1 and isinstance(args[1], (Tensor, TwoLevelTensor))):
        return call_aligned(op, first_with_two_levels([*args, *kwargs.values()]), args, kwargs)
    return _reduce(op, *args, **kwargs)
