"""Whether a call comes from PyTorch's own code for a `PackedSequence`, which no mode sees whole."""

import sys
from types import FrameType

from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

_HOMES = ("torch.nn.utils.rnn", "torch.nn.modules.rnn")


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("njt."):
        frame = frame.f_back
    return frame


def rnn_code_is_asking() -> bool:
    frame = _caller()
    return frame is not None and frame.f_globals.get("__name__") in _HOMES


def input_being_packed() -> Tensor | None:
    """What `pack_padded_sequence` was given, if that is the caller."""
    frame = _caller()
    is_packing = frame is not None and frame.f_code is pack_padded_sequence.__code__
    return frame.f_locals["input"] if frame is not None and is_packing else None
