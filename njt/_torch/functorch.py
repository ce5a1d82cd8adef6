"""`torch.func` transforms, forward-mode AD and dispatch modes."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

functorch_is_active = torch._C._are_functorch_transforms_active


def forward_ad_is_active() -> bool:
    return forward_ad._current_level >= 0


is_vmapped = torch._C._functorch.is_batchedtensor


def inside_torch_func_grad() -> bool:
    """True even in `__torch_dispatch__`, where the transforms themselves are suspended."""
    reason = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    return reason is not None and "torch.func" in reason


def outside_transforms() -> contextlib.AbstractContextManager[None]:
    """Make ordinary tensors, fit to be cached, whatever mode or transform the caller is in."""
    if (
        torch.is_inference_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return _leave_transforms()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _leave_transforms() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C._DisableFuncTorch())
        yield


def without_functorch_wrappers(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        if torch._C._functorch.is_batchedtensor(tensor):
            raise RuntimeError("vmap cannot map over lengths or offsets")
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def below_wrappers(tensor: Tensor) -> Tensor:
    """Unwraps a tensor of `torch.func`, down to the one that holds its memory and version."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


# Inside, a custom Function applies as it does with no transform active.
below_transforms = temporarily_clear_interpreter_stack
