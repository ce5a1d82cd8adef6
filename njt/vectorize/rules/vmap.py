"""`torch.vmap` over a length, by which transformers builds a mask from a function of positions.

PyTorch wraps the tensors as always, but none of its batching rules runs. Each call is made by
broadcasting instead, on tensors that have a leading dim for each level.
"""

import functools

import torch
from torch import Tensor

from njt._torch.functorch import below_transforms, is_vmapped
from njt._torch.vmap import as_plain_indexing, transform_levels, with_levels, without_levels
from njt.core.tensor import JaggedTensor
from njt.ops.common.indexing import keys
from njt.vectorize.call import ALL, CONVERSIONS, FACTORIES, Argument, Call, Op, run
from njt.vectorize.rules.masks import is_random
from njt.vectorize.rules.questions import QUESTIONS
from njt.vectorize.rules.tables import LIKES
from njt.vectorize.state import current
from njt.vectorize.values.per_sequence import FIRST, per_sequence, shape_of, stack_of

_KEEP_THE_SHAPE = CONVERSIONS | set(LIKES.split())
_OF_THE_DTYPE = frozenset("dtype device is_floating_point is_complex requires_grad".split())


def maps_over_a_length() -> bool:
    return any(size is not None and size < 0 for size in transform_levels().values())


def under_vmap(op: Op, args: tuple, kwargs: dict[str, Argument]) -> Argument:
    levels = transform_levels()
    call = Call(*as_plain_indexing(op, args), kwargs)  # type: ignore[arg-type]
    if None in levels.values() or call.is_in_place or "out" in kwargs or is_random(call.name):
        raise _refusal(call)
    with below_transforms():
        if not any(map(_is_mapped, call.found)):
            return run(call.op, *call.args, **call.kwargs)
        if call.name in ("shape", "size", "ndim", "dim"):
            sizes = torch.Size(shape_of(_lined_up(call.args[0], list(levels)))[len(levels) :])
            dim = call.argument(1, "dim")
            return len(sizes) if "dim" in call.name else sizes if dim is None else sizes[dim]
        if call.name in _OF_THE_DTYPE or call.name in FACTORIES:
            return call.run_again(lambda x: without_levels(x)[0] if _is_mapped(x) else x)
        result = _by_broadcasting(call, list(levels))
        # Where a result lacks a level, vmap would expand it to the size that it was told.
        lengths = [current().mapped_length(size) for size in levels.values() if size is not None]
        whole = run(Tensor.expand, result, *lengths, *[-1] * (result.ndim - len(levels)))
        if type(whole) is JaggedTensor:  # which PyTorch wraps only once
            whole = per_sequence(stack_of(whole), FIRST)
    wrapped = with_levels(whole, list(levels))
    vars(wrapped)["_njt_unexpanded"] = result
    return wrapped


def _refusal(call: Call) -> Exception:
    return NotImplementedError(
        f"njt.vectorize: torch.vmap over a length serves only indexing and pointwise ops, and not "
        f"this call of {call.name}. Write it by broadcasting, or pass split=True"
    )


def _is_mapped(x: Argument) -> bool:
    return type(x) is Tensor and is_vmapped(x)


def _lined_up(x: Tensor, levels: list[int], ndim: int = 0) -> Tensor:
    """With a dim for each level, of size 1 if it has none, and then at least `ndim` others."""
    if (result := vars(x).get("_njt_unexpanded")) is not None:
        own = [(level, 0) for level, _ in without_levels(x)[1]]
    else:
        result, own = without_levels(x)
    for at, (_, dim) in enumerate(own):
        result = run(Tensor.movedim, result, at + dim, at) if dim else result
    key = [ALL if level in dict(own) else None for level in levels]
    key += [None] * (ndim - (result.ndim - len(own)))
    return run(Tensor.__getitem__, result, tuple(key)) if None in key else result


def _by_broadcasting(call: Call, levels: list[int]) -> Tensor:
    x = call.args[0]
    if call.name == "__getitem__":
        items: Argument = keys.items_of(call.args[1])
        indices = [item for item in items if isinstance(item, Tensor)]
        if _is_mapped(x) and not indices:
            return run(call.op, _lined_up(x, levels), (*[ALL] * len(levels), *items))
        is_all_indices = all(type(item) is int or isinstance(item, Tensor) for item in items)
        if _is_mapped(x) or not is_all_indices or any(map(keys.is_mask, indices)):
            raise _refusal(call)
        ndim = max(index.ndim for index in indices)
        return run(
            call.op, x, tuple(_lined_up(i, levels, ndim) if _is_mapped(i) else i for i in items)
        )
    if call.name in _KEEP_THE_SHAPE and _is_mapped(x):
        return call.run_again(lambda each: _lined_up(each, levels) if _is_mapped(each) else each)
    if not call.is_pointwise or call.name in QUESTIONS:
        raise _refusal(call)
    ndim = max(each.ndim for each in call.tensors)
    strong = [each.dtype for each in call.tensors if each.ndim]

    def operand(each: Argument) -> Argument:
        if not isinstance(each, Tensor) or (ndim and not _is_mapped(each)):
            return each
        lined_up = _lined_up(each, levels, ndim)
        if each.ndim or not strong or each.dtype is torch.bool:
            return lined_up
        # A tensor without dims must not decide the dtype now that it has dims.
        like = torch.empty(1, dtype=functools.reduce(torch.promote_types, strong))
        return run(Tensor.to, lined_up, torch.result_type(like, torch.empty((), dtype=each.dtype)))

    return call.run_again(operand)
