"""The ways to call an op: function, method, operator, in-place, `out=` and aten overload."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

NAMESPACES = {"special_": torch.special, "linalg_": torch.linalg, "fft_": torch.fft}


def as_given(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


@dataclass(frozen=True)
class Variant:
    name: str  # the rule that it reaches, as `njt.core.rules.rule_names()` spells it
    kind: str  # "function", "method", "aten", "out" or "custom"
    spelling: str
    call: Callable[..., Any]
    mutates: bool = False
    returns_self: bool = False
    adapter: Callable[..., Any] = as_given


def method(name: str) -> Callable[..., Any]:
    """Call a method of the first argument, or read its property."""
    if not callable(getattr(torch.Tensor, name, callable)):
        return lambda self: getattr(self, name)
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def _functions(name: str) -> Iterator[tuple[str, Any]]:
    for prefix, namespace in NAMESPACES.items():
        if name.startswith(prefix):
            short = name.removeprefix(prefix)
            yield f"{namespace.__name__}.{short}", getattr(namespace, short, None)
    yield f"F.{name}", getattr(F, name, None)
    if getattr(torch, name, None) is not getattr(F, name, None):
        yield f"torch.{name}", getattr(torch, name, None)


def _is_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name.startswith("__i") and hasattr(torch.Tensor, f"__{name[3:]}")
    return name.endswith("_")


def spellings(name: str) -> Iterator[Variant]:
    """Everything that PyTorch offers under exactly this name."""
    in_place = _is_in_place(name)
    variant = partial(Variant, name, mutates=in_place, returns_self=in_place)
    for spelling, function in () if name.startswith("__") else _functions(name):
        if callable(function) and not isinstance(function, type):
            yield variant("function", spelling, function)
    if hasattr(torch.Tensor, name):
        yield variant("method", f"Tensor.{name}", method(name))
    packet = getattr(torch.ops.aten, name, None) if _may_be_aten(name) else None
    if packet is not None:
        yield variant("aten", f"aten.{name}", packet)


def _may_be_aten(name: str) -> bool:
    bitwise = name.strip("_").removeprefix("i") in ("and", "or", "xor", "lshift", "rshift")
    return name.isidentifier() and (bitwise or not name.startswith("__"))


def adapted(name: str, adapter: Callable[..., Any]) -> Variant:
    """An aten op whose signature is not the samples': `adapter(op, *args, **kwargs)` calls it."""
    packet = getattr(torch.ops.aten, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return adapter(packet, *args, **kwargs)

    return Variant(name, "aten", f"aten.{name}*", call, _is_in_place(name), adapter=adapter)


def discover(name: str) -> list[Variant]:
    """The spellings of `name` and of its in-place and reflected forms."""
    if name.startswith("__"):
        names = [name, f"__r{name[2:]}", f"__i{name[2:]}"]
    else:
        names = [name] if name.endswith("_") else [name, f"{name}_"]
    found = [variant for each in names for variant in spellings(each)]
    outs = [
        Variant(name, "out", f"{variant.spelling}(out=)", variant.call, mutates=True)
        for variant in found
        if variant.kind == "function" and not variant.mutates
    ]
    return found + outs
