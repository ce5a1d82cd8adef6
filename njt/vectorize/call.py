"""One PyTorch call, and the table of the rules for it."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist
from torch import Tensor

from njt.core import rules as jagged_rules
from njt.core.scope import thread
from njt.ops.common.pointwise import in_place
from njt.vectorize.containers import leaves, mapped

# Whatever the user's code gave to PyTorch, or gets back from it.
Argument: TypeAlias = Any
Op: TypeAlias = Callable[..., Argument]
Rule: TypeAlias = Callable[["Call"], Argument]
_R = TypeVar("_R", bound=Rule)

ALL = slice(None)
POINTWISE = "<pointwise>"
_ALSO_POINTWISE = frozenset(["copy_", "sgn", "sgn_", "logsigmoid", "log_sigmoid", "frexp"])
_FIRST_KEYWORDS = ("input", "self", "tensor", "tensors")

# They read only the dtype and device of other tensors.
CONVERSIONS = frozenset(
    "to type type_as float double half bfloat16 long int short char byte bool cfloat cdouble cpu "
    "cuda clone detach contiguous data pin_memory".split()
)
FACTORIES = frozenset(
    "zeros ones empty rand randn full new_zeros new_ones new_empty new_full".split()
)
RESHAPES = frozenset("view reshape flatten ravel unflatten".split())
# To these a count such as `B * H` is a size. To all others it is a number.
TAKE_SIZES = FACTORIES | RESHAPES
TAKE_SIZES |= set("expand broadcast_to repeat tile arange randint __getitem__ __setitem__".split())

# By name. Of several rules for an op, the first that does not decline serves it.
RULES: dict[str, list[Rule]] = collections.defaultdict(list)
# The same for a call that has a value of the whole batch.
RULES_WITH_TOTALS: dict[str, list[Rule]] = collections.defaultdict(list)
# These are written as dense code, and run in the scope as the user's code does.
DECOMPOSITIONS: dict[str, Rule] = {}


class Declined(Exception):
    """A rule cannot serve this call. It has changed nothing."""


def rule(*names: str, with_totals: bool = False, first: bool = False) -> Callable[[_R], _R]:
    """A rule for a special case comes `first`, whichever module has the general one."""

    def register(function: _R) -> _R:
        for name in " ".join(names).split():
            rules = (RULES_WITH_TOTALS if with_totals else RULES)[name]
            rules.insert(0 if first else len(rules), function)
        return function

    return register


def decomposition(*names: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        DECOMPOSITIONS.update(dict.fromkeys(" ".join(names).split(), function))
        return function

    return register


def run(op: Op, *args: Argument, **kwargs: Argument) -> Argument:
    """From within a rule: another call, as if the user had made it."""
    return thread.scope.run(op, args, kwargs)


def is_all(item: object) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


def name_of(op: Op) -> str:
    """The name of njt's rule for `op`, or else its own. No custom op passes for PyTorch's."""
    entry = jagged_rules.RULES.get(op) or jagged_rules.find(op)
    if entry is not None:
        return jagged_rules.name_of(entry[1])
    name = getattr(op, "__name__", "")
    if name in ("__get__", "__set__"):
        return op.__self__.__name__  # type: ignore[attr-defined]
    home = getattr(op, "__module__", None) or "torch"
    is_pytorch_s = home.partition(".")[0] == "torch" and not home.startswith("torch._ops")
    return name if is_pytorch_s else f"{home}.{name}"


class Call:
    __slots__ = ("args", "found", "kwargs", "name", "op")

    def __init__(self, op: Op, args: tuple, kwargs: dict[str, Argument]) -> None:
        if not args and (first := next((key for key in _FIRST_KEYWORDS if key in kwargs), None)):
            args, kwargs = (kwargs[first],), {key: x for key, x in kwargs.items() if key != first}
        self.op, self.name, self.args, self.kwargs = op, name_of(op), args, kwargs
        self.found: list[Argument] = leaves((*args, *kwargs.values()) if kwargs else args)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.found if isinstance(leaf, Tensor)]

    @property
    def is_pointwise(self) -> bool:
        entry = jagged_rules.RULES.get(self.op)
        if entry is not None and entry[0] in jagged_rules.ELEMENTWISE_RULES:
            return True
        if self.name in ("min", "max"):
            return isinstance(self.argument(1, "other"), Tensor)
        return self.name in _ALSO_POINTWISE or (self.name == "where" and len(self.found) > 1)

    @property
    def is_in_place(self) -> bool:
        name = self.name
        if name.endswith("__"):
            return name == "__setitem__" or jagged_rules.RULES.get(self.op, (None,))[0] is in_place
        is_named_so = name.endswith("_") and name not in _CHANGE_NO_ELEMENT
        return is_named_so or self.op in _IN_PLACE_COLLECTIVES or bool(self.kwargs.get("inplace"))

    def argument(self, at: int, keyword: str, default: Argument = None) -> Argument:
        return self.args[at] if at < len(self.args) else self.kwargs.get(keyword, default)

    def with_leaves(self, change: Callable[[Argument], Argument]) -> Call:
        return Call(self.op, mapped(change, self.args), mapped(change, self.kwargs))

    def run_on(self, change: Callable[[Argument], Argument]) -> Argument:
        """The op itself, on arguments whose leaves have been through `change`."""
        return self.op(*mapped(change, self.args), **mapped(change, self.kwargs))

    def run_again(self, change: Callable[[Argument], Argument]) -> Argument:
        """As `run_on`, but the call goes through the rules."""
        return run(self.op, *mapped(change, self.args), **mapped(change, self.kwargs))


_CHANGE_NO_ELEMENT = ("requires_grad_", "detach_", "share_memory_")
_IN_PLACE_COLLECTIVES = {dist.all_reduce, dist.broadcast} if dist.is_available() else set()
