"""The compiler's stand-ins for tensors and sizes. Nothing here touches its state."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental._constant_symnode import ConstantIntNode

from njt._torch.functorch import functorch_is_active


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a compiler's stand-in, which has sizes but no data."""
    if type(tensor) is not torch.Tensor:
        return isinstance(tensor, (FakeTensor, FunctionalTensor))
    if functorch_is_active() and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return is_traced(torch._C._functorch.get_unwrapped(tensor))
    return False


constant_bool_node = torch._C._get_constant_bool_symnode
constant_int_node = ConstantIntNode
assert_on_device = torch._assert_async
ASSERT_OP = torch.ops.aten._assert_async.msg  # what a graph records for it
check_symbolic = torch._check


def is_known_contiguous(tensor: Tensor, memory_format: torch.memory_format) -> bool:
    """False, not an error, if the answer depends on a size that a graph reads from data."""
    return torch._prims_common.is_contiguous_for_memory_format_or_false(
        tensor, memory_format=memory_format
    )


def is_functional(tensor: Tensor) -> bool:
    """Whether AOTAutograd records a change to this tensor as an op that is out of place."""
    return isinstance(tensor, FunctionalTensor)


def apply_pending_changes(tensor: Tensor) -> None:
    """Bring a functional tensor up to date with changes that were made through its views."""
    if is_functional(tensor):
        torch._sync(tensor)
