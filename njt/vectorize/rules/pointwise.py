"""Ops that treat each element alone, and those that do not mind one more leading dim."""

import functools
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.scope import thread
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.ops.common.layouts import made_ragged, parts_of
from njt.vectorize.calls import ALL, DECLINED, Call, rule
from njt.vectorize.notes import CONVERSIONS, changes_to, is_plain
from njt.vectorize.numbers import Length, is_literally, whole
from njt.vectorize.per_sequence import (
    PerSequence,
    axis_of,
    broadcastable,
    common_axis,
    count_among,
    differs,
    finished,
    for_each,
    hidden,
    is_own,
    sizes_of,
    stacked,
)


def make_writable(target: Tensor, count: Any) -> None:
    """A tensor that was made in this call, such as a counter, becomes one for each sequence."""
    if differs(target):
        return
    refusal = "a tensor that all sequences share cannot hold a value for each"
    if id(target) not in thread.scope.made_here or target.requires_grad:
        raise RuntimeError(refusal)
    try:
        torch.utils.swap_tensors(target, PerSequence(target.expand(count, *target.shape).clone()))
    except RuntimeError:
        raise RuntimeError(f"{refusal}, once it has views") from None


def is_ramp(x: Any) -> bool:
    return type(x) is PerSequence and x.ramp is not None and x.ramp[1] == changes_to(x)


def as_ramp(result: Any, first: int) -> Any:
    """Note that `result` is `arange(T) + first` along one dim, if its shape and dtype allow it."""
    if type(result) is PerSequence and result.dtype in _EXACT_DTYPES:
        sizes = [size for size in result.alone_sizes() if not is_literally(size, 1)]
        if len(sizes) == 1 and type(sizes[0]) is Length:
            result.ramp = first, changes_to(result)
    return result


_EXACT_DTYPES = (torch.int64, torch.int32, torch.float32, torch.float64)
_SHIFTS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}


@rule("pointwise")
def _pointwise(call: Call) -> Any:
    count, is_in_place = count_among(call.found), call.is_in_place
    if call.name in ("masked_fill", "masked_fill_", "fill", "fill_") and is_own(call.found[-1]):
        return _fill(call)
    if call.name.startswith(("clamp", "clip")) and sum(x is not None for x in call.found) == 3:
        return _clamp(call)
    if (result := _beside_a_batch(call)) is not DECLINED:
        return result
    tensors = call.tensors
    if any(type(x) is Length and guard_or_false(x.count != count) for x in call.found):
        raise RuntimeError("this length is that of another number of sequences")
    ndim = max((x.ndim for x in tensors), default=0)
    axis = common_axis(tensors, ndim)
    if is_in_place and not (is_plain(call.args[0]) and axis is not None):
        make_writable(call.args[0], count)
    stacks = {id(x): broadcastable(x, count, ndim, axis) for x in tensors}
    narrow: list[torch.dtype] = []

    def lifted(x: Any) -> Any:
        if type(x) is Length:
            stack = x.on(tensors[0].device if tensors else thread.scope.device)[
                (ALL, *[None] * ndim)
            ]
        elif not isinstance(x, Tensor):
            return whole(x)
        elif x.ndim == 0 and ndim and not differs(x):
            return x
        else:
            stack = _with_equal_lengths(stacks[id(x)], stacks.values())
        if is_in_place and x is call.args[0]:
            return stack
        return _as_weak(x, stack, tensors, call.name, narrow)

    result = call.run_on(lifted)
    if is_in_place:
        return call.args[0]
    result = finished(result.to(narrow[0]) if narrow else result, axis)
    if len(call.found) == 2 and is_ramp(call.found[0]) and type(call.found[1]) is int:
        first, number = call.found[0].ramp[0], call.found[1]
        if call.name in _SHIFTS:
            return as_ramp(result, first + _SHIFTS[call.name] * number)
        if call.name in ("ge", "__ge__") and first >= number:
            thread.scope.note_constant(result, True)
    return result


def _clamp(call: Call) -> Any:
    """One bound at a time, since a tensor and a number cannot be given together."""
    x, low, high = call.args[0], call.argument(1, "min"), call.argument(2, "max")
    op = Tensor.clamp_ if call.is_in_place else Tensor.clamp
    return thread.scope.run(op, (thread.scope.run(op, (x,), {"min": low}),), {"max": high})


def _fill(call: Call) -> Any:
    """These ops take only a number, or a tensor without dims."""
    x, *mask, value = call.found
    run = thread.scope.run
    condition = mask[0] if mask else torch.ones((), dtype=torch.bool, device=x.device)
    result = run(Tensor.to, (run(torch.where, (condition, value, x), {}), x.dtype), {})
    return run(Tensor.copy_, (x, result), {}) if call.is_in_place else result


