"""Walks through what a function takes and returns: sequences, mappings and plain objects."""

import copy
import dataclasses
import enum
from collections.abc import Callable, MutableMapping, Sequence
from types import ModuleType
from typing import Any

from torch import SymInt, Tensor


def _is_open(value: Any, opens_objects: bool) -> bool:
    """Whether its attributes are its parts."""
    if callable(value) or isinstance(value, (Tensor, SymInt, int, float, enum.Enum, ModuleType)):
        return False
    return dataclasses.is_dataclass(value) or (opens_objects and hasattr(value, "__dict__"))


def _parts_of(value: Any, opens_objects: bool) -> dict[Any, Any] | None:
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value)
    if not _is_open(value, opens_objects):
        return None
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, (tuple, list)):
        items = list(parts.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    for key, part in parts.items():
        if isinstance(value, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)
    return result


def zipped(
    combine: Callable[..., Any],
    values: Sequence[Any],
    *,
    opens_objects: bool = False,
    _within: tuple[int, ...] = (),
) -> Any:
    """One container like each of `values`, whose leaves are `combine` of theirs.

    A container in which no leaf changes is not copied.
    """
    first, all_parts = values[0], [_parts_of(value, opens_objects) for value in values]
    parts = all_parts[0]
    is_shared = len(values) > 1 and all(value is first for value in values)
    if parts is None or is_shared or id(first) in _within:
        return combine(*values)
    if any(each is None or each.keys() != parts.keys() for each in all_parts):
        raise RuntimeError(f"the results are not alike: a {type(first).__name__} has other parts")
    options: Any = {"opens_objects": opens_objects, "_within": (*_within, id(first))}
    new = {key: zipped(combine, [each[key] for each in all_parts], **options) for key in parts}  # type: ignore[index]
    return first if all(new[key] is parts[key] for key in parts) else _with_parts(first, new)


def leaves_of(value: Any, *, opens_objects: bool = False) -> list[Any]:
    found: list[Any] = []
    zipped(lambda leaf: found.append(leaf) or leaf, [value], opens_objects=opens_objects)  # type: ignore[func-returns-value]
    return found
