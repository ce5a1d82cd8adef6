"""Sends a call to its rule, or else its decomposition, or else runs it for each sequence."""

import contextlib
import dataclasses

import torch
from torch import Tensor

from njt._torch.autograd import forward_grad_is_enabled
from njt._torch.bytecode import caller_is_in_a_loop
from njt.core.errors import explain
from njt.core.tensor import JaggedTensor, SequenceFirst
from njt.core.two_level.tensor import TwoLevelTensor
from njt.vectorize.call import (
    DECOMPOSITIONS,
    FACTORIES,
    POINTWISE,
    RULES,
    RULES_WITH_TOTALS,
    TAKE_SIZES,
    Argument,
    Call,
    Declined,
    Op,
    Rule,
)
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.copies import after_a_change, before_a_change
from njt.vectorize.rules import constants, distributed, loops, masks, scores, whole_batch
from njt.vectorize.rules.fallback import without_a_rule
from njt.vectorize.rules.questions import QUESTIONS
from njt.vectorize.state import ANOTHER_CALL, ScopeState, current
from njt.vectorize.values.base import ScopedTensor, data_of, memory_of, note_constant
from njt.vectorize.values.batch_total import BatchTotal, Traits, batch_total
from njt.vectorize.values.count import COUNTS, batch_value, is_a_total, is_count
from njt.vectorize.values.lazy_mask import LazyMask
from njt.vectorize.values.lazy_scores import LazyScores
from njt.vectorize.values.length import Length
from njt.vectorize.values.per_sequence import (
    FIRST,
    PerSequence,
    count_among,
    differs,
    for_the_caller,
    from_sequence_first,
    is_regular,
    per_sequence,
    require_count,
    shape_of,
    stack_of,
)

_SCOPED = frozenset([PerSequence, LazyMask, LazyScores, BatchTotal, Length, *COUNTS])
_NOT_SHARED = _SCOPED | {JaggedTensor, SequenceFirst}
_NEW = FACTORIES | {"tensor", "zeros_like", "ones_like", "empty_like", "full_like", "clone"}
_MOVES = frozenset(["to", "cuda"])
_TAKE_A_SHAPE: dict[str, Op] = {
    "view_as": Tensor.view,
    "reshape_as": Tensor.reshape,
    "expand_as": Tensor.expand,
}
_SELECT = frozenset("__getitem__ select eq ne __eq__ __ne__".split())


def dispatch(scope: ScopeState, op: Op, args: tuple, kwargs: dict[str, Argument]) -> Argument:
    if scope.just_hashed:
        scope.note_cache_misses()
    call = Call(op, args, kwargs)
    kinds = set(map(type, call.found))
    if any(map(distributed.is_a_dtensor, kinds)) and distributed.holds_a_batch(call):
        return distributed.on_a_sharded_batch(call)
    if kinds.isdisjoint(_NOT_SHARED) and not scope.totals_in:
        return _on_shared_tensors(scope, call)
    try:
        return _serve(scope, call, kinds)
    except Exception as error:
        explain(error, op, args, kwargs)
        if isinstance(error, TypeError) and call.name in ("__eq__", "__ne__"):
            raise RuntimeError(*error.args) from error  # Python would take it for an answer
        raise


def _on_shared_tensors(scope: ScopeState, call: Call) -> Argument:
    if scope.taken_apart:
        with contextlib.suppress(Declined):
            return loops.join(call)
        scope.note_a_call(None)
    targets = _targets(call)
    if targets:
        return _changing(scope, targets, lambda _: call.op(*call.args, **call.kwargs), call)
    result = call.op(*call.args, **call.kwargs)
    if scope.constants and distributed.is_a_collective(call):  # no version counts what it writes
        scope.writes.update(map(memory_of, call.tensors))
    if call.name in _MOVES and isinstance(result, Tensor) and result is not call.args[0]:
        scope.new_tensors[id(result)] = result  # such as `torch.tensor(0).to(device)`
    elif call.name in _NEW and isinstance(result, Tensor):
        scope.new_tensors[id(result)] = result
        is_filled = call.name.endswith(("zeros", "ones"))
        number: Argument = call.name.endswith("ones") if is_filled else call.args and call.args[-1]
        if result.ndim == 0 and type(number) in (bool, int, float) and "empty" not in call.name:
            note_constant(result, number)
    return result


