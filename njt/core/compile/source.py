"""What the compiler must know of njt's own source."""

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from njt._torch import dynamo
from njt.core.scope import open_scopes, scope_for_a_batch, waiting_scopes

_F = TypeVar("_F", bound=Callable[..., Any])
_PACKAGE = Path(sys.modules["njt"].__file__ or "").parent


@functools.cache
def source_hash() -> str:
    """A hash of njt's source, for the key of each cached graph, which has njt's rules traced in."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def hide_from_dynamo(*packages: str) -> None:
    """Stops Dynamo from compiling njt's own frames when a user's frame falls back to eager."""
    spaces: list[Any] = [
        vars(module) for name, module in list(sys.modules.items()) if name.startswith(packages)
    ]
    spaces += [
        vars(member)
        for space in spaces
        for member in space.values()
        if isinstance(member, type) and member.__module__ == space["__name__"]
    ]
    members = [member for space in spaces for member in space.values()]
    members += [member.function for member in members if type(member) is _OwnMethod]
    members += [member.fget for member in members if type(member) is property]
    members += [
        member.__func__ for member in members if type(member) in (classmethod, staticmethod)
    ]
    functions: list[Any] = [member for member in members if type(member) is FunctionType]
    functions += [function.__wrapped__ for function in functions if "__wrapped__" in vars(function)]
    codes = {function.__code__ for function in functions if type(function) is FunctionType}
    dynamo.skip_frames(code for code in codes if code.co_filename.startswith(str(_PACKAGE)))


class _OwnMethod:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, x: Any, owner: type | None = None) -> Any:
        if x is not None and dynamo.is_compiling() and dynamo.is_answering_hasattr():
            # Dynamo takes a bound method for missing. For an input it guards on the attribute, and
            # for an object such as this one only on its type.
            return True if x._layout.ragged.traced else self
        if x is not None and (open_scopes or waiting_scopes) and (scope := scope_for_a_batch()):
            return lambda *args, **kwargs: scope.call_njt(self.function, (x, *args), kwargs)
        return self.function.__get__(x, owner)


def own_method(function: _F) -> _F:
    """Decorates a method that `Tensor` lacks, so that `hasattr` finds it in compiled code too."""
    return _OwnMethod(function)  # type: ignore[return-value]
