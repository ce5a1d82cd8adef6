"""What DTensor and the collectives do with a tensor, where only their frames tell."""

import functools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType

import torch
import torch.distributed as dist
from torch import Tensor

from njt._torch.source import function_named
from njt._torch.tensors import tree_leaves

COLLECTIVES = "torch.distributed.distributed_c10d"
_DTENSOR = "torch.distributed.tensor"

_QUESTIONS = Tensor.is_complex, Tensor.dtype.__get__  # type: ignore[attr-defined]
_ONLY_READ = "input input_list input_tensor input_tensor_list scatter_list".split()
_SENDERS = "send isend gather gather_single all_gather".split()  # which only read `tensor`


def collective_about_to_write(called: object, x: Tensor, or_read: bool = False) -> str | None:
    """The name of the collective that makes this call, if it will then write to `x`.

    A collective is a torch function for only one of its arguments, and on torch 2.11 most are none.
    Of the other arguments it asks only the dtype.
    """
    if called not in _QUESTIONS or not (dist.is_available() and dist.is_initialized()):
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if frame.f_globals.get("__name__") == COLLECTIVES and code.co_name[0].isalpha():
            read = [*_ONLY_READ, "tensor"] if code.co_name in _SENDERS else _ONLY_READ
            names = [
                name for name in code.co_varnames[: code.co_argcount] if or_read or name not in read
            ]
            if any(each is x for each in tree_leaves([frame.f_locals[name] for name in names])):
                return code.co_name
    return None


def _library_frames() -> Iterator[FrameType]:
    """The frames between this call and the nearest code outside PyTorch and njt."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if not frame.f_globals.get("__name__", "torch.").startswith(("torch.", "njt.")):
            return
        yield frame
        frame = frame.f_back


def _is_in_dtensor(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(_DTENSOR)


def dtensor_is_calling() -> bool:
    """Whether DTensor's own code makes this call, as it does to move or wrap a local tensor."""
    return _DTENSOR in sys.modules and any(map(_is_in_dtensor, _library_frames()))


def is_below_autograd() -> bool:
    """Whether the call comes from C++, or from DTensor's dispatch. Both have the sizes of C++."""
    return any(
        frame.f_code.co_name == "__torch_dispatch__" or _is_in_dtensor(frame)
        for frame in _library_frames()
    )


def dims_to_be_sharded() -> list[int] | None:
    """The dims that the running `from_local` or redistribution shards, or None if none runs."""
    for frame in filter(_is_in_dtensor, _library_frames()) if _DTENSOR in sys.modules else ():
        name = frame.f_code.co_name
        if name == function_named(f"{_DTENSOR}._api", "from_local", "placements"):
            placements = frame.f_locals["placements"]
        elif name == function_named(f"{_DTENSOR}._redistribute", "redistribute_local_tensor"):
            placements = frame.f_locals["target_spec"].placements
        else:
            continue
        return [each.dim for each in placements if hasattr(each, "dim")]
    return None


def dtensor_will_be_handed_out() -> bool:
    """Whether a `from_local` is running, other than for a layer that returns a local tensor."""
    frames = filter(_is_in_dtensor, _library_frames()) if _DTENSOR in sys.modules else ()
    by_name = {frame.f_code.co_name: frame for frame in frames}
    if not by_name or "backward" in by_name:  # that of `to_local`
        return False
    if function_named(f"{_DTENSOR}._api", "from_local", "placements") not in by_name:
        return False
    style = by_name.get("_prepare_input_fn")
    return style is None or not _returns_a_local_tensor(style.f_locals.get("mod"))


def _returns_a_local_tensor(layer: object) -> bool:
    """A style's hook holds a partial function, whose last argument is `use_local_output`."""
    for hook in getattr(layer, "_forward_hooks", {}).values():
        if isinstance(hook, FunctionType) and (hook.__module__ or "").startswith(_DTENSOR):
            cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or ()))
            output_fn = cells["output_fn"].cell_contents if "output_fn" in cells else None
            if isinstance(output_fn, functools.partial) and output_fn.args:
                return bool(output_fn.args[-1])
    return False


def is_dtensor_node(node: object) -> bool:
    """Whether `node` is the `grad_fn` of one of DTensor's own Functions."""
    return getattr(node, "_forward_cls", type).__module__.startswith(_DTENSOR)


def local_tensor_of(x: Tensor) -> Tensor:
    """A DTensor's local tensor, with no link to autograd.

    Other tensors are returned as they are.
    """
    return getattr(x, "_local_tensor", x)


def wait(x: Tensor) -> Tensor:
    """Waits for the functional collective that gave `x`."""
    return torch.ops._c10d_functional.wait_tensor(x)


def largest_of_all_ranks(x: Tensor, group: object) -> Tensor:
    """`group` is as a functional collective gets it: a process group, or the name of one."""
    return wait(torch.ops._c10d_functional.all_reduce(x, "max", group))
