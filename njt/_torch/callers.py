"""What PyTorch and its libraries do not pass on, and only the frames of the callers show."""

import sys
import traceback
from types import FrameType
from typing import Literal

import torch.nn.functional as F
from torch import Tensor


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
