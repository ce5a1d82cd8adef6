"""Gives njt's choice of library to the linear layers of a model that runs on plain tensors."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from njt._torch.dispatch import without_mode
from njt.hf.models import Arguments, Model, Output
from njt.kernels.products import dense

FASTER: dict[Callable, Callable] = {F.linear: dense.linear, torch.addmm: dense.addmm}


class _FasterLinearLayers(TorchFunctionMode):
    def __torch_function__(
        self, op: Callable, types: tuple, args: tuple = (), kwargs: Arguments | None = None
    ) -> Output:
        return FASTER.get(op, op)(*args, **(kwargs or {}))


class _State(threading.local):
    is_on = False


_MODE, _state, _NOTHING = _FasterLinearLayers(), _State(), contextlib.nullcontext()


def are_faster() -> bool:
    return _state.is_on


def gain_on(model: Model, tokens: int) -> bool:
    """The mode costs the host a little for every op, so the layers must be large."""
    if not dense.ONEDNN_IS_FASTER or torch.compiler.is_compiling():
        return False
    if not dense.pays_off(tokens, 2 * getattr(model.config, "hidden_size", 0) ** 2):
        return False
    if (weight := next(model.parameters(), None)) is None:  # a replica under DataParallel
        return False
    return weight.is_cpu and weight.dtype is torch.float32 and dense.is_left_to_njt()


def made_faster(is_wanted: bool) -> contextlib.AbstractContextManager:
    return _switched(True, _MODE) if is_wanted and not _state.is_on else _NOTHING


def left_alone() -> contextlib.AbstractContextManager:
    """For njt's own code, whose kernels skip the dispatcher only while no mode is on."""
    return _switched(False, without_mode(_MODE)) if _state.is_on else _NOTHING


@contextlib.contextmanager
def _switched(is_on: bool, context: contextlib.AbstractContextManager) -> Iterator[None]:
    _state.is_on = is_on
    try:
        with context:
            yield
    finally:
        _state.is_on = not is_on
