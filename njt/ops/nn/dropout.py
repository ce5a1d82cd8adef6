"""Dropout, of elements and of whole channels."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.ops.common.pointwise import in_place, pointwise, with_several_results

rule("dropout alpha_dropout aten.native_dropout_backward")(pointwise)
rule("dropout_ alpha_dropout_")(in_place)
rule("native_dropout")(with_several_results)


@rule(
    "dropout1d dropout2d dropout3d feature_dropout feature_dropout_",
    "feature_alpha_dropout feature_alpha_dropout_",
)
def _channel_dropout(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """One draw for each sequence and channel."""
    name = name_of(op)
    options = {**dict(zip(("p", "train"), args)), **kwargs}
    is_in_place = name.endswith("_") or options.get("inplace", False)
    # These take dim 0 as the channels when they get too few dims.
    has_channels = x.ndim >= {"dropout1d": 3, "dropout3d": 5}.get(name, 0)
    is_active = options.get("train", options.get("training")) and options["p"] != 0
    if not is_active:
        return (in_place if is_in_place else pointwise)(op, x, *args, **kwargs)

    # The dense op draws on a stand-in that has one element for each channel of each sequence.
    shape = [x.size(0), 1, *[1] * (x.ndim - 2)]
    tokens = x._layout.ragged_at(1) if has_channels and 1 in x._layout.dims else None
    if tokens is not None:
        shape[:2] = 1, tokens.total
    elif has_channels:
        shape[1] = x.size(1)

    def batched(draws: Tensor) -> Tensor:
        return draws if tokens is None else wrap(draws, Layout(tokens, 1))

    if "alpha" in name:  # affine, so its results for 0 and 1 tell it all
        ends = torch.arange(2, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
        drawn = op(ends.repeat(*shape, 1), *args, **kwargs)
        shift, scale = drawn[..., 0], drawn[..., 1] - drawn[..., 0]
        result = (x * batched(scale) + batched(shift)).to(x.dtype)
        return x.copy_(result) if is_in_place else result
    scale = batched(op(torch.ones(shape, dtype=x.dtype, device=x.device), *args, **kwargs))
    return x.mul_(scale) if is_in_place else x * scale
