"""`njt.vectorize`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from njt._torch.dispatch import without_mode
from njt._torch.dynamo import run_eagerly
from njt.core.scope import thread, waiting_scopes
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.vectorize import checkpoint, spec_augment
from njt.vectorize.call import Argument, Op
from njt.vectorize.compile import call_in_a_graph, register
from njt.vectorize.containers import leaves_of, zipped
from njt.vectorize.scope import Scope
from njt.vectorize.split import is_a_list_of_items, run_split
from njt.vectorize.state import Current
from njt.vectorize.subclass import Options, same_name_subclass
from njt.vectorize.values.per_sequence import count_among, differs, from_sequence_first, rows
from njt.vectorize.withheld import returned

_F = TypeVar("_F", bound=Op)


def vectorize(
    fn_or_module: _F,
    *,
    split: bool = False,
    shared: str | Iterable[str] = (),
    batched: str | Iterable[str] = (),
) -> _F:
    """Make a function or module that was written for dense batches run on jagged ones.

    Inside, `x.shape[1]` is a number with its own value for each sequence. Each sequence gets what
    it would get alone, or the call raises. Code that mixes the sequences on purpose, as a mean
    loss does, mixes their real elements. A call with no jagged tensor runs as before.

    Args:
        fn_or_module: For a module, the result is a module that shares all its state: parameters,
            `state_dict` keys, hooks and attributes. All its public methods are vectorized.
        split: Allow the code to run several times, on groups of sequences, if it cannot run on the
            whole batch. That happens when sequences disagree on a branch such as `if T > 1`.
        shared: The names of dense arguments that every sequence gets whole.
        batched: The names of dense arguments, or lists, that have a row for each sequence.

    Examples:
        >>> mean = njt.vectorize(lambda x: x.sum(1) / x.shape[1])
        >>> mean(njt.nested_tensor([[1.0, 3.0], [5.0]]))
        tensor([2., 5.])
    """
    if not callable(fn_or_module):
        raise TypeError(f"njt.vectorize: expected a function or a module, got {fn_or_module!r}")
    shared, batched = ((x,) if isinstance(x, str) else tuple(x) for x in (shared, batched))
    if both := set(shared) & set(batched):
        raise ValueError(f"njt.vectorize: {min(both)!r} cannot be both shared and batched")
    if not isinstance(fn_or_module, nn.Module):
        _require_names(fn_or_module, (*shared, *batched), [fn_or_module])
        return _VectorizedFunction(fn_or_module, split, shared, batched)  # type: ignore[return-value]
    parent: type = type(fn_or_module)
    parent = parent.njt_options.parent if "njt_is_vectorized" in vars(parent) else parent  # type: ignore[attr-defined]
    _require_names(fn_or_module, (*shared, *batched), _methods_of(parent).values())
    module = _new_module(parent, split, shared, batched, spec_augment.is_within(fn_or_module))
    object.__setattr__(module, "__dict__", fn_or_module.__dict__)
    return module


def _require_names(owner: object, names: tuple[str, ...], functions: Iterable[Op]) -> None:
    for name in names:
        signatures = [inspect.signature(function).parameters for function in functions]
        if not any(
            name in each or any(p.kind is p.VAR_KEYWORD for p in each.values())
            for each in signatures
        ):
            raise TypeError(f"njt.vectorize: {type(owner).__name__} has no argument {name!r}")


def call_vectorized(
    function: Op, args: tuple, kwargs: dict[str, Argument], options: Options
) -> Argument:
    is_nested = thread.active is not None
    if is_nested and not options.split:
        return function(*args, **kwargs)
    found = leaves_of((args, kwargs), opens_objects=options.split or bool(options.batched))
    batch = next((x for x in found if isinstance(x, Tensor) and differs(x)), None)
    if batch is None and (is_nested or thread.waiting is not None):
        return function(*args, **kwargs)

    def run() -> Argument:
        if batch is None:
            return function(*args, **kwargs)
        with thread.scope.reopened():
            thread.scope.device = batch.device
            given = _with_rows(args, kwargs, options, count_among([batch]))
        return (
            run_split(function, *given, options)
            if options.split
            else function(*given[0], **given[1])
        )

    if is_nested:
        checkpoint.keep_scope(thread.active)  # the scopes of the groups leave a checkpoint to it
        return run()
    scope, result = Scope(), None
    try:
        result = _step(scope, run, is_open=batch is not None)
        return _steps(scope, result) if inspect.isgenerator(result) else result
    finally:
        if not inspect.isgenerator(result):
            scope.close()


def _step(scope: Scope, run: Callable[[], Argument], *, is_open: bool) -> Argument:
    """Unless it `is_open`, the scope opens when the code builds a batch, or finds one somewhere."""

    def for_the_caller() -> Argument:
        result = run()
        if thread.active is scope:
            scope.scripts.check()
        if thread.active is not scope or (
            type(result) is JaggedTensor
            and not (torch.is_grad_enabled() or scope.totals_in or scope.read)
        ):
            return result
        if inspect.isawaitable(result) or inspect.isasyncgen(result):
            raise TypeError("njt.vectorize cannot follow a coroutine: vectorize what it calls")
        with scope.reopened():
            return returned(scope, result)

    def in_the_scope() -> Argument:
        with scope:
            return for_the_caller()

    if is_open:
        result = run_eagerly(in_the_scope)
    else:
        with waiting(scope), scope.late:
            result = for_the_caller()
    scope.require_no_length_lost()
    return result


def _steps(scope: Scope, generator: Argument) -> Generator:
    """Each step of a generator runs in the scope, and the caller's code between them does not."""
    step: Op = generator.send
    given = None
    scope.depth += 1  # its values outlive each step
    try:
        while True:
            value = _step(scope, functools.partial(step, given), is_open=scope.has_opened)
            try:
                step, given = generator.send, (yield value)
            except GeneratorExit:
                _step(scope, generator.close, is_open=scope.has_opened)
                raise
            except Exception as error:  # it is meant for the generator
                step, given = generator.throw, error
    except StopIteration as stop:
        return zipped(scope.returned, [stop.value], opens_objects=True, in_place=True)
    finally:
        given = None  # an error, whose traceback holds this frame
        scope.depth -= 1
        scope.close()


