"""Reductions, broadcast and softmax along the ragged dim of packed values.

`values` is (T, ...) with any strides, and `offsets` is int64 (B + 1), rising from 0 to T.
"""

from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.common.checks import (
    check_alike,
    check_choice,
    check_dtype,
    packed_shape,
    sequence_count,
)
from njt.kernels.common.dtypes import upcast_to_float32
from njt.kernels.common.indices import as_column, lengths_of, segment_ids
from njt.kernels.common.sizes import require
from njt.kernels.common.triton_switch import late_kernel
from njt.kernels.common.vmap import vmap_as_feature
from njt.kernels.define import TensorSpec, define_op, no_flops
from njt.kernels.scans.ops import product_before
from njt.kernels.segments import cpu, cuda, reference


def segment_reduce(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    """The sum, mean, prod, amax or amin of each sequence: (T, ...) -> (B, ...), in one dtype.

    An empty sequence gives 0, NaN, 1, and the dtype's lowest or highest value (an infinity, for
    floating point).
    """
    return _reduce(values, offsets, how)


def segment_argreduce(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    """The position of each sequence's first amax or amin, or first NaN; 0 if it is empty."""
    return _argreduce(values.detach(), offsets, how)


def segment_broadcast(rows: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Repeat each sequence's row along that sequence: (B, ...) -> (total, ...)."""
    if torch.compiler.is_compiling() or is_traced(rows):
        return _FusableBroadcast.apply(rows, offsets, total)
    return _broadcast(rows, offsets, total)


def segment_softmax(values: Tensor, offsets: Tensor, log: bool = False) -> Tensor:
    """The softmax, or its logarithm, along each sequence."""
    return _softmax(values, offsets, log)


def _sum_along(values: Tensor, offsets: Tensor) -> Tensor:
    """Each sequence's sum, repeated along it."""
    return segment_broadcast(_reduce(values, offsets, "sum"), offsets, values.shape[0])


# Reductions


def _reduce_meta(values: Tensor, offsets: Tensor, how: str) -> TensorSpec:
    shape, dtype = packed_shape("segment_reduce", values, offsets), values.dtype
    if how != "sum":
        check_choice("segment_reduce", how, ("sum", "mean", "prod", "amax", "amin"))
        if how == "mean":
            check_dtype(how, values, dtype.is_floating_point or dtype.is_complex)
        elif how != "prod":
            check_dtype(how, values, not dtype.is_complex)
    return (offsets.shape[0] - 1, *shape[1:]), dtype


def _reduce_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, offsets, ctx.how = inputs
    ctx.total = values.shape[0]
    if ctx.how in ("sum", "mean"):
        ctx.save_for_backward(offsets)
    elif ctx.how == "prod":
        ctx.save_for_backward(offsets, values)
    else:
        ctx.save_for_backward(offsets, values, output)


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, *saved = ctx.saved_tensors
    if ctx.how in ("amax", "amin"):
        values, result = saved
        return _extremum_backward(grad, values.detach(), result.detach(), offsets), None, None
    if ctx.how == "mean":
        lengths = as_column(lengths_of(offsets).clamp(min=1), grad)
        grad = (upcast_to_float32(grad) / lengths).to(grad.dtype)
    spread = segment_broadcast(grad, offsets, ctx.total)
    if ctx.how == "prod":
        # The product of all the others, with no division that a zero would break.
        values = upcast_to_float32(saved[0]).conj()
        others = product_before(values, offsets, False) * product_before(values, offsets, True)
        spread = (spread * others).to(grad.dtype)
    return spread, None, None


_reduce = define_op(
    "segment_reduce(Tensor values, Tensor offsets, str how) -> Tensor",
    meta=_reduce_meta,
    reference=reference.reduce,
    kernels={"cpu": cpu.reduce, "cuda": cuda.reduce},
    triton=late_kernel("reduce", "segments.triton.reduce"),
    decomposition=reference.reduce,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_reduce_save,
    backward=_reduce_backward,
)


def _argreduce_meta(values: Tensor, offsets: Tensor, how: str) -> TensorSpec:
    check_choice("segment_argreduce", how, ("amax", "amin"))
    return _reduce_meta(values, offsets, how)[0], torch.int64


_argreduce = define_op(
    "segment_argreduce(Tensor values, Tensor offsets, str how) -> Tensor",
    meta=_argreduce_meta,
    reference=reference.argreduce,
    kernels={"cpu": cpu.argreduce, "cuda": cuda.argreduce},
    triton=late_kernel("reduce", "segments.triton.argreduce"),
    decomposition=reference.argreduce,
    flops=no_flops,
    vmap=vmap_as_feature,
)


# The gradient of amax and amin: each sequence's is shared among the elements equal to its result.


def _extremum_meta(grad: Tensor, values: Tensor, result: Tensor, offsets: Tensor) -> TensorSpec:
    name = "segment_extremum_backward"
    shape, dtype = _reduce_meta(values, offsets, "amax")
    check_dtype(name, values, dtype.is_floating_point)
    check_alike(name, grad, result)
    require(result.dtype is dtype and result.ndim == len(shape), lambda: f"{name}: wrong result")
    for size, expected in zip(result.shape, shape):
        require(size == expected, lambda: f"{name}: expected {shape}, got {tuple(result.shape)}")
    return values.shape, dtype


def _extremum_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _extremum_double_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, result, offsets = ctx.saved_tensors
    shares = _extremum_backward(torch.ones_like(result), values, result, offsets)
    return _reduce(grad * shares, offsets, "sum"), None, None, None


_extremum_backward = define_op(
    "segment_extremum_backward(Tensor grad, Tensor values, Tensor result, Tensor offsets)"
    " -> Tensor",
    meta=_extremum_meta,
    reference=reference.extremum_backward,
    kernels={"cpu": cpu.extremum_backward, "cuda": cuda.extremum_backward},
    triton=late_kernel("reduce", "segments.triton.extremum_backward"),
    decomposition=reference.extremum_backward,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_extremum_save,
    backward=_extremum_double_backward,
)


# Broadcast


def _broadcast_meta(rows: Tensor, offsets: Tensor, total: int) -> TensorSpec:
    count, shape = sequence_count("segment_broadcast", offsets), rows.shape
    require(
        len(shape) > 0 and shape[0] == count,
        lambda: f"segment_broadcast: expected one row for each of {count} sequences, got {shape}",
    )
    return (total, *shape[1:]), rows.dtype


def _broadcast_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _broadcast_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _reduce(grad, ctx.saved_tensors[0], "sum"), None, None


_broadcast = define_op(
    "segment_broadcast(Tensor rows, Tensor offsets, SymInt total) -> Tensor",
    meta=_broadcast_meta,
    reference=reference.broadcast,
    kernels={"cpu": cpu.broadcast},
    triton=late_kernel("copy", "padding.triton.broadcast"),
    decomposition=reference.broadcast,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_broadcast_save,
    backward=_broadcast_backward,
)


class _FusableBroadcast(torch.autograd.Function):
    """A gather, which a compiler fuses into its consumer, with the kernel's accurate gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, offsets: Tensor, total: int) -> Tensor:
        return rows.index_select(0, segment_ids(offsets, total))

    setup_context = staticmethod(_broadcast_save)
    backward = staticmethod(_broadcast_backward)


# Softmax


def _softmax_meta(values: Tensor, offsets: Tensor, log: bool) -> TensorSpec:
    check_dtype("softmax", values, values.is_floating_point())
    return packed_shape("segment_softmax", values, offsets), values.dtype


def _softmax_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, offsets, ctx.log = inputs
    ctx.save_for_backward(output, offsets)


def _softmax_derivative(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    result, offsets = ctx.saved_tensors
    return _softmax_backward(grad, result, offsets, ctx.log), None, None


_softmax = define_op(
    "segment_softmax(Tensor values, Tensor offsets, bool log) -> Tensor",
    meta=_softmax_meta,
    reference=reference.softmax,
    kernels={"cpu": cpu.softmax, "cuda": cuda.softmax},
    triton=late_kernel("softmax", "segments.triton.softmax"),
    decomposition=reference.softmax,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_softmax_save,
    backward=_softmax_derivative,
)


def _softmax_backward_meta(grad: Tensor, result: Tensor, offsets: Tensor, log: bool) -> TensorSpec:
    check_alike("segment_softmax_backward", grad, result)
    return _softmax_meta(result, offsets, log)


def _softmax_backward_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    grad, result, offsets, ctx.log = inputs
    ctx.save_for_backward(grad if ctx.needs_input_grad[1] else None, result, offsets)


def _softmax_double_backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    grad, result, offsets = ctx.saved_tensors
    weighted = outer * (result.exp() if ctx.log else result)
    for_grad = for_result = None
    if ctx.needs_input_grad[0]:
        if ctx.log:
            for_grad = outer - _sum_along(weighted, offsets)
        else:
            for_grad = _softmax_backward(outer, result, offsets, False)
    if ctx.needs_input_grad[1]:
        if ctx.log:
            for_result = -weighted * _sum_along(grad, offsets)
        else:
            centred = grad - _sum_along(grad * result, offsets)
            for_result = outer * centred - grad * _sum_along(weighted, offsets)
    return for_grad, for_result, None, None


_softmax_backward = define_op(
    "segment_softmax_backward(Tensor grad, Tensor result, Tensor offsets, bool log) -> Tensor",
    meta=_softmax_backward_meta,
    reference=reference.softmax_backward,
    kernels={"cpu": cpu.softmax_backward, "cuda": cuda.softmax_backward},
    triton=late_kernel("softmax", "segments.triton.softmax_backward"),
    decomposition=reference.softmax_backward,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_softmax_backward_save,
    backward=_softmax_double_backward,
)
