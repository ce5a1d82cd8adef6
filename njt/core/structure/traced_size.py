"""The ragged size in a traced graph: a symbol, which must compare as the eager size does.

The compiler takes two symbols for unequal, and any symbol for at least 2. Its own questions get
those answers. The user's get the true one, a graph break, or a guess that the graph checks.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable
from functools import partialmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import SymBool, SymInt

from njt._torch import dynamo
from njt._torch.callers import is_outside_torch_and_njt
from njt._torch.symbolic import assert_on_device
from njt.core.structure.nested_int import (
    NestedInt,
    eager_parts,
    holds_for_any_length,
    is_ragged_size,
    not_a_number,
)
from njt.core.structure.sizes import depends_on_data, guard_or_false

if TYPE_CHECKING:
    from njt.core.structure.ragged import Ragged

Compare = Callable[[Any, Any], Any]

_EQUALITIES = (operator.eq, operator.ne)
_COMPARISONS = (*_EQUALITIES, operator.lt, operator.le, operator.gt, operator.ge)
_WRONG_GUESS = (
    "the graph was compiled for one outcome of a comparison with a ragged size, and at least one "
    "of these lengths gives the other. Compare x.lengths() instead, or use njt.vectorize. If all "
    "sequences agree, leave out fullgraph=True"
)
_by_symbol: weakref.WeakValueDictionary[tuple[int, Any], Ragged] = weakref.WeakValueDictionary()


def register_symbol(symbol: SymInt, ragged: Ragged) -> None:
    """Record the structure behind a symbol. It must not be a gradient's, which forward cannot use.

    An input comes before its gradient, so the first wins. But lengths that the graph makes come
    after the gradient of a result that has them.
    """
    cache = dynamo.trace_cache()
    first = cache.setdefault(symbol.node.expr, ragged)
    if first.from_outside and not ragged.from_outside and first.offsets is not ragged.offsets:
        cache[symbol.node.expr] = ragged
    _by_symbol.setdefault((id(symbol.node.shape_env), symbol.node.expr), ragged)


def ragged_of(size: SymInt) -> tuple[Ragged, Any]:
    """The structure behind a ragged size, and the factor by which the size multiplies it."""
    if parts := eager_parts(size):
        return parts
    node = size.node
    for symbol in node.expr.free_symbols if hasattr(node, "expr") else ():
        # AOTAutograd replays Dynamo's sizes, and each of its passes has structures of its own.
        ragged = (
            dynamo.trace_cache().get(symbol)
            or getattr(size, "ragged", None)
            or _by_symbol.get((id(node.shape_env), symbol))
        )
        if ragged is not None:
            factor, count = node.expr / symbol, ragged.count
            if factor.is_Integer:
                return ragged, int(factor)
            if isinstance(count, SymInt) and (factor / count.node.expr).is_Integer:
                return ragged, count * int(factor / count.node.expr)
    raise RuntimeError(f"{size} is not the size of a ragged dim of an njt batch")


class TracedSize(SymInt):
    __torch_function__ = NestedInt.__torch_function__
    __hash__ = SymInt.__hash__

    def __init__(self, symbol: SymInt, ragged: Ragged) -> None:
        self.node, self.ragged = symbol.node, ragged

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As the plain symbol, which is all that the key of a cached graph can hold."""
        return _plain, (_plain(self),)

    def __mul__(self, factor: Any) -> Any:
        product = SymInt(self.node) * factor
        return TracedSize(product, self.ragged) if is_ragged_size(product) else product

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        """Dynamo records `not size` as a node, which gives way to a check as a comparison does."""
        node, answer = dynamo.current_node(), _guess_truth(self)
        if node is not None and node.target in (operator.not_, operator.truth):
            check = ("ne", node.args[0], 0, answer, dynamo.is_tracing_user_code())
            node.target, node.args = _check_outcome, check
        elif is_outside_torch_and_njt(sys._getframe(1)):
            _assert_outcome(operator.ne, self, 0, answer, True)
        return answer

    def _compare(self, compare: Compare, other: Any) -> Any:
        node, caller = dynamo.current_node(), sys._getframe(1)
        if (branch := dynamo.size_in_a_branch(caller)) is not None:
            truth = _guess_truth(self)
            arguments = ("ne", branch, 0, truth, dynamo.is_tracing_user_code())
            branch.tracer.create_proxy("call_function", _check_outcome, arguments, {})
            return truth
        is_direct = dynamo.caller_is_user_code()  # under export, or in a function kept whole
        if not (is_direct or (node is not None and node.target in _COMPARISONS)):
            return compare(_plain(self), _plain(other))
        answer, is_sure = (_equality if compare in _EQUALITIES else _order)(compare, self, other)
        is_users = is_outside_torch_and_njt(caller) if is_direct else dynamo.is_tracing_user_code()
        # Even if it is sure that not all the lengths equal a number, some may.
        of_each = is_users and compare in _EQUALITIES and _is_a_number(other)
        needs_a_check = not is_sure or (of_each and answer == (compare is operator.ne))
        if is_direct or isinstance(answer, SymBool):
            if needs_a_check:
                _assert_outcome(compare, self, other, answer, of_each)
            return answer
        assert node is not None
        if not any(is_ragged_size(dynamo.example_value(arg)) for arg in node.all_input_nodes):
            raise NotImplementedError("compare these shapes size by size")
        if not is_sure and compare in _EQUALITIES and dynamo.may_break_graph():
            raise NotImplementedError("only the lengths can settle this comparison")
        # Later passes could not repeat the comparison, so the node only checks a guess.
        check = (node.target.__name__, *node.args, answer, of_each)  # type: ignore[union-attr]
        node.target, node.args = (
            (_check_outcome, check) if needs_a_check else (operator.truth, (answer,))
        )
        return answer

    __eq__: Any = partialmethod(_compare, operator.eq)
    __ne__: Any = partialmethod(_compare, operator.ne)
    __lt__: Any = partialmethod(_compare, operator.lt)
    __le__: Any = partialmethod(_compare, operator.le)
    __gt__: Any = partialmethod(_compare, operator.gt)
    __ge__: Any = partialmethod(_compare, operator.ge)


