"""Walks through arguments and results: sequences, mappings and plain objects."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import SymInt, Tensor

from njt.core.two_level.tensor import TwoLevelTensor

Tree: TypeAlias = Any  # any value, which may hold others
_T = TypeVar("_T")
_LEAVES = (Tensor, TwoLevelTensor, SymInt, int, float, str, enum.Enum, ModuleType, type(None))


def leaves(values: Iterable[Tree]) -> list[Tree]:
    """The tensors, numbers and other values among the arguments of a PyTorch call."""
    found = []
    for value in values:
        if isinstance(value, (tuple, list)):
            found += leaves(value)
        elif type(value) is slice:
            found += value.start, value.stop, value.step
        else:
            found.append(value)
    return found


def mapped(change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`value` with `change` applied to what `leaves` lists."""
    if isinstance(value, (tuple, list)):
        return _like(value, [mapped(change, part) for part in value])
    if type(value) is dict:
        return {key: mapped(change, part) for key, part in value.items()}
    if type(value) is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    return change(value)


def _like(value: tuple | list, items: list[Tree]) -> tuple | list:
    if type(value) is torch.Size:
        return tuple(items)
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def parts_of(value: Tree, opens_objects: bool) -> dict[Tree, Tree] | None:
    """The parts of a container, or None for a leaf."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value)
    if isinstance(value, _LEAVES) or callable(value):
        return None
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_open = dataclasses.is_dataclass(value) or (opens_objects and hasattr(value, "__dict__"))
    return {**vars(value)} if is_open else None


def with_parts(value: _T, parts: dict[Tree, Tree], in_place: bool = False) -> _T:
    if isinstance(value, (tuple, list)) and not (in_place and isinstance(value, list)):
        return _like(value, list(parts.values()))  # type: ignore[return-value]
    result: Tree = value if in_place else copy.copy(value)
    for key, part in parts.items():
        if isinstance(value, (MutableMapping, list)):
            result[key] = part
        else:
            object.__setattr__(result, key, part)
    return result


def zipped(
    combine: Callable[..., Tree],
    values: Sequence[Tree],
    *,
    opens_objects: bool = False,
    in_place: bool = False,
) -> Tree:
    """One container like each of `values`, whose leaves are `combine` of theirs.

    A container in which no leaf changes is not copied. With `in_place`, only tuples are.
    """
    done: dict[tuple[int, ...], tuple[Sequence[Tree], Tree]] = {}

    def walk(values: Sequence[Tree]) -> Tree:
        first, key = values[0], tuple(map(id, values))
        if key not in done:
            done[key] = values, first  # for a container that holds itself
            done[key] = values, combined(first, values)
        return done[key][1]

    def combined(first: Tree, values: Sequence[Tree]) -> Tree:
        parts = parts_of(first, opens_objects)
        if parts is None or (len(values) > 1 and all(value is first for value in values)):
            return combine(*values)
        all_parts = [parts, *(parts_of(value, opens_objects) or {} for value in values[1:])]
        if any(each.keys() != parts.keys() for each in all_parts):
            raise Unlike(f"the results are not alike: a {type(first).__name__} has other parts")
        new = {key: walk([each[key] for each in all_parts]) for key in parts}
        is_same = all(new[key] is parts[key] for key in parts)
        return first if is_same else with_parts(first, new, in_place)

    try:
        return walk(values)
    finally:
        walk = combined = None  # type: ignore[assignment]  # or their cycle would keep tensors alive


class Unlike(RuntimeError):
    """Containers that were to be zipped have different parts."""


def leaves_of(value: Tree, *, opens_objects: bool = False) -> list[Tree]:
    found, waiting, seen = [], [value], {}
    while waiting:
        value = waiting.pop()
        parts = parts_of(value, opens_objects)
        if parts is None:
            found.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            waiting += reversed(parts.values())
    return found


def is_an_array(value: Tree) -> bool:
    """Whether it is a NumPy array with at least one dim."""
    return type(value).__name__ == "ndarray" and value.ndim > 0


def lists_in(value: Tree, _within: tuple[int, ...] = ()) -> Iterator[Tree]:
    """The lists and arrays in `value`, at any depth."""
    if isinstance(value, list) or is_an_array(value):
        yield value
    for part in () if id(value) in _within else (parts_of(value, True) or {}).values():
        yield from lists_in(part, (*_within, id(value)))
