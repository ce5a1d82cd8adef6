"""For a call with no rule here: njt's own rule, or else one sequence at a time."""

import functools

import torch
from torch import Tensor

from njt._torch.autograd import version_of
from njt._torch.symbolic import is_traced
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.ops.common.fallback import allow_loop, batch_results, is_strict, naming_sequence
from njt.vectorize.call import Argument, Call, Declined, rule
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.copies import note_copy
from njt.vectorize.rules.whole_batch import (
    as_totals,
    dense_form,
    has_a_dense_form,
    on_the_whole_batch,
)
from njt.vectorize.values.base import data_of, memory_of
from njt.vectorize.values.count import is_count, value_for_one
from njt.vectorize.values.length import Length, is_literally, length_of
from njt.vectorize.values.per_sequence import (
    FIRST,
    Axis,
    axis_of,
    count_among,
    differs,
    from_stack,
    has_length,
    is_regular,
    is_tokens,
    len_of,
    per_sequence,
    rows,
    sizes_of,
    stack_of,
    stack_of_rows,
)

# They work across dim 0, or across all dims.
_MIX = """
    nonzero argwhere where unique unique_consecutive bincount histc histogram take put cov corrcoef
    pdist diag trace kron equal allclose dist flipud __reversed__ _pack_padded_sequence
    index_put index_put_ _grouped_mm grouped_mm
"""


@rule(_MIX)
def _across_the_batch(call: Call) -> Argument:
    if not all(map(has_a_dense_form, call.found)):
        raise Declined
    return on_the_whole_batch(call)


@rule("values")
def _values(call: Call) -> Argument:
    if type(call.args[0]) is not JaggedTensor:
        raise Declined
    return as_tokens(call, call.args[0].values())


def as_tokens(call: Call, values: Tensor) -> Tensor:
    """The packed values of the call's batch."""
    layout = call.args[0]._layout
    if layout.grid is not None or not guard_or_false(values.shape[layout.dim - 1] == layout.total):
        return as_totals(call, values)
    axis = Axis(layout.dim - 1)
    stack = stack_of_rows(values, layout.ragged.count, length_of(layout.ragged), axis)
    tokens = per_sequence(stack, axis)
    tokens.is_known_as_packed = True
    return tokens


def without_a_rule(call: Call) -> Argument:
    own = [x for x in call.found if differs(x)]
    if not all(map(has_a_dense_form, own)) or any(map(is_count, call.found)):
        return _each_sequence_alone(call)
    if not all(type(x) is JaggedTensor for x in own):
        is_dense = all(is_regular(x) or is_tokens(x) or type(x) is JaggedTensor for x in own)
        if call.is_in_place or not is_dense:
            return _each_sequence_alone(call)
    try:
        results = call.run_on(dense_form)
    except NotImplementedError:
        if call.is_in_place:
            raise
        return _each_sequence_alone(call)
    found = [x for x in leaves([results]) if isinstance(x, Tensor)]
    if all(type(x) is JaggedTensor for x in own) and all(
        isinstance(x, JaggedTensor) for x in found
    ):
        return results  # njt's own rules keep the sequences apart
    return _as_alone_if_it_is(call, results)


def _as_alone_if_it_is(call: Call, results: Argument) -> Argument:
    """Finds out whether the op mixes the sequences, by also running it on each one alone."""
    count, found = count_among(call.found), leaves([results])
    can_tell = not is_strict() and all(isinstance(x, Tensor) and x.ndim for x in found)
    if not can_tell or is_traced(data_of(found[0])) or count == 0:
        return as_totals(call, results)
    try:
        with torch.no_grad():
            apart = [leaves([each]) for each in _loop(call, count)]
    except (RuntimeError, ValueError, IndexError):  # it needs more than one sequence
        return as_totals(call, results)
    if any(len(each) != len(found) for each in apart) or not all(
        map(_are_its_rows, found, zip(*apart))
    ):
        return as_totals(call, results)
    sizes = iter([[len(part) for part in parts] for parts in zip(*apart)])
    is_ragged = any(map(is_tokens, call.found))

    def as_rows(result: Tensor) -> Tensor:
        each = next(sizes)
        is_even = len(set(each)) == 1 and each[0] and not is_ragged
        return rows(result, each[0] if is_even else Length(torch.tensor(each, device="cpu")))

    return mapped(as_rows, results)


