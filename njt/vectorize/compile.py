"""Under `torch.compile` a vectorized call is one node for Dynamo, which cannot trace a scope.

The backend traces through the node as through eager code. Dynamo sees nothing of what that code
reads, so each tensor is made an input of the node, and one guard covers all the rest. A call that
cannot be guarded breaks the graph.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from njt._torch import dynamo
from njt._torch.guards import add_guard, deferred_changes, graph_lifetime
from njt._torch.symbolic import is_traced
from njt._torch.tensors import tree_flatten, tree_unflatten
from njt.core.compile.source import source_hash
from njt.core.compile.state.calls import UnguardableError
from njt.core.compile.state.snapshot import Snapshot
from njt.core.compile.state.walk import GuardedState, NewTensorError, Path
from njt.core.tensor import JaggedTensor

Args = tuple[object, ...]
Kwargs = dict[str, object]


class Vectorized(Protocol):
    """A module, or an object whose `__wrapped__` is the user's function."""

    def njt_run(self, args: Args, kwargs: Kwargs, traced: bool) -> object:
        """Runs the call in a scope. If `traced`, the tensors are fake, so it cannot split."""


_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_registered: weakref.WeakValueDictionary[int, Vectorized] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(vectorized: Vectorized) -> None:
    """Must come before `call_in_a_graph`, since a node can name an object only by its id."""
    _registered[id(vectorized)] = vectorized


class _Published:
    """What Dynamo reads of each trace. It would not see a key that a dict gains while it traces."""


_published = _Published()
_traces: dict[int, "_Trace"] = {}


