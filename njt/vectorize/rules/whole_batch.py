"""Calls in which sequences meet. They run as on the dense batch, and give batch totals."""

import dataclasses

from torch import Tensor

from njt._torch.callers import users_line
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.ops.common.dim_arguments import REDUCTIONS
from njt.vectorize.call import CONVERSIONS, RESHAPES, TAKE_SIZES, Argument, Call
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.copies import note_copy
from njt.vectorize.rules import routing
from njt.vectorize.state import current
from njt.vectorize.values.base import changes_to, memory_of
from njt.vectorize.values.batch_total import MIXED, BatchTotal, Traits, batch_total
from njt.vectorize.values.count import batch_value, is_a_total
from njt.vectorize.values.length import Length, is_literally
from njt.vectorize.values.per_sequence import (
    PerSequence,
    as_dense_code_has_it,
    axis_of,
    count_among,
    differs,
    in_any_order,
    is_regular,
    is_tokens,
    len_of,
    rows,
    sizes_for_one,
    stack_of_rows,
)

_FIND_POSITIONS = frozenset(
    "nonzero argwhere where sort argsort topk unique unique_consecutive arange randperm".split()
)
_KEEP_AN_ARANGE = CONVERSIONS | {"unsqueeze", "view", "reshape", "expand", "__getitem__"}
_CUT_EQUALLY = frozenset("chunk unsafe_chunk tensor_split hsplit vsplit interpolate".split())
_IN_EQUAL_PARTS = "comes from equal parts of all the batch's tokens, which are not its sequences"
_HAS_NO_PLACE = (
    "this op works across the batch, so it cannot use a length, or a tensor made from one. "
    "Flattened tokens have no common length, so index the batch before it is flattened"
)


def has_a_dense_form(value: Argument) -> bool:
    return not differs(value) or axis_of(value) is not None


def dense_form(value: Argument) -> Argument:
    """What the dense code would have in the place of any value."""
    if type(value) is BatchTotal:
        value = value.unwrap()
    return as_dense_code_has_it(value) if isinstance(value, PerSequence) else batch_value(value)


def on_the_whole_batch(call: Call, *, in_order: bool = True) -> Argument:
    """Runs the op on the dense forms. A reduction need not have their rows `in_order`."""
    if not all(map(has_a_dense_form, call.found)):
        raise RuntimeError(_HAS_NO_PLACE)
    forms = {
        id(x): in_any_order(x) if isinstance(x, PerSequence) and not in_order else dense_form(x)
        for x in call.tensors
    }
    dense = call.with_leaves(lambda x: forms.get(id(x), batch_value(x)))
    if call.is_in_place:
        return _change_in_place(call, dense)
    result = dense.op(*dense.args, **dense.kwargs)
    if type(call.found[0]) is BatchTotal and result is dense.found[0]:
        return call.found[0]
    _note_views(call, dense, result)
    totals = as_totals(call, result)
    routing.follow(call, dense, leaves([totals]))
    return totals


def _note_views(call: Call, dense: Call, results: Argument) -> None:
    """A result may be a view of the sequences' memory, or of a copy that was made for the op."""
    x, form = call.found[0], dense.found[0]
    if differs(x) and any(
        isinstance(y, Tensor) and memory_of(y) == memory_of(form) for y in leaves([results])[:1]
    ):
        current().seen_across.add(memory_of(form))
        note_copy(form, x)


def traits_after(call: Call, result: Tensor) -> Traits:
    totals = [x.traits for x in call.found if type(x) is BatchTotal]
    own = [x for x in call.found if differs(x)]
    counts = [x for x in call.found if is_a_total(x) and type(x.value_for_one) is not int]
    has_tokens = not all(map(is_regular, own))
    is_pooled = has_tokens or bool(counts) or any(each.is_pooled for each in totals)
    is_pooled |= any(result.ndim < x.ndim for x in own if isinstance(x, Tensor))
    is_pooled |= bool(own) and call.name in REDUCTIONS
    lists_tokens = any(each.lists_tokens for each in totals) or (bool(counts) and not totals)
    lists_tokens |= has_tokens and call.name not in (*REDUCTIONS, "bincount", "histc")
    is_positions = call.name in _FIND_POSITIONS or (
        not own and bool(totals) and all(each.is_positions for each in totals)
    )
    is_arange = call.name == "arange" or (
        call.name in _KEEP_AN_ARANGE and len(call.tensors) == 1 and any(t.is_arange for t in totals)
    )
    mixed = next((each.mixed for each in totals if each.mixed), None)
    if (lists_tokens and (call.name in _CUT_EQUALLY or call.name.startswith("adaptive_"))) or (
        lists_tokens and call.name in RESHAPES and _splits_a_dim(call.args[0], result)
    ):
        mixed = mixed or _IN_EQUAL_PARTS + users_line()
    elif own and any(_spoils_a_sequence(x, call) for x in call.found):
        mixed = mixed or MIXED + users_line()
    is_positions &= not (result.dtype.is_floating_point or call.name in REDUCTIONS)
    lists_tokens &= result.ndim > 0
    is_in_turn = is_positions and (
        call.name in ("unbind", "__iter__") or (bool(totals) and all(t.is_in_turn for t in totals))
    )
    is_a_sum = _is_a_sum(call, result)
    return Traits(is_pooled, lists_tokens, is_positions, is_arange, mixed, is_a_sum, is_in_turn)