def _are_its_rows(result: Tensor, parts: tuple[Tensor, ...]) -> bool:
    if any(part.ndim != result.ndim for part in parts) or sum(map(len, parts)) != len_of(result):
        return False
    own = result.split([len(part) for part in parts])
    own = [x[0][None] for x in own] if isinstance(result, JaggedTensor) else own
    noise = torch.finfo(result.dtype).eps ** 0.5 if result.is_floating_point() else 0
    return all(
        a.shape == b.shape and torch.allclose(a, b, noise, noise * _scale(b), equal_nan=True)
        for a, b in zip(own, parts)
    )


def _scale(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().mean()) if x.numel() and x.is_floating_point() else 0


def _each_sequence_alone(call: Call) -> Argument:
    if call.is_in_place:
        raise NotImplementedError("njt.vectorize has no rule for this change in place")
    count, own = count_among(call.found), [x for x in call.tensors if differs(x)]
    stacks = [stack_of(x) for x in own]
    axes = {axis.dim for x in own if (axis := axis_of(x)) is not None}
    if own and not has_length(call.found) and not any(isinstance(x, JaggedTensor) for x in stacks):

        def on_one(*parts: Tensor) -> Argument:
            given = dict(zip(map(id, own), parts))
            return call.run_on(lambda x: given.get(id(x), value_for_one(x)))

        results, is_view = torch.vmap(on_one, randomness="different")(*stacks), False
    else:
        apart = _loop(call, count)
        if not all(isinstance(x, Tensor) for x in leaves(apart)):
            raise NotImplementedError("njt.vectorize has no rule for this call")
        is_view = any(memory_of(x) == memory_of(y) for x in leaves(apart[:1]) for y in call.tensors)
        lengths = [x for x in map(value_for_one, call.found) if type(x) is Length]
        sizes = [x for x in lengths if not x.is_float and (x.values >= 0).all()]
        results = batch_results(
            apart, stacks + [torch.empty(count, x.structure().size) for x in sizes]
        )
    is_batched = axes == {0} or any(map(is_count, call.found))

    def finish(stack: Tensor) -> Tensor:
        has_one_row = stack.ndim > 1 and is_literally(sizes_of(stack)[1], 1)
        if axes and not (is_batched and has_one_row):
            raise NotImplementedError("njt.vectorize cannot tell where this op puts the batch dim")
        if is_view:
            note_copy(stack, call.tensors[0])
        return from_stack(stack, FIRST if is_batched and has_one_row else None)

    return mapped(finish, results)


def _loop(call: Call, count: Size) -> list[Argument]:
    stacks = {id(x): stack_of(x) for x in call.tensors if differs(x)}
    lengths = [x for x in map(value_for_one, call.found) if type(x) is Length]
    if any(is_traced(data_of(x)) for x in (*stacks.values(), *(x.values for x in lengths))):
        raise NotImplementedError("this op runs once per sequence, which a graph cannot do")
    allow_loop(call.name)
    if guard_or_false(count == 0):
        raise RuntimeError("this op needs at least one sequence")
    parts: dict[int, Argument] = {key: stack.unbind() for key, stack in stacks.items()}
    parts |= {id(x): x.values.tolist() for x in lengths}
    versions = [version_of(data_of(x)) for x in call.tensors]

    def part_of(at: int, x: Argument) -> Argument:
        x = value_for_one(x)
        return parts[id(x)][at] if id(x) in parts else x

    results = []
    for at in range(count):
        with naming_sequence(at):
            results.append(call.run_on(functools.partial(part_of, at)))
    if versions != [version_of(data_of(x)) for x in call.tensors]:
        raise NotImplementedError("njt.vectorize has no rule for this change in place")
    return results
