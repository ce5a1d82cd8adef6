"""Checks and reads sizes, as Python ints and as the compiler's symbols alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor

from njt._torch import dynamo
from njt._torch.symbolic import check_symbolic

# A SymInt while a graph is traced. Branch on one only through `guard_or_false`.
Size = Any


def require(condition: Any, message: Callable[[], str]) -> None:
    """Raise a RuntimeError unless `condition` holds. The graph checks one that depends on data."""
    if condition is True:
        return
    if condition is False:
        raise RuntimeError(message())
    if torch.compiler.is_dynamo_compiling():
        check_symbolic(condition)  # Dynamo refuses a message that holds sizes or tensors
    else:
        check_symbolic(condition, lambda: message())


def read_size(scalar: Tensor) -> Size:
    """A size held in a tensor. In a graph this needs `capture_scalar_outputs`, or breaks it."""
    size: Size = scalar.item()
    if isinstance(size, SymInt):
        dynamo.allow_unused_symbol(size)
        check_symbolic(size >= 0)
    return size