def _targets(call: Call) -> list[Tensor]:
    """The tensors that the call changes in place."""
    given = call.args[:1] if call.is_in_place else [call.kwargs.get("out")]
    return [x for x in leaves(given) if isinstance(x, Tensor)]


def _changing(scope: ScopeState, targets: list[Tensor], rule: Rule, call: Call) -> Argument:
    for target in targets if scope.copies else ():
        if getattr(target, "is_filled", True):
            before_a_change(memory_of(target))
    result = rule(call)
    for target in targets:
        if getattr(target, "is_filled", True):
            with torch.set_grad_enabled(torch.is_grad_enabled() and data_of(target).requires_grad):
                after_a_change(memory_of(target))
            if isinstance(target, ScopedTensor):
                target.note_change()
            if type(target) is BatchTotal:
                whole_batch.after_a_change_to(target)
    return result


def _serve(scope: ScopeState, call: Call, kinds: set[type]) -> Argument:
    if TwoLevelTensor in kinds:
        return call.run_on(for_the_caller)
    is_foreign = not kinds.isdisjoint(_SCOPED) and any(
        type(x) in _SCOPED and x.scope is not scope for x in call.found
    )
    if is_foreign or SequenceFirst in kinds:
        return call.run_again(lambda x: _of_this_call(x, scope))
    if call.name == "view_as" and _is_a_function_s_own_input(call):
        return _alias_of(call.args[0])
    if LazyScores in kinds and not scores.needs_no_elements(call):
        simpler = _without_stand_ins(call)
        if simpler is None:
            return scores.with_scores(call)
        return scope.run(simpler.op, simpler.args, simpler.kwargs)
    if call.name in QUESTIONS and isinstance(call.found[0], Tensor):
        return QUESTIONS[call.name](call)
    if (simpler := _without_stand_ins(call)) is not None:
        return scope.run(simpler.op, simpler.args, simpler.kwargs)
    if call.kwargs.get("out") is not None:
        return _into_out(scope, call)
    given = call
    if scope.totals_in:
        call = call.with_leaves(whole_batch.as_a_total_if_it_holds_one)
        if _NOT_SHARED.isdisjoint(map(type, call.found)):
            return _on_shared_tensors(scope, call)
    if scope.is_reordered:
        whole_batch.require_in_order(call)
    if targets := _targets(given):
        if scope.leak and any(differs(x) and not is_regular(x) for x in targets):
            raise RuntimeError(f"this would write into each sequence after {scope.leak}")
        result = _changing(scope, targets, _by_the_rules, call)
        return given.args[0] if result is call.args[0] else result
    result = _by_the_rules(call)
    if call.name in constants.FILLS or (call.args and id(call.args[0]) in scope.constants):
        constants.note_if_constant(call, result)
    return mapped(lambda x: _after_a_leak(x, scope), result) if scope.leak else result


def _is_a_function_s_own_input(call: Call) -> bool:
    """Autograd calls `x.view_as(x)` on an input that a custom Function returns."""
    x = call.args[0]
    is_own = type(x) in (PerSequence, LazyScores) and x is call.argument(1, "other")
    return is_own and not forward_grad_is_enabled() and x.axis == FIRST


def _alias_of(x: PerSequence) -> Tensor:
    """Never a `JaggedTensor`, because autograd expects a gradient with the sizes of `x`."""
    stack = stack_of(x.value() if type(x) is LazyScores else x)
    return per_sequence(stack.view_as(stack), FIRST)


def _of_this_call(value: Argument, scope: ScopeState) -> Argument:
    """A value that a module has kept from an earlier call stands for an ordinary one."""
    if type(value) not in _SCOPED or value.scope is scope:
        return from_sequence_first(value)
    if type(value) in COUNTS:
        return value.batch_value
    if type(value) is Length or value.scope.depth:
        raise RuntimeError(ANOTHER_CALL)
    with value.scope.reopened():
        return value.after_its_call()


