"""Losses. The dense loss runs on the packed values, so a mean counts real elements only."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.callers import weight_of_l1_loss
from njt._torch.symbolic import assert_on_device, is_traced
from njt.core.autograd.link import packed_values, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import autocast_to_float32, upcast_to_widest
from njt.ops.common.broadcasting import align, broadcast, common_layout
from njt.ops.common.losses import reduced, reduction_name
from njt.ops.common.pointwise import floor_with_gradient


def _default_reduction(op: Op) -> str:
    """Unlike the schemas, PyTorch's Python bindings of these losses default to no reduction."""
    return "none" if op in (torch.triplet_margin_loss, torch.cosine_embedding_loss) else "mean"


# One loss for each element


@rule(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss soft_margin_loss",
    "hinge_embedding_loss margin_ranking_loss",
)
def _elementwise(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    dense, layout = broadcast((*args, *kwargs.values()))
    losses = op(*dense[: len(args)], **dict(zip(kwargs, dense[len(args) :])))
    return wrap(losses, layout) if losses.ndim else losses


@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def _without_broadcasting(op: Op, x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (isinstance(x, JaggedTensor) and isinstance(target, JaggedTensor)):
        raise ValueError("the input and the target must have one shape, so both must be jagged")
    x._layout.require_same(target._layout)
    return _elementwise(op, x, target, *args, **kwargs)


@rule("F.l1_loss")
def _l1(op: Op, x: Tensor, target: Tensor, **options: Any) -> Tensor:
    # F.l1_loss does not pass its weight on to a subclass. Ignoring it would give a wrong loss.
    if options.get("weight") is None and (weight := weight_of_l1_loss()) is not None:
        options["weight"] = weight
    return _elementwise(op, x, target, **options)


@rule("F.kl_div")
def _kl_div(op: Op, x: Tensor, target: Tensor, **options: Any) -> Tensor:
    losses = _elementwise(op, x, target, **options)
    is_legacy = options["size_average"] is not None or options["reduce"] is not None
    if options["reduction"] == "batchmean" and not is_legacy:
        return losses / common_layout((x, target))[0].ragged.count
    return losses


@rule("gaussian_nll_loss")
def _gaussian(
    op: Op,
    x: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    if not isinstance(var, Tensor):
        var = torch.full((), var, dtype=x.dtype, device=x.device)
    elif var.ndim == x.ndim - 1:
        var = var.unsqueeze(-1)
    elif var.ndim != x.ndim:
        raise ValueError("var must have the input's dims, or all but the last")
    negative = (var < 0).any()
    if is_traced(negative):
        assert_on_device(~negative, "njt: var has negative entries")
    elif negative:
        raise ValueError("var has negative entries")
    var = floor_with_gradient(var, eps)
    losses = 0.5 * (var.log() + (x - target) ** 2 / var)
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


# One loss for each vector along the last dim


@rule("F.triplet_margin_with_distance_loss")
def _triplet_by_distance(
    op: Op,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None,
    margin: float,
    swap: bool,
    reduction: Any,
) -> Tensor:
    if margin <= 0 and op in (F.triplet_margin_loss, F.triplet_margin_with_distance_loss):
        raise ValueError(f"margin must be greater than 0, got {margin}")
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise RuntimeError("the anchor, positive and negative must have as many dims")
    distance = distance_function or F.pairwise_distance
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = torch.minimum(far, distance(positive, negative))
    return reduced((margin + near - far).clamp_min(0), reduction)


@rule("triplet_margin_loss")
def _triplet(
    op: Op,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: Any = None,
    **legacy: Any,
) -> Tensor:
    reduction = _default_reduction(op) if reduction is None else reduction
    return _triplet_by_distance(
        op,
        *(autocast_to_float32("triplet_margin_loss", x) for x in (anchor, positive, negative)),
        distance_function=lambda a, b: F.pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction_name(reduction, **legacy),
    )


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


@rule("multilabel_soft_margin_loss")
def _soft_margins(op: Op, x: Tensor, target: Tensor, weight: Any = None, **reduction: Any) -> Any:
    losses = -(target * F.logsigmoid(x) + (1 - target) * F.logsigmoid(-x))
    losses = losses if weight is None else losses * weight
    if losses.ndim != x.ndim or _is_one(x.shape[-1]) != _is_one(losses.shape[-1]):
        raise RuntimeError("the input's last dim holds the classes, so it cannot broadcast")
    return reduced(autocast_to_float32("sum", losses).mean(-1), **reduction)


def _require_rows(x: Tensor) -> JaggedTensor:
    if not isinstance(x, JaggedTensor) or x.ndim != 2:
        raise RuntimeError(
            "this loss takes a 2-D input, as in dense PyTorch. For one loss per token, pass "
            "x.flatten(0, 1)"
        )
    return x


@rule("cosine_embedding_loss")
def _cosine_embedding(
    op: Op,
    a: Tensor,
    b: Tensor,
    target: Tensor,
    margin: float = 0.0,
    reduction: Any = None,
    **legacy: Any,
) -> Tensor:
    reduction = _default_reduction(op) if reduction is None else reduction
    a, b = (autocast_to_float32("cosine_embedding_loss", _require_rows(x)) for x in (a, b))
    if target.ndim != 1:
        raise RuntimeError("expected one target for each sequence")
    cosine = (a * b).sum(1) / (((a * a).sum(1) + 1e-12) * ((b * b).sum(1) + 1e-12)).sqrt()
    apart = torch.where(target == -1, (cosine - margin).clamp_min(0), 0)
    return reduced(torch.where(target == 1, 1 - cosine, apart), reduction, **legacy)


# Classification. Dim 1 holds the classes.


@rule("cross_entropy cross_entropy_loss nll_loss nll_loss_nd nll_loss2d")
def _classification(op: Op, x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(x, JaggedTensor) and 1 in x._layout.dims:
        return _among_positions(op, x, target, *args, **kwargs)
    if not (isinstance(x, JaggedTensor) and isinstance(target, JaggedTensor)):
        raise RuntimeError("the scores and the target must both be jagged")
    scores, layout = to_packed(x)
    per_element = layout.without_dims([1])
    is_soft = target.ndim == scores.ndim
    (layout if is_soft else per_element).require_same(target._layout)
    labels = align(target, layout if is_soft else per_element, scores.ndim - (not is_soft))
    scores, labels = scores.movedim(1, -1), labels.movedim(1, -1) if is_soft else labels
    shape = scores.shape[:-1]
    if labels.shape[: len(shape)] != shape:
        raise RuntimeError("the target must have the shape of the scores, or that without dim 1")
    if name_of(op) == "nll_loss2d":
        op = torch.ops.aten.nll_loss
    # As rows: the dense kernels are quickest that way, and logits.transpose(1, 2) is not copied.
    losses = op(scores.flatten(0, -2), labels.flatten(0, len(shape) - 1), *args, **kwargs)
    return wrap(losses.view(shape), per_element) if losses.ndim else losses


def _among_positions(
    op: Op,
    x: JaggedTensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: Any = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **legacy: Any,
) -> Tensor:
    """The classes are the positions of each sequence, as in ranking or pointing."""
    takes_logits = name_of(op).startswith("cross_entropy")
    is_soft = takes_logits and target.ndim == x.ndim and target.dtype.is_floating_point
    if weight is not None or x._layout.grid or isinstance(target, JaggedTensor) != is_soft:
        raise RuntimeError(
            "dim 1 holds the classes, as in a dense batch. For one label per token, pass "
            "logits.transpose(1, 2)"
        )
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    x = autocast_to_float32("nll_loss", x)
    log_probs = x.log_softmax(1) if takes_logits else x
    if is_soft:
        losses = -(log_probs * target).sum(1)
        counted = torch.ones_like(losses, dtype=torch.bool)
    else:
        counted = target != ignore_index
        losses = -log_probs.masked_fill(~_is_target(x, target, counted), 0).sum(1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_probs.mean(1)
    losses, name = losses.where(counted, 0), reduction_name(reduction, **legacy)
    return losses.sum() / counted.sum() if name == "mean" else reduced(losses, name)


def _require_room(
    ragged: Ragged, needed: Tensor, requirement: str, error: type[Exception] = RuntimeError
) -> None:
    """As in the dense losses, a device checks its own targets, so that the host does not wait."""
    if needed.is_cpu:
        ragged.require(lambda lengths: lengths >= needed.to(lengths.device), requirement, error)
    else:
        assert_on_device((ragged.lengths >= needed).all(), f"njt: {requirement}")


def _is_target(x: JaggedTensor, target: Tensor, counted: Any = True) -> Tensor:
    """True at the position of each sequence that `target` names."""
    if target.dtype is not torch.int64 or target.shape != (x.shape[0], *x.shape[2:]):
        raise RuntimeError("the target must be int64, and have the input's shape without dim 1")
    needed = torch.where(target < 0, 2**62, target + 1) * counted
    needed = F.pad(needed.unsqueeze(-1).flatten(1), (0, 1)).amax(1)
    ragged = x._layout.ragged
    _require_room(ragged, needed, "each target must be a position in its sequence", IndexError)
    positions = wrap(ragged.positions.view(1, ragged.total, *[1] * (x.ndim - 2)), x._layout.packed)
    return positions == target.unsqueeze(1)


@rule("multi_margin_loss")
def _multi_margin(
    op: Op,
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    reduction: Any = "mean",
    **legacy: Any,
) -> Tensor:
    x = autocast_to_float32("multi_margin_loss", _require_rows(x))
    if p not in (1, 2) or weight is not None:
        raise ValueError("p must be 1 or 2, and a ragged number of classes cannot have weights")
    is_target = _is_target(x, target)
    shortfalls = (margin - x.masked_fill(~is_target, 0).sum(1, keepdim=True) + x).relu() ** p
    return reduced(shortfalls.masked_fill(is_target, 0).mean(1), reduction, **legacy)


@rule("multilabel_margin_loss")
def _multilabel_margin(
    op: Op, x: Tensor, target: Tensor, reduction: Any = "mean", **legacy: Any
) -> Tensor:
    x = autocast_to_float32("multilabel_margin_loss", _require_rows(x))
    target = _require_rows(target)
    ragged = x._layout.ragged
    ragged.require_same(target._layout.ragged)
    ragged.require_at_least(1, "this loss needs at least one class")
    needed = torch.where(target < -1, 2**62, target + 1).amax(1)
    _require_room(ragged, needed, "each target must be -1 or a position in its sequence")
    is_listed = (target < 0).cumsum(1) == 0  # the first -1 ends the list
    rows = ragged.offsets.index_select(0, ragged.ids) + packed_values(target)[0].clamp_min(0)
    times_listed = torch.zeros_like(rows).index_add(0, rows, packed_values(is_listed)[0].long())  # type: ignore[arg-type]
    layout = x._layout.packed
    is_other = wrap(times_listed[None] == 0, layout)
    scores = upcast_to_widest(x)
    listed = wrap(packed_values(scores).index_select(1, rows), layout)  # type: ignore[arg-type]
    # The other classes within the margin of a listed one are a tail of their sorted scores.
    others = scores.masked_fill(~is_other, -math.inf).sort(1).values
    first = torch.searchsorted(others.detach(), listed.detach() - 1, right=True)
    tails = F.pad(others.masked_fill(others == -math.inf, 0).flip(1).cumsum(1).flip(1), (0, 1))
    shortfalls = tails.gather(1, first) + (ragged.lengths.unsqueeze(1) - first) * (1 - listed)
    losses = shortfalls.where(is_listed, 0).sum(1) / ragged.lengths
    return reduced(losses.to(x.dtype), reduction, **legacy)
