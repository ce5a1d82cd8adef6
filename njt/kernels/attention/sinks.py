"""Attention sinks: for each head, one more score in every row's softmax, whose value is zero.

They only rescale the output. Given the rescaled output and the new lse, a backward kernel that
knows nothing of sinks gives the right gradients for q, k and v.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from njt.kernels.attention.inputs import Inputs


def absorb(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """The output (rows, heads, size) and the lse (rows, heads), had the sinks taken part."""
    blind, sinks = lse == -math.inf, sinks.to(lse.dtype)
    lse = lse.masked_fill(blind, 0)
    out = (out * (lse - sinks).sigmoid()[..., None]).to(out.dtype)
    return out, torch.where(blind, sinks, torch.logaddexp(lse, sinks))


def forward(attend: Callable[[Inputs], tuple[Tensor, ...]], inputs: Inputs) -> tuple[Tensor, ...]:
    """The results of `attend`, which ignores sinks, with those of `inputs`."""
    if inputs.sinks is None:
        return attend(inputs)
    out, lse, max_scores = attend(inputs._replace(options=inputs.options._replace(want_lse=True)))
    out, lse = absorb(out, lse, inputs.sinks)
    return out, lse if inputs.options.want_lse else lse.new_empty((0, lse.shape[1])), max_scores


def gradient(
    sinks: Tensor, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor
) -> Tensor:
    """The gradient of the sinks, from the results of `absorb` and their gradients."""
    change = -(grad_out.to(lse.dtype) * out).sum(2)
    change = change if grad_lse is None else change + grad_lse
    shares = (sinks - lse.masked_fill(lse == -math.inf, 0)).exp()
    return (shares * change).sum(0).to(sinks.dtype)
