"""The sizes that `shape` gives inside a scope: the length, and counts over the whole batch."""

from __future__ import annotations

import linecache
import operator
import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
from torch import SymInt, Tensor

from njt._torch.autograd import in_backward
from njt._torch.dispatch import without_any_torch_function
from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import assert_on_device, is_traced
from njt.core.scope import thread
from njt.core.structure.nested_int import eager_parts
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, read_size
from njt.kernels.common.streams import upload

Operator = Callable[[Any, Any], Any]

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()


class Disagreement(RuntimeError):
    """Python needs one value, and the sequences have several: `values`, on the CPU."""

    values: Tensor


def agreed(values: Tensor, what: str) -> Any:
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
                f"{_user_s_line()}. To run such sequences apart, pass split=True to njt.vectorize"
            )
            error.values = values.cpu()
            raise error
    return listed[0]


def _user_s_line() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("njt", "functools"):
        frame = frame.f_back
    name, number = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(name, number).strip()
    return f", at {name}:{number}" + (f", in `{line}`" if line else "")


def require_own(value: Any) -> None:
    """Backward runs a custom Function's code after the call has returned."""
    if value.scope is not thread.scope and not in_backward():
        raise RuntimeError(
            "this value was made from the lengths of another call of njt.vectorize. A model must "
            "not keep it: fill its cache beforehand, by a call on one long dense sequence"
        )


def _is_a_number(value: Any) -> bool:
    return not isinstance(value, Tensor) and isinstance(value, (int, float, SymInt))


