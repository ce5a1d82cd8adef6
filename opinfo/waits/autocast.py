"""CUDA's autocast on the simulated device, by the lists in PyTorch's own header."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..operands import find_nested, map_nested
from .device import DEVICE

_HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"
_libraries: list[torch.library.Library] = []


def _listed(macro: str) -> list[str]:
    """The overloads in one of the header's lists, such as "softmax.int"."""
    body = re.split(r"(?<!\\)\n", _HEADER.read_text().partition(f"#define {macro}(_)")[2])[0]
    names = re.findall(r"_\((\w+)(?:, (\w+))?\)", body)
    return [".".join(filter(None, name)) for name in names] or re.findall(r'"([\w.]+)"', body)


def _is_eligible(arg: Any) -> bool:
    is_there = isinstance(arg, Tensor) and arg.device.type == DEVICE
    return is_there and arg.is_floating_point() and arg.dtype is not torch.float64


def _run_in(choose: Callable[[Any], torch.dtype], op: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = choose((args, kwargs))
    args, kwargs = map_nested(lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
    with torch.autocast(DEVICE, enabled=False):
        return op(*args, **kwargs)


def _widest(arguments: Any) -> torch.dtype:
    dtypes = {x.dtype for x in find_nested(Tensor, arguments) if _is_eligible(x)}
    return torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype(DEVICE)


def _float32_unless_told(op: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        with torch.autocast(DEVICE, enabled=False):
            return op(*args, **kwargs)
    return _run_in(lambda _: torch.float32, op, *args, **kwargs)


_POLICIES: dict[str, Callable[..., Any]] = {
    "LOWER_PRECISION_FP": partial(_run_in, lambda _: torch.get_autocast_dtype(DEVICE)),
    "FP32": partial(_run_in, lambda _: torch.float32),
    "FP32_SET_OPT_DTYPE": _float32_unless_told,
    "DIFFERENT_REDISPATCH_SIGNATURE": _float32_unless_told,
    "PROMOTE": partial(_run_in, _widest),
}


def install() -> None:
    """Give `torch.autocast(DEVICE)` the effect that it has on CUDA."""
    if _libraries:
        return
    library, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, others])
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for macro, policy in _POLICIES.items():
        for full_name in _listed(f"AT_FORALL_{macro}"):
            name, _, overload = full_name.partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, partial(policy, op), "AutocastPrivateUse1")
