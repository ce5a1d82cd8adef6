"""`njt.vectorize`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from njt._torch.dynamo import run_eagerly
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.vectorize import compile as compiled
from njt.vectorize.containers import leaves_of, zipped
from njt.vectorize.notes import Kind, mark
from njt.vectorize.per_sequence import as_batch, len_of
from njt.vectorize.running import first_batch, has_rows, run_in_a_scope
from njt.vectorize.split import run_split
from njt.vectorize.subclass import subclass_in_disguise

_F = TypeVar("_F", bound=Callable[..., Any])


def vectorize(fn_or_module: _F, *, split: bool = False) -> _F:
    """Lets code that was written for dense batches run on jagged ones.

    Inside, `x.shape[1]` is a number with a value for each sequence. Each sequence gets what it
    would get alone, as a batch of one, or the call raises. On dense arguments nothing changes.

    Args:
        fn_or_module: For a module the result is a module of a subclass, which shares all of its
            state: parameters, `state_dict` keys, hooks and attributes.
        split: Where Python needs one value and the sequences differ, as in `if T > 1`, run the
            function again on each group that agrees, and join the results.
    """
    if isinstance(fn_or_module, nn.Module):
        dense_class = getattr(type(fn_or_module), "njt_dense_class", type(fn_or_module))
        module = _new_module(dense_class, split)
        object.__setattr__(module, "__dict__", fn_or_module.__dict__)
        return module
    if not callable(fn_or_module):
        raise TypeError(f"njt.vectorize: expected a function or a module, got {fn_or_module!r}")
    return _VectorizedFunction(fn_or_module, split)  # type: ignore[return-value]


def call_vectorized(
    function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], split: bool
) -> Any:
    if thread.active is not None:
        return _call_nested(function, args, kwargs, split)
    batch = first_batch((args, kwargs))
    if batch is None:
        return function(*args, **kwargs)
    if split:
        return run_eagerly(lambda: run_split(function, args, kwargs))
    return run_eagerly(lambda: run_in_a_scope(function, args, kwargs, batch)[0])


def _call_nested(
    function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], split: bool
) -> Any:
    """The open scope serves, unless this call is to split."""
    if not split or not any(type(x) is JaggedTensor for x in leaves_of((args, kwargs))):
        return function(*args, **kwargs)
    with thread.active.reopened():
        args, kwargs = zipped(as_batch, [(args, kwargs)])
        result, count = run_split(function, args, kwargs), len_of(first_batch((args, kwargs)))  # type: ignore[arg-type]
        return zipped(lambda x: mark(x, Kind.ROWS) if has_rows(x, count) else x, [result])


def _has_a_batch(value: Any) -> bool:
    """Simple enough for Dynamo to trace."""
    if isinstance(value, (tuple, list, dict)):
        return any(map(_has_a_batch, value.values() if isinstance(value, dict) else value))
    return isinstance(value, JaggedTensor)


def run_for_a_graph(vectorized: Any, args: tuple, kwargs: dict[str, Any], traced: bool) -> Any:
    call = vectorized.njt_original(), args, kwargs
    if vectorized.njt_splits and not traced:
        return run_split(*call)
    return run_in_a_scope(*call, first_batch((args, kwargs)))[0]  # type: ignore[arg-type]


class _VectorizedFunction:
    njt_run = run_for_a_graph

    def __init__(self, function: Callable[..., Any], split: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self.njt_splits = function, split
        compiled.register(self)

    def njt_original(self) -> Callable[..., Any]:
        return self._function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return call_vectorized(self._function, args, kwargs, self.njt_splits)
        if _has_a_batch((args, kwargs)):
            return compiled.call_in_a_graph(self, args, kwargs)
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """So that it may decorate a method."""
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple:
        return _VectorizedFunction, (self._function, self.njt_splits)


@functools.cache
def _vectorized_class(dense_class: Any, split: bool) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return call_vectorized(self.njt_original(), args, kwargs, split)
        if _has_a_batch((args, kwargs)):
            return compiled.call_in_a_graph(self, args, kwargs)
        return dense_class.__call__(self, *args, **kwargs)

    @functools.wraps(dense_class.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or thread.active is not None:
            return dense_class.forward(self, *args, **kwargs)
        return call_vectorized(functools.partial(dense_class.forward, self), args, kwargs, split)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple:
        return _new_module, (dense_class, split), self.__getstate__()

    members = {
        "__call__": __call__,
        "forward": forward,
        "__reduce_ex__": __reduce_ex__,
        "njt_original": lambda self: functools.partial(dense_class.__call__, self),
        "njt_dense_class": dense_class,
        "njt_splits": split,
        "njt_run": run_for_a_graph,
    }
    return subclass_in_disguise(dense_class, members)


def _new_module(dense_class: type, split: bool) -> Any:
    """Saved modules name this function."""
    module: Any = object.__new__(_vectorized_class(dense_class, split))
    compiled.register(module)
    return module
