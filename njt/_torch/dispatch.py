"""The dispatcher, its ops, and wrapper subclasses."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from njt._torch.functorch import forward_ad_is_active, functorch_is_active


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


def parallel_for_address() -> int:
    """The address of `torch_parallel_for`, the C entry to PyTorch's thread pool."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# Dispatch

make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
refuse_data_pointer = torch._C._set_throw_on_mutable_data_ptr
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_any_torch_function = torch._C.DisableTorchFunction
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
with_torch_function = torch._C._EnableTorchFunction
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator

# With these keys autograd makes a missing gradient by zeros_like, not from the C++ sizes.
NESTED_KEYS = DispatchKeySet(DispatchKey.NestedTensor).add(DispatchKey.AutogradNestedTensor)
_TRANSFORM_KEYS = (
    *("AutogradFunctionality", "ADInplaceOrView", "FuncTorchBatched", "FuncTorchVmapMode"),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
    *("Conjugate", "Negative", "ZeroTensor"),
)


@contextlib.contextmanager
def as_if_called_from_python() -> Iterator[None]:
    """Inside `__torch_dispatch__`: track views and versions again, and call torch functions.

    Lazy conjugation and negation are off there too, so ops would read such a view's raw memory.
    """
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
        with_torch_function(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def with_transforms() -> Iterator[None]:
    """Inside an op's kernel, where autograd and vmap are off: let both work again."""
    with contextlib.ExitStack() as stack:
        for name in _TRANSFORM_KEYS:
            key = getattr(DispatchKey, name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


mode_count: Callable[[], int] = torch._C._len_torch_function_stack


def insert_mode(mode: object, modes_below: int) -> None:
    """Enters a torch function mode below those that were entered later, and will leave earlier."""
    above = [torch._C._pop_torch_function_stack() for _ in range(mode_count() - modes_below)]
    for each in mode, *reversed(above):
        torch._C._push_on_torch_function_stack(each)


@contextlib.contextmanager
def without_mode(mode: object) -> Iterator[None]:
    modes = [torch._C._get_function_stack_at(at) for at in range(mode_count())]
    remove_mode(mode)
    try:
        yield
    finally:
        for at, each in enumerate(modes):
            if each is mode:
                insert_mode(mode, at)


def remove_mode(mode: object) -> None:
    modes = [torch._C._pop_torch_function_stack() for _ in range(mode_count())]
    for each in reversed(modes):
        if each is not mode:
            torch._C._push_on_torch_function_stack(each)


def qualified_name(op: Any) -> str:
    """The name of an overload or of its packet, such as "aten::add"."""
    return getattr(op, "overloadpacket", op)._qualified_op_name


def is_python_composite(op: Any) -> bool:
    """Whether Python code, registered through `torch.library`, defines `op` by other ops."""
    if isinstance(op, OpOverloadPacket):
        return all(is_python_composite(getattr(op, name)) for name in op.overloads())
    return f"{op.name().replace('::', '/')}/CompositeImplicitAutograd" in torch.library._impls


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run such an op's definition. `op.decompose` would come back to `__torch_function__`."""
    key = DispatchKey.AutogradNestedTensor
    return torch.library.get_kernel(op, key).call_boxed(DispatchKeySet(key), *args, **kwargs)


def output_names(op: Any) -> list[str]:
    """The names of the `out` arguments of an overload."""
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def tensor_arguments(op: Any) -> dict[int, str]:
    """The names of an overload's arguments that are tensors, optional or not, by position."""
    tensor, arguments = torch._C.OptionalType.ofTensor(), op._schema.arguments
    return {at: each.name for at, each in enumerate(arguments) if each.type.isSubtypeOf(tensor)}


def argument_defaults(op: Any) -> tuple:
    """The default of each argument of an overload, or None where it has none."""
    return tuple(argument.default_value for argument in op._schema.arguments)


def has_kernel(op: Any, device_type: str) -> bool:
    """Whether an aten overload has a kernel of its own for a "cpu" or "cuda" device."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), device_type.upper())


def has_autocast_kernel(name: str, device_type: str) -> bool:
    """Whether autocast changes the arguments of an aten overload, such as "softmax.int"."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
