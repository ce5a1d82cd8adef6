"""What PyTorch and its libraries do not pass on, and only the frames of the callers show."""

import sys
import traceback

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
