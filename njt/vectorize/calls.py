"""One PyTorch call, and the tables of the rules for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from njt.core import rules as jagged_rules
from njt.ops.common.pointwise import in_place, pointwise

Rule = Callable[["Call"], Any]
_R = TypeVar("_R", bound=Callable[..., Any])

ALL = slice(None)
DECLINED: Any = object()

# By name. The first serve a call that has a per-sequence value, or that njt's own rule refused.
RULES: dict[str, Rule] = {}
# These go before njt's own rule, and may give DECLINED.
INTERCEPTS: dict[str, Rule] = {}
# These are written as dense code, and run as the user's does. They may give DECLINED too.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def _registrar(table: dict[str, Any]) -> Callable[..., Callable[[_R], _R]]:
    def for_names(*names: str) -> Callable[[_R], _R]:
        def register(function: _R) -> _R:
            table.update(dict.fromkeys(" ".join(names).split(), function))
            return function

        return register

    return for_names


rule, intercept, decomposition = map(_registrar, (RULES, INTERCEPTS, DECOMPOSITIONS))


def leaves(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, (tuple, list)):
            found += leaves(value)
        elif type(value) is slice:
            found += value.start, value.stop, value.step
        else:
            found.append(value)
    return found


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to what `leaves` lists."""
    if isinstance(value, (tuple, list)):
        parts = [mapped(change, part) for part in value]
        if hasattr(value, "_fields"):
            return type(value)(*parts)
        return tuple(parts) if type(value) is torch.Size else type(value)(parts)
    if type(value) is dict:
        return {key: mapped(change, part) for key, part in value.items()}
    if type(value) is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    return change(value)


def is_all(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


_names: dict[Any, str] = {}


def name_of(op: Any) -> str:
    """As njt's own rules name it, where there is one."""
    name = _names.get(op)
    if name is None:
        entry = jagged_rules.RULES.get(op) or jagged_rules.find(op)
        name = jagged_rules.name_of(entry[1]) if entry else getattr(op, "__name__", "")
        if name in ("__get__", "__set__"):
            name = op.__self__.__name__
        _names[op] = name
    return name


class Call:
    __slots__ = ("args", "found", "kwargs", "name", "op")

    def __init__(
        self, op: Any, args: tuple, kwargs: dict[str, Any], found: list | None = None
    ) -> None:
        self.op, self.name, self.args, self.kwargs = op, name_of(op), args, kwargs
        self.found = leaves((*args, *kwargs.values())) if found is None else found

    @property
    def tensors(self) -> list[Any]:
        return [leaf for leaf in self.found if isinstance(leaf, Tensor)]

    @property
    def is_pointwise(self) -> bool:
        entry = jagged_rules.RULES.get(self.op)
        if entry is not None and entry[0] in (pointwise, in_place):
            return True
        if self.name in ("min", "max"):
            return isinstance(self.argument(1, "other"), Tensor)
        return self.name in _ALSO_POINTWISE or (self.name == "where" and len(self.found) > 1)

    @property
    def is_in_place(self) -> bool:
        name = self.name
        if name.endswith("__"):
            return name == "__setitem__" or jagged_rules.RULES.get(self.op, (None,))[0] is in_place
        return (name.endswith("_") and name != "requires_grad_") or bool(self.kwargs.get("inplace"))

    def argument(self, at: int, keyword: str, default: Any = None) -> Any:
        return self.args[at] if at < len(self.args) else self.kwargs.get(keyword, default)

    def run_on(self, change: Callable[[Any], Any]) -> Any:
        """The op, on arguments whose leaves have been through `change`."""
        return self.op(*mapped(change, self.args), **mapped(change, self.kwargs))


_ALSO_POINTWISE = frozenset(["copy_", "sgn", "sgn_", "logsigmoid", "log_sigmoid", "frexp"])

# Where an op takes the dims that it works along, and the default: None for all of them.
DIM_ARGUMENTS: dict[str, tuple[int, Any]] = {}
REDUCTIONS = frozenset(
    """
    sum mean prod nansum nanmean count_nonzero any all amax amin aminmax max min argmax argmin
    logsumexp special_logsumexp var std var_mean std_mean median nanmedian norm linalg_vector_norm
    linalg_norm
    """.split()
)
for _names_, _place in {
    " ".join(REDUCTIONS): (1, None),
    "norm linalg_vector_norm linalg_norm roll repeat_interleave take_along_dim": (2, None),
    "unsqueeze squeeze flip select gather scatter scatter_ scatter_add scatter_add_": (1, None),
    "scatter_reduce scatter_reduce_ index_select index_fill index_fill_ narrow unfold": (1, None),
    "index_add index_add_ index_copy index_copy_": (1, None),
    "cumsum cumprod cumsum_ logcumsumexp cummax cummin softmax log_softmax softmin": (1, None),
    "cat concat concatenate stack unbind": (1, 0),
    "chunk split split_with_sizes tensor_split": (2, 0),
    "sort argsort mode glu": (1, -1),
    "topk kthvalue diff": (2, -1),
    "normalize cosine_similarity": (2, 1),
}.items():
    DIM_ARGUMENTS.update(dict.fromkeys(_names_.split(), _place))


def dims_argument(call: Call) -> tuple[int | str, Any]:
    """The position or keyword of the dims that an op of `DIM_ARGUMENTS` works along, and those."""
    at, default = DIM_ARGUMENTS[call.name]
    if call.name == "flip" and len(call.args) > 2:
        return at, call.args[1:]
    if at < len(call.args) and type(call.args[at]) is not bool:
        return at, call.args[at]
    keyword = next(
        (key for key in ("dim", "dims", "axis", "dimension") if key in call.kwargs), None
    )
    keyword = keyword or ("dims" if call.name in ("roll", "flip") else "dim")
    return keyword, call.kwargs.get(keyword, default)


def works_along(call: Call, dim: int, ndim: int) -> bool:
    dims = dims_argument(call)[1]
    if dims is None:
        return call.name != "squeeze"
    dims = leaves([dims])
    return not dims or any(type(each) is int and each in (dim, dim - ndim) for each in dims)
