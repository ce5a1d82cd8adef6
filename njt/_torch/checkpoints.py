"""The state of checkpoints with `use_reentrant=False`, which only their frames show."""

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from njt._torch.source import function_named

_MODULE = "torch.utils.checkpoint"
# Up to torch 2.13 the first of each pair does the work. In 2.16 it only calls the second.
_RUNNER = "checkpoint _checkpoint_impl"
_GENERATOR = "_checkpoint_without_reentrant_generator _checkpoint_without_reentrant_generator_impl"


def _locals_of(names: str, variables: str) -> Iterator[dict[str, Any]]:
    function = function_named(_MODULE, names, variables)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == _MODULE:
            yield frame.f_locals


def running_forward() -> Iterator[object]:
    """Each checkpoint whose function is running for the first time."""
    for names in _locals_of(_RUNNER, "gen"):
        if "gen" in names:
            yield names["gen"].gi_frame.f_locals["new_frame"]


def recomputing() -> Iterator[tuple[object, list[object]]]:
    """Each checkpoint whose function is running again, with the arguments that it saved."""
    for names in _locals_of("unpack_hook", "frame args"):
        if "args" in names:
            yield names["frame"], names["args"]


def check_before_recomputing(check: Callable[[], None]) -> None:
    """Adds a check to the checkpoint that is saving its arguments, to run before it recomputes."""
    checkpoint = next(_locals_of(_GENERATOR, "new_frame"))["new_frame"]
    recompute = checkpoint.recompute_fn

    def checked(*args: object) -> object:
        check()
        return recompute(*args)

    checkpoint.recompute_fn = checked
