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
from njt._torch.autograd import storage_id, version_of
from njt._torch.dispatch import without_torch_function
from njt._torch.distributed import COLLECTIVES, collective_about_to_write
from njt._torch.functorch import below_wrappers
from njt._torch.symbolic import is_traced
from njt._torch.tensors import tree_leaves, tree_map
from njt.core import rules
from njt.core.bases import DenseBase, JaggedBase
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import catch_up, follow_in_export, register_view

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.typing import DTypeLike

_T = TypeVar("_T")
_Batch = TypeVar("_Batch", bound=JaggedBase)
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_DETACHING = Tensor.detach, torch.detach, _GET_DATA
_UNCOUNTED_WRITES = Tensor.apply_, Tensor.map_, Tensor.map2_
_ENGINE_CALLS = torch.autograd.grad, torch.autograd.backward, Tensor.backward


class DenseView(DenseBase):
    """A dense view of a copy, which users see as a plain tensor.

    Only its views have this class too.
    """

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
        views = [each for each in operands_of(args, kwargs) if isinstance(each, DenseView)]
        if views and views[0]._copy is not None:
            _refuse_an_unseen_write(called, views[0])
        with kept_in_step(views):
            if called in _ENGINE_CALLS:
                return _run_engine(called, args, kwargs)
            if any(kind is not Tensor and not issubclass(kind, DenseView) for kind in types):
                args, kwargs = tree_map(as_plain, (args, kwargs))
                result = called(*args, **kwargs)
            else:
                with without_torch_function():
                    result = called(*args, **kwargs)
            if called in _UNCOUNTED_WRITES and (copy := copy_behind(result)) is not None:
                copy._copied_view.write_back_uncounted()
            if getattr(called, "__module__", None) == COLLECTIVES:
                _pass_on_what_arrives(called, views, result)
        if called in _DETACHING and (copy := views[0]._copy) is not None:
            return dense_view(result, copy._copied_view.detached(copy))  # type: ignore[arg-type]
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
    def data(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return self.detach()  # a graph must see a write through it
        return _GET_DATA(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        views = [value] if isinstance(value, DenseView) else []
        with kept_in_step(views), without_torch_function():
            _SET_DATA(self, value)
        self._copy = copy_behind(value)

    def _as_data_of(self, wrap: Callable[[Tensor], _Batch]) -> _Batch:
        with kept_in_step([self]):
            batch = wrap(as_plain(self))
        if self._copy is not None:
            register_view(self._copy, batch)  # type: ignore[arg-type]
        return batch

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


def _pass_on_what_arrives(called: Callable, views: list[DenseView], work: object) -> None:
    """A collective counts no change, and may end later."""
    copies = [view._copy for view in views if view._copy is not None]
    if copies and called.__name__ not in ("send", "isend"):
        if hasattr(work, "wait"):
            work.wait()
        for copy in copies:
            copy._copied_view.write_back_uncounted()


def _refuse_an_unseen_write(called: object, view: DenseView) -> None:
    if collective := collective_about_to_write(called, view):
        raise RuntimeError(
            f"dist.{collective}: this tensor of shape {list(view.shape)} is a view of a jagged "
            "batch, which would not get what arrives. Receive into a clone(), and assign that to "
            "the batch"
        )


def dense_view(view: Tensor, copy: JaggedTensor) -> Tensor:
    """`view`, a dense view of the data of `copy`, made to act as a view of the copy's base."""
    if is_traced(view):  # njt.core.compile.backend looks for changes to either
        vars(view)["_copy"] = copy
        if torch.compiler.is_exporting():
            follow_in_export(copy)
        return view
    if thread.scope is not None:  # which follows its copies itself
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
                copies[_memory(value)] = copy
            elif copies and _memory(value) in copies:
                vars(value)["_copy"] = copies[_memory(value)]


def as_plain(value: _T) -> _T | Tensor:
    with without_torch_function():
        return value.as_subclass(Tensor) if isinstance(value, DenseView) else value


@contextlib.contextmanager
def kept_in_step(views: Iterable[DenseView]) -> Iterator[None]:
    """Wrap any code that may read or change these tensors in this context."""
    linked = [(view, view._copy) for view in views if view._copy is not None]
    for _, copy in linked:
        catch_up(copy)
    before = [_versions(view, copy) for view, copy in linked]
    yield
    for (view, copy), (own, shared) in zip(linked, before):
        own_now, shared_now = _versions(view, copy)
        if own_now != own and shared_now == shared:  # `data` has a counter of its own
            copy._copied_view.write_back_uncounted()
        catch_up(copy)


def _versions(view: DenseView, copy: JaggedTensor) -> tuple[int, int]:
    with without_torch_function():
        return version_of(below_wrappers(view)), version_of(below_wrappers(copy._data))


def operands_of(args: tuple, kwargs: dict) -> list[object]:
    """The leaves of a call's arguments. Most calls have no container, and skip the pytree."""
    operands = [*args, *kwargs.values()]
    is_nested = any(isinstance(each, (tuple, list, dict)) for each in operands)
    return tree_leaves(operands) if is_nested else operands


def _memory(tensor: Tensor) -> int:
    return storage_id(below_wrappers(tensor))


def shares_memory(a: Tensor, b: Tensor) -> bool:
    with without_torch_function():
        return _memory(a) == _memory(b)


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
        outputs, kwargs = tuple(map(_as_an_output, args[0])), tree_map(as_plain, kwargs)
    wants_zeros = kwargs.pop("materialize_grads", False)  # which PyTorch refuses for an edge
    edges = tuple(map(_as_an_edge, args[1]))
    found = torch.autograd.grad(outputs, edges, **kwargs)  # type: ignore[arg-type]
    return tuple(
        torch.zeros_like(given, requires_grad=kwargs.get("create_graph", False))
        if gradient is None and wants_zeros
        else gradient
        for given, gradient in zip(args[1], found)
    )


def _as_an_output(value: Tensor | GradientEdge) -> Tensor | GradientEdge:
    """Backward of `torch.func.vjp` runs after the transform, when an alias has no history."""
    with without_torch_function():
        if isinstance(value, DenseView) and below_wrappers(value) is not value and value.grad_fn:
            return GradientEdge(value.grad_fn, value.output_nr)
    return as_plain(value)


def _as_an_edge(value: Tensor | GradientEdge) -> Tensor | GradientEdge:
    with without_torch_function():
        is_tracked = isinstance(value, DenseView) and value.requires_grad
        return get_gradient_edge(value) if is_tracked else as_plain(value)  # type: ignore[arg-type]


def _linked(result: object, views: list[DenseView]) -> object:
    if type(result) is not Tensor or result.layout is not torch.strided:
        return result
    linked = (view for view in views if view._copy is not None)
    copy = next((view._copy for view in linked if shares_memory(view, result)), None)
    return result if copy is None else dense_view(result, copy)


def _enter_graph() -> bool:
    rules.run_method(DenseView.enter_graph)
    return True


dynamo.assume_constant_result(_enter_graph)
