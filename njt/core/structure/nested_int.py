"""The size of a ragged dim: a SymInt that stands for all the lengths at once, shown as `j1`.

This is its eager form. The compiler's is in njt.core.structure.traced_size.
"""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable
from functools import partialmethod
from numbers import Real
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import SymInt, Tensor

from njt._torch import dynamo
from njt._torch.bytecode import numbers_being_searched
from njt._torch.callers import is_outside_torch_and_njt
from njt._torch.distributed import dtensor_is_calling
from njt._torch.symbolic import constant_bool_node, constant_int_node
from njt.core import rules
from njt.core.bases import JaggedBase
from njt.core.errors import explain

if TYPE_CHECKING:
    from njt.core.structure.ragged import Ragged

_FIRST_ID = 1 << 40  # clear of the ids of torch.nested, whose tensors may share a graph with ours
_NOT_A_NUMBER = (
    "is the size of a ragged dim, not a number: each sequence has its own length. "
    "Run code that needs one through njt.vectorize(model). Or use x.lengths(), x.max_length(), or "
    "table[x.positions()] to look up by position"
)
ONLY_FEATURES = (
    "A DTensor cannot shard the batch dim or a ragged dim of a jagged tensor, as SequenceParallel "
    "does, nor take a ragged size as its shape. Use ColwiseParallel and RowwiseParallel with their "
    "default layouts or Replicate(), and njt.hf.unpad for the tp_plan of transformers"
)
EXPORT_RECIPE = (
    "torch.export cannot take or return a jagged tensor. Export a module that takes the two "
    "tensors of x.packed(), calls njt.nested_tensor_from_jagged on them, and returns dense tensors"
)
_STATIC_SHAPE = (
    "Dynamo wants a static shape for this jagged tensor, as for any parameter or buffer. Leave out "
    "fullgraph=True, or turn off force_parameter_static_shapes and "
    "force_nn_module_property_static_shapes in torch._dynamo.config"
)


def is_ragged_size(size: Any) -> bool:
    return isinstance(size, SymInt) and size.node.is_nested_int()


def eager_size(ragged: Ragged) -> SymInt:
    # The compiler takes a size as the hint of a symbol only if its type is exactly SymInt.
    return (SymInt if dynamo.is_compiling() else NestedInt)(_Node(ragged, 1))


def eager_parts(size: Any) -> tuple[Ragged, int] | None:
    """The structure behind an eager ragged size, and the factor by which the size multiplies it."""
    node = getattr(size, "node", None)
    return (node.ragged, node.coeff) if isinstance(node, _Node) else None


def not_a_number(size: object, *_: object) -> NoReturn:
    if dynamo.is_making_a_size_static():
        dynamo.refuse_input(_STATIC_SHAPE if dynamo.is_building_a_graph() else EXPORT_RECIPE)
    if dtensor_is_calling():
        raise NotImplementedError(ONLY_FEATURES)
    raise TypeError(f"{size} {_NOT_A_NUMBER}")


def holds_for_any_length(
    compare: Callable[[Any, Any], Any], factor: Any, bound: Any
) -> bool | None:
    """`compare(factor * length, bound)`, for <, <=, > or >=. None if the length matters."""
    if type(bound) is not int or type(factor) is not int:
        return None
    at_zero, far_out = compare(0, bound), compare(factor * (abs(bound) + 1), bound)
    return at_zero if at_zero == far_out else None


class _Unknown:
    """Part of an index that cannot be known. Fit only to be printed."""

    def __repr__(self) -> str:
        return "?"

    def __divmod__(self, size: Any) -> tuple[_Unknown, _Unknown]:
        return self, self


class TokenCount(int):
    """How many rows flattened tokens have. Divided by their ragged size, it is the batch size."""

    structure: Callable[[], Ragged]

    def __new__(cls, rows: int, structure: Callable[[], Ragged]) -> TokenCount:
        count = super().__new__(cls, rows)
        count.structure = structure
        return count

    def __floordiv__(self, size: int) -> int:
        return self.structure().count if self._is_the_sum_of(size) else int(self) // size

    def __mod__(self, size: int) -> int:
        return 0 if self._is_the_sum_of(size) else int(self) % size

    def _is_the_sum_of(self, size: object) -> bool:
        return isinstance(size, NestedInt) and size == self.structure().size

    def __reduce__(self) -> tuple:
        return int, (int(self),)


