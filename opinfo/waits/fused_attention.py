"""Makes dense attention on the simulated device one launch each way, as it is on a GPU."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .device import DEVICE, host_view, note_launch, on_device


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, options: dict[str, object], *operands: Tensor) -> Tensor:
        note_launch("fused attention")
        assert all(x.device.type == DEVICE for x in operands)
        leaves = [host_view(x).requires_grad_(x.is_floating_point()) for x in operands]
        with torch.enable_grad():
            out = F.scaled_dot_product_attention(*leaves, **options)
        ctx.graph = out, leaves
        return on_device(_rows_first(out.detach()))

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        note_launch("fused attention")
        (out, leaves), needed = ctx.graph, ctx.needs_input_grad[1:]
        wanted = [leaf for leaf, is_needed in zip(leaves, needed) if is_needed]
        found = iter(torch.autograd.grad(out, wanted, host_view(grad), retain_graph=True))
        grads = [next(found) if is_needed else None for is_needed in needed]
        grads[:3] = [None if x is None else _rows_first(x) for x in grads[:3]]
        return None, *(None if x is None else on_device(x) for x in grads)


def _rows_first(x: Tensor) -> Tensor:
    """CUDA's kernels store (B, H, T, D) in the order (B, T, H, D)."""
    return x.transpose(-2, -3).contiguous().transpose(-2, -3)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    masks = () if attn_mask is None else (attn_mask,)
    return _Fused.apply(
        {"dropout_p": dropout_p, "is_causal": is_causal, **options}, q, k, v, *masks
    )


@contextlib.contextmanager
def fused_attention() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _attend, "AutogradPrivateUse1")
        yield
