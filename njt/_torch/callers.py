"""What PyTorch and its libraries do not pass on, and only the frames of the callers show."""

import dataclasses
import dis
import itertools
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Literal

import torch._refs
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.distributions import Distribution

from njt._torch.autograd import forward_grad_is_enabled
from njt._torch.dynamo import skip_frames
from njt._torch.source import function_named

if TYPE_CHECKING:
    from _typeshed import TraceFunction

# Python up to torch 2.13. In 2.16 it is C++, and has no frame.
_APPLY = getattr(Function.apply, "__code__", None)
APPLY_HAS_A_FRAME = _APPLY is not None
_SEEKERS = (
    "torch._functorch.utils",
    "torch.autograd.function",
    "torch.utils.checkpoint",
    "torch.utils.hooks",
)
_GO_BETWEENS = ("functools", "torch.overrides", "torch._tensor", "torch.nn.functional")


def weight_of_l1_loss() -> Tensor | None:
    """The `weight` of the running `F.l1_loss`, which PyTorch does not pass on to a subclass."""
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
    """Whether a frame lies outside both. Generated code has no module, and counts as PyTorch's."""
    return frame.f_globals.get("__name__", "torch").partition(".")[0] not in ("torch", "njt")


def looking_for_tensors(frame: FrameType) -> Literal["function", "hooks", "checkpoint"] | None:
    """Names the part of autograd that is searching arguments for tensors in `frame`, if any.

    Where `Function.apply` has no frame, only `if_a_function_is_asking` can tell.
    """
    module = frame.f_globals.get("__name__")
    if module not in _SEEKERS:
        return None
    if frame.f_code.co_name.startswith("<") and frame.f_back is not None:  # a comprehension
        frame = frame.f_back
    name = frame.f_code.co_name
    if module == "torch.utils.hooks":
        return "hooks" if name == function_named(module, "_apply_on_tensors") else None
    if module == "torch.utils.checkpoint":
        saver = function_named(module, "save_inputs _NoopSaveInputs")
        return "checkpoint" if name == saver else None
    if name == "unwrap_dead_wrappers" and frame.f_back is not None:
        frame = frame.f_back
    if frame.f_code is not _APPLY:
        return None
    # torch 2.11 saves a checkpoint's arguments by a Function.
    return "checkpoint" if frame.f_locals["cls"].__name__ == "_NoopSaveInputs" else "function"


def if_a_function_is_asking(asker: FrameType, react: Callable[[], None]) -> None:
    """`asker` wants an object's class. If that is for `Function.apply`, react before `forward`.

    In torch 2.16 `apply` is C++, so `asker` is its caller, and looks like one of `isinstance`.
    But only `apply` goes on, within the same instruction, to call Python with forward mode off.
    A trace function waits for that call, and removes itself as soon as there can be none.
    """
    if APPLY_HAS_A_FRAME or not forward_grad_is_enabled():
        return
    for watch in sys.gettrace(), sys.getprofile():
        if isinstance(watch, _Watch):
            watch.asker, watch.instruction, watch.react = asker, asker.f_lasti, react
            return
    _Watch(asker, asker.f_lasti, react).start()


@dataclasses.dataclass
class _Watch:
    asker: FrameType
    instruction: int
    react: Callable[[], None]

    def start(self) -> None:
        # A debugger or a coverage tool stays in place. Beside a profiler too, it is passed on to.
        as_profile = sys.gettrace() is not None and sys.getprofile() is None
        self.install: Callable[..., None] = sys.setprofile if as_profile else sys.settrace
        self.displaced = None if as_profile else sys.gettrace()
        self.install(self)

    def __call__(self, frame: FrameType, event: str, arg: object) -> "TraceFunction | None":
        if event != "call":
            return None
        caller = frame.f_back
        while caller is not None and caller is not self.asker:
            caller = caller.f_back
        if caller is None or caller.f_lasti != self.instruction:
            self.install(self.displaced)
        elif caller is frame.f_back and not forward_grad_is_enabled():
            self.install(self.displaced)
            self.react()
        elif caller is frame.f_back and frame.f_code.co_name == "__torch_function__":  # an op
            self.install(self.displaced)
        return None if self.displaced is None else self.displaced(frame, "call", arg)


skip_frames([_Watch.__call__.__code__])


def context_of_the_running_forward() -> BackwardCFunction | None:
    """The `ctx` of the custom Function whose forward is running, if that takes one.

    If it takes none, torch 2.16 may give that of a forward around it: no frame lies between them.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code is _APPLY:
            return None
        ctx = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if issubclass(type(ctx), BackwardCFunction):
            return None if ctx is torch._C._current_autograd_node() else ctx  # that of a backward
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


def users_frame() -> FrameType:
    """The frame of the code that called njt."""
    return next(_outside_njt())[0]


def users_instruction() -> str:
    """The name of the bytecode that called njt, such as "CONTAINS_OP"."""
    frame = users_frame()
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def users_place() -> tuple[int, int, int]:
    """The frame and the instruction that called njt. It keeps no frame alive."""
    return _place_of(next(_outside_njt())[0])


def places_further_out() -> set[tuple[int, int, int]]:
    """The same for each call of a Python function that the code which called njt is inside."""
    return {_place_of(frame) for frame, _ in itertools.islice(_outside_njt(), 1, None)}


def _place_of(frame: FrameType) -> tuple[int, int, int]:
    return id(frame), id(frame.f_code), frame.f_lasti


def is_checking_a_broadcast() -> bool:
    """Whether PyTorch compares a size with 1 only to see that two shapes fit."""
    checks = Distribution._validate_sample.__code__, torch._refs._broadcast_shapes.__code__
    return any(frame.f_code in checks for frame, _ in itertools.islice(_outside_njt(), 1))
