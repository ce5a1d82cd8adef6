"""Finds the Python state that a traced function can have read, from the code that it runs.

Just before a function runs, its globals, its closure and every attribute that it names are
followed. So all that it can change has been saved by then, and what it creates is never reached.
"""

import contextlib
import dis
import functools
import logging
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import chain
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import NamedTuple

import torch
from torch import Tensor, nn

from njt._torch.guards import MODULE_MEMBERS, WRAPPER_CACHE
from njt._torch.tensors import tree_flatten
from njt.core.compile.state import calls, places
from njt.core.compile.state.calls import Role, UnguardableError, role_of
from njt.core.compile.state.places import CONTAINERS, MISSING, MUTABLE, Restore, read, write

Path = tuple[object, ...]  # the id of a holder, then a key for each level

_REFLECTION = {"getattr", "setattr", "vars", "dir", "__dict__", "__getattribute__", "attrgetter"}
_FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    ContextVar: ("get",),
}
_CACHED_FUNCTION = type(functools.cache(id))
_ANY_NAME = object()  # the event of the first use of reflection
# A custom backward runs after the trace, so its side effects can only be read off its code.
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_EFFECTS = {"print", "append", "extend", "update", "random", "time", "setattr"}


class NewTensorError(UnguardableError):
    """Stops a run before it uses a tensor that was not replaced. The next run may replace it."""


class Namespace(NamedTuple):
    """The attributes of an object. `owner` is a class or a Python module, or else None."""

    members: Mapping[str, object]
    owner: type | ModuleType | None

    @property
    def holder(self) -> object:
        return self.owner if isinstance(self.owner, type) else self.members