def _spoils_a_sequence(value: Argument, call: Call) -> bool:
    """Code for dense batches may count on such a value being the same as for one sequence."""
    if type(value) is not BatchTotal:
        return is_a_total(value) and call.is_pointwise
    traits = value.traits
    is_an_index = (
        traits.is_positions or not value.dtype.is_floating_point
    ) and not call.is_pointwise
    return traits.is_pooled and value.origins is None and not is_an_index


def _is_a_sum(call: Call, result: Tensor) -> bool:
    totals = [x for x in call.found if type(x) is BatchTotal]
    if any(map(is_a_total, call.found)) or not all(x.traits.is_a_sum for x in totals):
        return False
    if call.kwargs.get("rounding_mode") or (totals and not result.is_floating_point()):
        return False
    name, own = call.name.strip("_"), [x for x in call.found if differs(x)]
    if not totals:
        return name == "sum" or call.kwargs.get("reduction") == "sum"
    if name in ("add", "radd", "iadd", "sub", "isub"):
        return len(totals) == 2 or any(is_literally(x, 0) for x in call.found)
    is_scaled = name in ("mul", "rmul") or (
        name in ("div", "truediv") and call.args[0] is totals[0]
    )
    return not own and len(totals) == 1 and (is_scaled or name in ("neg", "sum", *CONVERSIONS))


def _splits_a_dim(x: Tensor, result: Tensor) -> bool:
    before, after = (
        [n for n in t.shape if not guard_or_false(n == 1)] for t in (dense_form(x), result)
    )
    return len(after) > 1 and not (before and guard_or_false(before[0] == after[0]))


def as_totals(call: Call, results: Argument) -> Argument:
    """The results of `call`, which depend on several sequences."""
    scope, places = current(), iter(range(len(leaves([results]))))

    def total(result: Argument) -> Argument:
        place = next(places)
        if not isinstance(result, Tensor):
            scope.knows_the_count |= result is not None
            return result
        if type(result) is BatchTotal:
            result = result.unwrap()
        traits = traits_after(call, result)
        if differs(result):
            traits = dataclasses.replace(traits, mixed=traits.mixed or MIXED + users_line())
        wrapper = batch_total(result, traits)
        if scope.is_group:
            wrapper.recipe = call, place, sum(map(changes_to, (*call.tensors, wrapper)))
        return wrapper

    return mapped(total, results)


def _change_in_place(call: Call, dense: Call) -> Argument:
    scope, target, form = current(), call.args[0], dense.args[0]
    if not isinstance(target, Tensor):
        raise NotImplementedError("njt.vectorize has no rule for this change in place")
    origins, traits = routing.after_a_write(call, dense), traits_after(call, form)
    is_ragged = differs(target) and not is_regular(target)
    stays_apart = differs(target) and routing.is_each_sequence_s_own(origins, target)
    if (is_ragged and not stays_apart) or (not stays_apart and memory_of(target) in scope.copies):
        raise RuntimeError(f"this would write into each sequence what {MIXED}")
    is_a_total_s_own = type(target) is BatchTotal and memory_of(target) not in scope.seen_across
    if not is_a_total_s_own and not stays_apart:
        scope.require_the_whole_batch("the function writes to a tensor across the batch")
    if scope.is_group and type(target) is BatchTotal:
        call = _with_a_snapshot(call, target)
    result = dense.op(*dense.args, **dense.kwargs)
    if isinstance(target, PerSequence) and memory_of(form) != memory_of(target):
        assert target.axis is not None
        size = sizes_for_one(target)[target.axis.dim]
        target.unwrap().copy_(stack_of_rows(form, target.count, size, target.axis))
    if type(target) is BatchTotal:
        is_blank = call.name == "__setitem__" and target.traits.is_positions
        target.traits = dataclasses.replace(traits, is_positions=traits.is_positions or is_blank)
        target.pending = origins, call
    is_shared = not differs(target) and type(target) is not BatchTotal
    brings_others = any(
        (differs(x) and (is_tokens(x) or not is_shared)) or type(x) is BatchTotal or is_a_total(x)
        for x in call.found[1:]
    )
    if brings_others and not (stays_apart or is_a_total_s_own):
        mixed = traits.mixed or (MIXED if traits.is_pooled and not is_shared else None)
        scope.totals_in[memory_of(target)] = target, dataclasses.replace(traits, mixed=mixed)
    return target if result is form else result


