"""Calls that give a Python value, and autograd's interface. They serve every kind of value."""

import contextlib
import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from njt._torch.autograd import any_requires_grad, in_backward
from njt._torch.bytecode import caller_is_in_a_loop
from njt._torch.dispatch import without_any_torch_function
from njt.core.tensor import JaggedTensor
from njt.vectorize import checkpoint
from njt.vectorize.call import Argument, Call, Rule, run
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.rules.whole_batch import as_totals, dense_form
from njt.vectorize.state import current
from njt.vectorize.values.base import ScopedTensor, data_of, memory_of
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.count import (
    FloatCount,
    IntCount,
    as_count,
    batch_value,
    is_count,
    note_a_leak,
)
from njt.vectorize.values.length import Length, agreed, is_literally, read_numbers
from njt.vectorize.values.per_sequence import (
    PerSequence,
    axis_of,
    differs,
    is_regular,
    is_tokens,
    shape_of,
    stack_of,
)

QUESTIONS: dict[str, Rule] = {}


def _answers(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        QUESTIONS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _sizes_for_python(x: Tensor) -> list[Argument]:
    if type(x) is BatchTotal and x.traits.owner is not None:
        current().note_sizes_read(x.traits.owner, x.held.shape)
    return shape_of(x)


def size_of(x: Tensor, dim: int | None = None) -> Argument:
    sizes = _sizes_for_python(x)
    return torch.Size(sizes) if dim is None else sizes[dim]


QUESTIONS["shape"] = QUESTIONS["size"] = lambda call: size_of(call.args[0], call.argument(1, "dim"))
QUESTIONS["numel"] = QUESTIONS["nelement"] = lambda call: math.prod(_sizes_for_python(call.args[0]))
QUESTIONS["dim"] = QUESTIONS["ndimension"] = QUESTIONS["ndim"] = lambda call: call.args[0].ndim
QUESTIONS["is_nested"] = lambda call: False
QUESTIONS["is_same_size"] = lambda call: shape_of(call.args[0]) == shape_of(call.args[1])


@_answers(
    "is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse is_quantized is_mkldnn layout dtype"
)
@_answers(
    "is_floating_point is_complex is_signed get_device itemsize element_size device result_type"
)
def _of_the_dtype(call: Call) -> Argument:
    def stand_in(x: Argument) -> Argument:
        if not isinstance(x, (ScopedTensor, JaggedTensor)):
            return (1.0 if x.is_float else 1) if type(x) is Length else batch_value(x)
        return torch.empty([0] * x.ndim, dtype=x.dtype, device=x.device)

    return call.run_on(stand_in)


@_answers(
    "is_contiguous is_inference is_conj is_neg is_pinned is_shared stride storage_offset _version"
)
def _of_the_memory(call: Call) -> Argument:
    x = call.args[0]
    if is_regular(x) or is_tokens(x) or type(x) is BatchTotal:
        x = dense_form(x) if not differs(getattr(x, "held", None)) or axis_of(x) else data_of(x)
    elif isinstance(x, ScopedTensor):
        if call.name == "stride":
            raise RuntimeError("the strides of a batch are not those of a sequence alone")
        x = x.held
    return call.op(x, *call.args[1:], **call.kwargs)


@_answers("__len__")
def _len(call: Call) -> int:
    if call.args[0].ndim == 0:
        raise TypeError("len() of a 0-d tensor")
    size = _sizes_for_python(call.args[0])[0]
    current().has_unnamed_rows |= is_count(size)
    if getattr(call.args[0], "is_known_as_packed", False) and not current().is_group:
        return batch_value(size)
    return operator.index(size)


@_answers("item __bool__ __int__ __float__ __complex__ __index__ is_nonzero")
@_answers("tolist numpy __array__ __dlpack__")
def _as_python(call: Call) -> Argument:
    x, name, scope = call.args[0], call.name, current()
    is_a_number = name not in ("numpy", "__array__", "__dlpack__") and (
        name != "tolist" or not x.ndim
    )
    if type(x) is BatchTotal and not differs(x.held):
        return _of_a_total(call, x, is_a_number)
    if type(x) is BatchTotal:
        x.after_its_call()  # which raises
    if is_a_number and axis_of(x) is None:
        return _of_each_sequence(call, x)
    if axis_of(x) is None:
        raise RuntimeError(
            "this tensor differs between sequences, so it cannot become one list or array"
        )
    if is_tokens(x):
        note_a_leak(scope)
    scope.knows_the_count = True
    value = call.run_on(dense_form)
    if name in ("numpy", "__array__") and memory_of(x) in scope.copies:
        value.flags.writeable = False  # a write could not be passed on
    return value


def _of_a_total(call: Call, x: BatchTotal, is_a_number: bool) -> Argument:
    scope, traits, value = current(), x.traits, call.run_on(dense_form)
    if x.owner is not None and (x.owner.batches or type(value) is bool or caller_is_in_a_loop()):
        # A list or an array counts as unlike any other.
        scope.note_a_read(x.owner, [value if is_a_number else object()], type(value) is bool)
        return value
    if traits.is_positions and not traits.is_arange:
        return value
    if call.name == "item" and type(value) in (int, float):
        return as_count(FloatCount if type(value) is float else IntCount, value, None, scope, call)
    scope.knows_the_count = True
    is_a_count = (
        is_a_number
        and not x.dtype.is_floating_point
        and x.dtype is not torch.bool
        and traits.is_pooled
    )
    if is_a_count or (traits.mixed and not is_a_number):
        note_a_leak(scope)
    return value


def _of_each_sequence(call: Call, x: PerSequence) -> Argument:
    if not all(is_literally(size, 1) or size == 1 for size in x.sizes_for_one()):
        raise RuntimeError("only a tensor of one element can be converted to a number")
    if call.name == "__bool__" and x.truth is not None:
        return x.truth
    if x.over_the_batch is not None and not current().is_group:
        return call.op(x.after_its_call())  # a branch on the whole batch, as on a dense one
    stack = x.unwrap().detach()
    values = stack.packed()[0].flatten() if isinstance(stack, JaggedTensor) else stack.flatten()
    if call.name in ("__bool__", "is_nonzero"):
        return agreed(values.bool(), "this condition")
    if values.dtype is torch.bool:
        return call.op(torch.tensor(agreed(values, "this condition")))
    number = read_numbers(values)
    return number if call.name in ("item", "tolist") else getattr(number, call.name)()


@_answers("__deepcopy__")
def _copy(call: Call) -> Argument:
    x = call.args[0]
    copy = run(Tensor.clone, run(Tensor.detach, x))
    return run(Tensor.requires_grad_, copy, run(Tensor.requires_grad.__get__, x))  # type: ignore[attr-defined]


# Autograd. Leaves, gradients and hooks are those of `held`.


def _unwrapped(x: Argument) -> Argument:
    while isinstance(x, ScopedTensor):
        x = x.unwrap()
    return x


def _like(x: Argument, gradient: Tensor | None) -> Argument:
    if gradient is None or not isinstance(x, ScopedTensor):
        return gradient
    return x.gradient_maker()(_like(x.held, gradient))


@_answers("requires_grad requires_grad_")
def _requires_grad(call: Call) -> Argument:
    x = call.args[0]
    if not isinstance(x, ScopedTensor):
        return call.op(*call.args, **call.kwargs)
    if call.name == "requires_grad" and len(call.args) == 1:
        return any_requires_grad(x) or (x.is_filled and _unwrapped(x).requires_grad)
    call.op(_unwrapped(x), *call.args[1:], **call.kwargs)
    with torch.enable_grad():
        x.note_change()
    return x if call.name == "requires_grad_" else None


@_answers("grad_fn is_leaf retain_grad retains_grad output_nr _base _is_view")
def _of_the_graph(call: Call) -> Argument:
    if call.name == "grad_fn" and isinstance(call.args[0], ScopedTensor):
        with without_any_torch_function():
            node = call.args[0].grad_fn
        if node is not None and not hasattr(node, "watched"):  # a custom Function's
            return node
    return None if call.name == "_base" else call.run_on(_unwrapped)


@_answers("detach_")
def _detach_in_place(call: Call) -> Argument:
    x = call.args[0]
    if isinstance(x, ScopedTensor):
        x.held, x.link = x.held.detach(), None
    with without_any_torch_function() if isinstance(x, ScopedTensor) else contextlib.nullcontext():
        return x.detach_()


@_answers("grad _grad")
def _grad(call: Call) -> Argument:
    if call.op is torch.autograd.grad:
        return _gradients(call)
    return _like(call.args[0], call.run_on(_unwrapped))


@_answers("register_hook")
def _register_hook(call: Call) -> Argument:
    x, hook = call.args[0], call.argument(1, "hook")
    makers = [
        each.gradient_maker()
        for each in (x, getattr(x, "held", None))
        if isinstance(each, ScopedTensor)
    ]
    return _unwrapped(x).register_hook(checkpoint.hook_in_the_scope(hook, makers))


def _roots(outputs: Argument, gradients: Argument) -> tuple[list[Tensor], list[Argument]]:
    outputs = leaves([outputs])
    gradients = [None] * len(outputs) if gradients is None else leaves([gradients])
    roots = []
    for x, gradient in zip(outputs, gradients):
        if isinstance(x, PerSequence) and gradient is None:
            raise RuntimeError(
                "this tensor has a value for each sequence. Return it, and reduce it outside "
                "njt.vectorize"
            )
        if isinstance(x, PerSequence) and not isinstance(gradient, ScopedTensor):
            gradient = run(Tensor.add, run(torch.zeros_like, x), gradient)
        if isinstance(x, PerSequence) and type(gradient) is JaggedTensor:
            gradient = stack_of(gradient)
        roots.append((_unwrapped(x), _unwrapped(gradient)))
    return [root for root, _ in roots], [gradient for _, gradient in roots]


@_answers("backward")
def _backward(call: Call) -> None:
    if not in_backward():  # as a reentrant checkpoint is
        current().require_the_whole_batch("the function calls backward()")
    options = dict(call.kwargs)
    given = options.pop("grad_tensors", options.pop("gradient", None))
    with torch.enable_grad():
        roots, gradients = _roots(call.args[0], given)
        options["inputs"] = options.get("inputs") and mapped(
            _unwrapped, leaves([options["inputs"]])
        )
    if roots:
        torch.autograd.backward(roots, gradients, **options)


def _gradients(call: Call) -> Argument:
    (outputs, inputs), options = call.args, dict(call.kwargs)
    with torch.enable_grad():
        roots, gradients = _roots(outputs, options.pop("grad_outputs", None))
        targets = mapped(_unwrapped, inputs)
    found = torch.autograd.grad(roots, targets, gradients, **options)
    if not all(type(x) is not BatchTotal or x.traits.is_a_sum for x in leaves([outputs])):
        current().require_the_whole_batch("the function takes the gradient of a batch's loss")
    return tuple(
        _like(x, gradient) if differs(x) else as_totals(call, _like(x, gradient))
        for x, gradient in zip(inputs, found)
    )
