"""Matrix products and distances."""

import contextlib

import torch
from torch import Tensor

from njt.core.structure.sizes import as_sizes
from njt.kernels.common.dtypes import autocast_takes_whole, without_autocast
from njt.ops.common.equations import parse_equation, write_equation
from njt.vectorize.call import Argument, Call, Declined, rule, run
from njt.vectorize.rules.pointwise import are_rows, on_rows
from njt.vectorize.rules.whole_batch import on_the_whole_batch
from njt.vectorize.values.length import are_surely_equal
from njt.vectorize.values.per_sequence import (
    Axis,
    Operands,
    axis_of,
    count_among,
    differs,
    for_each,
    from_stack,
    in_any_order,
    is_tokens,
    sizes_for_one,
    stack_of_rows,
)


@rule("matmul linalg_matmul __matmul__ __rmatmul__ bmm mm mv dot")
def matmul(call: Call) -> Argument:
    a, b = call.tensors[:: -1 if call.name == "__rmatmul__" else 1]
    if min(a.ndim, b.ndim) == 1:
        equation = "...ik,k->...i" if a.ndim > 1 else "k,...kj->...j" if b.ndim > 1 else "k,k->"
        # Unlike einsum, `dot` is never narrowed by autocast, and nor is `mv` on the CPU.
        if call.name == "dot" and autocast_takes_whole("dot", getattr(a, "held", a)):
            dtype = torch.promote_types(a.dtype, b.dtype)
            a, b = (run(Tensor.to, x, dtype) for x in (a, b))
        keeps_dtype = call.name == "dot" or (call.name == "mv" and a.device.type == "cpu")
        with without_autocast(a.device.type) if keeps_dtype else contextlib.nullcontext():
            return _contract(call, equation, [a, b])
    return _of_two_matrices(call, a, b, (-1, -2))


@rule("cdist")
def _cdist(call: Call) -> Argument:
    return _of_two_matrices(call, call.tensors[0], call.tensors[1], (-1, -1))


@rule("linalg_solve_triangular _sparse_mm")
def _on_each_column(call: Call) -> Argument:
    """A shared matrix acts on a second one, whose columns are tokens."""
    if differs(call.args[0]) or not call.kwargs.get("left", True) or not is_tokens(call.args[1]):
        raise Declined
    x = call.args[1]
    if x.axis.dim != x.ndim - 1 or call.args[0].ndim > x.ndim:
        raise Declined
    columns = call.op(call.args[0], in_any_order(x), *call.args[2:], **call.kwargs)
    return from_stack(
        stack_of_rows(columns, x.count, x.sizes_for_one()[-1], Axis(x.ndim - 1)), x.axis
    )


def _of_two_matrices(call: Call, a: Tensor, b: Tensor, summed: tuple[int, int]) -> Argument:
    count = count_among(call.found)
    operands = Operands([a, b], count)
    axes = [axis.dim - x.ndim if (axis := axis_of(x)) else None for x in (a, b)]
    if operands.would_mix or axes[0] == summed[0] or axes[1] == summed[1]:
        return on_the_whole_batch(call)
    ndim, axis = operands.ndim, operands.axis
    if ndim > 2 and are_rows([a, b], count, ndim):
        return on_rows(call)
    if axis is not None and axis.dim >= ndim - 2:
        operands.axis = None  # the other operand's dim in that place is another dim of the result
    left = operands.stack(a)
    if call.name == "cdist" and axis is not None and axes[1] == -2:
        if axes[0] is not None:
            return on_the_whole_batch(call)
        axis = axis.at(ndim - 1)
    if call.name == "cdist":
        stacks = (for_each(x, count) for x in (left, operands.stack(b)))
        return from_stack(call.op(*stacks, *call.args[2:], **call.kwargs), axis)
    return from_stack(left @ (b if b.ndim == 2 and not differs(b) else operands.stack(b)), axis)


@rule("einsum")
def _einsum(call: Call) -> Argument:
    if not isinstance(call.args[0], str):
        raise Declined
    return _contract(call, call.args[0], as_sizes(call.args[1:]))


def _contract(call: Call, equation: str, tensors: list[Argument]) -> Argument:
    labels, output = parse_equation(equation, [x.ndim for x in tensors])
    count, label, axis, size = count_among(tensors), None, None, None
    for own, x in zip(labels, tensors):
        if (theirs := axis_of(x)) is None:
            continue
        if axis is None:
            label, axis, size = own[theirs.dim], theirs, sizes_for_one(x)[theirs.dim]
        is_apart = own[theirs.dim] == label and are_surely_equal(theirs.outer, axis.outer)
        if not is_apart or label not in output or own.count(label) > 1:
            return on_the_whole_batch(call)
    for at, (own, x) in enumerate(zip(labels, tensors)):
        operands = Operands([], count, x.ndim)
        if axis is not None and label in own:
            operands.place(axis.at(own.index(label)), size)
        if differs(x) or label in own:
            labels[at], tensors[at] = ["sequence", *own], operands.stack(x)
    result = torch.einsum(write_equation(labels, ["sequence", *output]), *tensors)
    return from_stack(result, axis and axis.at(output.index(label)))
