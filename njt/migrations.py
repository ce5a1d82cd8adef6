"""All that only serves to open what an earlier release saved."""

import enum
import os
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import IO

import torch
from torch import nn
from torch.serialization import MAP_LOCATION

from njt._torch.tensors import is_reading_the_older_container

# A name that pickles hold -> where that function or class is now.
_MOVED = {
    "njt.core.nested_int:NestedInt": "njt.core.structure.nested_int:NestedInt",
    "njt.core.nested_int:_Node": "njt.core.structure.nested_int:_Node",
    "njt.core.ragged:Ragged": "njt.core.structure.ragged:Ragged",
    "njt.core.ragged:_Identity": "njt.core.structure.ragged:_Identity",
    "njt.hf.forward:UnpaddedForward": "njt.migrations:_UnpaddedForward",
    "njt.hf.models:Head": "njt.migrations:_Head",
    "njt.ops.common.per_sequence:PerformanceWarning": "njt.ops.common.fallback:PerformanceWarning",
    "njt.ops.common.per_sequence:strict": "njt.ops.common.fallback:strict",
    "njt.ops.per_sequence:PerformanceWarning": "njt.ops.common.fallback:PerformanceWarning",
    "njt.ops.per_sequence:map": "njt.ops.map:map",
    "njt.ops.per_sequence:strict": "njt.ops.common.fallback:strict",
    "njt.vectorize.check:check": "njt.check:check",
}
_OLDER_CONTAINER = (
    "this jagged tensor was saved in format 1 with _use_new_zipfile_serialization=False, so its "
    "offsets come later in the file. Open it with njt.load_format_1, in place of torch.load"
)
_INDICES = ("offsets", "lengths", "minor_offsets")

_State = dict[str, object]
# While `load_format_1` reads a file: what it does with the stored form of each batch.
_reading: ContextVar[Callable[[_State], _State] | None] = ContextVar("reading", default=None)


def keep_old_names(*packages: str) -> None:
    """Let pickle find what has moved out of `packages`. Call this once they are imported."""
    for old, new in _MOVED.items():
        if old.startswith(packages):
            (old_module, old_name), (module, name) = old.split(":"), new.split(":")
            home = sys.modules.setdefault(old_module, types.ModuleType(old_module))
            setattr(home, old_name, getattr(sys.modules[module], name))


def load_format_1(
    f: str | os.PathLike[str] | IO[bytes],
    map_location: MAP_LOCATION = None,
    *,
    weights_only: bool = True,
) -> object:
    """Open a file of format 1 that `torch.load` refuses. The arguments are those of `torch.load`.

    Two kinds of file need this: one that was saved with `_use_new_zipfile_serialization=False`,
    and one with gaps or two ragged dims that you load to the meta device. The file is read twice,
    first for the indices of its batches and then for everything else. Newer formats open too.
    On torch 2.16 the first kind needs `weights_only=False`, so open it only if you trust it.

    Examples:
        >>> import io
        >>> file = io.BytesIO()
        >>> torch.save(njt.nested_tensor([[1, 2], [3]]), file, _use_new_zipfile_serialization=False)
        >>> njt.load_format_1(io.BytesIO(file.getvalue()), weights_only=False).tolist()
        [[1, 2], [3]]
    """
    indices: list[_State] = []

    def collect(state: _State) -> _State:
        indices.append({name: state[name] for name in _INDICES if name in state})
        no_sequences = {"offsets": bytes(8), "lengths": None, "minor_offsets": None, "dims": (1,)}
        return state | no_sequences

    def read(location: MAP_LOCATION, step: Callable[[_State], _State]) -> object:
        token = _reading.set(step)
        try:
            return torch.load(f, location, weights_only=weights_only)
        finally:
            _reading.reset(token)

    start = 0 if isinstance(f, (str, os.PathLike)) else f.tell()
    read("cpu", collect)
    if not isinstance(f, (str, os.PathLike)):
        f.seek(start)
    in_order = iter(indices)
    return read(map_location, lambda state: state | next(in_order))


load_format_1.__module__ = "njt"


def batch_state(version: int, state: _State) -> _State:
    """The stored form of a batch, with the fields that its format lacked.

    Format 1 holds the indices as tensors, which have no data yet while PyTorch's older container is
    read, and none at all on the meta device.
    """
    if version != 1:
        return state
    if (step := _reading.get()) is not None:
        state = step(state)
    elif is_reading_the_older_container():
        raise RuntimeError(_OLDER_CONTAINER)
    return state | {"attributes": {}}


def sampler_state(state: dict[str, object]) -> dict[str, object]:
    """The state of a `TokenBatchSampler`, with the fields that its release lacked."""
    if "_ranks" in state:
        return state
    state = {"shard": True, "_step_count": None} | state
    ranks = state.pop("rank"), state.pop("world_size")
    given = (None, None) if state.pop("_assumes_one_rank", False) else ranks
    return state | {"_ranks": ranks, "_given": given}


# In format 1, an unpadded model was a stock one with an object as its own `forward`.

_Head = enum.Enum("_Head", "NONE EACH_TOKEN NEXT_TOKEN SPAN FIRST_TOKEN LAST_TOKEN")


class _UnpaddedForward:
    """Takes itself off its model, and unpads that anew, as soon as pickle has made both."""

    model: nn.Module
    replaced_forward: Callable[..., object] | None
    replaced_generate: Callable[..., object] | None
    replaced_attention: str | None

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if vars(self.model):
            self._migrate()
        else:  # this object is part of the model's state, which pickle sets next
            vars(self.model)["__setstate__"] = self._set_model_state

    def _set_model_state(self, state: dict[str, object]) -> None:
        del vars(self.model)["__setstate__"]
        self.model.__setstate__(state)
        self._migrate()

    def _migrate(self) -> None:
        state = vars(self.model)
        for name, replaced in (
            ("forward", self.replaced_forward),
            ("generate", self.replaced_generate),
        ):
            if state.get(name) in (self, self.generate):
                del state[name]
                state |= {} if replaced is None else {name: replaced}
        if state["config"]._attn_implementation == "njt":
            state["config"]._attn_implementation = self.replaced_attention or "sdpa"
        sys.modules["njt.hf"].unpad(self.model)  # pickle has imported it to find this class

    # For a file that holds the method itself.

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.model.forward(*args, **kwargs)

    def generate(self, *args: object, **kwargs: object) -> object:
        return self.model.generate(*args, **kwargs)  # type: ignore[operator]
