"""Every private PyTorch name that njt uses. tests/test_private_torch.py pins each one."""

import ctypes

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

functorch_is_active = torch._C._are_functorch_transforms_active


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a compiler's stand-in, which has sizes but no data."""
    return type(tensor) is not torch.Tensor and isinstance(tensor, (FakeTensor, FunctionalTensor))


def parallel_for_address() -> int:
    """The address of `torch_parallel_for`, the C entry to PyTorch's thread pool."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0
