"""Batches into which another dim was folded, as in `(B * C, T, D)` or after `cat` along dim 0."""

import torch
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument, Call, Declined, rule, run
from njt.vectorize.copies import note_copy
from njt.vectorize.state import current
from njt.vectorize.values.length import are_surely_equal, is_literally
from njt.vectorize.values.per_sequence import (
    FIRST,
    Axis,
    PerSequence,
    as_dense_code_has_it,
    axis_of,
    count_among,
    differs,
    from_stack,
    has_length,
    sizes_for_one,
    stack_of_rows,
)

_SECOND = Axis(1)


def rows_after_time(x: Argument) -> int | None:
    """The C of `(T, B * C, D)`, unless that is 1."""
    if type(x) is not PerSequence or x.ndim != 3 or x.axis != _SECOND:
        return None
    size = x.sizes_for_one()[1]
    return size if type(size) is int and size > 1 else None


@rule("lstm gru rnn_tanh rnn_relu", first=True)
def _recurrent(call: Call) -> Argument:
    x, *others, batch_first = call.args
    if batch_first is not False or rows_after_time(x) is None:
        raise Declined
    output, *states = run(call.op, run(Tensor.transpose, x, 0, 1), *others, True)
    return run(Tensor.transpose, output, 0, 1), *states


@rule("multi_head_attention_forward", first=True)
def attend_on_each_row(call: Call) -> Argument:
    """Each of the `B * C` rows is a sequence of its own for njt's rule."""
    inputs, count = [x for x in call.args[:3] if differs(x)], count_among(call.found)
    sizes = set(map(rows_after_time, inputs))
    if len(sizes) != 1 or (each := sizes.pop()) is None or has_length(call.found):
        raise Declined
    given = {
        id(x): as_dense_code_has_it(run(Tensor.transpose, x, 0, 1)).transpose(0, 1) for x in inputs
    }
    mask: Argument = call.kwargs.get("attn_mask")
    padding = call.kwargs.get("key_padding_mask")
    if differs(mask) and axis_of(mask) is None and mask.ndim == 2:
        given[id(mask)] = mask.unwrap().repeat_interleave(each, 0)
    elif type(mask) is not JaggedTensor and axis_of(mask) == FIRST and mask.ndim == 3:
        apart = torch.cat(mask.unwrap().unflatten(1, (each, -1)).unbind(1))
        given[id(mask)] = apart[torch.arange(each * count, device="cpu").view(each, -1).T.flatten()]
    if axis_of(padding) == FIRST:
        given[id(padding)] = as_dense_code_has_it(padding)
    if any(differs(x) and id(x) not in given for x in call.tensors):
        raise Declined
    output, weights = call.run_on(lambda x: given.get(id(x), x))
    stack = stack_of_rows(output.transpose(0, 1), count, each, FIRST).transpose(1, 2)
    if weights is not None:
        weights = from_stack(stack_of_rows(weights, count, each, FIRST), FIRST)
    return from_stack(stack, _SECOND), weights


@rule("cat concat concatenate", first=True)
def _together_in_a_group(call: Call) -> Argument:
    """A group cannot make a new batch, so each sequence gets its own row of every part."""
    parts, dim = call.args[0], call.argument(1, "dim", call.kwargs.get("axis", 0))
    if not current().is_group or not is_literally(dim, 0):
        raise Declined
    if any(type(x) is not JaggedTensor or x.ndim != parts[0].ndim for x in parts):
        raise Declined
    sizes = zip(*map(sizes_for_one, parts))
    if not all(are_surely_equal(each[0], size) for each in sizes for size in each):
        raise Declined
    return from_stack(torch.stack(parts, 1), Axis(0, len(parts)))


@rule("chunk", first=True)
def _apart_again(call: Call) -> Argument:
    """Undoes `cat([a, b])` along the batch dim. Each part has all sequences."""
    x, parts = call.args[0], call.argument(1, "chunks")
    axis = axis_of(x)
    if axis is None or type(axis.outer) is not int or type(parts) is not int or parts < 2:
        raise Declined
    is_even = axis.outer % parts == 0 and not has_length(sizes_for_one(x)[axis.dim])
    if not is_even or call.argument(2, "dim", 0) not in (axis.dim, axis.dim - x.ndim):
        raise Declined
    stacks = x.unwrap().chunk(parts, axis.dim + 1)
    for stack in stacks:
        note_copy(stack, x)
    return tuple(from_stack(stack, Axis(axis.dim, axis.outer // parts)) for stack in stacks)
