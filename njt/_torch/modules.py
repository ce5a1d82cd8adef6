"""Where `nn.Module` keeps its children and its hooks. PyTorch has no public way to list hooks."""

from collections.abc import Callable, Mapping

from torch import nn
from torch.nn.modules import module as _module

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Its other containers, which do not change what a call runs.
BOOKKEEPING = frozenset(
    name for name in vars(nn.Module()) if name[0] == "_" and name not in (*HOOKS, "_modules")
)


def global_hooks() -> list[Mapping[int, Callable]]:
    """The live tables of the hooks that run for every module."""
    return [getattr(_module, f"_global{name}") for name in HOOKS]
