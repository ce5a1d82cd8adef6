"""Draws whose elements depend on one another, and what `torch.distributions` needs besides."""

from typing import Any

import torch
from torch import Tensor

from njt import _torch_subclass as private
from njt._torch import is_traced
from njt.core.bridge import unpack, wrap
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.kernels._indices import widest


@rule("multinomial")
def _multinomial(
    op: Op, x: JaggedTensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """Positions in each sequence."""
    if x.ndim != 2 or not x.dtype.is_floating_point or num_samples <= 0:
        raise RuntimeError("expected (B, j) floating-point weights, and at least one sample")
    weights = widest(x.detach())
    totals = weights.sum(1, keepdim=True)
    _require_weights((weights >= 0).all(1) & ((totals > 0) & totals.isfinite()).squeeze(1))
    if not replacement:
        # A race in which each position arrives after a random time, at the rate of its weight.
        times = torch.empty_like(weights).exponential_(generator=generator)
        return (weights / times).topk(num_samples, 1).indices
    bounds = weights.cumsum(1)
    draws = totals.new_empty(x.size(0), num_samples).uniform_(generator=generator)
    # In (0, total], so that no draw lands on a weight of 0 or past the end.
    return torch.searchsorted(bounds, (1 - draws) * bounds.amax(1, keepdim=True))


def _require_weights(are_valid: Tensor) -> None:
    requirement = "the weights must be finite and not negative, with a positive sum"
    if is_traced(are_valid) or not are_valid.is_cpu:
        private.assert_on_device(are_valid.all(), f"njt: {requirement}")
    elif not are_valid.all():
        raise RuntimeError(
            f"{requirement}, unlike those of sequence {int(are_valid.int().argmin())}"
        )


@rule("_sample_dirichlet")
def _dirichlet(op: Op, x: JaggedTensor, generator: Any = None) -> Tensor:
    data, layout = unpack(x)
    if x.ndim - 1 in layout.dims:
        raise RuntimeError("the last dim holds the categories, so it cannot be ragged")
    return wrap(op(data, generator), layout)


@rule("_is_all_true _is_any_true")
def _of_all_elements(op: Op, x: JaggedTensor) -> Tensor:
    return op(unpack(x)[0])
