"""The ops on lists of tensors that optimizers, gradient clipping and `GradScaler` call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import packed_values, packed_values_as, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.tensor import JaggedTensor
from njt.ops.common.pointwise import in_place, pointwise

_POINTWISE = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt
    sigmoid sign sin sinh sqrt sub tan tanh trunc
""".split()


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))


def _one_at_a_time(op: Op, args: tuple, kwargs: dict, apply: Callable[..., Tensor]) -> list[Tensor]:
    """`op` on lists of one, through `apply` wherever a tensor is jagged."""
    given = [*args, *kwargs.values()]
    if "addc" in name_of(op):  # it takes one factor for each tensor, as a tensor too
        given = [arg.tolist() if isinstance(arg, Tensor) else arg for arg in given]
    counts = {len(arg) for arg in given if _is_list(arg)}
    if len(counts) > 1:
        raise RuntimeError(f"the lists must have one length, got {sorted(counts)}")

    def on_one(*items: Any) -> Any:
        lists = [[item] if _is_list(arg) else item for arg, item in zip(given, items)]
        results = op(*lists[: len(args)], **dict(zip(kwargs, lists[len(args) :])))
        return results and results[0]

    rows = ([arg[at] if _is_list(arg) else arg for arg in given] for at in range(counts.pop()))
    return [
        apply(on_one, *row) if any(isinstance(x, JaggedTensor) for x in row) else on_one(*row)
        for row in rows
    ]


@rule(*(f"_foreach_{name}" for name in _POINTWISE))
def _foreach(op: Op, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return tuple(_one_at_a_time(op, args, kwargs, pointwise))


@rule(*(f"_foreach_{name}_" for name in (*_POINTWISE, "zero", "copy")))
def _foreach_in_place(op: Op, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    _one_at_a_time(op, (tensors, *args), kwargs, in_place)
    return tensors


@rule("_foreach_norm _foreach_max")
def _foreach_reduction(op: Op, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    dense = [packed_values(x) if isinstance(x, JaggedTensor) else x for x in tensors]
    return op(dense, *args, **kwargs)


@rule(
    "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_",
    "_amp_foreach_non_finite_check_and_unscale_",
)
def _fused(op: Op, firsts: Any, *args: Any, **kwargs: Any) -> None:
    """These walk the memory of a parameter, its gradient and its state together."""
    changed: list[tuple[JaggedTensor, Tensor]] = []

    def in_step_with(first: Tensor, x: Any) -> Any:
        if not isinstance(x, Tensor) or x.ndim == 0:
            return x
        if isinstance(x, JaggedTensor) != isinstance(first, JaggedTensor):
            raise RuntimeError(
                "a parameter, its gradient and its state must all be jagged, or none"
            )
        if not (isinstance(x, JaggedTensor) and isinstance(first, JaggedTensor)):
            return x
        data = packed_values_as(x, first._layout).contiguous()
        changed.append((x, wrap(data.detach(), first._layout.packed)))
        return data

    with torch.no_grad():
        op(
            *(
                [*map(in_step_with, firsts, arg)] if _is_list(arg) else arg
                for arg in (firsts, *args)
            ),
            **kwargs,
        )
        for x, result in changed:
            x.copy_(result)