@contextlib.contextmanager
def waiting(scope: Scope | None) -> Iterator[None]:
    """With None, njt's own code may use batches without opening a caller's scope."""
    outer, thread.waiting = thread.waiting, scope
    waiting_scopes.append(scope)
    try:
        yield
    finally:
        waiting_scopes.remove(scope)
        thread.waiting = outer


@contextlib.contextmanager
def outside_the_scope() -> Iterator[None]:
    """For code that is known to keep the sequences apart. It sees ordinary batches."""
    scope = thread.active
    checkpoint.keep_scope(scope)
    with Current(None), without_mode(scope), waiting(None):
        yield


def _with_rows(
    args: tuple, kwargs: dict[str, Argument], options: Options, count: int
) -> tuple[tuple, dict[str, Argument]]:
    """The arguments, with the kinds that they have in the scope."""

    def typed(name: str | None, value: Argument) -> Argument:
        if type(value) is JaggedTensor or value is None:
            return value
        if name in options.batched:
            if is_a_list_of_items(value):
                require_rows(name, len(value))
                return value
            return zipped(functools.partial(as_rows, name), [value])
        for x in () if name in options.shared else leaves_of(value):
            if type(x) is Tensor and x.ndim and guard_or_false(x.shape[0] == count):
                thread.scope.has_unnamed_rows = True
        return zipped(from_sequence_first, [value])

    def as_rows(name: str, x: Argument) -> Argument:
        if not isinstance(x, Tensor) or differs(x):
            return from_sequence_first(x)
        require_rows(name, x.shape[0] if x.ndim else 0)
        return rows(x)

    def require_rows(name: str, size: int) -> None:
        if size != count:
            raise ValueError(
                f"njt.vectorize: {name!r} is batched, but has {size} rows for {count} sequences"
            )

    names = (*options.positional, *[None] * len(args))
    return tuple(map(typed, names, args)), {name: typed(name, x) for name, x in kwargs.items()}


def _has_a_batch(value: Argument) -> bool:
    """Simple enough for Dynamo to trace."""
    if isinstance(value, (tuple, list, dict)):
        return any(map(_has_a_batch, value.values() if isinstance(value, dict) else value))
    return isinstance(value, JaggedTensor)


