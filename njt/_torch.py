"""Every private PyTorch name that njt uses. tests/test_private_torch.py pins each one."""

import ctypes
from collections.abc import Callable

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree

functorch_is_active = torch._C._are_functorch_transforms_active


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a compiler's stand-in, which has sizes but no data."""
    return type(tensor) is not torch.Tensor and isinstance(tensor, (FakeTensor, FunctionalTensor))


def forward_ad_is_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def reaches_kernel_unchanged(tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether nothing in the dispatcher but autograd would act on an op on these tensors."""
    if torch._C._has_torch_function(tensors) or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return False
        if not torch._C._has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return not torch._C._is_tracing()


def check_size(condition: bool | torch.SymBool, message: Callable[[], str]) -> None:
    """Raise a RuntimeError unless `condition` holds, in the graph if it depends on data."""
    if condition is False:
        raise RuntimeError(message())
    torch._check(condition, message)


def parallel_for_address() -> int:
    """The address of `torch_parallel_for`, the C entry to PyTorch's thread pool."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# For attention.
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
is_vmapped = torch._C._functorch.is_batchedtensor
sdpa_priority_order = torch._C._get_sdp_priority_order
flash_attention_forward = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
efficient_attention_forward = torch.ops.aten._efficient_attention_forward.default
efficient_attention_backward = torch.ops.aten._efficient_attention_backward.default
cudnn_attention_forward = torch.ops.aten._cudnn_attention_forward.default
cudnn_attention_backward = torch.ops.aten._cudnn_attention_backward.default
