"""Ops along an inner dim, which the inner batch counts as one less."""

from typing import Any

from njt.core.rules import Op, Rule
from njt.core.two_level.tensor import two_level_rule
from njt.ops.common.dim_arguments import DIM_ARGUMENTS
from njt.ops.common.two_level import (
    aligned,
    first_with_two_levels,
    inner_batch,
    inner_dim,
    view_around,
)


def _along(
    *keywords: str, at: int = 1, default: int | None = None, is_view: bool = False, extra: int = 0
) -> Rule:
    """The rule of an op whose dims have these `keywords`, or stand from position `at` on."""

    def run(op: Op, *args: Any, **kwargs: Any) -> Any:
        x = first_with_two_levels([*args, *kwargs.values()])
        inner_args = [aligned(arg, x) for arg in args]
        options = {key: aligned(value, x) for key, value in kwargs.items()}
        for place, keyword in enumerate(keywords, at):
            if place < len(args):
                inner_args[place] = inner_dim(args[place], x.ndim + extra)
            else:
                options[keyword] = inner_dim(kwargs.get(keyword, default), x.ndim + extra)
        result = op(*inner_args, **options)
        return view_around(x, result) if is_view else x._around(result)

    return run


def _register(names: str, *, is_view: bool = False, extra: int = 0) -> None:
    for name in names.split():
        at, keyword, default = DIM_ARGUMENTS[name]
        two_level_rule(name)(_along(keyword, at=at, default=default, is_view=is_view, extra=extra))


_register("softmax log_softmax softmin special_softmax special_log_softmax")
_register("cumsum cumprod logcumsumexp cummax cummin glu mode sort argsort topk kthvalue diff")
_register("normalize cosine_similarity roll")
_register("squeeze select narrow unflatten chunk split", is_view=True)
_register("unsqueeze", is_view=True, extra=1)
two_level_rule("transpose swapdims")(_along("dim0", "dim1", is_view=True))
two_level_rule("movedim moveaxis")(_along("source", "destination", is_view=True))


@two_level_rule("flip")
def _flip(op: Op, x: Any, *given: Any, dims: Any = None) -> Any:
    dims = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given or dims
    return x._around(op(x._inner, inner_dim(dims, x.ndim)))


@two_level_rule("gather")
def _gather(op: Op, source: Any, dim: int, index: Any) -> Any:
    x = first_with_two_levels([source, index])
    return x._around(op(inner_batch(source, x), inner_dim(dim, x.ndim), inner_batch(index, x)))
