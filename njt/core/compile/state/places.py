"""Reads, writes and saves the places that hold Python state, without running the user's code."""

import operator
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from types import MappingProxyType
from typing import Protocol, TypeGuard, cast

import torch

MISSING = object()
SCALARS = (bool, int, float, complex, str, bytes, range, slice, type(None))
SCALARS += (torch.dtype, torch.device)  # type: ignore[assignment]
MUTABLE = (dict, list, set, deque, bytearray)
CONTAINERS = (*MUTABLE, tuple, frozenset, MappingProxyType, weakref.ref)

Restore = Callable[[], str | None]  # puts back what was saved, and describes the change, if any


class Array(Protocol):
    """A NumPy array. NumPy is optional."""

    dtype: object
    shape: tuple[int, ...]

    def copy(self) -> "Array": ...
    def tobytes(self) -> bytes: ...
    def __setitem__(self, key: object, value: object) -> None: ...


def is_array(value: object) -> TypeGuard[Array]:
    return "numpy" in sys.modules and issubclass(type(value), sys.modules["numpy"].ndarray)


def is_numpy_scalar(value: object) -> bool:
    return "numpy" in sys.modules and issubclass(type(value), sys.modules["numpy"].generic)


def contents_of(array: Array) -> object:
    return array.dtype, array.shape, array.tobytes()


def read(holder: object, key: object) -> object:
    """An item or an attribute, or `MISSING`."""
    if isinstance(holder, (dict, MappingProxyType)):
        return holder.get(key, MISSING)
    if isinstance(holder, (list, deque)) and isinstance(key, int):
        return holder[key]
    if isinstance(holder, ContextVar):
        return holder.get(MISSING)
    try:
        return getattr(holder, str(key), MISSING)
    except ValueError:  # an empty cell
        return MISSING


def write(holder: object, key: object, value: object) -> None:
    """Sets an item or an attribute. `MISSING` deletes it."""
    setter = type if isinstance(holder, type) else object
    if isinstance(holder, ContextVar):
        holder.set(None if value is MISSING else value)
    elif isinstance(holder, dict) and value is MISSING:
        del holder[key]
    elif isinstance(holder, (dict, list, deque)):
        holder[cast(int, key)] = value
    elif value is MISSING:
        setter.__delattr__(holder, str(key))
    else:
        setter.__setattr__(holder, str(key), value)


def attributes_of(value: object) -> dict[str, object] | None:
    has_dict = type(value).__dictoffset__ or isinstance(value, threading.local)
    return vars(value) if has_dict and not isinstance(value, type) else None


def views_of(container: object) -> list[Collection[object]]:
    """Live views of the values, after the keys if there are any. Overridden methods do not run."""
    for kind in OrderedDict, dict, MappingProxyType:
        if isinstance(container, kind):
            return [kind.keys(container), kind.values(container)]  # type: ignore[arg-type]
    if isinstance(container, weakref.ref):
        return [(container(),)]
    return [cast(Collection[object], container)]


def are_identical(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(map(operator.is_, these, those))


def is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)


def save_field(holder: object, key: str) -> Restore:
    before = read(holder, key)

    def restore() -> str | None:
        if is_same(before, read(holder, key)):
            return None
        write(holder, key, before)
        return f"assigns to {'a nonlocal name' if key == 'cell_contents' else repr(key)}"

    return restore


def save_container(container: object) -> Restore:
    views = views_of(container)
    before = [list(view) for view in views]

    def restore() -> str | None:
        if len(views[0]) == len(before[0]) and all(map(are_identical, views, before)):
            return None
        base = vars(next(kind for kind in (OrderedDict, *MUTABLE) if isinstance(container, kind)))
        base["clear"](container)
        fill = base.get("update") or base["extend"]
        fill(container, zip(*before) if len(before) == 2 else before[0])
        return f"changes a {type(container).__name__} in place"

    return restore


def save_array(array: Array) -> Restore:
    before = array.copy()

    def restore() -> str | None:
        if contents_of(array) == contents_of(before):
            return None
        array[...] = before
        return "changes a NumPy array in place"

    return restore
