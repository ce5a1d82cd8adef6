"""Finds the modules and tensors that a function holds, and undoes what a call does to them."""

import contextlib
import functools
import inspect
import itertools
import random
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

import torch
from torch import Tensor, nn

from njt.core.tensor import JaggedTensor


def held_by(root: object) -> list[nn.Module | Tensor]:
    """The modules and tensors in attributes, containers, closures and the globals in use."""
    found, seen = [root], {id(root)}
    for value in found:
        parts: list[object] = []
        if isinstance(value, FunctionType):
            if str(value.__globals__.get("__name__")).partition(".")[0] not in ("torch", "njt"):
                parts += [value.__globals__.get(name) for name in _names_in(value.__code__)]
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    parts.append(cell.cell_contents)
            parts += [value.__defaults__, value.__kwdefaults__, vars(value)]
        elif isinstance(value, MethodType):
            parts += [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            parts += [value.func, value.args, value.keywords]
        elif isinstance(value, (dict, list, tuple)):
            parts += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, (Tensor, type, ModuleType)):
            parts += attributes_of(value).values()
            parts += [type(value).forward] if isinstance(value, nn.Module) else []
        for part in parts:
            if id(part) not in seen and type(part) not in (bool, int, float, str):
                seen.add(id(part))
                found.append(part)
    return [value for value in found if isinstance(value, (nn.Module, Tensor))]


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(map(_names_in, inner))]


def attributes_of(value: object) -> dict[str, object]:
    """An object's attributes, including those in slots."""
    members = (item for base in type(value).__mro__ for item in vars(base).items())
    has_slots = hasattr(type(value), "__slots__")
    slots = [name for name, x in members if inspect.ismemberdescriptor(x)] if has_slots else []
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found | dict(getattr(value, "__dict__", {}))


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    plain = {name: x for name, x in vars(module).items() if isinstance(x, Tensor)}
    return plain | dict(module.named_buffers(recurse=False, remove_duplicate=False))


@contextlib.contextmanager
def restoring(held: list[nn.Module | Tensor]) -> Iterator[None]:
    """Puts back the random state, each buffer and each `.grad`."""
    has_an_accelerator = any(isinstance(x, Tensor) and x.device.type != "cpu" for x in held)
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(None if has_an_accelerator else []))
        undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            undo.callback(numpy_random.set_state, numpy_random.get_state())
        for x in held:
            if isinstance(x, nn.Module):
                undo.callback(_restore_module, x, dict(vars(x)), _tensors_of(x))
            elif not nn.parameter.is_lazy(x):
                if x.is_leaf and x.requires_grad:
                    undo.callback(setattr, x, "grad", x.grad)
                    x.grad = None
                elif not isinstance(x, (nn.Parameter, JaggedTensor)) and x.layout is torch.strided:
                    undo.callback(_restore_tensor, x, x.detach().clone())
        yield


def _restore_module(
    module: nn.Module, attributes: dict[str, object], tensors: dict[str, Tensor]
) -> None:
    """Where a tensor was replaced, other attributes may describe it, such as a table's length."""
    now = _tensors_of(module)
    changed = [name for name in {*now, *tensors} if now.get(name) is not tensors.get(name)]
    for name in changed:
        setattr(module, name, tensors.get(name))
    if changed:
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)


def _restore_tensor(x: Tensor, before: Tensor) -> None:
    if x.is_meta:
        return
    if x.shape != before.shape:  # as a quantizer's observer resizes its own
        x.data = before
    elif not bool(((x == before) | ((x != x) & (before != before))).all()):
        with torch.inference_mode(x.is_inference()):
            x.detach().copy_(before)