class GuardedState:
    """Finds what a function reads, and undoes what it changes.

    Attributes:
        names: Every attribute name in the code that has run.
        namespaces: The attributes of each object that was reached, by the id of their holder.
        fields: Cells, slots and globals, as the id of a holder and a key, each with that holder.
    """

    def __init__(self, root: object) -> None:
        self.names = {*MODULE_MEMBERS, "__wrapped__"}
        self.namespaces: dict[object, Namespace] = {}
        self.fields: dict[tuple[object, object], object] = {}
        self._has_new_tensors = self._computes_names = self._is_watching = False
        self._objects: dict[int, object] = {}  # keeps each id in use
        self._seen: set[tuple[int, bool]] = set()
        self._waiting: defaultdict[object, list[Callable[[], None]]] = defaultdict(list)
        self._roles: dict[CodeType, Role] = {}
        self._known_closures: set[CodeType] = set()
        self._cached_codes: set[object] = set()
        self._savers: list[Callable[[], Restore]] = []
        self._restorers: list[Restore] = []
        self._stand_ins: set[int] = set()
        self._follow(root)
        del self._objects[id(root)]  # the graph is dropped when the root dies

    def is_read(self, namespace: Namespace, key: str) -> bool:
        """Whether the code that has run may depend on this attribute."""
        value, is_named = namespace.members.get(key), key in self.names
        if isinstance(namespace.owner, ModuleType):
            if _is_code(value):
                return is_named
            if role_of(vars(namespace.owner).get("__name__")) is not Role.MODEL:
                return False  # tracing itself changes the data of such a module
        if is_named or key == WRAPPER_CACHE:
            return is_named
        return type(value) is FunctionType if str(key).startswith("__") else self._computes_names

    def mutable_ids(self) -> set[object]:
        """The ids of the containers and cells whose whole contents are guarded."""
        cells = {key for key, name in self.fields if name == "cell_contents"}
        return cells | {key for key, x in self._objects.items() if issubclass(type(x), MUTABLE)}

    @contextlib.contextmanager
    def watching(self, stand_ins: list[Tensor]) -> Iterator[None]:
        """Follows the code that runs. If that changes the state, undoes it and raises."""
        self._stand_ins, self._is_watching = set(map(id, stand_ins)), True
        self._restorers, self._has_new_tensors = [save() for save in self._savers], False
        try:
            with calls.watching(self._on_call, self._on_return, self._on_set_up):
                yield
        finally:
            changes = [change for restore in self._restorers[::-1] if (change := restore())]
            self._restorers, self._is_watching = [], False
        if changes:
            raise UnguardableError(
                f"{changes[0]}, which a graph would not do again. If that fills a cache, run it "
                "once before compiling"
            )

    @contextlib.contextmanager
    def replacing(self, paths: list[Path], tensors: list[Tensor]) -> Iterator[None]:
        """Puts the tensors at the paths for a while."""

        def put(holder: object, key: object, rest: list[object], tensor: Tensor) -> None:
            old = read(holder, key)
            if (new := replaced(old, rest, tensor)) is not old:
                try:
                    write(holder, key, new)
                except AttributeError:
                    raise UnguardableError(f"holds a tensor in a {type(holder).__name__}") from None
                undo.callback(write, holder, key, old)

        def replaced(value: object, keys: list[object], tensor: Tensor) -> object:
            if not keys or isinstance(value, weakref.ref):
                return weakref.ref(tensor) if keys else tensor
            key, *rest = keys
            if isinstance(value, tuple):
                new = (replaced(x, rest, tensor) if at == key else x for at, x in enumerate(value))
                return tuple.__new__(type(value), new)
            put(value, key, rest, tensor)
            return value

        with contextlib.ExitStack() as undo:
            for (place, key, *rest), tensor in zip(paths, tensors):
                namespace = self.namespaces.get(place)
                put(namespace.holder if namespace else self.fields[place, key], key, rest, tensor)
            yield

    def _on_call(self, code: CodeType, space: dict[str, object], role: Role) -> None:
        if self._roles.get(code) not in (role, Role.HELPER):
            self._follow_code(code, space, role)
        if self._has_new_tensors:
            raise NewTensorError("reads a tensor that cannot be made an input of the graph")

    def _follow_code(self, code: CodeType, space: dict[str, object], role: Role) -> None:
        self._roles[code] = role
        events: list[object] = [code]
        if role is Role.MODEL:
            if set(code.co_freevars) - {"__class__"} and code not in self._known_closures:
                raise UnguardableError(f"calls {code.co_name}, whose closure cannot be found")
            self._known_closures.update(x for x in code.co_consts if isinstance(x, CodeType))
            self._follow_globals(code, space)
            is_torch = str(space.get("__name__")).startswith("torch.")
            self._computes_names |= not (is_torch or _REFLECTION.isdisjoint(code.co_names))
        if role is not Role.FRAMEWORK:
            names = {*code.co_names, *(x for x in code.co_consts if type(x) is str)} - self.names
            self.names |= names
            events += names
        for event in [*events, _ANY_NAME] if self._computes_names else events:
            for follow in self._waiting.pop(event, ()):
                follow()

    def _on_return(self, code: CodeType, value: object) -> None:
        is_cached = self._cached_codes and code in self._cached_codes
        if is_cached and any(isinstance(part, Tensor) for part in tree_flatten(value)[0]):
            raise UnguardableError(f"keeps a tensor in the cache of {code.co_name}")

    def _on_set_up(self) -> Callable[[], None]:
        """Returns a function that accepts the changes made since then as part of the original
        state.
        """
        undos = [save() for save in self._savers]

        def accept() -> None:
            redos = [save() for save in self._savers]
            for at, (undo, redo) in enumerate(zip(undos, redos)):
                if undo():
                    redo()
                    self._restorers[at] = redo
            for key, value in list(self._objects.items()):
                if issubclass(type(value), MUTABLE) and value is not sys.modules:
                    for part in list(chain(*places.views_of(value))):
                        self._follow(part, (key, True) in self._seen)

        return accept

    def _when(self, event: str | CodeType, follow: Callable[[], None]) -> None:
        """Runs `follow` once that name is read or that code runs."""
        if event in self.names or event in self._roles:
            follow()
        else:
            self._waiting[event].append(follow)

    def _follow(self, value: object, is_named: bool = True) -> None:
        """What is only reached by a computed name is guarded, but is no reason to refuse."""
        kind = type(value)
        if issubclass(kind, Tensor):
            self._has_new_tensors |= id(value) not in self._stand_ins
            return
        if kind in places.SCALARS or (id(value), is_named) in self._seen:
            return
        is_new = (id(value), not is_named) not in self._seen
        self._seen.add((id(value), is_named))
        self._objects[id(value)] = value
        if value is sys.modules or issubclass(kind, logging.Logger):
            return
        if issubclass(kind, CONTAINERS):
            if is_new and issubclass(kind, MUTABLE):
                self._save(functools.partial(places.save_container, value))
            for part in list(chain(*places.views_of(value))):
                self._follow(part, is_named)
        elif places.is_array(value):
            self._save(functools.partial(places.save_array, value))
        elif type(value) is FunctionType:
            self._follow_function(value)
        elif type(value) is BuiltinFunctionType:
            if isinstance(value.__self__, (*MUTABLE, Tensor)):
                self._follow_field(value, "__self__")
            elif is_named and "numpy.random" in type(value.__self__).__module__:
                self._follow(value.__self__)
        elif isinstance(value, type):
            self._follow_class(value)
        elif is_named and (opaque := calls.opaque_class_of(value)):
            raise UnguardableError(f"uses a {opaque.__name__}, whose state cannot be guarded")
        for name in next((_FIELDS[base] for base in kind.__mro__ if base in _FIELDS), ()):
            self._follow_field(value, name, is_named)
        if kind is _CACHED_FUNCTION:
            self._cached_codes.add(read(read(value, "__wrapped__"), "__code__"))
        if is_new and not issubclass(kind, type):
            self._follow_attributes(value)

    def _follow_attributes(self, value: object) -> None:
        kind, members = type(value), places.attributes_of(value)
        is_framework = role_of(kind.__module__) in (Role.FRAMEWORK, Role.TRACER)
        if is_framework and not isinstance(value, (nn.Module, ModuleType)):
            if members is not None and "__wrapped__" in members:
                self._follow_field(members, "__wrapped__")
            return
        self._follow(kind)
        if isinstance(members, dict):
            owner = value if isinstance(value, ModuleType) else None
            self._follow_namespace(Namespace(members, owner))
        for base in (base for base in kind.__mro__ if "__slots__" in vars(base)):
            for name, member in vars(base).items():
                if type(member) is MemberDescriptorType:
                    self._follow_field(value, name)

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self._follow(base)
        if role_of(kind.__module__) is Role.MODEL and id(kind) not in self.namespaces:
            self._follow_namespace(Namespace(vars(kind), kind))
            if issubclass(kind, torch.autograd.Function):
                self._when("apply", lambda: self._follow_backward(kind.backward))

    def _follow_backward(self, function: object) -> None:
        if not isinstance(function, FunctionType) or function.__code__ in self._roles:
            return
        code, role = function.__code__, role_of(function.__globals__.get("__name__"))
        self._follow(function)
        self._follow_code(code, function.__globals__, role)
        outer = [read(cell, "cell_contents") for cell in function.__closure__ or ()]
        if role is Role.MODEL:
            outer += [function.__globals__.get(name) for name in code.co_names]
            steps = {instruction.opname for instruction in dis.get_instructions(code)}
            sets_an_item = "STORE_SUBSCR" in steps and any(isinstance(x, MUTABLE) for x in outer)
            if sets_an_item or steps & _STORES or _EFFECTS.intersection(code.co_names):
                raise UnguardableError(f"has a side effect in {function.__qualname__}")
        for callee in outer:
            self._follow_backward(callee)

    def _follow_function(self, function: FunctionType) -> None:
        def follow() -> None:
            is_model = role_of(function.__globals__.get("__name__")) is Role.MODEL
            for name in ("__code__", "__defaults__", "__kwdefaults__") if is_model else ():
                self._follow_field(function, name)
            for cell in function.__closure__ or ():
                if is_model or callable(read(cell, "cell_contents")):
                    self._follow_field(cell, "cell_contents")

        self._known_closures.add(function.__code__)
        self._when(function.__code__, follow)

    def _follow_globals(self, code: CodeType, space: dict[str, object]) -> None:
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME":
                self._follow_field(space, name)
            elif instruction.opname == "IMPORT_NAME":
                relative = f"{space.get('__package__')}.{name}".rstrip(".")
                for module in name, name.partition(".")[0], relative:
                    self._follow(sys.modules.get(module))

    def _follow_field(self, holder: object, key: str, is_named: bool = True) -> None:
        if (id(holder), key) not in self.fields:
            self.fields[id(holder), key] = holder
            self._save(functools.partial(places.save_field, holder, key))
        self._follow(read(holder, key), is_named)

    def _follow_namespace(self, namespace: Namespace) -> None:
        def follow(key: str) -> None:
            if self.is_read(namespace, key):
                self._follow(namespace.members.get(key), key in self.names)

        self.namespaces.setdefault(id(namespace.holder), namespace)
        self._save(lambda: functools.partial(self._restore, namespace, dict(namespace.members)))
        for key in list(namespace.members):
            follow(key)
            for event in () if key in self.names else (key, _ANY_NAME):
                self._waiting[event].append(functools.partial(follow, key))

    def _save(self, save: Callable[[], Restore]) -> None:
        self._savers.append(save)
        if self._is_watching:
            self._restorers.append(save())

    def _restore(self, namespace: Namespace, before: dict[str, object]) -> str | None:
        changed = None
        for key in before.keys() | namespace.members.keys():
            old, new = before.get(key, MISSING), namespace.members.get(key, MISSING)
            is_import = old is MISSING and isinstance(namespace.owner, ModuleType) and _is_code(new)
            if not (places.is_same(old, new) or is_import) and self.is_read(namespace, key):
                write(namespace.holder, key, old)
                changed = f"assigns to {key!r}"
        return changed


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)
