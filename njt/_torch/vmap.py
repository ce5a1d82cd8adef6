"""The levels of `torch.vmap`, and the tensors that it wraps."""

import sys

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.autograd_function import custom_function_call


def vmap_is_asking_for_a_size() -> bool:
    """Whether it called the function that calls this one."""
    frame = sys._getframe(2)
    if frame.f_code.co_name.startswith("<") and frame.f_back is not None:  # a comprehension
        frame = frame.f_back
    is_vmap_s = frame.f_globals.get("__name__") == "torch._functorch.vmap"
    return is_vmap_s and frame.f_code.co_name == "_validate_and_get_batch_size"


def transform_levels() -> dict[int, int | None]:
    """For each level, the outermost first, the size that it maps over. None if it is no vmap."""
    return {
        each.level(): _functorch.CVmapInterpreterPtr(each).batchSize()
        if each.key() == _functorch.TransformType.Vmap
        else None
        for each in _functorch.get_interpreter_stack() or ()
    }


def without_levels(x: Tensor) -> tuple[Tensor, list[tuple[int, int]]]:
    """What `x` wraps, and its levels from the outermost on.

    Each comes with the dim that it maps over, among those that the levels before it have left.
    """
    levels = []
    while _functorch.is_batchedtensor(x):
        levels.append((_functorch.maybe_get_level(x), _functorch.maybe_get_bdim(x)))
        x = _functorch.get_unwrapped(x)
    return x, levels[::-1]


def with_levels(x: Tensor, levels: list[int]) -> Tensor:
    """`x` as the mapped function sees it, if its first dims are those of `levels`."""
    for level in levels:
        x = _functorch._add_batch_dim(x, 0, level)
    return x


def as_plain_indexing(op: object, args: tuple) -> tuple[object, tuple]:
    """Under `TransformGetItemToIndex`, `x[i, j]` arrives as a call of a custom Function."""
    module = sys.modules.get("torch._dynamo._trace_wrapped_higher_order_op")
    if op is custom_function_call and module is not None and args[0] is module.ModIndex:
        return torch.Tensor.__getitem__, (args[1], tuple(args[2]))
    return op, args
