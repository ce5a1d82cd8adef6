"""Random draws. `rand_like` and its kin are factories."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.checks import first_failure
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import upcast_to_widest
from njt.ops.common.pointwise import in_place, pointwise

rule("bernoulli binomial normal poisson _standard_gamma _dirichlet_grad")(pointwise)
rule("bernoulli_ normal_ uniform_ random_ exponential_ geometric_ log_normal_ cauchy_")(in_place)


@rule("multinomial")
def _multinomial(
    op: Op, x: JaggedTensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """Positions in each sequence."""
    if x.ndim != 2 or not x.dtype.is_floating_point or num_samples <= 0:
        raise RuntimeError("expected (B, j) floating-point weights, and at least one sample")
    weights = upcast_to_widest(x.detach())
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
    if (at := first_failure(are_valid, requirement)) is not None:
        raise RuntimeError(f"{requirement}, unlike those of sequence {at[0]}")


@rule("_sample_dirichlet")
def _dirichlet(op: Op, x: JaggedTensor, generator: Any = None) -> Tensor:
    data, layout = to_packed(x)
    if x.ndim - 1 in layout.dims:
        raise RuntimeError("the last dim holds the categories, so it cannot be ragged")
    return wrap(op(data, generator), layout)


@rule("torch.nn.init.uniform_ torch.nn.init.normal_ torch.nn.init.constant_")
def _initialise(op: Op, x: JaggedTensor, **options: Any) -> Tensor:
    with torch.no_grad():
        return in_place(op, x, **options)