class Length(SymInt):
    """A Python number that has a value for each sequence.

    It is `scale * lengths + shift` for a structure `base` where it can be, since equal sizes are
    then known to be equal and cost no tensor op. It must have no `__torch_function__`: with one,
    PyTorch's parser reads `ones(T, T)` as `ones(size=T)`.
    """

    def __init__(
        self, values: Tensor | None, base: Ragged | None = None, scale: int = 1, shift: int = 0
    ) -> None:
        self._values, self.base, self.scale, self.shift = values, base, scale, shift
        self.scope = thread.scope
        self._structure = base if (scale, shift) == (1, 0) else None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(T, int)` takes the branch that it takes for a dense batch."""
        return float if self.is_float else int

    @property
    def is_float(self) -> bool:
        return self.base is None and self.values.dtype is torch.float64

    @property
    def count(self) -> Size:
        return self.values.shape[0] if self.base is None else self.base.count

    @property
    def values(self) -> Tensor:
        """int64 or float64, and on the host unless they came from a tensor's data."""
        if self._values is None:
            assert self.base is not None
            with without_any_torch_function():
                self._values = self._transformed(self.base.host_lengths)
        return self._values

    def _transformed(self, lengths: Any) -> Any:
        lengths = lengths if self.scale == 1 else lengths * self.scale
        return lengths + self.shift if self.shift else lengths

    def on(self, device: torch.device) -> Tensor:
        if self.base is not None:
            return self._transformed(self.base.to(device).lengths)
        return upload(self.values, device)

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
        return read_size(self.values.sum())

    def is_surely(self, other: Any) -> bool:
        """Whether all values equal those of `other`. False if a graph cannot tell."""
        has_one_base = type(other) is Length and self.has_base_of(other)
        if has_one_base and (self.scale, self.shift) == (other.scale, other.shift):
            return True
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

    def _arithmetic(self, name: str, is_reflected: bool, other: Any) -> Any:
        if type(other) in COUNTS:
            return other._arithmetic(name, not is_reflected, self)
        if not _is_a_number(other):
            return NotImplemented
        require_own(self)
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
            if name in ("mul", "pow", "lshift") and not (
                result.is_floating_point() or is_traced(result)
            ):
                _require_no_overflow(name, left, right)
            return Length(result)

    def _beside(self, other: Any) -> tuple[Tensor, Any]:
        if type(other) is not Length:
            return self.values, other
        require_own(other)
        if other.count != self.count:
            raise RuntimeError(f"the lengths are of {self.count} and of {other.count} sequences")
        return self.values, other.values.to(self.values.device)

    def _stays_affine(self, name: str, is_reflected: bool, other: Any) -> Any:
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
        return self.scope.length_of(self.base, scale, shift) if scale else shift

    def _compare(self, name: str, other: Any) -> Any:
        if not _is_a_number(other):
            return NotImplemented
        op, difference = getattr(operator, name), None
        other = (
            other.alone if type(other) in COUNTS and type(other.alone) is Length else whole(other)
        )
        require_own(self)
        if self.base is not None and type(other) in (int, Length):
            difference = self._stays_affine("sub", False, other)
        if type(difference) is int:
            return op(difference, 0)
        if difference is not None and difference.base.is_on_host and difference.base.count:
            ends = difference.base.min_length, difference.base.max_length
            low, high = sorted(map(difference._transformed, ends))
            if low > 0 or high < 0 or low == high:
                return op(low, 0)
        with without_any_torch_function():
            outcomes, what = op(*self._beside(other)), f"`{self} {_SIGNS[name]} {other}`"
            if not is_traced(outcomes):
                return agreed(outcomes, what)
            guess = _guess(op, self, other, what)
            holds = (outcomes == guess).all()
            assert_on_device(holds, f"njt: the graph was compiled for {what} being {guess}")
            return guess

    def example(self) -> Tensor | None:
        """The values in the batch that a graph is traced on, if they derive from an input's."""
        parts = None if self.base is None else eager_parts(self.base.size.node.hint)
        return None if parts is None else self._transformed(parts[0].host_lengths)

    def _as(self, kind: Callable[[Any], Any]) -> Any:
        require_own(self)
        with without_any_torch_function():
            return kind(agreed(self.values, f"`{self}`, used as one Python number,"))

    def _rounded(self, rounding: Callable[[Tensor], Tensor], digits: int | None = None) -> Length:
        require_own(self)
        if digits is not None:
            raise NotImplementedError("a length cannot be rounded to some digits")
        with without_any_torch_function():
            return Length(rounding(self.values).long()) if self.is_float else self

    def __abs__(self) -> Length:
        require_own(self)
        with without_any_torch_function():
            return Length(self.values.abs())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __pos__(self) -> Length:
        return self

    def __deepcopy__(self, memo: dict) -> Length:
        return self

    def __repr__(self) -> str:
        if self.base is None:
            return "f(T)"
        scaled = "T" if self.scale == 1 else f"{self.scale}*T"
        return f"{scaled}{self.shift:+}" if self.shift else scaled

    def __format__(self, spec: str) -> str:
        return repr(self)

    @property
    def node(self) -> Any:
        """C++ reads this from a size that reaches it, which it does only outside the scope."""
        require_own(self)
        return self.structure().size.node

    __index__: Any = partialmethod(_as, operator.index)
    __int__: Any = partialmethod(_as, int)
    __float__: Any = partialmethod(_as, float)
    __ceil__: Any = partialmethod(_rounded, torch.ceil)
    __floor__: Any = partialmethod(_rounded, torch.floor)
    __trunc__: Any = partialmethod(_rounded, torch.trunc)
    __round__: Any = partialmethod(_rounded, torch.round)
    __bool__: Any = partialmethod(_compare, "ne", 0)
    __neg__: Any = partialmethod(_arithmetic, "mul", False, -1)
    __hash__: Any = None  # no cache may take it as a key


def _require_no_overflow(name: str, left: Any, right: Any) -> None:
    """Python's ints have no limit, and these have."""
    left, right = (torch.as_tensor(x, dtype=torch.float64) for x in (left, right))
    size = left * right if name == "mul" else left**right if name == "pow" else left * 2**right
    if (size.abs() >= 2**63).any():
        raise RuntimeError("arithmetic on the length must stay within 64 bits")


def _guess(op: Operator, length: Length, other: Any, what: str) -> bool:
    """By the batch that is traced. Without one, all lengths are taken for 2."""
    with outside_transforms():
        sides = [x.example() if type(x) is Length else x for x in (length, other)]
        if all(side is not None and not isinstance(side, SymInt) for side in sides):
            return agreed(op(*sides), what)
    return bool(op(2, 2 if type(other) is Length else other))


class _Count:
    """A number that grows with the batch, such as `B * H` or `B * T`. Python sees the whole.

    `alone` is its value for one sequence: an int or a Length. It is None where arithmetic has
    lost that, and the number is only known to mix the sequences' lengths.
    """

    alone: Any
    whole: Any
    scope: Any

    def _arithmetic(self, name: str, is_reflected: bool, other: Any) -> Any:
        if not _is_a_number(other):
            return NotImplemented
        op, (a, b) = getattr(operator, f"__{name}__"), (self, other)[:: -1 if is_reflected else 1]
        if self.scope is not thread.scope:  # a cache has kept it
            return op(whole(a), whole(b))
        theirs = other.alone if is_count(other) else other
        if self.alone is not None and theirs is not None and not isinstance(other, float):
            if is_count(other):
                if name in ("floordiv", "truediv", "mod"):  # the number of sequences cancels
                    return op(a.alone, b.alone)
                if name in ("add", "sub"):
                    return counted(op(a.whole, b.whole), op(a.alone, b.alone))
            elif name == "mul" and type(other) is not Length:
                return counted(self.whole * other, self.alone * other)
            elif name == "mul" and type(product := self.alone * other) is Length:
                return counted(product.total, product)
            elif name in ("floordiv", "mod") and not is_reflected:
                left_over = self.alone % other
                if left_over.is_surely(0) if type(left_over) is Length else left_over == 0:
                    return 0 if name == "mod" else _quotient(self.alone // other, self, other)
        if type(other) is Length and mixes_lengths(self):
            raise RuntimeError(
                "a count of all tokens cannot be combined with one sequence's length"
            )
        result = op(whole(a), whole(b))
        return counted(result, None) if mixes_lengths(self) or mixes_lengths(other) else result


def _quotient(alone: Any, dividend: Any, divisor: Any) -> Any:
    if type(divisor) is not Length:
        return counted(dividend.whole // divisor, alone)
    return counted(alone.total if type(alone) is Length else alone * divisor.count, alone)


class Count(_Count, int):
    """An int, which `torch.Size` keeps. So `expand(B, T)` differs from `expand(heads, T)`."""

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return int, (self.whole,)


class FloatCount(_Count, float):
    def __reduce_ex__(self, protocol: Any) -> tuple:
        return float, (self.whole,)


class SymCount(_Count, SymInt):
    __hash__ = SymInt.__hash__


COUNTS = (Count, FloatCount, SymCount)
for _name in _ARITHMETIC:
    for _class in Length, _Count:
        setattr(_class, f"__{_name}__", partialmethod(_class._arithmetic, _name, False))
        setattr(_class, f"__r{_name}__", partialmethod(_class._arithmetic, _name, True))
for _name in _SIGNS:
    setattr(Length, f"__{_name}__", partialmethod(Length._compare, _name))


def counted(number: Any, alone: Any) -> Any:
    if type(number) is int:
        count: Any = Count(number)
    elif type(number) is float:
        count = FloatCount(number)
    elif isinstance(number, SymInt):
        count = SymCount(number.node)
    else:
        return number
    count.whole, count.alone, count.scope = number, alone, thread.scope
    return count


def is_count(value: Any) -> bool:
    return type(value) in COUNTS and value.scope is thread.scope


def mixes_lengths(value: Any) -> bool:
    return is_count(value) and (value.alone is None or type(value.alone) is Length)


def whole(value: Any) -> Any:
    return value.whole if type(value) in COUNTS else value


def alone(size: Any) -> Any:
    """A size as it is for one sequence."""
    if not is_count(size):
        return whole(size)
    if size.alone is None:
        raise RuntimeError("this size mixes the lengths of all sequences")
    return size.alone


def is_literally(size: Any, number: int) -> bool:
    """`size == number` for an int. A length is never compared, and nor is a graph's symbol."""
    return type(size) is int and size == number