def _guess_truth(size: TracedSize) -> bool:
    """Guesses that no sequence is empty, unless the compiler knows that all are."""
    total = ragged_of(size)[0].total
    return not (type(total) is int and total == 0)


def _is_a_number(size: object) -> bool:
    return isinstance(size, (int, float, SymInt)) and not is_ragged_size(size)


def _plain(size: Any) -> Any:
    return SymInt(size.node) if isinstance(size, TracedSize) else size


def _equality(compare: Compare, size: TracedSize, other: Any) -> tuple[Any, bool]:
    """The outcome of == or !=, and whether it is sure."""
    ragged, factor = ragged_of(size)
    hint, other_hint = size.node.hint, other.node.hint if isinstance(other, SymInt) else other
    if isinstance(other, TracedSize):
        theirs, their_factor = ragged_of(other)
        are_inputs = eager_parts(hint) and eager_parts(other_hint) and factor == their_factor == 1
        if are_inputs or size.node.expr == other.node.expr:
            return compare(_plain(size), _plain(other)), True  # the compiler guards on this itself
        count, total = theirs.count, theirs.total * their_factor
    elif _is_a_number(other):
        count, total = ragged.count, other * ragged.count
        if guard_or_false(count == 0):
            return compare(0, 1), True
    else:
        return compare(0, 1), True
    own_total = ragged.total * factor
    if not torch.compiler.is_exporting():  # where a guard would refuse inputs
        if guard_or_false(count != ragged.count) or guard_or_false(total != own_total):
            return compare(0, 1), True
        if guard_or_false(total == own_total) and (
            guard_or_false(count == 1) or guard_or_false(total == 0)
        ):
            return compare(0, 0), True
    if isinstance(other, TracedSize):
        is_equal = not _are_seen_to_differ(own_total, total)
    elif eager_parts(hint) and other_hint is not None:
        is_equal = NestedInt(hint.node) == other_hint
    else:
        is_equal = not (depends_on_data(own_total) or _are_seen_to_differ(own_total, total))
    return compare(0, int(not is_equal)), False


def _are_seen_to_differ(*sizes: Any) -> bool:
    """Whether the sizes differ in the example that is being traced."""
    first, second = (size.node.hint if isinstance(size, SymInt) else size for size in sizes)
    return first is not None and second is not None and first != second


def _order(compare: Compare, size: TracedSize, bound: Any) -> tuple[bool, bool]:
    """The outcome of <, <=, > or >=, and whether it is sure. The guess is a length of 2 or more."""
    factor = ragged_of(size)[1]
    answer = holds_for_any_length(compare, factor, bound)
    if answer is not None:
        return answer, True
    if type(bound) is int and type(factor) is int:
        answer = holds_for_any_length(compare, factor, bound - 2 * factor)
    return not_a_number(size) if answer is None else answer, False


def _check_outcome(comparison: str, first: Any, second: Any, answer: bool, of_each: bool) -> None:
    """Stands in Dynamo's graph for a comparison whose outcome was guessed."""
    _assert_outcome(getattr(operator, comparison), first, second, answer, of_each)


def _assert_outcome(compare: Compare, first: Any, second: Any, answer: bool, of_each: bool) -> None:
    """Sizes are unequal if one pair of lengths is, unless the answer must be true `of_each`."""
    sides = [ragged_of(size) if is_ragged_size(size) else None for size in (first, second)]
    first, second = (
        size if side is None else side[0].lengths * side[1]
        for size, side in zip((first, second), sides)
    )
    if compare in _EQUALITIES and not of_each:
        holds = (first == second).all() == (answer == (compare is operator.eq))
    else:
        holds = (compare(first, second) == answer).all()
    assert_on_device(holds, f"njt: {_WRONG_GUESS}")
