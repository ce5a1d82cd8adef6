"""The ragged size in a traced graph: a symbol, which must compare as the eager size does.

The compiler takes two symbols for unequal, and any symbol for at least 2. Its own questions get
those answers. The user's get the true one, a graph break, or a guess that the graph checks.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from functools import partialmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import SymBool, SymInt

from njt._torch import dynamo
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
    "the graph holds one outcome of a comparison with a ragged size, and these lengths give the "
    "other. Compare x.lengths() instead, or leave out fullgraph=True"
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

    def _compare(self, compare: Compare, other: Any) -> Any:
        node = dynamo.current_node()
        is_direct = dynamo.caller_is_user_code()  # under export, or in a function kept whole
        if not (is_direct or (node is not None and node.target in _COMPARISONS)):
            return compare(_plain(self), _plain(other))
        answer, is_sure = (_equality if compare in _EQUALITIES else _order)(compare, self, other)
        if is_direct or isinstance(answer, SymBool):
            if not is_sure:
                _assert_outcome(compare, self, other, answer)
            return answer
        assert node is not None
        if not any(is_ragged_size(dynamo.example_value(arg)) for arg in node.all_input_nodes):
            raise NotImplementedError("compare these shapes size by size")
        if not is_sure and compare in _EQUALITIES and dynamo.may_break_graph():
            raise NotImplementedError("only the lengths can settle this comparison")
        # Later passes could not repeat the comparison, so the node only checks a guess.
        check = (node.target.__name__, *node.args, answer)  # type: ignore[union-attr]
        node.target, node.args = (operator.truth, (answer,)) if is_sure else (_check_outcome, check)
        return answer

    __eq__: Any = partialmethod(_compare, operator.eq)
    __ne__: Any = partialmethod(_compare, operator.ne)
    __lt__: Any = partialmethod(_compare, operator.lt)
    __le__: Any = partialmethod(_compare, operator.le)
    __gt__: Any = partialmethod(_compare, operator.gt)
    __ge__: Any = partialmethod(_compare, operator.ge)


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
    elif isinstance(other, (int, float, SymInt)) and not is_ragged_size(other):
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
    """Whether they do in the example that is being traced."""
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


def _check_outcome(comparison: str, first: Any, second: Any, answer: bool) -> None:
    """Stands in Dynamo's graph for a comparison whose outcome was guessed."""
    _assert_outcome(getattr(operator, comparison), first, second, answer)


def _assert_outcome(compare: Compare, first: Any, second: Any, answer: bool) -> None:
    sides = [ragged_of(size) if is_ragged_size(size) else None for size in (first, second)]
    first, second = (
        size if side is None else side[0].lengths * side[1]
        for size, side in zip((first, second), sides)
    )
    if compare in _EQUALITIES:
        holds = (first == second).all() == (answer == (compare is operator.eq))
    else:
        holds = (compare(first, second) == answer).all()
    assert_on_device(holds, f"njt: {_WRONG_GUESS}")
