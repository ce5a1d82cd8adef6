"""Copies between packed values (T, ...) and a padded batch (B, length, ...)."""

from typing import Any

from torch import Tensor

from njt.kernels.common.checks import packed_shape, sequence_count
from njt.kernels.common.sizes import require
from njt.kernels.common.triton_switch import late_kernel
from njt.kernels.common.vmap import vmap_as_feature
from njt.kernels.define import TensorSpec, define_op, no_flops
from njt.kernels.padding import cpu, cuda, reference


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: complex) -> Tensor:
    """Each sequence cut or filled to `length` rows: (T, ...) -> (B, length, ...)."""
    return _to_padded(values, offsets, length, fill)


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    """The leading rows of each padded sequence: (B, length, ...) -> (total, ...).

    This is the adjoint of `to_padded`, so rows of a sequence beyond `length` are zeros.
    """
    return _from_padded(padded, offsets, total)


def _to_padded_meta(values: Tensor, offsets: Tensor, length: int, fill: complex) -> TensorSpec:
    shape = packed_shape("to_padded", values, offsets)
    require(length >= 0, lambda: f"to_padded: length must not be negative, got {length}")
    return (offsets.shape[0] - 1, length, *shape[1:]), values.dtype


def _to_padded_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.total = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


def _to_padded_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _from_padded(grad, ctx.saved_tensors[0], ctx.total), None, None, None


_to_padded = define_op(
    "to_padded(Tensor values, Tensor offsets, SymInt length, Scalar fill) -> Tensor",
    meta=_to_padded_meta,
    reference=reference.to_padded,
    kernels={"cpu": cpu.to_padded, "cuda": cuda.to_padded},
    triton=late_kernel("copy", "padding.triton.to_padded"),
    decomposition=reference.to_padded,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_to_padded_save,
    backward=_to_padded_backward,
)


def _from_padded_meta(padded: Tensor, offsets: Tensor, total: int) -> TensorSpec:
    count, shape = sequence_count("from_padded", offsets), padded.shape
    require(
        len(shape) >= 2 and shape[0] == count,
        lambda: f"from_padded: expected a batch of {count} padded sequences, got {tuple(shape)}",
    )
    return (total, *shape[2:]), padded.dtype


def _from_padded_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.length = inputs[0].shape[1]
    ctx.save_for_backward(inputs[1])


def _from_padded_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _to_padded(grad, ctx.saved_tensors[0], ctx.length, 0), None, None


_from_padded = define_op(
    "from_padded(Tensor padded, Tensor offsets, SymInt total) -> Tensor",
    meta=_from_padded_meta,
    reference=reference.from_padded,
    kernels={"cpu": cpu.from_padded},
    triton=late_kernel("copy", "padding.triton.from_padded"),
    decomposition=reference.from_padded,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_from_padded_save,
    backward=_from_padded_backward,
)
