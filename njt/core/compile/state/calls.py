"""Watches the functions that a trace runs, and stops a call that a graph would not repeat."""

import abc
import enum
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator, MappingView
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import NoReturn

import torch

from njt._torch.guards import IMPURE_FUNCTIONS, TRACER_PACKAGES, WRAPPER_MODULES


class UnguardableError(BaseException):
    """Stops a trace.

    It is not an `Exception`, so that the traced code does not catch it.

    Its text completes "cannot compile a function that".
    """


class Role(enum.Enum):
    """What the code of a package may depend on."""

    MODEL = enum.auto()  # anything
    HELPER = enum.auto()  # its arguments, and the builtins that it calls for a model
    LIBRARY = enum.auto()  # the attributes of its arguments
    FRAMEWORK = enum.auto()  # only what Dynamo guards, though it may call a model's functions
    TRACER = enum.auto()  # nothing, and neither may its callees


_ROLES = dict.fromkeys(TRACER_PACKAGES, Role.TRACER) | {
    package: role
    for role, packages in {
        Role.MODEL: "os torch.nn torch.ao torch.distributions torch.optim torch.amp.grad_scaler",
        Role.HELPER: "numpy packaging typing_extensions",
        Role.LIBRARY: "njt.hf einops einx",
        Role.FRAMEWORK: "njt torch torch.nn.attention torch.nn.parallel",
        Role.TRACER: "sympy mpmath warnings _py_warnings importlib _frozen_importlib "
        "_frozen_importlib_external",
    }.items()
    for package in packages.split()
}
_PURE_PACKAGES = frozenset(
    "builtins abc cmath collections contextvars decimal functools itertools math numpy operator re "
    "sre string struct thread torch types typing warnings weakref".split()
)
_IMPURE_BUILTINS = frozenset("print open input breakpoint eval exec globals fromfile".split())
_PURE_BUILTINS = frozenset(
    "_getframe _getframemodulename getrecursionlimit intern exc_info fspath".split()
)
# The collector runs a finalizer anywhere. The others are transformers', and act only once.
_UNWATCHED = ("__del__", "warning_once", "info_once")
# It runs subclass hooks, which any package may add, only until it has cached their answer.
_ABC_CHECK = abc.ABCMeta.__subclasscheck__.__code__
# Transformers' own, which prepare a model once and keep no tensor. What they change may stay.
_SET_UPS = ("_can_set_attn_implementation", "install_all_output_capturing_hooks")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of `type.__flags__`


def role_of(module_name: object) -> Role:
    """The role of the innermost package that has one. Unknown code is a model's."""
    name = top = str(module_name)
    while name and name not in _ROLES:
        top, name = name, name.rpartition(".")[0]
    return _ROLES.get(name, Role.HELPER if top in sys.stdlib_module_names else Role.MODEL)


def _is_pure_package(module_name: object) -> bool:
    return str(module_name).partition(".")[0].lstrip("_") in _PURE_PACKAGES


def _is_pure_class(kind: type) -> bool:
    is_stateful = hasattr(kind, "__next__") or kind is torch.Generator
    return _is_pure_package(kind.__module__) and not (is_stateful or ".random" in kind.__module__)


def is_pure(function: BuiltinFunctionType) -> bool:
    """Whether a function that is written in C is known to keep no state of its own."""
    owner, name = function.__self__, function.__name__
    if name in _IMPURE_BUILTINS or name in _PURE_BUILTINS:
        return name in _PURE_BUILTINS
    if function.__module__ is not None or isinstance(owner, ModuleType):
        return _is_pure_package(function.__module__)
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    definer = next((base for base in reversed(bases) if name in vars(base)), type)
    return definer.__module__ == "builtins" or _is_pure_class(definer)  # a generator's `send`


def opaque_class_of(value: object) -> type | None:
    """A class of `value` that is written in C, and has state that Python cannot see."""
    kind = type(value)
    for base in kind.__mro__:
        is_native = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        is_native = is_native or type(vars(base).get("__new__")) is BuiltinFunctionType
        is_binding = base.__module__.startswith("_cython") or (
            base.__module__ == "pybind11_builtins" and kind.__module__.startswith("torch")
        )
        if is_native and not is_binding and not _is_pure_class(base):
            return base
    if isinstance(value, functools.partial) and isinstance(value.func, BuiltinFunctionType):
        return None if is_pure(value.func) else kind  # no profiler sees a call from C
    hides_parts = issubclass(
        kind, (MappingView, memoryview, operator.attrgetter, operator.methodcaller)
    )
    return kind if hides_parts else None


@contextmanager
def watching(
    on_call: Callable[[CodeType, dict[str, object], Role], None],
    on_return: Callable[[CodeType, object], None],
    on_set_up: Callable[[], Callable[[], None]],
) -> Iterator[None]:
    """Reports the Python functions that this thread runs, and stops a model's impure calls.

    `on_set_up` runs before a library's one-time preparation, and its result runs after it.

    Raises:
        UnguardableError: In place of a call such as `print` or `random.random`.
    """
    roles: dict[object, Role] = {}
    muted: FrameType | None = None
    after_muted: list[Callable[[], None]] = []

    def role_in(frame: FrameType) -> Role:
        name = frame.f_globals.get("__name__")
        return roles.get(name) or roles.setdefault(name, role_of(name))

    def model_behind(frame: FrameType | None) -> FrameType | None:
        while frame is not None and role_in(frame) is Role.HELPER:
            frame = frame.f_back
        return frame if frame is not None and role_in(frame) is Role.MODEL else None

    def refuse(name: str, caller: FrameType) -> NoReturn:
        raise UnguardableError(f"calls {name} at {caller.f_code.co_filename}:{caller.f_lineno}")

    def enter(frame: FrameType) -> None:
        role, code = role_in(frame), frame.f_code
        if role is Role.HELPER and model_behind(frame) is None:
            role = Role.FRAMEWORK
        if code.co_name in IMPURE_FUNCTIONS.get(frame.f_globals.get("__name__", ""), ()):
            outer = frame.f_back
            while outer is not None and outer.f_globals.get("__name__") in WRAPPER_MODULES:
                outer = outer.f_back
            if caller := model_behind(outer):
                refuse(code.co_name, caller)
        on_call(code, frame.f_globals, role)

    def profile(frame: FrameType, event: str, value: object) -> None:
        nonlocal muted
        if muted is not None:
            if frame is muted and event == "return":
                muted = None
                while after_muted:
                    after_muted.pop()()
        elif event == "call":
            code = frame.f_code
            if role_in(frame) is Role.TRACER or code.co_name in _UNWATCHED or code is _ABC_CHECK:
                muted = frame
            elif code.co_name in _SET_UPS:
                muted = frame
                after_muted.append(on_set_up())
            else:
                enter(frame)
        elif event == "return":
            on_return(frame.f_code, value)
        elif event == "c_call" and isinstance(value, BuiltinFunctionType):
            caller = model_behind(frame)
            if caller is not None and not is_pure(value):
                refuse(value.__qualname__, caller)

    outer, collects = sys.getprofile(), gc.isenabled()
    gc.disable()  # its callbacks and finalizers would pass for the function's own calls
    sys.setprofile(profile)
    try:
        yield
        if sys.getprofile() is not profile:
            raise UnguardableError("replaces the profiler, or ignores the error that stops a trace")
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if collects:
            gc.enable()
        if outer is not None and not callable(outer):  # cProfile's, which is written in C
            outer.enable()
