"""Cumulative ops and sorting along the ragged dim of packed values.

`values` is (T, ...) with any strides, and `offsets` is int64 (B + 1), rising from 0 to T.
"""

from typing import Any

import torch
from torch import Tensor

from njt.kernels.common.checks import check_alike, check_choice, check_dtype, packed_shape
from njt.kernels.common.dtypes import upcast_to_float32, upcast_to_widest
from njt.kernels.common.indices import as_column, segment_ids
from njt.kernels.common.triton_switch import late_kernel
from njt.kernels.common.vmap import vmap_as_feature
from njt.kernels.define import TensorSpec, define_op, no_flops
from njt.kernels.scans import cpu, cuda, export, reference


def segment_scan(values: Tensor, offsets: Tensor, how: str, reverse: bool = False) -> Tensor:
    """The running sum, prod or logsumexp of each sequence, from its end if `reverse`."""
    return _scan(values, offsets, how, reverse)


def segment_argscan(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    """The indices of each sequence's `cummax` (how="amax") or `cummin` (how="amin")."""
    return _argscan(values.detach(), offsets, how)


def segment_argsort(values: Tensor, offsets: Tensor, descending: bool = False) -> Tensor:
    """The positions that sort each sequence. The sort is stable, and NaN is the largest value."""
    return _argsort(values.detach(), offsets, descending)


def segment_recurrence(factors: Tensor, terms: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    """`out[t] = factors[t] * out[t - 1] + terms[t]` in each sequence, from its end if `reverse`."""
    return _recurrence(factors, terms, offsets, reverse)


def product_before(values: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    """The product of the rows before each row in its sequence, or after it if `reverse`."""
    return _previous(_scan(values, offsets, "prod", reverse), offsets, reverse, 1)


def _previous(values: Tensor, offsets: Tensor, reverse: bool, fill: float | Tensor) -> Tensor:
    """The row that a scan visits just before each row, or `fill` where there is none."""
    total = values.shape[0]
    rows, ids = torch.arange(total, device=offsets.device), segment_ids(offsets, total)
    if reverse:
        exists = rows + 1 < offsets.index_select(0, ids + 1)
        rows = rows + exists.long()
    else:
        exists = rows > offsets.index_select(0, ids)
        rows = rows - exists.long()
    return torch.where(as_column(exists, values), values.index_select(0, rows), fill)


# Scans


def _scan_meta(values: Tensor, offsets: Tensor, how: str, reverse: bool) -> TensorSpec:
    check_choice("segment_scan", how, ("sum", "prod", "logsumexp"))
    if how == "logsumexp":
        check_dtype("logcumsumexp", values, values.is_floating_point() or values.is_complex())
    return packed_shape("segment_scan", values, offsets), values.dtype


def _scan_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, offsets, ctx.how, ctx.reverse = inputs
    if ctx.how == "sum":
        ctx.save_for_backward(offsets)
    else:
        ctx.save_for_backward(offsets, values, output)


def _scan_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, *saved = ctx.saved_tensors
    back = not ctx.reverse
    if ctx.how == "sum":
        return _scan(grad, offsets, "sum", back), None, None, None
    # Each result depends on its own row and on the result before it. `direct` is the first
    # derivative, and `carried` is the second one, of the next result. Neither divides.
    if ctx.how == "prod":
        values, result = (upcast_to_float32(tensor).conj() for tensor in saved)
        direct = _previous(result, offsets, ctx.reverse, 1)
        carried = _previous(values, offsets, back, 1)
    else:
        values, result = (upcast_to_widest(tensor).conj() for tensor in saved)
        direct = (values - result).exp()
        carried = (result - _previous(result, offsets, back, result)).exp()
    through = _recurrence(carried, grad.to(carried.dtype), offsets, back)
    return (direct * through).to(grad.dtype), None, None, None


_scan = define_op(
    "segment_scan(Tensor values, Tensor offsets, str how, bool reverse) -> Tensor",
    meta=_scan_meta,
    reference=reference.scan,
    kernels={"cpu": cpu.scan, "cuda": cuda.scan},
    triton=late_kernel("scan", "scans.triton.scan"),
    decomposition=export.scan,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_scan_save,
    backward=_scan_backward,
)


# out[t] = terms[t] + factors[t] * out[t - 1], from zero in each sequence. The derivatives of the
# scans have this form, and so does its own, which makes them exact to every order.


def _recurrence_meta(factors: Tensor, terms: Tensor, offsets: Tensor, reverse: bool) -> TensorSpec:
    check_alike("segment_recurrence", factors, terms)
    return packed_shape("segment_recurrence", terms, offsets), terms.dtype


def _recurrence_save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    factors, _, offsets, ctx.reverse = inputs
    ctx.save_for_backward(factors, output if ctx.needs_input_grad[0] else None, offsets)


def _recurrence_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    factors, result, offsets = ctx.saved_tensors
    back = not ctx.reverse
    for_terms = _recurrence(_previous(factors.conj(), offsets, back, 0), grad, offsets, back)
    if not ctx.needs_input_grad[0]:
        return None, for_terms, None, None
    return for_terms * _previous(result.conj(), offsets, ctx.reverse, 0), for_terms, None, None


_recurrence = define_op(
    "segment_recurrence(Tensor factors, Tensor terms, Tensor offsets, bool reverse) -> Tensor",
    meta=_recurrence_meta,
    reference=reference.recurrence,
    kernels={"cpu": cpu.recurrence},
    triton=late_kernel("scan", "scans.triton.recurrence"),
    decomposition=export.recurrence,
    flops=no_flops,
    vmap=vmap_as_feature,
    save=_recurrence_save,
    backward=_recurrence_backward,
)


# Positions


def _argscan_meta(values: Tensor, offsets: Tensor, how: str) -> TensorSpec:
    check_choice("segment_argscan", how, ("amax", "amin"))
    check_dtype("segment_argscan", values, not values.is_complex())
    return packed_shape("segment_argscan", values, offsets), torch.int64


_argscan = define_op(
    "segment_argscan(Tensor values, Tensor offsets, str how) -> Tensor",
    meta=_argscan_meta,
    reference=reference.argscan,
    kernels={"cpu": cpu.argscan},
    decomposition=export.argscan,
    flops=no_flops,
    vmap=vmap_as_feature,
)


def _argsort_meta(values: Tensor, offsets: Tensor, descending: bool) -> TensorSpec:
    check_dtype("sort", values, not values.is_complex())
    return packed_shape("segment_argsort", values, offsets), torch.int64


_argsort = define_op(
    "segment_argsort(Tensor values, Tensor offsets, bool descending) -> Tensor",
    meta=_argsort_meta,
    reference=reference.argsort,
    kernels={"cpu": cpu.argsort, "cuda": cuda.argsort},
    decomposition=export.argsort,
    flops=no_flops,
    vmap=vmap_as_feature,
)