def for_a_graph(options: Options, traced: bool) -> Options:
    """The options for a compiled call, which cannot be split."""
    return dataclasses.replace(options, split=False) if traced else options


class _VectorizedFunction:
    """Saved functions name this class."""

    def __init__(
        self, function: Op, split: bool, shared: tuple[str, ...] = (), batched: tuple[str, ...] = ()
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self.njt_options = Options(split, shared, batched).for_signature_of(function, False)
        register(self)

    def njt_run(self, args: tuple, kwargs: dict[str, Argument], traced: bool) -> Argument:
        return call_vectorized(self._function, args, kwargs, for_a_graph(self.njt_options, traced))

    def __call__(self, *args: Argument, **kwargs: Argument) -> Argument:
        if not torch.compiler.is_dynamo_compiling():
            return call_vectorized(self._function, args, kwargs, self.njt_options)
        if _has_a_batch((args, kwargs)):
            return call_in_a_graph(self, args, kwargs)
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Op:
        """Lets `njt.vectorize` decorate a method."""
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple:
        options = self.njt_options
        return _VectorizedFunction, (self._function, options.split, options.shared, options.batched)


def _methods_of(parent: type) -> dict[str, Op]:
    """`forward`, and the public methods that `nn.Module` lacks, such as `encode`."""
    names = [name for name in dir(parent) if name[0] != "_" and not hasattr(nn.Module, name)]
    found = {name: inspect.getattr_static(parent, name) for name in ("forward", *names)}
    return {name: method for name, method in found.items() if inspect.isfunction(method)}


def _vectorized_method(name: str, method: Op, options: Options) -> Op:
    parent = options.parent
    options = options.for_signature_of(method, True)

    @functools.wraps(method)
    def vectorized(self: nn.Module, *args: Argument, **kwargs: Argument) -> Argument:
        function = getattr(parent, name)  # libraries patch classes
        if torch.compiler.is_dynamo_compiling() or thread.active is not None:
            if (
                name != "forward"
                and torch.compiler.is_dynamo_compiling()
                and _has_a_batch((args, kwargs))
            ):
                return _eagerly(functools.partial(function, self), args, kwargs, options)
            return function(self, *args, **kwargs)
        return call_vectorized(functools.partial(function, self), args, kwargs, options)

    return vectorized


def _eagerly(function: Op, args: tuple, kwargs: dict[str, Argument], options: Options) -> Argument:
    return torch.compiler.disable(call_vectorized)(function, args, kwargs, options)


@functools.cache
def _vectorized_class(
    parent: Argument, split: bool, shared: tuple[str, ...], batched: tuple[str, ...], augments: bool
) -> type:
    options = Options(split, shared, batched, parent=parent).for_signature_of(parent.forward, True)

    def njt_run(
        self: nn.Module, args: tuple, kwargs: dict[str, Argument], traced: bool
    ) -> Argument:
        function = functools.partial(parent.__call__, self)
        return call_vectorized(function, args, kwargs, for_a_graph(options, traced))

    def __call__(self: Argument, *args: Argument, **kwargs: Argument) -> Argument:
        if not torch.compiler.is_dynamo_compiling():
            return njt_run(self, args, kwargs, False)
        if _has_a_batch((args, kwargs)):
            return call_in_a_graph(self, args, kwargs)
        return parent.__call__(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple:
        return _new_module, (parent, split, shared, batched, augments), self.__getstate__()

    members: dict[str, object] = {
        name: _vectorized_method(name, method, options)
        for name, method in _methods_of(parent).items()
    }
    members |= {"__call__": __call__, "__reduce_ex__": __reduce_ex__, "njt_run": njt_run}
    members |= spec_augment.reaching(parent) if augments else {}
    return same_name_subclass(options, members | {"njt_is_vectorized": True})


def _new_module(
    parent: type,
    split: bool,
    shared: tuple[str, ...] = (),
    batched: tuple[str, ...] = (),
    augments: bool = False,
) -> Argument:
    """Saved modules name this function."""
    module: Argument = object.__new__(_vectorized_class(parent, split, shared, batched, augments))
    register(module)
    return module
