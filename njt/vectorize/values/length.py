"""The length as Python code sees it: a number with a value for each sequence."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import TypeAlias

import torch
from torch import SymInt, Tensor

from njt._torch.callers import is_checking_a_broadcast, users_instruction, users_line, users_place
from njt._torch.dispatch import without_any_torch_function
from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import assert_on_device, is_traced
from njt.core.bases import ScopedBase
from njt.core.scope import thread
from njt.core.structure.nested_int import eager_parts
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, read_size
from njt.core.structure.validation import readable
from njt.kernels.common.dtypes import widest_float
from njt.kernels.common.streams import upload
from njt.vectorize.call import Argument
from njt.vectorize.state import ANOTHER_CALL, ScopeState, current

# An int, a float, a graph's symbol, a length or a count. They all have Python's operators.
Number: TypeAlias = Argument

SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()


class Disagreement(RuntimeError):
    """Python needs one value, and the sequences have several: `values`, on the CPU."""

    values: Tensor


def agreed(values: Tensor, what: str) -> Number:
    """The value that all sequences have."""
    if is_traced(values):
        raise RuntimeError(f"{what} depends on the lengths, which a compiled graph does not know")
    listed = values.tolist()
    if not listed:
        raise RuntimeError(f"{what} has no value in a batch of no sequences")
    for at, value in enumerate(listed):
        if value != listed[0] and at:
            error = Disagreement(
                f"{what} is {listed[0]} for sequence 0 but {value} for sequence {at}"
                f"{users_line()}. To run such sequences apart, pass split=True to njt.vectorize"
            )
            error.values = values.cpu()
            raise error
    return listed[0]


def is_a_number(value: object) -> bool:
    return not isinstance(value, Tensor) and isinstance(value, (int, float, SymInt))


def is_literally(size: Number, number: int) -> bool:
    """`size == number` for a plain int. False for a length or a graph's symbol."""
    return type(size) is int and size == number


def are_surely_equal(a: Number, b: Number) -> bool:
    """Whether the sizes are equal for all sequences. False where a graph cannot tell."""
    if type(a) is Length or type(b) is Length:
        return a.is_surely(b) if type(a) is Length else b.is_surely(a)
    return guard_or_false(a == b)


def with_arithmetic(kind: type) -> None:
    """Gives a class Python's operators, through its `_arithmetic(name, is_reflected, other)`."""
    for name in _ARITHMETIC:
        setattr(kind, f"__{name}__", partialmethod(kind._arithmetic, name, False))  # type: ignore[attr-defined]
        setattr(kind, f"__r{name}__", partialmethod(kind._arithmetic, name, True))  # type: ignore[attr-defined]


class ScopedSize(ScopedBase, SymInt):
    """A size that no plain number can stand for. A `torch.Size` keeps it, as it is a `SymInt`."""

    scope: ScopeState
    is_float: bool

    def __init_subclass__(cls) -> None:
        with_arithmetic(cls)
        for name in SIGNS:
            setattr(cls, f"__{name}__", partialmethod(cls._compare, name))  # type: ignore[attr-defined]
        cls.__bool__ = partialmethod(cls._compare, "ne", 0)  # type: ignore[attr-defined, assignment, method-assign]
        cls.__neg__ = partialmethod(cls._arithmetic, "mul", False, -1)  # type: ignore[attr-defined, assignment, method-assign]
        for kind, name in (operator.index, "index"), (int, "int"), (float, "float"):
            setattr(cls, f"__{name}__", partialmethod(cls._as, kind))  # type: ignore[attr-defined]
        for name in "ceil", "floor", "trunc", "round", "abs":
            setattr(cls, f"__{name}__", partialmethod(cls._unary, name))  # type: ignore[attr-defined]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(T, int)` takes the branch that it takes for a dense batch."""
        return float if self.is_float else int

    def __getattr__(self, name: str) -> Argument:
        """Outside the scope PyTorch would take any `SymInt` for 7777777, unless it has this hook.

        Inside it must have none, or PyTorch reads `ones(T, T)` as `ones(size=T)`.
        """
        if name == "__torch_function__" and thread.active is None:
            return self._outside_the_scope
        if name == "node":
            self._outside_the_scope()
        raise AttributeError(f"'int' object has no attribute {name!r}")

    @classmethod
    def _outside_the_scope(cls, *call: Argument) -> Argument:
        raise RuntimeError(
            "a length has its own value for each sequence, so it works only in the thread and the "
            "call of njt.vectorize that it comes from, and not inside njt.map"
        )

    def _key(self, *identity: object) -> int:
        """A hash that no plain int has, and no size of another call."""
        self.scope.note_a_question(self, None)
        key = hash((self.scope.serial, *identity))
        if self.scope.depth:
            self.scope.keys.setdefault(key, []).append(weakref.ref(self))
            self.scope.just_hashed.append((users_place(), self))
            use = users_instruction()
            if use in ("CONTAINS_OP", "STORE_SUBSCR"):
                is_stored = self.scope.looked_for.get(key, False)
                self.scope.looked_for[key] = is_stored or use == "STORE_SUBSCR"
        return key

    def __divmod__(self, other: Number) -> tuple[Number, Number]:
        return self // other, self % other

    def __pos__(self) -> ScopedSize:
        return self

    def __deepcopy__(self, memo: dict) -> ScopedSize:
        return self


