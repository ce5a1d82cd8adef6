"""Under `torch.compile` a vectorized call is one node for Dynamo, which cannot trace a scope.

The backend traces through the node as through eager code. So that the graph follows the model,
each tensor that the function holds is an input of the node, and each simple setting a guard.
"""

import contextlib
import enum
import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from njt._torch.dynamo import (
    assume_constant_result,
    is_building_a_graph,
    may_break_graph,
    run_eagerly,
    skip_frames,
)
from njt._torch.symbolic import is_traced
from njt._torch.tensors import tree_flatten, tree_unflatten
from njt.core.compile.source import source_hash
from njt.vectorize.running import first_batch, run_in_a_scope
from njt.vectorize.split import run_split

_SETTINGS = (bool, int, float, str, type(None), torch.dtype)
_MAY_GROW = ("_modules", "_forward_hooks", "_forward_pre_hooks")  # though they are empty
vectorized_by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Holdings(NamedTuple):
    """Places, as a dict or list and a key. A closure's cell has the key None."""

    tensors: list[tuple[Any, Any]]
    settings: list[tuple[Any, Any]]
    modules: list[tuple[Any, Any]]
    functions: list[tuple[Any, Any, Any]]  # with what is there
    containers: list[tuple[Any, int]]  # with their lengths


_holdings: dict[int, _Holdings] = {}
_result_forms: list[Any] = []  # it only grows, so Dynamo's guards on an element hold
_last_form = [0]


def _read(holder: Any, key: Any) -> Any:
    return holder.cell_contents if key is None else holder[key]


def _write(holder: Any, key: Any, value: Any) -> None:
    if key is None:
        holder.cell_contents = value
    else:
        holder[key] = value


def _places_in(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(value, key) for key in value if type(key) in (str, int)]
    if isinstance(value, (list, tuple)):
        return [(value, at) for at in range(len(value))]
    if isinstance(value, FunctionType):
        names = [name for name in value.__code__.co_names if name in value.__globals__]
        cells = [cell for cell in value.__closure__ or () if cell != CellType()]
        return [*((cell, None) for cell in cells), *((value.__globals__, name) for name in names)]
    if isinstance(value, MethodType):
        return _places_in([value.__self__])
    if isinstance(value, functools.partial):
        return _places_in([value.func, value.args, value.keywords])
    if isinstance(value, (type, ModuleType, enum.Enum)) or not hasattr(value, "__dict__"):
        return []
    return _places_in(vars(value))


def _holdings_of(root: Any) -> _Holdings:
    found, waiting, seen = _Holdings([], [], [], [], []), [(root, 0)], {id(root)}
    for value, depth in waiting:
        for place in _places_in(value):
            part = _read(*place)
            if isinstance(part, Tensor):
                found.tensors.append(place)
            elif type(part) in _SETTINGS:
                found.settings.extend([place] if part == part else [])
            elif isinstance(part, (FunctionType, BuiltinFunctionType)) and place[1] is not None:
                found.functions.append((*place, part))
            if not isinstance(part, (Tensor, *_SETTINGS)) and id(part) not in seen:
                if type(part) in (dict, OrderedDict, list) and (part or place[1] in _MAY_GROW):
                    found.containers.append((part, len(part)))
                seen.add(id(part))
                found.modules.extend([place] if isinstance(part, nn.Module) else [])
                # A logger or a trainer would lead to all of the program.
                steps = 0 if isinstance(part, nn.Module) else depth + 1
                waiting += [(part, steps)] if steps <= 2 else []
    return found


def _prepare(key: int) -> tuple[str, tuple, tuple]:
    """Runs when Dynamo traces a call."""
    torch.compiler.allow_in_graph(_traced_call)
    vectorized = vectorized_by_id[key]
    if key not in _holdings:
        weakref.finalize(vectorized, _holdings.pop, key)
    _, settings, modules, *_ = _holdings[key] = _holdings_of(vectorized)
    values = tuple(_read(*place) for place in settings)
    return source_hash(), values, tuple(id(_read(*place)) for place in modules)


@contextlib.contextmanager
def _holding(key: int, tensors: list[Tensor]) -> Iterator[None]:
    holdings = _holdings[key]
    places = [*holdings.tensors, *holdings.settings]
    originals = [_read(*place) for place in places]
    meanwhile = [*tensors, *originals[len(tensors) :]]
    movable = [type(holder) is not tuple for holder, _ in places]
    dicts = {id(holder): (holder, set(holder)) for holder, _ in places if isinstance(holder, dict)}
    try:
        for place, value in itertools.compress(zip(places, meanwhile), movable):
            _write(*place, value)
        yield
        for place, value in itertools.compress(zip(places, meanwhile), movable):
            now = _read(*place)
            if now is not value and (isinstance(now, Tensor) or now != value):
                raise RuntimeError(
                    f"njt.vectorize: the function assigns to {place[1] or 'a nonlocal name'!r}, "
                    "which a compiled graph would not do again. Run it once before compiling if "
                    "that fills a cache"
                )
    finally:
        for place, value in itertools.compress(zip(places, originals), movable):
            _write(*place, value)
        for holder, keys in dicts.values():
            for added in [name for name in holder.keys() - keys if torch.is_tensor(holder[name])]:
                del holder[added]


def _traced_call(
    key: int, version: str, tensors: list[Tensor], args: list[Any], kwargs: dict[str, Any]
) -> list[Tensor]:
    vectorized, batch = vectorized_by_id[key], first_batch((args, kwargs))
    call = vectorized.njt_original(), tuple(args), dict(kwargs)
    assert batch is not None
    if not is_traced(batch._data):  # the graph has broken here, or its backend is eager
        result = run_eagerly(
            lambda: run_split(*call) if vectorized.njt_splits else run_in_a_scope(*call, batch)[0]
        )
    else:
        try:
            with _holding(key, tensors):
                result = run_in_a_scope(*call, batch)[0]
        except RuntimeError as error:
            if is_building_a_graph() and may_break_graph():
                raise NotImplementedError(str(error)) from error  # at which Dynamo breaks it
            raise
    parts, form = tree_flatten(result)
    others = [(at, part) for at, part in enumerate(parts) if not isinstance(part, Tensor)]
    for _, part in others:
        if type(part) not in _SETTINGS:
            raise RuntimeError(
                f"njt.vectorize: a compiled call cannot return a {type(part).__name__}. Return "
                "tensors, in tuples, lists or dicts"
            )
    if (form, others) not in _result_forms:
        _result_forms.append((form, others))
    _last_form[0] = _result_forms.index((form, others))
    return [part for part in parts if isinstance(part, Tensor)]


def call_in_a_graph(vectorized: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this function."""
    key = id(vectorized)
    version, settings, modules = _prepare(key)
    holdings = _holdings[key]
    # These always hold. To compare is what makes Dynamo guard on them.
    assert all(_read(*place) == was for place, was in zip(holdings.settings, settings))
    assert all(id(_read(*place)) == was for place, was in zip(holdings.modules, modules))
    assert all(_read(holder, name) is was for holder, name, was in holdings.functions)
    assert all(len(container) == was for container, was in holdings.containers)
    tensors = [_read(*place) for place in holdings.tensors]
    parts = list(_traced_call(key, version, tensors, list(args), kwargs))
    form, others = _result_forms[_form_just_traced()]
    for at, other in others:
        parts.insert(at, other)
    return tree_unflatten(parts, form)


def _form_just_traced() -> int:
    return _last_form[0]


skip_frames([_traced_call.__code__])
assume_constant_result(_prepare)
assume_constant_result(_form_just_traced)
