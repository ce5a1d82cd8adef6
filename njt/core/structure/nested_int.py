"""The size of a ragged dim: a SymInt that stands for all the lengths at once, shown as `j1`."""

from __future__ import annotations

import builtins
import weakref
from functools import partialmethod
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import SymInt

from njt._torch import dynamo
from njt._torch.symbolic import NestedIntNode, constant_bool_node
from njt.core import rules
from njt.core.errors import explain

if TYPE_CHECKING:
    from njt.core.structure.ragged import Ragged

_FIRST_ID = 1 << 40  # clear of the ids of torch.nested, whose tensors may share a graph with ours
_NOT_A_NUMBER = (
    "is the size of a ragged dim, not a number: each sequence has its own length. "
    "Use x.lengths(), x.max_length(), or table[x.positions()] to look up by position"
)
EXPORT_RECIPE = (
    "torch.export cannot take or return a jagged tensor. Export a module that takes x.values() and "
    "x.offsets(), calls njt.nested_tensor_from_jagged on them, and returns dense tensors"
)
_by_symbol: weakref.WeakValueDictionary[tuple[int, Any], Ragged] = weakref.WeakValueDictionary()


def is_ragged_size(size: Any) -> bool:
    return isinstance(size, SymInt) and size.node.is_nested_int()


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
    node = size.node
    if isinstance(node, _Node):
        return node.ragged, node.coeff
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


def eager_size(ragged: Ragged) -> SymInt:
    # The compiler takes a size as the hint of a symbol only if its type is exactly SymInt.
    return (SymInt if dynamo.is_compiling() else NestedInt)(_Node(ragged, 1))


def traced_size(ragged: Ragged, symbol: SymInt) -> SymInt:
    size: Any = SymInt(symbol.node)
    size.ragged = ragged
    size.__torch_function__ = NestedInt.__torch_function__
    return size


def _not_a_number(size: object, *_: object) -> NoReturn:
    if torch.compiler.is_exporting():  # only an input has a size that is not a symbol
        raise RuntimeError(EXPORT_RECIPE)
    raise TypeError(f"{size} {_NOT_A_NUMBER}")


class _Unknown:
    """Part of an index that cannot be known. Fit only to be printed."""

    def __repr__(self) -> str:
        return "?"

    def __divmod__(self, size: Any) -> tuple[_Unknown, _Unknown]:
        return self, self


class NestedInt(SymInt):
    """Equal to another when their lengths are. Multiples of it can be given to `view`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymInt) and self.node.equals(other.node)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.node.ragged.count, self.node.ragged.total))

    def __mul__(self, factor: Any) -> Any:
        if type(factor) is not int:
            _not_a_number(self)
        return NestedInt(_Node(self.node.ragged, self.node.coeff * factor))

    __rmul__ = __mul__

    # PyTorch asks whether sizes are negative. No other comparison holds for every length.
    def __lt__(self, bound: Any) -> bool:
        return False if type(bound) is int and bound <= 0 else _not_a_number(self)

    def __ge__(self, bound: Any) -> bool:
        return not self < bound

    def __le__(self, bound: Any) -> bool:
        return False if type(bound) is int and bound < 0 else _not_a_number(self)

    def __gt__(self, bound: Any) -> bool:
        return not self <= bound

    def __rdivmod__(self, flat_index: Any) -> tuple[_Unknown, _Unknown]:
        """`torch.testing.assert_close` does this to say where two tensors differ."""
        return _Unknown(), _Unknown()

    @classmethod
    def __torch_function__(
        cls, called: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        """PyTorch looks for this inside lists of ints, which makes `torch.zeros(x.shape)` work."""
        if torch.compiler.is_dynamo_compiling():
            dynamo.break_graph()  # this size crossed a graph break
        if any(hasattr(kind, "_layout_for_rules") for kind in types):
            return NotImplemented
        entry = rules.RULES.get(called) or rules.find(called)
        try:
            if entry is None or rules.name_of(entry[1]) not in rules.SIZE_RULES:
                # Not a TypeError, which an operator would turn into NotImplemented.
                raise RuntimeError(f"an argument {_NOT_A_NUMBER}")
            return rules.run_with_keywords(called, *entry, args, kwargs or {})
        except Exception as error:
            explain(error, called, args, kwargs)
            raise


for _name in """
    bool int float index neg abs round trunc floor ceil add radd sub rsub truediv rtruediv floordiv
    rfloordiv mod rmod divmod pow rpow lshift rshift
""".split():
    setattr(NestedInt, f"__{_name}__", _not_a_number)


class _Node(NestedIntNode):
    """What a SymInt asks of its node. Dynamo needs the base class when a size crosses a break."""

    def __init__(self, ragged: Ragged, coeff: int) -> None:
        self.ragged, self.coeff = ragged, coeff

    @property
    def t_id(self) -> int:  # type: ignore[override]
        return _FIRST_ID + self.ragged.number

    def equals(self, other: object) -> bool:
        return (
            isinstance(other, _Node)
            and self.coeff == other.coeff
            and self.ragged.equals(other.ragged)
        )

    def eq(self, other: Any) -> Any:
        return constant_bool_node(self.equals(other))

    def ne(self, other: Any) -> Any:
        return constant_bool_node(not self.equals(other))

    def mul(self, other: Any) -> _Node:
        if not other.is_constant():
            _not_a_number(self)
        return _Node(self.ragged, self.coeff * other.constant_int())

    def _compare(self, name: builtins.str, other: Any) -> Any:
        # The compiler counts on a ragged size being at least 2. Eagerly that would make
        # `table[:j]` take the whole of a short table.
        if not (dynamo.is_compiling() or (other.is_constant() and other.constant_int() <= 0)):
            _not_a_number(self)
        try:
            return getattr(super(), name)(other)
        except ValueError:
            _not_a_number(self)

    ge, gt, le, lt = map(partialmethod, [_compare] * 4, ("ge", "gt", "le", "lt"))

    def _str(self) -> builtins.str:
        return f"{'' if self.coeff == 1 else f'{self.coeff}*'}j{self.ragged.number}"


for _name in """
    int_ guard_int sym_float add sub neg mod int_truediv int_floordiv pow_by_natural sym_max sym_min
""".split():
    setattr(_Node, _name, _not_a_number)
