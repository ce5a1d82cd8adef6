"""Runs an op that treats each element alone, after broadcasting."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import ELEMENTWISE_RULES, Op
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import mutate
from njt.ops.common.broadcasting import align, broadcast, expand_unit_lengths
from njt.ops.common.huge_pages import in_huge_pages, is_huge


def pointwise(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    if not kwargs:
        # The commonest calls need no broadcasting, which costs as much as a small op.
        if len(args) <= 2 and type(x := args[0]) is JaggedTensor and (layout := x._layout).is_plain:
            data, last = buffer_of(x), args[-1]
            if len(args) == 1:
                result = in_huge_pages(op, data)(data) if is_huge(data) else op(data)
                return x if result is data else wrap(result, layout)
            if (
                type(last) is JaggedTensor
                and last._layout is layout
                and last._data.ndim == data.ndim
            ):
                other = buffer_of(last)
                op = in_huge_pages(op, data, other) if is_huge(data) else op
                return wrap(op(data, other), layout)
        dense, layout = broadcast(args)
        if is_huge(dense[0]) or is_huge(dense[-1]):
            op = in_huge_pages(op, *dense)
        result = op(*dense)
    elif kwargs.get("inplace"):
        return in_place(op, *args, **kwargs)
    else:
        dense, layout = broadcast((*args, *kwargs.values()))
        if is_huge(dense[0]) and kwargs.keys() <= {"inplace", "approximate"}:
            op = in_huge_pages(op, *dense[: len(args)])
        result = op(*dense[: len(args)], **dict(zip(kwargs, dense[len(args) :])))
    if result is NotImplemented:  # an operator, given something that is no number
        return result
    # Some return their input, as dropout does in evaluation.
    return args[0] if result is dense[0] else wrap(result, layout)


def in_place(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(x, JaggedTensor):
        raise RuntimeError("a dense tensor cannot hold a jagged result")
    layout, ndim = x._layout.packed, x.ndim
    dense = [align(expand_unit_lengths(arg, layout), layout, ndim) for arg in args]
    keywords = {
        key: align(expand_unit_lengths(arg, layout), layout, ndim) for key, arg in kwargs.items()
    }

    def change(data: Tensor) -> None:
        if op(data, *dense, **keywords) is NotImplemented:
            raise TypeError("the operand must be a tensor or a number")

    return mutate(x, change)


def floor_with_gradient(x: Tensor, floor: float) -> Tensor:
    """`x.clamp_min(floor)`, but the gradient passes everywhere, as it does in the dense ops."""
    return torch.where(x < floor, x - x.detach() + floor, x)


def with_several_results(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    data, layout = to_packed(x)
    results = op(data, *args, **kwargs)
    return type(results)([wrap(result, layout) for result in results])


ELEMENTWISE_RULES.update((pointwise, in_place))
