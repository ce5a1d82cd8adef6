"""Group norm of packed values (T, C). `offsets` is int64 (B + 1), rising from 0 to T."""

from typing import Any

import torch
from torch import Tensor

from njt.kernels.common.checks import check_alike, check_dtype, packed_shape
from njt.kernels.common.sizes import require
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op, no_flops
from njt.kernels.norms import cpu, reference


def segment_group_norm(
    values: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, groups: int, eps: float
) -> Tensor:
    """Each group of channels is standardised over its sequence, and each channel then scaled."""
    return _norm(values, weight, bias, offsets, groups, eps)


def _meta(
    values: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, groups: int, eps: float
) -> TensorSpec:
    name = "segment_group_norm"
    shape = packed_shape(name, values, offsets)
    check_dtype(name, values, values.is_floating_point())
    require(
        len(shape) == 2 and groups > 0 and shape[1] % groups == 0,
        lambda: f"{name}: expected (T, C) values in {groups} groups, got {tuple(shape)}",
    )
    check_alike(name, weight, bias)
    require(
        weight.dtype is values.dtype and weight.shape == shape[1:],
        lambda: f"{name}: expected a {values.dtype} weight for each of {shape[1]} channels",
    )
    return shape, values.dtype


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, weight, _, offsets, ctx.groups, ctx.eps = inputs
    ctx.save_for_backward(values, weight, offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # The reference is made of differentiable ops, for a second derivative.
    backward = reference.group_norm_backward if torch.is_grad_enabled() else _norm_backward
    values, weight, offsets = ctx.saved_tensors
    return *backward(grad, values, weight, offsets, ctx.groups, ctx.eps), None, None, None


_norm = define_op(
    "segment_group_norm(Tensor values, Tensor weight, Tensor bias, Tensor offsets, int groups, "
    "float eps) -> Tensor",
    meta=_meta,
    reference=reference.group_norm,
    kernels={"cpu": cpu.group_norm},
    decomposition=reference.group_norm,
    flops=no_flops,
    vmap=vmap_by_looping,
    save=_save,
    backward=_backward,
)


def _backward_meta(
    grad: Tensor, values: Tensor, weight: Tensor, offsets: Tensor, groups: int, eps: float
) -> list[TensorSpec]:
    check_alike("segment_group_norm_backward", grad, values)
    for_channels = weight.shape, weight.dtype
    return [_meta(values, weight, weight, offsets, groups, eps), for_channels, for_channels]


_norm_backward = define_op(
    "segment_group_norm_backward(Tensor grad, Tensor values, Tensor weight, Tensor offsets, "
    "int groups, float eps) -> (Tensor, Tensor, Tensor)",
    meta=_backward_meta,
    reference=reference.group_norm_backward,
    kernels={"cpu": cpu.group_norm_backward},
    decomposition=reference.group_norm_backward,
    flops=no_flops,
    vmap=vmap_by_looping,
)