def _beside_a_batch(call: Call) -> Any:
    """The usual case, such as `x + table[:T]`, without the detour through the stacked form."""
    if len(call.args) != 2 or call.kwargs:
        return DECLINED
    x, other = call.args
    if type(x) is not JaggedTensor or type(other) is not PerSequence or other.axis is not None:
        return DECLINED
    missing = x.ndim - other.ndim
    if missing < 0 or other.ndim == 0:
        return DECLINED
    if missing == 0 and not is_literally(other.alone_sizes()[0], 1):
        return DECLINED
    stack = other.stack()
    if missing != 1:
        stack = stack[(ALL, *[None] * (missing - 1))] if missing else stack.squeeze(1)
    return call.op(x, _with_equal_lengths(stack, [x]))


def _with_equal_lengths(stack: Tensor, others: Any) -> Tensor:
    """A regular dim meets a ragged one where all lengths are its size, as after `int(T)`."""
    for other in others:
        for dim in other._layout.dims if isinstance(other, JaggedTensor) else ():
            size = sizes_of(stack)[dim]
            if type(size) is int and size != 1 and sizes_of(other)[dim].is_surely(size):
                stack = wrap(*made_ragged(*parts_of(for_each(stack, len(other))), dim))
    return stack


def _as_weak(x: Any, stack: Tensor, tensors: list[Tensor], name: str, narrow: list) -> Tensor:
    """A number, or a tensor without dims, must not decide the dtype now that it has dims."""
    is_number = type(x) is Length
    stronger = [t.dtype for t in tensors if t.ndim or is_number]
    if not stronger or stack.dtype is torch.bool or (not is_number and x.ndim):
        return stack
    weak = (
        (1.0 if x.is_float else 1)
        if is_number
        else torch.empty((), dtype=stack.dtype, device="meta")
    )
    strong = torch.empty(1, dtype=functools.reduce(torch.promote_types, stronger), device="meta")
    dtype = torch.result_type(strong, weak)
    if dtype.itemsize < 4 and dtype.is_floating_point and ("mul" in name or "div" in name):
        narrow.append(dtype)  # 257 is no bfloat16
        return stack.float()
    return (
        stack
        if dtype.itemsize < 4 and not dtype.is_floating_point and name.strip("_") in _COMPARE
        else stack.to(dtype)
    )


_COMPARE = frozenset("eq ne lt le gt ge".split())

# How many of the last dims each works on.
_LAST_DIMS = {
    **dict.fromkeys(CONVERSIONS - {"detach"}, 0),
    **dict.fromkeys("zeros_like ones_like empty_like full_like rand_like randn_like".split(), 0),
    **dict.fromkeys("embedding one_hot view_as_real real imag conj isin bucketize".split(), 0),
    **dict.fromkeys("uniform_ normal_ bernoulli_ bernoulli".split(), 0),
    **dict.fromkeys("linear view_as_complex layer_norm rms_norm pad diag_embed".split(), 1),
    **dict.fromkeys("triu tril triu_ tril_".split(), 2),
}


@rule(*_LAST_DIMS)
def _on_the_last_dims(call: Call) -> Any:
    (x, *rest), name = call.args, call.name
    if name in CONVERSIONS:
        rest = [
            torch.empty(0, dtype=t.dtype, device=t.device) if isinstance(t, Tensor) else t
            for t in rest
        ]
        if not is_own(x):
            return call.op(x, *rest, **call.kwargs)
    elif any(differs(value) for value in call.found[1:]):
        return DECLINED
    needed = _LAST_DIMS[name]
    if name in ("pad", "layer_norm", "rms_norm"):
        sizes = call.argument(1, "pad" if name == "pad" else "normalized_shape")
        needed = len(sizes) // (2 if name == "pad" else 1)
        if name == "pad" and call.argument(2, "mode", "constant") != "constant":
            return DECLINED
    if x.ndim < needed or (name == "one_hot" and call.argument(1, "num_classes", -1) == -1):
        return DECLINED
    stack = stacked(x, count_among([x]))
    result = call.op(stack, *rest, **call.kwargs)
    if result is stack:
        return x
    result = finished(result, axis_of(x))
    return as_ramp(result, x.ramp[0]) if name in CONVERSIONS and is_ramp(x) else result


@rule("detach")
def _detach(call: Call) -> Any:
    return hidden(call.args[0].stack().detach(), call.args[0].axis)
