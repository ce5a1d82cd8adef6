"""Helpers for sizes and dims that hold for Python ints and for the compiler's symbols alike."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import SymInt

from njt.kernels.common.sizes import Size, read_size, require

__all__ = [
    "Size",
    "as_sizes",
    "depends_on_data",
    "guard_or_false",
    "is_negative",
    "read_size",
    "require",
    "wrap_dim",
    "wrap_dims",
]


def guard_or_false(condition: Any) -> bool:
    """`condition`, or False if it depends on data that the compiler has not seen."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes  # slow to import

    return symbolic_shapes.guard_or_false(condition)


def depends_on_data(size: Size) -> bool:
    """Whether a graph reads `size` from a tensor, so that the compiler has not seen it."""
    return isinstance(size, SymInt) and size.node.hint is None


def is_negative(size: Size) -> bool:
    """Whether `size` is negative. A graph that cannot tell checks that it is not."""
    if guard_or_false(size < 0):
        return True
    require(size >= 0, lambda: "in a graph, a number read from a tensor cannot be negative here")
    return False


def wrap_dim(dim: Any, ndim: int) -> int:
    """`dim` counted from the front."""
    if type(dim) is not int:
        dim = operator.index(dim)
    if -ndim <= dim < ndim:
        return dim % ndim
    raise IndexError(f"dim {dim} is out of range: expected one from {-ndim} to {ndim - 1}")


def wrap_dims(dims: Any, ndim: int) -> list[int]:
    """One dim or several, counted from the front, none twice."""
    wrapped = [wrap_dim(dim, ndim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim appears twice in {list(dims)}")
    return wrapped


def as_sizes(args: Sequence[Any]) -> list[Size]:
    """The sizes of a call that takes them either one by one or as a sequence."""
    return list(args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args)
