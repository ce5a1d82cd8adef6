"""What PyTorch and its libraries do not pass on, and only the frames of the callers show."""

import dis
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Literal

import torch._refs
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.distributions import Distribution

_GO_BETWEENS = ("functools", "torch.overrides", "torch._tensor", "torch.nn.functional")


def weight_of_l1_loss() -> Tensor | None:
    """The weight given to the `F.l1_loss` that is running, which it keeps from a subclass."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        # Each torch function mode adds a call without it.
        if frame.f_code is F.l1_loss.__code__ and frame.f_locals["weight"] is not None:
            return frame.f_locals["weight"]
    return None


def accelerate_is_sharding() -> bool:
    """Whether one of accelerate's two ways to deal batches to ranks is asking for the batches."""
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and any(
        isinstance(
            frame.f_locals.get("self"), (module.BatchSamplerShard, module.DataLoaderDispatcher)
        )
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals is vars(module)
    )


def accelerate_is_gathering() -> bool:
    """Whether accelerate's `gather` calls this collective. Nothing else holds its buffers."""
    return _nearest_module_outside() == "accelerate.utils.operations"


def _nearest_module_outside() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_outside_torch_and_njt(frame):
        frame = frame.f_back
    return "" if frame is None else frame.f_globals["__name__"]


def is_outside_torch_and_njt(frame: FrameType) -> bool:
    """Generated code, which has no module, is PyTorch's."""
    return frame.f_globals.get("__name__", "torch").partition(".")[0] not in ("torch", "njt")


def looking_for_tensors(frame: FrameType) -> Literal["function", "hooks", "checkpoint"] | None:
    """What `frame` serves, if it is one by which autograd picks the tensors out of arguments."""
    module = frame.f_globals.get("__name__")
    if module not in ("torch._functorch.utils", "torch.utils.hooks", "torch.utils.checkpoint"):
        return None
    if frame.f_code.co_name.startswith("<") and frame.f_back is not None:  # a comprehension
        frame = frame.f_back
    name, caller = frame.f_code.co_name, frame.f_back
    if name == "_apply_on_tensors":
        return "hooks"
    if name == "unwrap_dead_wrappers" and caller is not None:
        function = caller.f_locals.get("cls")  # torch 2.11 saves a checkpoint's arguments by one
        if getattr(function, "__name__", None) != "_NoopSaveInputs":
            return "function"
        return "checkpoint"
    return "checkpoint" if name == "save_inputs" else None


def context_of_the_running_forward() -> BackwardCFunction | None:
    """The `ctx` of the custom Function whose forward is running, if that takes one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code is Function.apply.__func__.__code__:  # type: ignore[attr-defined]
            return None
        ctx = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if isinstance(ctx, BackwardCFunction):
            return ctx
    return None


def _outside_njt() -> Iterator[tuple[FrameType, int]]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] != "njt" and module not in _GO_BETWEENS:
            yield frame, line


def einops_is_asking() -> bool:
    """Whether the nearest caller outside PyTorch and njt is einops."""
    return _nearest_module_outside().partition(".")[0] == "einops"


def users_line() -> str:
    """Where the code that called njt is, as the end of a sentence."""
    for frame, number in _outside_njt():
        name = frame.f_code.co_filename
        line = linecache.getline(name, number).strip()
        return f", at {name}:{number}" + (f", in `{line}`" if line else "")
    return ""


def users_instruction() -> str:
    """The name of the bytecode that called njt, such as "CONTAINS_OP"."""
    frame, _ = next(_outside_njt())
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_checking_a_broadcast() -> bool:
    """Whether PyTorch compares a size with 1 only to see that two shapes fit."""
    checks = Distribution._validate_sample.__code__, torch._refs._broadcast_shapes.__code__
    return any(frame.f_code in checks for frame, _ in itertools.islice(_outside_njt(), 1))