class _Trace:
    """One vectorized call in one graph. It lasts until the graph or the function is dropped."""

    def __init__(self, number: int, key: int) -> None:
        self.number, self.key, self.is_complete = number, key, False
        self.inputs: list[tuple[list[Path], list[Tensor]]] = []  # those that each attempt added
        self.published: list[str] = []
        self.finalizers: list[weakref.finalize] = []
        self.mismatch: Snapshot | None = None  # the last that failed, so as to fail again quickly
        self.refusal: UnguardableError | None = None
        try:
            self.state = GuardedState(_registered[key])
        except UnguardableError as refusal:
            self.refusal = refusal
        else:
            self.add_inputs()

    @property
    def paths(self) -> list[Path]:
        return [path for paths, _ in self.inputs for path in paths]

    def publish(self, name: str, value: object) -> None:
        self.published.append(f"{name}_{self.number}")
        setattr(_published, self.published[-1], value)

    def add_inputs(self) -> bool:
        """Takes a snapshot, and tells whether it has tensors that are not inputs yet."""
        self.snapshot, known = Snapshot(self.state), set(self.paths)
        if new := {path: x for path, x in self.snapshot.tensors.items() if path not in known}:
            self.inputs.append((list(new), list(new.values())))
            self.publish(f"tensors{len(self.inputs) - 1}", self.inputs[-1][1])
        return bool(new)

    def holds(self) -> bool:
        """The guard. It also puts the tensors of the moment where the graph reads its inputs."""
        if self.refusal is not None or self.snapshot.is_current():
            return self.refusal is None
        if self.mismatch is not None and self.mismatch.is_current():
            return False
        snapshot = Snapshot(self.state)
        if snapshot.values != self.snapshot.values:
            self.mismatch = snapshot
            return False
        for paths, tensors in self.inputs:
            tensors[:] = [snapshot.tensors[path] for path in paths]
        self.snapshot = snapshot
        return True

    def attempt(self, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> object:
        """Runs the call for Dynamo. It stops at a tensor that is no input yet, to be run again."""
        if self.refusal is not None:
            raise self.refusal
        vectorized, (leaves, form) = _registered[self.key], tree_flatten((args, kwargs))
        try:
            with self.state.replacing(self.paths, tensors), self.state.watching(tensors):
                result = vectorized.njt_run(args, kwargs, True)
        except NewTensorError:
            if self.add_inputs():
                return None
            raise
        if self.add_inputs():
            return None
        new_leaves, new_form = tree_flatten((args, kwargs))
        if new_form != form or list(map(id, new_leaves)) != list(map(id, leaves)):
            raise UnguardableError("changes a list or dict among its arguments")
        if names := self.snapshot.tensor_attributes:
            raise UnguardableError(f"reads the attribute {min(names)!r} of a tensor")
        ids, names = deferred_changes()
        read = {path[1] for path in self.snapshot.values} | self.state.names
        if names & read or ids & self.state.mutable_ids():
            raise UnguardableError("may read what the compiled code has changed before the call")
        parts, form = tree_flatten(result)
        others = [(at, part) for at, part in enumerate(parts) if not isinstance(part, Tensor)]
        if kinds := [type(part) for _, part in others if type(part) not in _CONSTANTS]:
            raise UnguardableError(
                f"returns a {kinds[0].__name__}. Return tensors, in tuples, lists or dicts"
            )
        self.publish("form", (form, others))
        self.is_complete = True
        return result


def _drop(number: int) -> None:
    if trace := _traces.pop(number, None):
        for name in trace.published:
            delattr(_published, name)
        for finalizer in trace.finalizers:
            finalizer.detach()


def _begin(key: int) -> tuple[int, str]:
    """Runs when Dynamo traces a call."""
    torch.compiler.allow_in_graph(_traced_call)
    number = next(_numbers)
    trace = _traces[number] = _Trace(number, key)

    def holds() -> bool:
        return number in _traces and _traces[number].holds()

    add_guard(holds, "the Python state that a vectorized function reads is unchanged")
    # Export drops its code before it has finished with the graph.
    owners = [_registered[key]] if dynamo.is_exporting() else [_registered[key], graph_lifetime()]
    trace.finalizers += [weakref.finalize(owner, _drop, number) for owner in owners]
    return number, source_hash()


def _progress(number: int) -> tuple[bool, int]:
    return _traces[number].is_complete, len(_traces[number].inputs)


def _traced_call(
    number: int, version: str, tensors: list[Tensor], args: list[object], kwargs: Kwargs
) -> list[Tensor]:
    """The node. It runs for Dynamo, again for the backend, and each time if that is eager."""
    trace, call = _traces[number], (tuple(args), dict(kwargs))
    vectorized = _registered[trace.key]
    if len(tensors) < len(trace.paths):  # an attempt that was stopped
        return []
    if not trace.is_complete:
        result = _first_run(lambda: trace.attempt(tensors, *call))
    elif any(map(_is_fake, tree_flatten(call)[0])):
        with trace.state.replacing(trace.paths, tensors):
            result = vectorized.njt_run(*call, True)
    else:
        result = dynamo.run_eagerly(lambda: vectorized.njt_run(*call, False))
    return [part for part in tree_flatten(result)[0] if isinstance(part, Tensor)]


def _is_fake(x: object) -> bool:
    return isinstance(x, Tensor) and is_traced(x._data if isinstance(x, JaggedTensor) else x)


def _first_run(attempt: Callable[[], object]) -> object:
    """Dynamo breaks the graph at a `NotImplementedError`, but hides its text under `fullgraph`."""
    try:
        return attempt()
    except UnguardableError as reason:
        kind = NotImplementedError if dynamo.may_break_graph() else RuntimeError
        raise kind(f"njt.vectorize cannot compile a function that {reason}") from None
    except (RuntimeError, TypeError, AssertionError) as error:  # as a fake tensor refuses
        if dynamo.may_break_graph():
            raise NotImplementedError(str(error)) from error
        raise


def call_in_a_graph(vectorized: Vectorized, args: Args, kwargs: Kwargs) -> object:
    """Dynamo traces this function. The id is a guard, so a break holds for one function only."""
    return _call(id(vectorized), args, kwargs)


def _call(key: int, args: Args, kwargs: Kwargs) -> object:
    if not torch.compiler.is_dynamo_compiling():  # the graph has broken
        return dynamo.run_eagerly(lambda: _registered[key].njt_run(args, kwargs, False))
    number, version = _begin(key)
    while not _progress(number)[0]:
        names = [f"tensors{at}_{number}" for at in range(_progress(number)[1])]
        tensors = [x for name in names for x in getattr(_published, name)]
        parts = list(_traced_call(number, version, tensors, list(args), kwargs))
    form, others = getattr(_published, f"form_{number}")
    for at, other in others:
        parts.insert(at, other)
    return tree_unflatten(parts, form)


dynamo.skip_frames([_call.__code__, _traced_call.__code__])
dynamo.assume_constant_result(_begin)
dynamo.assume_constant_result(_progress)