def _with_a_snapshot(call: Call, target: BatchTotal) -> Call:
    """The recipe of a change starts from what was there before."""
    before = batch_total(target.unwrap().clone(), target.traits)
    if target.recipe is not None and is_unchanged(target):
        made_by, place, _ = target.recipe
        before.recipe = made_by, place, sum(map(changes_to, (*made_by.tensors, before)))
    return call.with_leaves(lambda x: before if x is target else x)


def is_unchanged(total: BatchTotal) -> bool:
    """Whether its recipe would give it again."""
    assert total.recipe is not None
    return total.recipe[2] == sum(map(changes_to, (*total.recipe[0].tensors, total)))


def after_a_change_to(total: BatchTotal) -> None:
    """Call this once the change has been counted."""
    (origins, call), total.pending = total.pending, (None, None)
    total.note_origins(origins)
    if current().is_group and call is not None:
        total.recipe = call, 0, sum(map(changes_to, (*call.tensors, total)))


def with_totals(call: Call) -> Argument:
    """A call that has a value of the whole batch, and no rule for that."""
    own = [x for x in call.found if differs(x) or differs(getattr(x, "held", None))]
    if all(is_regular(x) or is_tokens(x) for x in own):
        return on_the_whole_batch(call)
    if call.is_in_place and type(call.args[0]) is not BatchTotal:
        raise RuntimeError(f"this would write into each sequence what {MIXED}")
    keeps_sizes = call.name in TAKE_SIZES and BatchTotal in map(type, call.found)

    def as_if_shared(x: Argument) -> Argument:
        if type(x) is BatchTotal:
            return x.unwrap()
        return x if keeps_sizes and getattr(x, "value_for_one", None) else batch_value(x)

    scope = current()
    held_back = scope.leak, scope.totals_in
    scope.leak, scope.totals_in = None, {}
    try:
        results = call.run_again(as_if_shared)
    finally:
        scope.leak, scope.totals_in = held_back[0] or scope.leak, held_back[1] | scope.totals_in
    if call.is_in_place:
        return None if results is None else call.args[0]
    totals = as_totals(call, results)
    for result, total in zip(leaves([results]), leaves([totals])):
        if type(result) is BatchTotal and (
            call.name in REDUCTIONS or not total.ndim
        ):  # reduced over the batch, so it passes for no sequence's
            total.traits = dataclasses.replace(result.traits, is_pooled=True)
    return totals


def rearranged(call: Call) -> Argument:
    """Picks, joins or reorders whole sequences, which gives a new batch."""
    scope = current()
    if not all(is_regular(x) or type(x) is JaggedTensor for x in call.found if differs(x)):
        return on_the_whole_batch(call)
    scope.require_the_whole_batch("the function moves sequences within the batch")
    dense = call.with_leaves(dense_form)
    first = dense.tensors[0]
    scope.counts.append(len_of(first))
    if call.name == "__setitem__":  # njt's own rule compares the lengths, if there are any
        scope.is_reordered |= not isinstance(first, JaggedTensor)
        return dense.op(*dense.args)

    def new_batch(result: Tensor) -> Tensor:
        is_a_batch = isinstance(result, JaggedTensor) or result.ndim >= first.ndim
        if not is_a_batch:
            return as_totals(call, result)
        scope.is_reordered |= any(guard_or_false(len_of(result) == n) for n in scope.counts)
        return rows(result)

    results = dense.op(*dense.args, **dense.kwargs)
    _note_views(call, dense, results)
    results = mapped(new_batch, results)
    scope.counts += [count_among([x]) for x in leaves([results]) if differs(x)]
    return results


def require_in_order(call: Call) -> None:
    """Raises if a reordering may have moved rows. Only a ragged dim shows whose a row is then."""
    batches = [x for x in call.found if axis_of(x) is not None]
    lengths = [n for x in batches for n in sizes_for_one(x) if type(n) is Length]
    for x in call.found if batches else ():
        if type(x) is Length:
            fits = any(x.has_base_of(n) or x.is_surely(n) for n in lengths)
        else:
            is_bare = isinstance(x, PerSequence) and x.axis is None
            fits = not is_bare or (bool(lengths) and Length in map(type, x.sizes_for_one()))
        if not fits:
            raise RuntimeError(
                "the sequences were reordered, so these rows may not fit the lengths"
            )


def as_a_total_if_it_holds_one(value: Argument) -> Argument:
    if (
        isinstance(value, Tensor)
        and type(value) is not BatchTotal
        and getattr(value, "is_filled", True)
    ) and (entry := current().totals_in.get(memory_of(value))) is not None:
        return batch_total(as_dense_code_has_it(value), entry[1])
    return value


def blank(call: Call) -> Argument:
    """A new tensor with the shape of a total. Its rows are nobody's yet."""
    result = on_the_whole_batch(call)
    traits = result.traits
    is_positions = not result.dtype.is_floating_point
    result.traits = Traits(traits.is_pooled, traits.lists_tokens, is_positions)
    if result.ndim and not differs(result.held):
        result.note_origins(routing.nobody_s(result.held))
    return result
