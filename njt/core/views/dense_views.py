"""Dense tensors that view a copy which stands for a view, as `values()` of a slice does.

The copy falls in step with its base whenever it is read. So each call on such a tensor reads it
before, for a change to the base, and again after, to pass a write on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from njt._torch import dynamo
from njt._torch.autograd import storage_id
from njt._torch.dispatch import without_torch_function
from njt._torch.functorch import functorch_is_active
from njt._torch.symbolic import is_traced
from njt._torch.tensors import tree_leaves, tree_map
from njt.core import rules
from njt.core.bases import DenseBase, JaggedBase
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import catch_up

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.typing import DTypeLike

_T = TypeVar("_T")
_ENGINE_CALLS = torch.autograd.grad, torch.autograd.backward, Tensor.backward


class DenseView(DenseBase):
    """To its user a plain tensor. Only its views are of this class too."""

    _copy: JaggedTensor | None

    @classmethod
    def __torch_function__(
        cls,
        called: Callable[..., object],
        types: tuple,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            _enter_graph()
            if any(issubclass(kind, JaggedBase) for kind in types):
                return NotImplemented
            with without_torch_function():
                return called(*args, **kwargs)
        views = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DenseView)]
        with kept_in_step(views):
            if called in _ENGINE_CALLS:
                return _run_engine(called, args, kwargs)
            if any(kind is not Tensor and not issubclass(kind, DenseView) for kind in types):
                args, kwargs = tree_map(as_plain, (args, kwargs))
                result = called(*args, **kwargs)
            else:
                with without_torch_function():
                    result = called(*args, **kwargs)
        if isinstance(result, (tuple, list)) and result and type(result[0]) is Tensor:
            return type(result)([_linked(part, views) for part in result])
        is_of_autograd = called in torch.overrides.get_default_nowrap_functions()
        return result if is_of_autograd else _linked(result, views)

    @staticmethod
    def enter_graph() -> None:
        """Names the rule by which a compiled graph keeps such an input in step."""

    def __reduce_ex__(self, protocol: int) -> object:  # type: ignore[override]
        return self._as_a_leaf().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return deepcopy(self._as_a_leaf() if self.is_leaf else as_plain(self), memo)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        """`detach()`, since PyTorch counts no write through `data`. It cannot be assigned."""
        return self.detach()

    def numpy(self, *, force: bool = False) -> ndarray:
        """Read-only, since a write through NumPy could not be passed on."""
        with kept_in_step([self]):
            array = as_plain(self).numpy(force=force)
        if self._copy is not None:
            array.flags.writeable = False
        return array

    def __array__(self, dtype: DTypeLike | None = None) -> ndarray:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __format__(self, spec: str) -> str:
        with kept_in_step([self]):
            return format(as_plain(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        with kept_in_step([self]):
            return repr(as_plain(self))

    def _as_a_leaf(self) -> Tensor:
        with kept_in_step([self]):
            return as_plain(self).detach().requires_grad_(self.requires_grad)


def dense_view(view: Tensor, copy: JaggedTensor) -> Tensor:
    """`view`, a dense view of the data of `copy`, made to act as a view of the copy's base."""
    if is_traced(view):  # njt.core.compile.backend looks for changes to either
        vars(view)["_copy"] = copy
        return view
    if (
        functorch_is_active() or thread.scope is not None
    ):  # which has no subclass, or follows itself
        return view
    result = view.as_subclass(DenseView)
    result._copy = copy
    return result


def copy_behind(value: object) -> JaggedTensor | None:
    """The `copy` that `dense_view` was given, if `value` is one of its results."""
    return vars(value).get("_copy") if isinstance(value, Tensor) else None


def link_traced_views(values: Iterable[object]) -> None:
    """In a graph, a view of a result of `dense_view` is a plain tensor. This makes it one too."""
    copies: dict[int, JaggedTensor] = {}
    for value in tree_leaves(list(values)):
        if (
            isinstance(value, Tensor)
            and not isinstance(value, JaggedBase)
            and value.layout is torch.strided
        ):
            if (copy := copy_behind(value)) is not None:
                copies[storage_id(value)] = copy
            elif copies and storage_id(value) in copies:
                vars(value)["_copy"] = copies[storage_id(value)]


def as_plain(value: _T) -> _T | Tensor:
    with without_torch_function():
        return value.as_subclass(Tensor) if isinstance(value, DenseView) else value


@contextlib.contextmanager
def kept_in_step(views: Iterable[DenseView]) -> Iterator[None]:
    """Around whatever may read or change these."""
    copies = [view._copy for view in views if view._copy is not None]
    for copy in copies:
        catch_up(copy)
    yield
    for copy in copies:
        catch_up(copy)


def _run_engine(called: Callable[..., object], args: tuple, kwargs: dict) -> object:
    """Runs autograd with torch functions on, because hooks and checkpoints inherit that state.

    An alias can stand in for an output. An input is known by its node, so it goes in as an edge.
    """
    if called is not torch.autograd.grad:
        inputs = kwargs.get("inputs")
        if called is torch.autograd.backward and inputs is not None:
            for each in inputs:
                if isinstance(each, DenseView) and not each.is_leaf:
                    each.retain_grad()
            inputs = tuple(map(_as_an_edge, inputs))
        with torch.enable_grad():
            args, kwargs = tree_map(as_plain, (args, kwargs))
        return called(*args, **{**kwargs, "inputs": inputs})
    with torch.enable_grad():
        outputs, kwargs = tree_map(as_plain, (args[0], kwargs))
    wants_zeros = kwargs.pop("materialize_grads", False)  # which PyTorch refuses for an edge
    found = torch.autograd.grad(outputs, tuple(map(_as_an_edge, args[1])), **kwargs)
    return tuple(
        torch.zeros_like(given, requires_grad=kwargs.get("create_graph", False))
        if gradient is None and wants_zeros
        else gradient
        for given, gradient in zip(args[1], found)
    )


def _as_an_edge(value: Tensor | GradientEdge) -> Tensor | GradientEdge:
    with without_torch_function():
        is_tracked = isinstance(value, DenseView) and value.requires_grad
        return get_gradient_edge(value) if is_tracked else as_plain(value)  # type: ignore[arg-type]


def _linked(result: object, views: list[DenseView]) -> object:
    if type(result) is not Tensor or result.layout is not torch.strided or functorch_is_active():
        return result
    with without_torch_function():
        shared = (
            view._copy
            for view in views
            if view._copy is not None and storage_id(view) == storage_id(result)
        )
        copy = next(shared, None)
    return result if copy is None else dense_view(result, copy)


def _enter_graph() -> bool:
    rules.run_method(DenseView.enter_graph)
    return True


dynamo.assume_constant_result(_enter_graph)
