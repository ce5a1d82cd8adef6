"""Copies between two (planes, rows, features) tensors, alike in each plane.

`moves` is int64 (M, 4): a source, a step, a target and a count. The rows `source`, `source + step`
and so on go to the `count` rows from `target` on. The targets rise and do not overlap.
"""

from math import prod

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.types import Number

from njt._torch.functorch import forward_ad_is_active
from njt._torch.symbolic import is_traced
from njt.kernels.common import native
from njt.kernels.common.results import stays_channels_last, unviewed
from njt.kernels.common.sizes import require
from njt.kernels.common.vmap import vmap_by_looping
from njt.kernels.define import TensorSpec, define_op, no_flops
from njt.kernels.moves import cpu, reference

_LEAST_ELEMENTS = 1 << 14  # fewer are copied sooner by an index, which takes fewer calls


def suits_moves(data: Tensor) -> bool:
    """A GPU is as quick with an index, and a graph fuses the making of one."""
    if type(data) is not Tensor or not data.is_cpu or is_traced(data):
        return False
    return data.numel() >= _LEAST_ELEMENTS and native.available() and not forward_ad_is_active()


def moves_of(sources: Tensor, steps: Tensor | int, targets: Tensor, counts: Tensor | int) -> Tensor:
    columns = [
        torch.full_like(sources, own) if isinstance(own, int) else own
        for own in (sources, steps, targets, counts)
    ]
    return torch.stack(columns, -1).view(-1, 4)


def moved(
    data: Tensor, dim: int, moves: Tensor, size: int, fill: Number = 0, keeps_order: bool = False
) -> Tensor:
    """A copy with `size` rows along `dim`. It is contiguous unless it `keeps_order` in memory."""
    place = 0 if keeps_order and stays_channels_last(data, dim) else dim
    data = data.movedim(dim, place)
    planes, features = data.shape[:place], data.shape[place + 1 :]
    values = data.reshape(prod(planes), data.shape[place], prod(features))
    result = _copy(values, moves, size, fill).view(*planes, size, *features)
    return unviewed(result.movedim(place, dim))


def _meta(values: Tensor, moves: Tensor, rows: int, fill: Number = 0) -> TensorSpec:
    require(
        moves.dtype is torch.int64 and moves.ndim == 2 and moves.shape[1] == 4,
        lambda: f"moves must be int64 (M, 4), got {moves.dtype} {tuple(moves.shape)}",
    )
    require(values.ndim == 3, lambda: f"expected three dims, got {values.ndim}")
    require(rows >= 0, lambda: f"the number of rows must not be negative, got {rows}")
    return (values.shape[0], rows, values.shape[2]), values.dtype


def _save(ctx: FunctionCtx, inputs: tuple, output: Tensor) -> None:
    ctx.rows = inputs[0].shape[1]  # type: ignore[attr-defined]
    ctx.save_for_backward(inputs[1])


def _copy_backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _undo(grad, *ctx.saved_tensors, ctx.rows), None, None, None  # type: ignore[attr-defined]


def _undo_backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _copy(grad, *ctx.saved_tensors, ctx.rows, 0), None, None  # type: ignore[attr-defined]


_copy = define_op(
    "copy_moves(Tensor values, Tensor moves, SymInt rows, Scalar fill) -> Tensor",
    meta=_meta,
    reference=reference.copy,
    kernels={"cpu": cpu.copy},
    decomposition=reference.copy,
    flops=no_flops,
    vmap=vmap_by_looping,
    save=_save,
    backward=_copy_backward,
)
# The adjoint: each row is the sum of the places that it was copied to.
_undo = define_op(
    "undo_moves(Tensor values, Tensor moves, SymInt rows) -> Tensor",
    meta=_meta,
    reference=reference.undo,
    kernels={"cpu": cpu.undo},
    decomposition=reference.undo,
    flops=no_flops,
    vmap=vmap_by_looping,
    save=_save,
    backward=_undo_backward,
)
