"""Puts the user's call, and its shapes, in front of an error's message."""

import functools
import itertools
import reprlib
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from njt._torch.dispatch import OpOverload, OpOverloadPacket
from njt.core.bases import JaggedBase, TwoLevelBase
from njt.core.rules import spelling_of
from njt.core.scope import open_scopes, scope_for_a_batch, waiting_scopes

_P = ParamSpec("_P")
_T = TypeVar("_T")
_ERRORS_TO_EXPLAIN = (RuntimeError, IndexError, ValueError, TypeError, NotImplementedError)

_warned: set[str] = set()


def public(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make the errors of one of njt's own functions name the call, as those of rules do."""
    return explaining(f"njt.{function.__name__}")(function)


def explaining(
    name: str, shown: int | None = None
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Make a function's errors name a call of `name`, with all its arguments or the first few."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def explained(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            try:
                if (open_scopes or waiting_scopes) and (scope := scope_for_a_batch()) is not None:
                    return scope.call_njt(function, args, kwargs)
                return function(*args, **kwargs)
            except Exception as error:
                explain(error, name, args[:shown], kwargs)
                raise

        return explained

    return decorate


def explain(error: Exception, called: Any, args: tuple, kwargs: dict | None) -> None:
    """Put the user's call in front of an error's message. The outermost call has the last word."""
    if type(error) in _ERRORS_TO_EXPLAIN and len(error.args) == 1:
        reason = vars(error).setdefault("_njt_reason", error.args[0])
        error.args = (f"{_describe_call(called, args, kwargs or {})}: {reason}",)


def _describe_call(called: Any, args: tuple, kwargs: dict) -> str:
    parts = [*map(_describe, args), *(f"{key}={_describe(value)}" for key, value in kwargs.items())]
    return f"{_spelling(called)}({', '.join(parts)})"


def _spelling(called: Any) -> str:
    if isinstance(called, (str, OpOverload, OpOverloadPacket)):
        return str(called)
    name = spelling_of(called) or torch.overrides.resolve_name(called)
    return name or getattr(called, "__name__", repr(called))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        kind = "jagged" if isinstance(value, JaggedBase) else getattr(value, "_kind", "dense")
        return f"{kind}{list(value.shape)}"
    if isinstance(value, TwoLevelBase):
        return f"two-level{list(value.shape)}"
    if isinstance(value, (list, tuple)):
        shown = [*map(_describe, value[:6]), *(["..."] if len(value) > 6 else [])]
        return f"[{', '.join(shown)}]" if isinstance(value, list) else f"({', '.join(shown)})"
    text = reprlib.repr(value)
    return f"<{type(value).__name__}>" if "\n" in text else text


def warn_once(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, at the user's line, the first time in a process that `message` comes up."""
    if message not in _warned:
        _warned.add(message)
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
        depth = sum(1 for _ in itertools.takewhile({"njt", "torch"}.__contains__, packages))
        warnings.warn(message, category, stacklevel=depth + 1)