class Length(ScopedSize):
    """It is `scale * lengths + shift` for a structure `base` where it can be.

    Equal sizes are then known to be equal, and cost no tensor op.
    """

    def __init__(
        self,
        values: Tensor | None,
        scope: ScopeState | None = None,
        base: Ragged | None = None,
        scale: int = 1,
        shift: int = 0,
    ) -> None:
        self._values, self.base, self.scale, self.shift = values, base, scale, shift
        self.scope = scope or current()
        self.is_float = values is not None and values.dtype is torch.float64
        self._structure = base if (scale, shift) == (1, 0) else None

    @property
    def count(self) -> Size:
        return self.values.shape[0] if self.base is None else self.base.count

    @property
    def values(self) -> Tensor:
        """int64 or float64, and on the host unless a graph holds them."""
        if self._values is None:
            assert self.base is not None
            with without_any_torch_function():
                self._values = self._transformed(self.base.host_lengths)
        return self._values

    def _transformed(self, lengths: Number) -> Number:
        lengths = lengths if self.scale == 1 else lengths * self.scale
        return lengths + self.shift if self.shift else lengths

    def on(self, device: torch.device) -> Tensor:
        if self.base is not None:
            return self._transformed(self.base.to(device).lengths)
        return upload(
            self.values.to(widest_float(device)) if self.is_float else self.values, device
        )

    def structure(self, device: torch.device | None = None) -> Ragged:
        """These values as lengths."""
        if self._structure is None:
            if self.is_float:
                raise TypeError("a size must be a whole number")
            if self.base is not None and self.scale >= 0 and self.shift >= 0:
                self._structure = self.base.affine(self.scale, self.shift)
            else:
                total = None if self.base is None else self.total
                self._structure = Ragged.from_lengths(self.values, total)
                self._structure.require(lambda lengths: lengths >= 0, "a size cannot be negative")
        return self._structure if device is None else self._structure.to(device)

    @property
    def total(self) -> Size:
        if self.base is not None:
            return self.base.total * self.scale + self.base.count * self.shift
        with without_any_torch_function():
            return read_size(self.values.sum())

    def host_range(self) -> tuple[int, int] | None:
        """The least and the greatest value, if the host knows them without a tensor op."""
        if self.base is None or not self.base.is_on_host or not self.base.count:
            return None
        low, high = sorted(map(self._transformed, (self.base.min_length, self.base.max_length)))
        return low, high

    def is_surely(self, other: Number) -> bool:
        """Whether all values equal those of `other`. False if a graph cannot tell."""
        has_one_base = type(other) is Length and self.has_base_of(other)
        if has_one_base and (self.scale, self.shift) == (other.scale, other.shift):
            return True
        if type(other) is int and (ends := self.host_range()) is not None:
            return ends == (other, other)
        theirs = other.values if type(other) is Length else other
        if is_traced(self.values) or (type(other) is Length and other.count != self.count):
            return False
        with without_any_torch_function():
            return bool((self.values == theirs).all())

    def has_base_of(self, other: Length) -> bool:
        if self.base is None or other.base is None:
            return False
        if self.base.traced:
            return self.base.size.node.expr == other.base.size.node.expr
        return self.base.number == other.base.number

    def _arithmetic(self, name: str, is_reflected: bool, other: Number) -> Number:
        if name == "mul" and type(other) in (list, tuple) and (ends := self.host_range()):
            return other * int(self) if ends[0] == ends[1] else _Repeated(other, self, ends[0])
        if not is_a_number(other):
            return NotImplemented
        if type(other) is not Length and hasattr(other, "batch_value"):
            return other._arithmetic(name, not is_reflected, self)
        if (result := self._stays_affine(name, is_reflected, other)) is not None:
            return result
        op = getattr(operator, f"__{name}__")
        with without_any_torch_function():
            left, right = self._beside(other)[:: -1 if is_reflected else 1]
            if not is_traced(self.values):
                if name in ("truediv", "floordiv", "mod") and not torch.as_tensor(right).all():
                    raise ZeroDivisionError("division by zero, for one of the sequences")
                name = "truediv" if name == "pow" and (torch.as_tensor(right) < 0).any() else name
            if name == "truediv" or isinstance(other, float) or self.is_float:
                left, right = (x.double() if isinstance(x, Tensor) else x for x in (left, right))
            result = op(left, right)
            if not (result.is_floating_point() or is_traced(result)):
                _require_no_overflow(name, left, right)
            return Length(result, self.scope)

    def _beside(self, other: Number) -> tuple[Tensor, Number]:
        if type(other) is not Length:
            return self.values, other
        if other.scope is not self.scope:
            raise RuntimeError(ANOTHER_CALL)
        if other.count != self.count:
            raise RuntimeError(f"the lengths are of {self.count} and of {other.count} sequences")
        return self.values, other.values.to(self.values.device)

    def _stays_affine(self, name: str, is_reflected: bool, other: Number) -> Number:
        if self.base is None:
            return None
        if type(other) is Length and self.has_base_of(other):
            theirs = other.scale, other.shift
        elif type(other) is int:
            theirs = 0, other
        else:
            return None
        (a, b), (c, d) = [(self.scale, self.shift), theirs][:: -1 if is_reflected else 1]
        if name in ("add", "sub"):
            sign = 1 if name == "add" else -1
            scale, shift = a + sign * c, b + sign * d
        elif name == "mul" and not (a and c):
            scale, shift = a * d + b * c, b * d
        elif name in ("floordiv", "mod") and not c and d and a % d == 0:
            scale, shift = (a // d, b // d) if name == "floordiv" else (0, b % d)
        elif name in ("floordiv", "mod") and c and a % c == 0 and b == a // c * d:
            scale, shift = 0, a // c if name == "floordiv" else 0
        else:
            return None
        return length_of(self.base, scale, shift, self.scope) if scale else shift

    def _compare(self, name: str, other: Number) -> Argument:
        if not is_a_number(other):
            return NotImplemented
        if name in ("eq", "ne") and getattr(other, "scope", self.scope) is not self.scope:
            return name == "ne"  # a cache from another call does not serve this one
        if hasattr(other, "batch_value"):
            other = other.beside_a_length()
        self.scope.note_a_question(self, other)
        op, difference = getattr(operator, name), self._stays_affine("sub", False, other)
        if type(difference) is int:
            return op(difference, 0)
        ends = None if difference is None else difference.host_range()
        if ends is not None and (ends[0] > 0 or ends[1] < 0 or ends[0] == ends[1]):
            return op(ends[0], 0)
        with without_any_torch_function():
            outcomes, what = op(*self._beside(other)), f"`{self} {SIGNS[name]} {other}`"
            if is_literally(other, 1) and is_checking_a_broadcast():
                return name == "ne"  # a length that fits without broadcasting fits with it too
            if not is_traced(outcomes):
                return agreed(outcomes, what)
            guess = self._outcome_when_traced(op, other, what)
            holds = (outcomes == guess).all()
            assert_on_device(holds, f"njt: the graph was compiled for {what} being {guess}")
            return guess

    def _outcome_when_traced(self, op: Callable, other: Number, what: str) -> bool:
        """The outcome for the batch that is traced. Without one, every length counts as 2."""
        with outside_transforms():
            sides = [x._example() if type(x) is Length else x for x in (self, other)]
            if all(side is not None and not isinstance(side, SymInt) for side in sides):
                return agreed(op(*sides), what)
        return bool(op(2, 2 if type(other) is Length else other))

    def _example(self) -> Tensor | None:
        parts = None if self.base is None else eager_parts(self.base.size.node.hint)
        return None if parts is None else self._transformed(parts[0].host_lengths)

    def _as(self, kind: Callable[[Number], Number]) -> Number:
        self.scope.note_a_question(self, None)
        with without_any_torch_function():
            return kind(agreed(self.values, f"`{self}`, used as one Python number,"))

    def _unary(self, name: str, digits: int | None = None) -> Length:
        if digits is not None:
            raise NotImplementedError("a length cannot be rounded to some digits")
        if name != "abs" and not self.is_float:
            return self
        with without_any_torch_function():
            values = getattr(self.values, name)()
            return Length(values if name == "abs" else values.long(), self.scope)

    def __hash__(self) -> int:
        if self.base is not None and not self.base.traced:
            return self._key(self.base.number, self.scale, self.shift)
        with without_any_torch_function():
            return (
                self._key(id(self)) if is_traced(self.values) else self._key(*self.values.tolist())
            )

    def __repr__(self) -> str:
        if self.base is None:
            return "f(T)"
        scaled = "T" if self.scale == 1 else f"{self.scale}*T"
        return f"{scaled}{self.shift:+}" if self.shift else scaled

    def __format__(self, spec: str) -> str:
        return repr(self)


class _Repeated:
    """`[1] * T`. It can be iterated as far as all sequences agree. Any other use needs one `T`."""

    def __init__(self, items: list | tuple, length: Length, least: int) -> None:
        self._items, self._length, self._least = items * 1, length, least

    def __iter__(self) -> Iterator[Argument]:
        yield from self._items * self._least
        self._disagree()

    def _disagree(self, *args: Argument) -> Argument:
        return int(self._length)  # which raises, and says how the sequences could be grouped

    __len__ = __getitem__ = __setitem__ = __add__ = __radd__ = __mul__ = __rmul__ = _disagree
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __str__ = __getattr__ = _disagree
    __class__ = property(_disagree)


def length_of(
    ragged: Ragged, scale: int = 1, shift: int = 0, scope: ScopeState | None = None
) -> Length:
    """`scale * lengths + shift`. One object for each, so that its structure is made once."""
    scope, key = scope or current(), (id(ragged), scale, shift)
    length = scope.lengths.get(key)
    if length is None:
        length = Length(None, scope, ragged, scale, shift)
        if scope.depth:
            scope.lengths[key] = length
    return length


def read_numbers(values: Tensor) -> Length:
    """A number for each sequence, from a tensor's data. Dense code waits for its one number too."""
    values = readable(values)
    return Length(values.double() if values.is_floating_point() else values.long())


def _require_no_overflow(name: str, left: Number, right: Number) -> None:
    """Raises if a value leaves 64 bits. Python's ints would not overflow, but these would."""
    if name in ("mul", "pow", "lshift"):
        left, right = (torch.as_tensor(x, dtype=torch.float64) for x in (left, right))
        size = left * right if name == "mul" else left**right if name == "pow" else left * 2**right
        if (size.abs() >= 2**63).any():
            raise RuntimeError("arithmetic on the length must stay within 64 bits")
