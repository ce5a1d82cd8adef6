"""Gives the large result of a cheap pointwise op memory in huge pages.

A packed batch is larger than any of its sequences, so the allocator takes its memory from the
system each time. Faulting that in by small pages costs several times as much as the op.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.autograd import any_requires_grad
from njt._torch.dispatch import reaches_kernel_unchanged
from njt.kernels.common import native

_NUMBERS = (int, float)


def _relu(x: Tensor, *, out: Tensor, inplace: bool = False) -> Tensor:
    return torch.clamp_min(x, 0, out=out)


def _silu(x: Tensor, *, out: Tensor, inplace: bool = False) -> Tensor:
    return torch.ops.aten.silu.out(x, out=out)


def _gelu(x: Tensor, *, out: Tensor, approximate: str = "none") -> Tensor:
    """Its quick kernel takes only contiguous tensors, which these are in the order of memory."""
    order = sorted(range(x.ndim), key=out.stride, reverse=True)
    F.gelu(x.permute(order), approximate=approximate, out=out.permute(order))  # type: ignore[call-arg]
    return out


# A function that takes `out=`, then the ops that it computes. They keep a floating dtype.
_FORMS: list[tuple[Callable, ...]] = [
    (torch.add, torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__),
    (torch.sub, torch.sub, Tensor.sub, Tensor.__sub__),
    (torch.mul, torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__),
    (torch.div, torch.div, Tensor.div, Tensor.__truediv__),
    (torch.exp, torch.exp, Tensor.exp),
    (torch.sigmoid, torch.sigmoid, Tensor.sigmoid),
    (torch.tanh, torch.tanh, Tensor.tanh),
    (_relu, torch.relu, Tensor.relu, F.relu),
    (_silu, F.silu),
    (_gelu, F.gelu),
]
_WITH_OUT = {op: with_out for with_out, *ops in _FORMS for op in ops}


def in_huge_pages(op: Callable, *args: object) -> Callable:
    """`op`, made to write into such memory if that is sure to change nothing else."""
    tensors = tuple(arg for arg in args if type(arg) not in _NUMBERS)
    if op not in _WITH_OUT or type(args[0]) is not Tensor or not reaches_kernel_unchanged(tensors):  # type: ignore[arg-type]
        return op
    if torch.is_grad_enabled() and any_requires_grad(*tensors):
        return op
    forms = {(x.dtype, x.device) for x in tensors}  # type: ignore[attr-defined]
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))  # type: ignore[attr-defined]
    model = next((x for x in tensors if isinstance(x, Tensor) and x.shape == shape), None)
    if len(forms) > 1 or model is None or not model.is_floating_point():
        return op
    return partial(_WITH_OUT[op], out=native.advised(torch.empty_like(model)))


def is_huge(data: object) -> bool:
    return type(data) is Tensor and data.is_cpu and data.nbytes >= native.HUGE_PAGE_THRESHOLD