class NestedInt(SymInt):
    """Equal to an int or another ragged size if every length is. Multiples of it work in shapes.

    If only some lengths equal an int, the user's comparison raises. PyTorch's own are checks of
    shapes, in which the batch as a whole does not have that size.
    """

    def _equals(self, other: object, caller: FrameType) -> bool:
        if isinstance(other, SymInt):
            return self.node.equals(other.node)
        if isinstance(other, Tensor):
            other = not_a_number(self) if other.ndim else other.item()
        if not isinstance(other, Real):
            return False
        if self.node.is_always(float(other)):
            return True
        if is_outside_torch_and_njt(caller):
            self.node.require_never(float(other))
        return False

    def __eq__(self, other: object) -> bool:
        return self._equals(other, sys._getframe(1))

    def __ne__(self, other: object) -> bool:
        return not self._equals(other, sys._getframe(1))

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        if not is_outside_torch_and_njt(caller):
            not_a_number(self)
        return not self._equals(0, caller)

    def __hash__(self) -> int:
        """The hash of an equal int.

        If there is none, no int has this hash, so no lookup compares them.
        """
        ragged = self.node.ragged
        count, total = ragged.count, ragged.total * self.node.coeff
        is_whole = count and total % count == 0
        if is_whole and (not ragged.can_be_read or self.node.is_always(total // count)):
            return hash(total // count)
        if is_outside_torch_and_njt(caller := sys._getframe(1)):
            for number in numbers_being_searched(caller):  # which it will not be compared with
                self.node.require_never(number)
        return hash((count, total))

    def __mul__(self, factor: Any) -> Any:
        if type(factor) is not int:
            not_a_number(self)
        return NestedInt(_Node(self.node.ragged, self.node.coeff * factor))

    __rmul__ = __mul__

    def _order(self, compare: Callable[[Any, Any], Any], bound: Any) -> bool:
        """PyTorch asks whether sizes are negative."""
        answer = holds_for_any_length(compare, self.node.coeff, bound)
        return not_a_number(self) if answer is None else answer

    __lt__: Any = partialmethod(_order, operator.lt)
    __le__: Any = partialmethod(_order, operator.le)
    __gt__: Any = partialmethod(_order, operator.gt)
    __ge__: Any = partialmethod(_order, operator.ge)

    def __rdivmod__(self, flat_index: Any) -> tuple[_Unknown, _Unknown]:
        """`torch.testing.assert_close` does this to say where two tensors differ."""
        return _Unknown(), _Unknown()

    @classmethod
    def __torch_function__(
        cls, called: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        """PyTorch looks for this inside lists of ints, which makes `torch.zeros(x.shape)` work."""
        if any(issubclass(kind, JaggedBase) for kind in types):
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
    int float index neg abs round trunc floor ceil add radd sub rsub truediv rtruediv floordiv
    rfloordiv mod rmod divmod pow rpow lshift rshift
""".split():
    setattr(NestedInt, f"__{_name}__", not_a_number)


class _Node:
    """What PyTorch asks of the node of a nested int, in Python and in C++."""

    def __init__(self, ragged: Ragged, coeff: int) -> None:
        self.ragged, self.coeff = ragged, coeff

    def equals(self, other: object) -> bool:
        if not isinstance(other, _Node):
            return False
        if self.coeff == other.coeff != 0:
            return self.ragged.equals(other.ragged)
        return self.ragged.multiples_are_equal(self.coeff, other.ragged, other.coeff)

    def is_always(self, number: float) -> bool:
        ragged = self.ragged
        if not ragged.count or ragged.total * self.coeff != number * ragged.count:
            return False
        return number == 0 or ragged.max_length * self.coeff == number

    def require_never(self, number: float) -> None:
        """Raises if any length equals `number`, which some lengths are known not to equal."""
        ragged = self.ragged
        if not (ragged.count and self.coeff and (number / self.coeff).is_integer()):
            return
        length = int(number / self.coeff)
        least, most = (
            (ragged.min_length, ragged.max_length) if ragged.is_readable else (0, ragged.total)
        )
        if least <= length <= most:
            ragged.require(
                lambda lengths: lengths != length,
                f"{self} == {int(number)} has no single answer. Compare x.lengths() instead, or "
                "use njt.vectorize. It is false for some sequences",
            )

    # Inside PyTorch it never equals a number, or a batch's form would depend on its lengths.

    def eq(self, other: Any) -> Any:
        return constant_bool_node(self.equals(other))

    def ne(self, other: Any) -> Any:
        return constant_bool_node(not self.equals(other))

    def mul(self, other: Any) -> _Node:
        if not other.is_constant():
            not_a_number(self)
        return _Node(self.ragged, self.coeff * other.constant_int())

    def _order(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, _Node):
            if not (dynamo.is_compiling() and self.ragged.equals(other.ragged)):
                not_a_number(self)
            return constant_bool_node(compare(self.coeff, other.coeff))
        # The compiler counts on a ragged size being at least 2. Eagerly that would make
        # `table[:j]` take the whole of a short table.
        is_compiling = dynamo.is_compiling()
        if not other.is_constant() or self.coeff < 1:
            not_a_number(self)
        bound = other.constant_int()
        if bound > 0 and not is_compiling:
            not_a_number(self)
        answer = holds_for_any_length(compare, 1, bound - 2)
        return not_a_number(self) if answer is None else constant_bool_node(answer)

    lt = partialmethod(_order, operator.lt)
    le = partialmethod(_order, operator.le)
    gt = partialmethod(_order, operator.gt)
    ge = partialmethod(_order, operator.ge)

    def has_hint(self) -> bool:
        """Dynamo then breaks the graph where a frame uses a size that was made outside it.

        It would otherwise take the size for an opaque object, unequal to every other.
        """
        return False

    @property
    def expr(self) -> NoReturn:
        """Dynamo reads this to fix a size's value, as for the bound of a slice or a hash."""
        dynamo.break_graph_if_fixing_a_size(f"{self} {_NOT_A_NUMBER}")
        raise AttributeError("an eager ragged size has no symbolic expression")

    def nested_int(self) -> int:
        return _FIRST_ID + self.ragged.number

    def nested_int_coeff(self) -> int:
        return self.coeff

    def is_int(self) -> bool:
        return True

    def is_float(self) -> bool:
        return False

    is_nested_int = is_int
    is_bool = is_symbolic = is_constant = is_float

    def maybe_as_int(self) -> None:
        return None

    def wrap_int(self, number: int) -> Any:
        return constant_int_node(number)

    def clone(self) -> _Node:
        return self

    def __repr__(self) -> builtins.str:
        return f"{'' if self.coeff == 1 else f'{self.coeff}*'}j{self.ragged.number}"

    str = _graph_repr = __repr__


for _name in """
    int_ guard_int sym_float add sub neg mod int_truediv int_floordiv pow_by_natural sym_max sym_min
""".split():
    setattr(_Node, _name, not_a_number)