def _without_stand_ins(call: Call) -> Call | None:
    """A simpler call, if this one reads only a tensor's dtype or shape, or has a plain count."""
    name, args = call.name, call.args
    if name in _TAKE_A_SHAPE:
        return Call(_TAKE_A_SHAPE[name], (args[0], shape_of(call.tensors[1])), {})
    at = 0 if name.startswith("new") else 1 if name in ("to", "type_as") else None
    if at is not None and at < len(args) and isinstance(args[at], (ScopedTensor, JaggedTensor)):
        like = torch.empty(0, dtype=args[at].dtype, device=args[at].device)
        return Call(call.op, (*args[:at], like, *args[at + 1 :]), call.kwargs)
    if name not in TAKE_SIZES and any(is_count(x) and not is_a_total(x) for x in call.found):
        return call.with_leaves(lambda x: x if is_a_total(x) else batch_value(x))
    positions = list(filter(_is_one_position, call.found[1:]))
    if positions and type(call.found[0]) is not BatchTotal and _serve_as_ints(positions, call):
        return call.with_leaves(lambda x: x.unwrap() if _is_one_position(x) else x)
    return None


def _serve_as_ints(positions: list[BatchTotal], call: Call) -> bool:
    """Only in a loop. There any position may select, and the loop's own may give its value."""
    if not caller_is_in_a_loop():
        return False
    if call.name == "__setitem__":
        positions = [x for x in positions if x is call.args[2]]
    return call.name in _SELECT or all(x.traits.is_in_turn for x in positions)


def _is_one_position(x: Argument) -> bool:
    """Such as the number of an expert that has tokens."""
    is_a_position = type(x) is BatchTotal and x.traits.is_positions and not x.traits.is_arange
    return is_a_position and x.ndim == 0 and not differs(x.held)


def _into_out(scope: ScopeState, call: Call) -> Argument:
    out = call.kwargs["out"]
    results = scope.run(call.op, call.args, {k: x for k, x in call.kwargs.items() if k != "out"})
    for target, result in zip(leaves([out]), leaves([results]), strict=True):
        if not torch.can_cast(result.dtype, target.dtype) or target.ndim != result.ndim:
            raise RuntimeError(
                "out must have the shape of the result, and a dtype that can hold it"
            )
        scope.run(Tensor.copy_, (target, result), {})
    return out


def _after_a_leak(result: Argument, scope: ScopeState) -> Argument:
    mixed = f"was computed after {scope.leak}"
    if type(result) is BatchTotal:
        result.traits = dataclasses.replace(result.traits, mixed=mixed)
    elif isinstance(result, Tensor) and differs(result):
        return batch_total(result, Traits(is_pooled=True, mixed=mixed))
    return result


def _by_the_rules(call: Call) -> Argument:
    name, counts = call.name, [x for x in call.found if is_a_total(x)]
    has_totals = BatchTotal in map(type, call.found) or any(
        name not in TAKE_SIZES or count.value_for_one is None for count in counts
    )
    if distributed.is_a_collective(call) and (call.is_in_place or any(map(differs, call.found))):
        return distributed.collective(call)
    if name in loops.TAKE_APART or current().taken_apart:
        try:
            return loops.in_a_loop(call)
        except Declined:
            loops.require_no_foreign_write(call)
    if has_totals:
        rules = RULES_WITH_TOTALS.get(name, [])
    else:
        count = count_among(call.found)
        for x in call.found:
            if type(x) is Length:
                require_count(x, count)
        rules = [masks.lazily, *RULES.get(POINTWISE if call.is_pointwise else name, ())]
        if name in DECOMPOSITIONS:
            rules.append(_decomposed)
    for rule in rules:
        try:
            return rule(call)
        except Declined:
            continue
    if has_totals or counts:
        return whole_batch.with_totals(call)
    if not any(map(differs, call.found)):
        return call.run_on(batch_value)
    return without_a_rule(call)


def _decomposed(call: Call) -> Argument:
    with current():  # type: ignore[attr-defined]
        return DECOMPOSITIONS[call.name](call)
