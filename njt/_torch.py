"""Every private PyTorch name that njt uses. tests/test_private_torch.py pins each one."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree

functorch_is_active = torch._C._are_functorch_transforms_active


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a compiler's stand-in, which has sizes but no data."""
    if type(tensor) is not torch.Tensor:
        return isinstance(tensor, (FakeTensor, FunctionalTensor))
    if functorch_is_active() and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return is_traced(torch._C._functorch.get_unwrapped(tensor))
    return False


def forward_ad_is_active() -> bool:
    return forward_ad._current_level >= 0


def reaches_kernel_unchanged(tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether nothing in the dispatcher but autograd would act on an op on these tensors."""
    if torch._C._has_torch_function(tensors) or torch._C._len_torch_dispatch_stack():
        return False
    if functorch_is_active() or forward_ad_is_active():
        return False
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return False
        if not torch._C._has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return not torch._C._is_tracing()


def autograd_kernel(op: Any, save: Callable, backward: Callable) -> Callable[..., torch.Tensor]:
    """The Autograd kernel, taking a keyset, of an op.

    Unlike that of `torch.library.register_autograd`, it serves each level of `torch.func`, in a
    compiled graph too, and refuses forward-mode tangents rather than dropping them.
    """

    def below_autograd(keyset: Any, args: Sequence[Any]) -> torch.Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, *args: Any) -> torch.Tensor:
        keyset, grad_mode = args[-1]
        # A Function turns both modes off, but the outer levels of torch.func still need them.
        with torch.set_grad_enabled(grad_mode), forward_ad._set_fwd_grad_enabled(True):
            result = below_autograd(keyset, args[:-1])
        save(ctx, args[:-1], result)
        return result

    members = {
        "forward": staticmethod(forward),
        "backward": staticmethod(lambda ctx, *grads: (*backward(ctx, *grads), None)),
    }
    name = op.name().partition("::")[2].title().replace("_", "")
    function: Any = type(name, (torch.autograd.function._SingleLevelFunction,), members)

    def kernel(keyset: Any, *args: Any) -> torch.Tensor:
        grad_mode = torch.is_grad_enabled()
        if (grad_mode and torch._C._any_requires_grad(*args)) or forward_ad_is_active():
            with enable_single_level_autograd_function():
                return function.apply(*args, (keyset, grad_mode))
        return below_autograd(keyset, args)

    return kernel


def check_size(condition: bool | torch.SymBool, message: Callable[[], str]) -> None:
    """Raise a RuntimeError unless `condition` holds, in the graph if it depends on data."""
    if condition is False:
        raise RuntimeError(message())
    if torch.compiler.is_dynamo_compiling():
        torch._check(condition)  # Dynamo refuses a message that holds sizes or tensors.
    else:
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


def dynamo_call(function: object) -> tuple[torch.fx.Node, Callable[[str], object]] | None:
    """If Dynamo is adding a call of `function` to its graph, that node and the caller's locals."""
    if "torch._dynamo" not in sys.modules:
        return None
    node = torch._dynamo.utils.get_current_node()
    if node is None or node.target is not function:
        return None
    frame = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    return node, lambda name: frame.symbolic_locals[name].as_python_constant()
