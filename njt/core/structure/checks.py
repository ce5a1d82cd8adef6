"""Checks on tensors that name the first element at fault, without waiting for a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import assert_on_device, is_traced


def first_failure(holds: Tensor, requirement: str) -> tuple[int, ...] | None:
    """Where `holds` is first False. A device or a graph asserts `requirement` itself instead."""
    if is_traced(holds) or not holds.is_cpu:
        assert_on_device(holds.all(), f"njt: {requirement}")
        return None
    return None if holds.all() else tuple(holds.logical_not().nonzero()[0].tolist())


def after_checks(tensor: Tensor) -> Tensor:
    """`tensor`, marked in an export so that `njt.export` can make it depend on the checks."""
    is_exported = torch.compiler.is_exporting() and is_traced(tensor)
    return torch.ops.aten.alias(tensor) if is_exported else tensor


def require_all(
    holds: Tensor,
    requirement: str,
    describe: Callable[..., str],
    *facts: Any,
    error: type[Exception] = IndexError,
) -> None:
    """Raise `describe(*facts)`, with the facts taken where `holds` first fails.

    A device or a graph checks for itself, and can only give `requirement`.
    """
    if (at := first_failure(holds, requirement)) is not None:
        raise error(describe(*(int(torch.as_tensor(f).expand(holds.shape)[at]) for f in facts)))
