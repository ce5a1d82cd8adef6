"""Numbers of the whole batch: `B * H`, `B * T`, and what `item()` gives of a batch total."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable

from torch import SymInt

from njt._torch.callers import users_line
from njt.core.scope import thread
from njt.core.structure.sizes import Size, guard_or_false
from njt.vectorize.call import Argument, Call, Op
from njt.vectorize.state import ScopeState, current
from njt.vectorize.values.length import (
    Length,
    Number,
    ScopedSize,
    are_surely_equal,
    is_a_number,
    is_literally,
    with_arithmetic,
)


class Count:
    """A number of the whole batch.

    Python sees its `batch_value`.

    Attributes:
        value_for_one: An int or a length, where `batch_value` is its sum over the sequences. So
            `expand(B, T)` differs from `expand(heads, T)`, however many heads there are.
        recipe: Otherwise, in a group, the call that gave it.
        outer: That of the `Axis` that it is the size of.
    """

    batch_value: Number
    value_for_one: Number
    scope: ScopeState
    recipe: Call | None = None
    outer: Number = 1

    def _arithmetic(self, name: str, is_reflected: bool, other: Number) -> Number:
        if not is_a_number(other):
            return NotImplemented
        op, (a, b) = getattr(operator, f"__{name}__"), (self, other)[:: -1 if is_reflected else 1]
        if not self.scope.depth:  # a cache has kept it
            return op(*((self.batch_value, other)[:: -1 if is_reflected else 1]))
        is_a_sum = self.value_for_one is not None and not isinstance(other, float)
        if is_a_sum and (result := self._stays_a_sum(name, a, b, other)) is not None:
            return result
        if type(other) is Length:
            return op(*((self.beside_a_length(), other)[:: -1 if is_reflected else 1]))
        result = op(batch_value(a), batch_value(b))
        if not (is_a_total(self) or is_a_total(other)):
            return result  # the batch size as a number, as on a dense batch
        return counted(result, None, self.scope, Call(op, (a, b), {}))

    def _stays_a_sum(self, name: str, a: Number, b: Number, other: Number) -> Number:
        op, own = getattr(operator, f"__{name}__"), self.value_for_one
        if is_count(other):
            if other.value_for_one is None or not _are_of_one_batch(self, other):
                return None
            if name in ("add", "sub"):
                each = op(a.value_for_one, b.value_for_one)
                return counted(op(a.batch_value, b.batch_value), each, self.scope)
            is_per_sequence = type(b.value_for_one) is not Length or _divides(a, b.value_for_one)
            if name in ("floordiv", "truediv", "mod") and is_per_sequence:
                return op(a.value_for_one, b.value_for_one)  # the number of sequences cancels
            return None
        other = batch_value(other)
        if type(other) is Length and not _are_of_one_batch(self, other):
            raise RuntimeError("the sizes come from batches with different numbers of sequences")
        if name == "mod" and a is self and _divides(self, other):
            return 0
        if name != "mul" and not (name == "floordiv" and a is self and _divides(self, other)):
            return None
        each = op(own, other)
        if type(other) is not Length:
            return counted(op(self.batch_value, other), each, self.scope)
        if name == "floordiv" and type(each) is Length and each.is_surely(1):
            each = 1  # such as all windows, divided by those of one image
        return counted(each.total if type(each) is Length else each * other.count, each, self.scope)

    def beside_a_length(self) -> Number:
        """The batch size may meet a length, as it does on a dense batch."""
        if is_a_total(self):
            raise RuntimeError(
                "a number that counts the whole batch cannot be combined with one sequence's length"
            )
        return self.batch_value

    def __reduce_ex__(self, protocol: object) -> tuple:
        return type(self.batch_value), (self.batch_value,)


def count_in(size: Number) -> Size | None:
    """The number of sequences that a length or a count is about, if that can be told."""
    each = size if type(size) is Length else size.value_for_one
    if type(each) is Length:
        return each.count
    return None if is_literally(each, 0) else size.batch_value // each


def _are_of_one_batch(a: Number, b: Number) -> bool:
    counts = count_in(a), count_in(b)
    return None in counts or not guard_or_false(counts[0] != counts[1])


def _divides(count: Count, divisor: Number) -> bool:
    return not are_surely_equal(divisor, 0) and are_surely_equal(count.value_for_one % divisor, 0)


class IntCount(Count, int):
    """A true int, which any code may take."""


class FloatCount(Count, float):
    pass


class WatchedCount(Count, ScopedSize):
    """A count of tokens or of a group. It is not an int, so the scope sees when it becomes one."""

    def __init__(self, number: Number) -> None:
        self.is_float = isinstance(number, float)

    def _compare(self, name: str, other: Number) -> Argument:
        if type(other) is Length or not is_a_number(other):
            return NotImplemented
        if type(self.value_for_one) is Length:
            self.scope.note_a_question(self.value_for_one, other)
        return getattr(operator, name)(self.batch_value, batch_value(other))

    def _as(self, kind: Callable[[Number], Number]) -> Number:
        self.scope.knows_the_count = True
        if type(self.value_for_one) is not int:
            note_a_leak(self.scope)
        return kind(self.batch_value)

    def _unary(self, name: str, *digits: int) -> Number:
        op: Op = getattr(builtins if name in ("abs", "round") else math, name)
        return counted(
            op(self.batch_value, *digits), None, self.scope, Call(op, (self, *digits), {})
        )

    @classmethod
    def _outside_the_scope(cls, *call: Argument) -> Argument:
        if not call:
            return super()._outside_the_scope()
        given = Call(call[0], call[2], call[3] if call[3:] and call[3] else {})
        return given.run_on(lambda x: x._as(lambda number: number) if type(x) is cls else x)

    def __getattr__(self, name: str) -> Argument:
        is_a_symbol = name == "node" and isinstance(self.batch_value, SymInt)
        return self.batch_value.node if is_a_symbol else super().__getattr__(name)

    def __hash__(self) -> int:
        return self._key(str(self.batch_value), id(self.value_for_one))

    def __repr__(self) -> str:
        return repr(self.batch_value)

    def __format__(self, spec: str) -> str:
        return format(self.batch_value, spec)


with_arithmetic(IntCount)
with_arithmetic(FloatCount)
COUNTS = (IntCount, FloatCount, WatchedCount)


def counted(
    number: Number, value_for_one: Number, scope: ScopeState, recipe: Call | None = None
) -> Number:
    is_an_int = type(number) is type(value_for_one) is int and not scope.is_group
    return as_count(IntCount if is_an_int else WatchedCount, number, value_for_one, scope, recipe)


def as_count(
    kind: type, number: Number, value_for_one: Number, scope: ScopeState, recipe: Call | None
) -> Number:
    count = kind(number)
    count.batch_value, count.value_for_one, count.scope = number, value_for_one, scope
    if scope.is_group:
        count.recipe = recipe
    return count


def batch_size(count: Size) -> Number:
    return counted(count, 1, current())


def note_a_leak(scope: ScopeState) -> None:
    scope.leak = scope.leak or f"a count of all tokens became a plain number{users_line()}"


def is_count(value: object) -> bool:
    return type(value) in COUNTS and value.scope is thread.scope  # type: ignore[attr-defined]


def is_a_total(value: Number) -> bool:
    """Whether it is a number of the whole batch that no sequence's own result may depend on."""
    if type(value) not in COUNTS or not value.scope.depth:
        return False
    return (
        value.value_for_one is None or type(value.value_for_one) is Length or value.scope.is_group
    )


def batch_value(value: Argument) -> Argument:
    return value.batch_value if type(value) in COUNTS else value


def value_for_one(size: Argument) -> Argument:
    """A size as it is for one sequence."""
    if not is_count(size):
        return batch_value(size)
    if size.value_for_one is None:
        raise RuntimeError("this size comes from the whole batch")
    return size.value_for_one
