"""Copies between packed values (T, ...) and lines of one width (L, width, ...).

`runs` is int64 (L, 3). For each line it has the first of some consecutive rows, their count, and
the position in the line at which they start. Runs may overlap, and need not cover the rows.
"""

from typing import Any

import torch
from torch import Tensor

from njt.kernels.common.sizes import Size, require
from njt.kernels.common.vmap import vmap_as_feature
from njt.kernels.define import TensorSpec, define_op, no_flops
from njt.kernels.runs import cpu, reference


def gather_runs(values: Tensor, runs: Tensor, width: int, clamp: bool = False) -> Tensor:
    """Each run in its line, between zeros, or with `clamp` between copies of its end rows."""
    return _gather(values, runs, width, clamp)


def scatter_runs(lines: Tensor, runs: Tensor, total: Size, clamp: bool = False) -> Tensor:
    """The adjoint of `gather_runs`: each row is the sum of the places it would be copied to."""
    return _scatter(lines, runs, total, clamp)


def _check(name: str, tensor: Tensor, least_dims: int, runs: Tensor, size: Size) -> None:
    require(
        runs.dtype is torch.int64 and runs.ndim == 2 and runs.shape[1] == 3,
        lambda: f"{name}: runs must be int64 (lines, 3), got {runs.dtype} {tuple(runs.shape)}",
    )
    require(tensor.ndim >= least_dims, lambda: f"{name}: expected at least {least_dims} dims")
    require(size >= 0, lambda: f"{name}: a size must not be negative, got {size}")


def _gather_meta(values: Tensor, runs: Tensor, width: int, clamp: bool) -> TensorSpec:
    _check("gather_runs", values, 1, runs, width)
    return (runs.shape[0], width, *values.shape[1:]), values.dtype


def _gather_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, runs, _, ctx.clamp = inputs
    ctx.total = values.shape[0]
    ctx.save_for_backward(runs)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _scatter(grad, ctx.saved_tensors[0], ctx.total, ctx.clamp), None, None, None


_gather = define_op(
    "gather_runs(Tensor values, Tensor runs, SymInt width, bool clamp) -> Tensor",
    meta=_gather_meta,
    reference=reference.gather,
    kernels={"cpu": cpu.gather},
    decomposition=reference.gather,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_gather_save,
    backward=_gather_backward,
)


def _scatter_meta(lines: Tensor, runs: Tensor, total: Size, clamp: bool) -> TensorSpec:
    _check("scatter_runs", lines, 2, runs, total)
    require(lines.shape[0] == runs.shape[0], lambda: "scatter_runs: expected a run for each line")
    return (total, *lines.shape[2:]), lines.dtype


def _scatter_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    lines, runs, _, ctx.clamp = inputs
    ctx.width = lines.shape[1]
    ctx.save_for_backward(runs)


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gather(grad, ctx.saved_tensors[0], ctx.width, ctx.clamp), None, None, None


_scatter = define_op(
    "scatter_runs(Tensor lines, Tensor runs, SymInt total, bool clamp) -> Tensor",
    meta=_scatter_meta,
    reference=reference.scatter,
    kernels={"cpu": cpu.scatter},
    decomposition=reference.scatter,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_scatter_save,
    backward=_scatter_backward,
)
