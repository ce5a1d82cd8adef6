"""A checkpoint runs its function again in backward, when the scope has closed. This reopens it."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from njt._torch.autograd import (
    forward_grad_is_enabled,
    replace_saved_tensors_hooks,
    saved_tensors_hooks,
)
from njt._torch.dynamo import run_eagerly
from njt.core.scope import thread


class _InScope:
    def __init__(self, scope: Any, function: Callable[..., Any]) -> None:
        self.scope, self.function = scope, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.active is self.scope:
            return self.function(*args, **kwargs)

        def run() -> Any:
            with contextlib.ExitStack() as contexts:
                for context in [*(make() for make in self.scope.contexts), self.scope]:
                    contexts.enter_context(context)
                return self.function(*args, **kwargs)

        return run_eagerly(run)


def keep_scope(scope: Any) -> None:
    """Call this before each op."""
    # The usual kind runs again when a saved tensor is first unpacked.
    hooks = saved_tensors_hooks()
    if hooks is not None and type(hooks[1]) is not _InScope:
        replace_saved_tensors_hooks(hooks[0], _InScope(scope, hooks[1]))
    # The reentrant kind is a custom Function, which keeps the function as `ctx.run_function`.
    if not forward_grad_is_enabled() and not torch.is_inference_mode_enabled():
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_varnames[:2] == ("ctx", "run_function"):
                context = frame.f_locals["ctx"]
                function = getattr(context, "run_function", None)
                if function is not None and type(function) is not _InScope:
                    context.run_function = _InScope(scope, function)
