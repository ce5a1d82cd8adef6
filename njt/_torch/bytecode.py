"""How the calling code wrote an index. `x[0]` and `x[i]` give PyTorch the same arguments."""

import dis
import functools
import traceback
from types import CodeType, FrameType

from njt._torch.callers import is_outside_torch_and_njt, users_frame

_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR")
_COPIES = ("COPY", "DUP_TOP_TWO")  # of the tensor and the key, in `x[i] += y`
_NAMES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def caller_is_in_a_loop() -> bool:
    """Whether the code that njt.vectorize is running is in a loop or a comprehension."""
    for frame, _ in traceback.walk_stack(users_frame()):
        if frame.f_globals.get("__name__") == "njt.vectorize.api":
            break
        if is_outside_torch_and_njt(frame) and any(
            start <= frame.f_lasti <= end for start, end in _loops_of(frame.f_code)
        ):
            return True
    return False


def index_is_computed(place: int) -> bool:
    """Whether the caller wrote `x[key]`, with more than a constant as the item at `place`."""
    frame = users_frame()
    steps = [step for step in _steps_of(frame.f_code) if step.offset <= frame.f_lasti]
    last = steps.pop()
    if last.opname not in _SUBSCRIPTS and (last.opname, last.argrepr) != ("BINARY_OP", "[]"):
        return False
    while steps[-1].opname in _COPIES:
        steps.pop()
    if steps[-1].opname == "BUILD_TUPLE":
        later, pushed = steps.pop().argval - 1 - place, 0
        while steps and pushed < later:
            step = steps.pop()
            pushed += dis.stack_effect(step.opcode, step.arg)
        if pushed > later:  # one instruction loads two variables
            return True
    return bool(steps) and steps[-1].opname not in _CONSTANTS


def numbers_being_searched(frame: FrameType) -> list[int]:
    """The ints in the container of a running `key in container`, if that is a literal or a name."""
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] != "CONTAINS_OP":
        return []
    load = [step for step in _steps_of(frame.f_code) if step.offset < frame.f_lasti][-1]
    container = load.argval
    if load.opname.startswith(_NAMES):
        name = container[-1] if isinstance(container, tuple) else container  # two loads in one
        container = frame.f_locals.get(name, frame.f_globals.get(name))
    is_hashed = isinstance(container, (set, frozenset, dict))
    return [key for key in container if type(key) is int] if is_hashed else []


@functools.lru_cache(maxsize=64)
def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=64)
def _loops_of(code: CodeType) -> list[tuple[int, int]]:
    # From Python 3.12 on, the code after an exception handler is reached by a jump back too.
    jumps = (
        step
        for step in _steps_of(code)
        if "JUMP" in step.opname and not step.opname.endswith("NO_INTERRUPT")
    )
    return [(step.argval, step.offset) for step in jumps if step.argval < step.offset]
