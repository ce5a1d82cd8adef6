"""Looks in PyTorch's code for the functions whose frames njt knows by name."""

import functools
import importlib.util
from collections.abc import Iterator
from importlib.abc import InspectLoader
from types import CodeType

import torch


def code_in(module: str) -> Iterator[CodeType]:
    """The code of a module and of all its functions, found without importing it."""
    spec = importlib.util.find_spec(module)
    loader = spec and spec.loader
    whole = loader.get_code(module) if isinstance(loader, InspectLoader) else None
    pending = [] if whole is None else [whole]
    while pending:
        code = pending.pop()
        yield code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.cache
def function_named(module: str, names: str, variables: str = "") -> str:
    """The one of `names` that this torch has, with those local `variables`. Raises if none.

    A search of the stack for a name that is gone would find nothing, and so skip a check.
    """
    for code in code_in(module):
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        if code.co_name in names.split() and own.issuperset(variables.split()):
            return code.co_name
    wanted = " or ".join(names.split()) + (f" (with {variables})" if variables else "")
    raise RuntimeError(
        f"njt cannot check this call on torch {torch.__version__}, where it does not find "
        f"{wanted} in {module}. Upgrade njt"
    )
