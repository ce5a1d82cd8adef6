"""Flex attention on packed tensors, on the C++ kernel where that can do it and else on tiles."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from njt._torch.dispatch import reaches_kernel_unchanged, without_any_torch_function
from njt.attention.flex import fused, intervals, tiled
from njt.attention.flex.plan import FlexPlan, wide_dtype
from njt.attention.flex.trace import Recording
from njt.core.structure.sizes import guard_or_false
from njt.kernels.attention.inputs import Incoming
from njt.kernels.attention.options import Options
from njt.kernels.common import native

Mod = Callable[..., Tensor]


def _are_in_memory(*tensors: Tensor) -> bool:
    """Whether they are plain CPU tensors, and nothing is watching what is done with them."""
    with without_any_torch_function():
        return all(t.is_cpu for t in tensors) and reaches_kernel_unchanged(tensors)


def make_plan(
    q: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    scale: float | None,
) -> FlexPlan:
    """Records the functions. Call this and what follows with autocast off."""
    plan = FlexPlan(q_offsets, k_offsets, q.shape[1], Options(scale).scale_for(q.shape[2]))
    paired = ((q_offsets.diff() > 0) & (k_offsets.diff() > 0)).nonzero()
    if not len(paired):  # there is no position at which to try the functions
        return plan
    zero = q_offsets.new_zeros(())
    first = paired[0, 0], zero, zero.clone(), zero.clone()
    if score_mod is not None:
        score = q.new_zeros((), dtype=wide_dtype(q.dtype))
        plan = plan._replace(score_mod=Recording("score_mod", score_mod, (score, *first)))
    if mask_mod is None:
        return plan
    mask = Recording("mask_mod", mask_mod, first)
    if mask.dtype is not torch.bool:
        raise ValueError(f"mask_mod must give bool, got {mask.dtype}")
    if _are_in_memory(q_offsets, k_offsets, *mask.captured):
        with torch.no_grad():
            ranges = intervals.key_ranges(mask, q_offsets, k_offsets)
        if ranges is not None:
            return plan._replace(key_ranges=ranges)
    return plan._replace(mask_mod=mask)


def route_for(plan: FlexPlan, *tensors: Tensor) -> ModuleType:
    """The backward pass of `tiled` can follow either, and does not need the output."""
    is_bias = plan.score_mod is None or plan.score_mod.only_adds_to_the_score()
    return fused if is_bias and _are_in_memory(*tensors) and native.available() else tiled


def gradients(
    plan: FlexPlan, operands: Sequence[Tensor], incoming: Incoming, needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of q, k, v and the captured tensors. `needed` says which tensors get one."""
    q, k, v, *saved = operands
    captured = [t.detach().requires_grad_(need) for t, need in zip(saved, needed)]
    sums = {t: torch.zeros_like(t, dtype=wide_dtype(t.dtype)) for t in captured if t.requires_grad}
    given = [t for t in incoming if t is not None]
    route = tiled if incoming.out is None else route_for(plan, *operands, *given)
    grads = route.backward(plan, q, k, v, captured, incoming, sums)
    return [*grads, *(sums[t].to(t.dtype) if t.requires_grad else None for t in captured)]


def _may_change_unseen(tensor: Tensor) -> bool:
    """Whether NumPy or another library shares its memory. Autograd counts no write of theirs."""
    return tensor.layout is torch.strided and not tensor.untyped_storage().resizable()


def snapshot(tensor: Tensor) -> Tensor:
    """A copy, in which the dims that were expanded take no memory either."""
    own = tuple(slice(1 if guard_or_false(step == 0) else None) for step in tensor.stride())
    return tensor[own].clone(memory_format=torch.contiguous_format).expand(tensor.shape)


class _Flex(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: FlexPlan, *operands: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        route = route_for(plan, *operands)
        out, lse, max_scores = route.forward(plan, *operands[:3], operands[3:])
        ctx.plan = plan
        kept, captured = None, operands[3:]
        if any(ctx.needs_input_grad):
            if route is fused:
                kept = native.empty(out.shape, out.dtype).copy_(out)  # the caller may change `out`
            captured = tuple(snapshot(t) if _may_change_unseen(t) else t for t in captured)
        ctx.save_for_backward(kept, lse, *operands[:3], *captured)
        ctx.mark_non_differentiable(max_scores)
        return out, lse, max_scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *operands = ctx.saved_tensors
        incoming = Incoming(grad, grad_lse, out, lse)
        with torch.autocast(grad.device.type, enabled=False):
            return None, *gradients(ctx.plan, operands, incoming, ctx.needs_input_grad[4:])


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and max scores of packed (rows, heads, size) tensors."""
    with torch.autocast(q.device.type, enabled=False):
        plan = make_plan(q, q_offsets, k_offsets, score_mod, mask_mod, scale)
        return _Flex.apply(plan, q, k, v, *plan.captured)
