"""Copies between packed values (T, ...) and a padded batch (B, length, ...)."""

from typing import Any

import torch
from torch import Tensor

from njt.kernels import _segment_native as native
from njt.kernels._define import (
    Layout,
    define_op,
    packed_shape,
    require,
    sequence_count,
    vmap_as_feature,
)
from njt.kernels._indices import as_column, check_offsets, checked_ids, positions_of


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: complex) -> Tensor:
    """Each sequence cut or filled to `length` rows: (T, ...) -> (B, length, ...)."""
    return _to_padded(values, offsets, length, fill)


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    """The leading rows of each padded sequence: (B, length, ...) -> (total, ...).

    This is the adjoint of `to_padded`, so rows of a sequence beyond `length` are zeros.
    """
    return _from_padded(padded, offsets, total)


def _to_padded_layout(values: Tensor, offsets: Tensor, length: int, fill: complex) -> Layout:
    shape = packed_shape("to_padded", values, offsets)
    require(length >= 0, lambda: f"to_padded: length must not be negative, got {length}")
    return (offsets.shape[0] - 1, length, *shape[1:]), values.dtype


def _to_padded_reference(values: Tensor, offsets: Tensor, length: int, fill: complex) -> Tensor:
    total = values.shape[0]
    check_offsets(offsets, total)
    rows = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    rows = torch.where(rows < offsets[1:, None], rows, total)
    return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[rows]


def _to_padded_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.total = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


def _to_padded_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _from_padded(grad, ctx.saved_tensors[0], ctx.total), None, None, None


_to_padded = define_op(
    "to_padded(Tensor values, Tensor offsets, SymInt length, Scalar fill) -> Tensor",
    layout=_to_padded_layout,
    reference=_to_padded_reference,
    native=native.to_padded,
    vmap=vmap_as_feature,
    save=_to_padded_save,
    backward=_to_padded_backward,
)


def _from_padded_layout(padded: Tensor, offsets: Tensor, total: int) -> Layout:
    count, shape = sequence_count("from_padded", offsets), padded.shape
    require(
        len(shape) >= 2 and shape[0] == count,
        lambda: f"from_padded: expected a batch of {count} padded sequences, got {tuple(shape)}",
    )
    return (total, *shape[2:]), padded.dtype


def _from_padded_reference(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    ids, length = checked_ids(offsets, total), padded.shape[1]
    positions = positions_of(offsets, ids)
    if isinstance(length, torch.SymInt) or length == 0:
        # There may be no row to read, so add one.
        padded = torch.cat([padded, padded.new_zeros((padded.shape[0], 1, *padded.shape[2:]))], 1)
        return padded[ids, positions.clamp(max=length)]
    rows = padded[ids, positions.clamp(max=length - 1)]
    return torch.where(as_column(positions < length, rows), rows, rows.new_zeros(()))


def _from_padded_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.length = inputs[0].shape[1]
    ctx.save_for_backward(inputs[1])


def _from_padded_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _to_padded(grad, ctx.saved_tensors[0], ctx.length, 0), None, None


_from_padded = define_op(
    "from_padded(Tensor padded, Tensor offsets, SymInt total) -> Tensor",
    layout=_from_padded_layout,
    reference=_from_padded_reference,
    native=native.from_padded,
    vmap=vmap_as_feature,
    save=_from_padded_save,
    backward=_from_padded_backward,
)
