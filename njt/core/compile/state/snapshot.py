"""The guarded state at one time."""

import operator
import sys
from collections.abc import Collection, Iterator, Sized
from contextvars import ContextVar
from itertools import chain
from types import MappingProxyType

from torch import Tensor, nn

from njt.core.compile.state import places
from njt.core.compile.state.calls import Role, role_of
from njt.core.compile.state.walk import GuardedState, Path


class Snapshot:
    """Numbers and containers count by value, other objects by identity, and tensors not at all.

    Attributes:
        values: Two snapshots can share a graph if these are equal.
        tensors: The graph's inputs.
        tensor_attributes: The Python attributes of those tensors that the code may read.
    """

    def __init__(self, state: GuardedState) -> None:
        self.values: dict[Path, object] = {}
        self.tensors: dict[Path, Tensor] = {}
        self.tensor_attributes: set[str] = set()
        self._names = state.names
        self._views: list[Collection[object]] = []
        self._sized: list[Sized] = []
        self._arrays: list[tuple[places.Array, object]] = []
        self._objects: list[object] = []
        slots = [
            (place, namespace.members, key)
            for place, namespace in state.namespaces.items()
            for key in list(namespace.members)
            if state.is_read(namespace, key)
        ]
        for place, members, key in slots:
            self._add((place, key), members[key], ())
        present, self._other_fields = [], []
        for (field, name), holder in state.fields.items():
            value = places.read(holder, name)
            self._add((field, name), value, ())
            if value is places.MISSING or isinstance(holder, ContextVar):
                self._other_fields.append((holder, name))
            elif isinstance(holder, dict):
                slots.append((field, holder, str(name)))
            else:
                present.append((holder, str(name)))
        # The rest serves `is_current`, in lists that `map` can run through without Python code.
        self._members, self._keys = [slot[1] for slot in slots], [slot[2] for slot in slots]
        self._holders, self._attributes = [x for x, _ in present], [name for _, name in present]
        self._sized += [*self._views, *(x.members for x in state.namespaces.values())]
        self._views = [view for view in self._views if view]
        self._sizes, self._parts = list(map(len, self._sized)), list(self._current_parts())

    def is_current(self) -> bool:
        """Whether every object is still in its place. If not, an equal one may be there."""
        if list(map(len, self._sized)) != self._sizes:
            return False
        try:
            is_same = places.are_identical(self._current_parts(), self._parts)
        except (KeyError, AttributeError, ValueError):  # the last is an emptied cell's
            return False
        return is_same and all(places.contents_of(array) == was for array, was in self._arrays)

    def _current_parts(self) -> Iterator[object]:
        return chain(
            map(operator.getitem, self._members, self._keys),
            chain.from_iterable(self._views),
            map(type, self._objects),
            map(getattr, self._holders, self._attributes),
            (places.read(holder, key) for holder, key in self._other_fields),
        )

    def _add(self, path: Path, value: object, within: tuple[int, ...]) -> None:
        kind = type(value)
        if issubclass(kind, Tensor) and isinstance(value, Tensor):
            own = vars(value) if kind in (Tensor, nn.Parameter) else {}
            names = self._names & {"grad", *own}
            self._sized.append(own)
            self.tensors[path], self.values[path] = value, (Tensor, names)
            self.tensor_attributes |= names
        elif kind in places.SCALARS or places.is_numpy_scalar(value):
            # The text tells 0.0 from -0.0, and makes NaN equal to itself.
            self.values[path] = kind, value if kind in (int, str, bytes) else repr(value)
        elif places.is_array(value):
            self.values[path] = places.contents_of(value)
            self._arrays.append((value, self.values[path]))
        elif issubclass(kind, places.CONTAINERS) and id(value) not in (*within, id(sys.modules)):
            views = places.views_of(value)
            keys = list(views[0] if len(views) == 2 else range(len(views[0])))
            self.values[path] = kind, keys, id(value) if places.attributes_of(value) else None
            if issubclass(kind, (*places.MUTABLE, MappingProxyType)):
                self._views += views
            for key, part in zip(keys, list(views[-1])):
                self._add((*path, key), part, (*within, id(value)))
        else:
            self.values[path] = kind, id(value)
            if issubclass(kind, nn.Module) or role_of(kind.__module__) is Role.MODEL:
                self._objects.append(value)  # its class may be replaced
