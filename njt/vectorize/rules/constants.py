"""Follows tensors that hold one known number, such as a padding mask of all ones."""

import contextlib

import torch
from torch import Tensor

from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import is_traced
from njt.vectorize.call import CONVERSIONS, RESHAPES, Argument, Call
from njt.vectorize.rules.masks import is_random
from njt.vectorize.values.base import constant_in, data_of, note_constant
from njt.vectorize.values.count import is_count
from njt.vectorize.values.lazy_mask import LazyMask
from njt.vectorize.values.length import Length
from njt.vectorize.values.per_sequence import differs

FILLS: dict[str, float] = dict.fromkeys(["ones", "new_ones", "ones_like"], 1)
FILLS |= dict.fromkeys(["zeros", "new_zeros", "zeros_like"], 0)
_KEEP_ELEMENTS = RESHAPES | frozenset(
    "__getitem__ unsqueeze squeeze expand broadcast_to repeat transpose permute t T mT".split()
)


def note_if_constant(call: Call, result: Argument) -> None:
    """For a call that is one of `FILLS`, or whose first argument may be constant."""
    if not isinstance(result, Tensor) or not differs(result) or type(result) is LazyMask:
        return
    if call.name in FILLS:
        number = FILLS[call.name] if result.ndim <= 2 else None  # a note keeps its tensor alive
    else:
        number = None if call.is_in_place else _number_after(call, result)
    if number is not None:
        note_constant(result, number)


def _number_after(call: Call, result: Tensor) -> float | None:
    x = call.args[0]
    if (number := constant_in(x)) is None:
        return None
    if call.name in _KEEP_ELEMENTS:
        return number if result.dtype is x.dtype else None
    is_converted = call.name in CONVERSIONS
    if not is_converted and not (call.is_pointwise and _has_only_constants(call)):
        return None

    def element(each: Argument) -> Argument:
        if not isinstance(each, Tensor):
            return each
        one = torch.tensor(constant_in(each), dtype=each.dtype, device="cpu")
        return one[None] if each.ndim else one

    with outside_transforms() if is_traced(data_of(result)) else contextlib.nullcontext():
        one = element(x).to(result.dtype) if is_converted else call.run_on(element)
        return one.item() if one.dtype is result.dtype and not one.is_complex() else None


def _has_only_constants(call: Call) -> bool:
    if is_random(call.name) or any(type(x) is Length or is_count(x) for x in call.found):
        return False
    are_known = all(constant_in(x) is not None for x in call.tensors)
    return are_known and not any(isinstance(x, (torch.SymInt, torch.SymFloat)) for x in call.found)
