"""Ops that treat each element alone, and those that do not mind one more leading dim."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.autograd import has_aliases
from njt._torch.dispatch import without_any_torch_function
from njt.core.autograd.link import to_packed, wrap
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.kernels.products.dense import linear
from njt.ops.common.indexing.indices import on_device
from njt.ops.common.layouts import made_ragged, parts_of
from njt.vectorize.call import ALL, CONVERSIONS, POINTWISE, Argument, Call, Declined, Op, rule, run
from njt.vectorize.containers import mapped
from njt.vectorize.rules.tables import LAST_DIMS, LIKES
from njt.vectorize.rules.whole_batch import blank, has_a_dense_form, on_the_whole_batch
from njt.vectorize.state import current
from njt.vectorize.values.base import ScopedTensor, changes_to, memory_of, note_constant
from njt.vectorize.values.length import Length, is_literally
from njt.vectorize.values.per_sequence import (
    FIRST,
    Axis,
    Operands,
    PerSequence,
    as_dense_code_has_it,
    axis_of,
    count_among,
    differs,
    for_each,
    from_stacks,
    has_one_row_each,
    is_regular,
    len_of,
    rows,
    sizes_of,
    stack_of,
)

_EXACT_DTYPES = (torch.int64, torch.int32, torch.float32, torch.float64)
_SHIFTS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}
_COMPARISONS = frozenset("eq ne lt le gt ge".split())


def make_writable(target: Tensor, stack: Tensor, axis: Axis | None) -> bool:
    """Makes a shared tensor that is new in this call, such as a counter, one for each sequence."""
    return replace_if_new(target, lambda: PerSequence(stack.clone(), axis))


def replace_if_new(target: Tensor, make: Callable[[], ScopedTensor]) -> bool:
    """Turns a shared tensor into `make()`, if it is new in this call and has no views."""
    scope = current()
    if scope.new_tensors.pop(id(target), None) is not target or target.requires_grad:
        return False
    if has_aliases(target):  # which would not follow
        return False
    own = make()
    del scope.wrappers[id(own)]
    return _swapped(target, own)


def _swapped(target: Tensor, own: ScopedTensor) -> bool:
    try:
        with without_any_torch_function():
            torch.utils.swap_tensors(target, own)
    except RuntimeError:  # autograd has saved it
        return False
    current().wrappers[id(target)] = target  # type: ignore[assignment]
    return True


def ready_for_a_write(call: Call, operands: Operands) -> bool:
    """Whether the first argument can take a value for each sequence. If not, the batch writes."""
    target = call.args[0]
    if differs(target):
        return True
    axis = operands.axis and operands.axis.at(operands.axis.dim - operands.ndim + target.ndim)
    stack = operands.stack(target.detach().clone())
    has_rows = axis is not None and (
        isinstance(stack, JaggedTensor) or len_of(stack) == operands.count
    )
    if axis is None or has_rows:
        stack = for_each(
            stack.squeeze(tuple(range(1, 1 + operands.ndim - target.ndim))), operands.count
        )
        if not isinstance(stack, JaggedTensor) and make_writable(target, stack, axis):
            return True
    if not all(map(has_a_dense_form, call.found)):
        raise RuntimeError("a tensor that all sequences share cannot hold a value for each")
    return False


def first_of_arange(x: Argument) -> int | None:
    """The number `first`, if `x` is known to be `arange(T) + first` along one dim."""
    is_known = type(x) is PerSequence and x.arange is not None and x.arange[1] == changes_to(x)
    return x.arange[0] if is_known else None


def as_arange(result: Argument, first: int | None) -> Argument:
    """Notes that `result` is an arange, if its shape and dtype allow that."""
    if first is not None and type(result) is PerSequence and result.dtype in _EXACT_DTYPES:
        sizes = [size for size in result.sizes_for_one() if not is_literally(size, 1)]
        if len(sizes) == 1 and type(sizes[0]) is Length:
            result.arange = first, changes_to(result)
    return result


@rule(POINTWISE)
def pointwise(call: Call) -> Argument:
    name, tensors, count = call.name, call.tensors, count_among(call.found)
    if name in ("masked_fill", "masked_fill_", "fill", "fill_") and differs(call.found[-1]):
        return _fill(call)
    has_two_bounds = (
        name.startswith(("clamp", "clip")) and sum(x is not None for x in call.found) == 3
    )
    if has_two_bounds and any(map(differs, call.found[1:])):
        return _clamp(call)
    numbers = (
        call.found[1:]
        if name in ("uniform_", "normal_")
        else map(call.kwargs.get, ("alpha", "value"))
    )
    if any(map(differs, numbers)):
        raise Declined
    operands = Operands(tensors, count)
    if operands.would_mix:
        return on_the_whole_batch(call)
    if call.is_in_place and not differs(call.args[0]):
        return pointwise(call) if ready_for_a_write(call, operands) else on_the_whole_batch(call)
    if call.is_in_place and axis_of(call.args[0]) is None and operands.axis is not None:
        give_an_axis(call.args[0], operands)
    stacks = {id(x): operands.stack(x) if x.ndim or differs(x) else x for x in tensors}
    device = _device_of(call)
    narrow: list[torch.dtype] = []

    def lifted(x: Argument) -> Argument:
        if type(x) is Length:
            stack = x.on(device)[(ALL, *[None] * operands.ndim)]
        elif not isinstance(x, Tensor) or stacks[id(x)] is x:
            return x if operands.ndim or not isinstance(x, Tensor) else beside(x[None], device)
        elif call.is_in_place:
            stack = (
                stacks[id(x)]
                if x is call.args[0]
                else fitted(stacks[id(x)], stacks[id(call.args[0])])
            )
        else:
            stack = with_equal_lengths(stacks[id(x)], list(stacks.values()))
        is_target = call.is_in_place and x is call.args[0]
        if is_target:
            return stack
        stack = _as_weak(x, stack, tensors, name, narrow)
        return stack if type(x) is Length or x.ndim else beside(stack, device)

    result = call.run_on(lifted)
    if call.is_in_place or (tensors and result is stacks[id(tensors[0])] and differs(tensors[0])):
        return tensors[0]
    result = operands.finish(result.to(narrow[0]) if narrow else result)
    first = first_of_arange(call.found[0])
    if first is not None and len(call.found) == 2 and type(number := call.found[1]) is int:
        if name in _SHIFTS:
            return as_arange(result, first + _SHIFTS[name] * number)
        if name in ("ge", "__ge__") and first >= number:
            note_constant(result, True)
    return result


def _device_of(call: Call) -> torch.device:
    """Where a pointwise op runs. A 0-dim CPU tensor does not count, unless it is written to."""
    for x in call.tensors:
        if x.ndim or call.is_in_place or x.device.type != "cpu":
            return x.device
    return call.tensors[0].device if call.tensors else current().device


def beside(stack: Tensor, device: torch.device) -> Tensor:
    """The stack of a scalar or an index, which dense code may keep on the CPU, on `device`."""
    return on_device(stack, device) if stack.is_cpu and device.type != "cpu" else stack


def give_an_axis(target: PerSequence, operands: Operands) -> None:
    """Records that dim 0 of a tensor such as `zeros(len(x), T)` is the batch dim."""
    assert operands.axis is not None
    memory = memory_of(target)
    has_views = any(
        x is not target and x.is_filled and memory_of(x) == memory
        for x in current().wrappers.values()
    )
    if target.ndim != operands.ndim or has_views:
        raise RuntimeError("this tensor has no batch dim, so it cannot hold a batch's values")
    target.rebind(operands.stack(target), operands.axis)


def _clamp(call: Call) -> Argument:
    """One bound at a time, since a tensor and a number cannot be given together."""
    x, low, high = call.args[0], call.argument(1, "min"), call.argument(2, "max")
    op = Tensor.clamp_ if call.is_in_place else Tensor.clamp
    return run(op, run(op, x, min=low), max=high)


def _fill(call: Call) -> Argument:
    """These ops take only a number, or a tensor without dims."""
    x, *mask, value = call.found
    condition = mask[0] if mask else torch.ones((), dtype=torch.bool, device=x.device)
    result = run(Tensor.to, run(torch.where, condition, value, x), x.dtype)
    return run(Tensor.copy_, x, result) if call.is_in_place else result


def beside_a_batch(op: Op, x: JaggedTensor, other: PerSequence) -> Tensor | None:
    """The usual cases, such as `x + table[:T]`, without the detour through stacks."""
    if other.scope is not current():
        return None
    missing = x.ndim - other.ndim
    if missing < 0 or other.ndim == 0 or (missing and other.axis is not None):
        return None
    if missing == 0 and (
        other.axis not in (None, FIRST) or not is_literally(other.sizes_for_one()[0], 1)
    ):
        return None
    stack = other.unwrap()
    if missing != 1:
        stack = stack[(ALL, *[None] * (missing - 1))] if missing else stack.squeeze(1)
    is_alike = type(stack) is JaggedTensor and stack._layout.dims == x._layout.dims
    return op(x, stack if is_alike else with_equal_lengths(stack, [x]))


def with_equal_lengths(stack: Tensor, others: list[Tensor]) -> Tensor:
    """A regular dim meets a ragged one where all lengths are its size, as after `int(T)`."""
    for other in others:
        for dim in other._layout.dims if isinstance(other, JaggedTensor) else ():
            size = sizes_of(stack)[dim]
            if type(size) is int and size != 1 and sizes_of(other)[dim].is_surely(size):
                stack = wrap(*made_ragged(*parts_of(for_each(stack, len_of(other))), dim))
    return stack


def fitted(stack: Tensor, target: Tensor) -> Tensor:
    """A value that is written, with the kind of dims that its target has."""
    for dim, (size, wanted) in enumerate(zip(sizes_of(stack), sizes_of(target))):
        if type(size) is Length and type(wanted) is not Length:
            stack = stack.narrow(dim, 0, int(size))
    return with_equal_lengths(stack, [target])


def at_one_length(stack: JaggedTensor) -> Tensor:
    """The stack as a dense tensor. The sequences must agree on their lengths."""
    sizes = [int(size) for size in sizes_of(stack)]
    return to_packed(stack.flatten(1))[0].view(sizes)  # type: ignore[arg-type]


def _as_weak(x: Argument, stack: Tensor, tensors: list[Tensor], name: str, narrow: list) -> Tensor:
    """A number, or a tensor without dims, must not decide the dtype now that it has dims."""
    is_number = type(x) is Length
    if stack.dtype is torch.bool or (not is_number and x.ndim):
        return stack
    stronger = [t.dtype for t in tensors if t.ndim or is_number]
    if not stronger:
        return stack
    weak = (1.0 if x.is_float else 1) if is_number else stack.new_empty((), device="meta")
    strong = torch.empty(1, dtype=functools.reduce(torch.promote_types, stronger), device="meta")
    dtype = torch.result_type(strong, weak)
    if dtype.itemsize < 4 and dtype.is_floating_point and ("mul" in name or "div" in name):
        narrow.append(dtype)  # 257 is no bfloat16
        return stack.float()
    is_too_narrow = dtype.itemsize < 4 and not dtype.is_floating_point
    return stack if is_too_narrow and name.strip("_") in _COMPARISONS else stack.to(dtype)


def on_rows(call: Call) -> Argument:
    """For an op that keeps dim 0, if each operand is shared or has one row for each sequence."""
    dense = call.with_leaves(as_dense_code_has_it)
    result = dense.op(*dense.args, **dense.kwargs)
    if result is dense.found[0]:
        return call.found[0]
    return mapped(lambda x: rows(x) if isinstance(x, Tensor) else x, result)


def are_rows(tensors: list[Tensor], count: Size, ndim: int | None = None) -> bool:
    """Whether those that are not shared have one row for each sequence, and `ndim` dims."""
    own = [x for x in tensors if differs(x)]
    if ndim is not None and any(x.ndim != ndim for x in own):
        return False
    return all(has_one_row_each(x) and count_among([x]) == count for x in own)


@rule("data")
@rule("data", with_totals=True)
def _replace_the_data(call: Call) -> None:
    if len(call.args) == 1:
        raise Declined
    x, value = call.args
    if type(x) is not type(value) or axis_of(x) != axis_of(value):
        raise RuntimeError("`.data` can only be given a tensor with the batch in the same place")
    call.op(getattr(x, "held", x), getattr(value, "held", value))
    current().constants.pop(id(x), None)
    if type(x) is PerSequence:
        x.arange = None


@rule(*LAST_DIMS)
def _on_the_last_dims(call: Call) -> Argument:
    (x, *rest), name, needed = call.args, call.name, LAST_DIMS[call.name]
    if any(map(differs, call.found[1:])):
        is_a_table = name in ("linear", "embedding") and axis_of(call.argument(1, "weight"))
        if is_a_table and all(map(has_a_dense_form, call.found)):
            return on_the_whole_batch(call)
        raise Declined
    if name in ("pad", "layer_norm", "rms_norm"):
        sizes = call.argument(1, "pad" if name == "pad" else "normalized_shape")
        padded = [at // 2 + 1 for at, width in enumerate(sizes) if not is_literally(width, 0)]
        needed = max(padded, default=0) if name == "pad" else len(sizes)
    axis = axis_of(x)
    has_all_classes = name == "one_hot" and call.argument(1, "num_classes", -1) == -1
    if axis is not None and (axis.dim >= x.ndim - needed or has_all_classes):
        return on_the_whole_batch(call)
    is_reflected = name == "pad" and call.argument(2, "mode", "constant") != "constant"
    if type(x) is JaggedTensor or (is_reflected and has_one_row_each(x)):
        return on_rows(call)
    if x.ndim < needed or is_reflected or has_all_classes:
        raise Declined
    stack = stack_of(x)
    is_a_product = call.op is F.linear and type(stack) is Tensor  # such as on a detector's queries
    op: Op = linear if is_a_product else call.op
    result = op(stack, *rest, **call.kwargs)
    if result is stack:
        return x
    result = from_stacks(result, axis)
    return as_arange(result, first_of_arange(x)) if name in CONVERSIONS else result


@rule(LIKES, "zeros ones empty new_zeros new_ones new_empty", with_totals=True)
def _like_a_total(call: Call) -> Argument:
    is_dense = all(not differs(getattr(x, "held", x)) or is_regular(x) for x in call.found)
    if call.name == "full_like" or not is_dense:
        raise Declined
    return blank(call)
