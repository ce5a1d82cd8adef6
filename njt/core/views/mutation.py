"""Views and changes in place: a change to one tensor must reach all that share its memory."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from njt._torch.autograd import base_of, forward_grad_is_enabled
from njt._torch.dispatch import without_torch_function
from njt._torch.functorch import functorch_is_active
from njt._torch.symbolic import is_functional, is_known_contiguous
from njt.core.autograd.link import buffer_of, note_change, refresh, wrap
from njt.core.autograd.versions import Versions, record_versions, refuse_if_saved, watch_for_changes
from njt.core.compile.guards import refuse_tracked_change_to_an_input
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor

_READ_ONLY_VIEW = (
    "autograd cannot follow a change in place to a view of a leaf, or to a view that a custom "
    "Function returned. Use the out-of-place op, or clone() the view"
)
# A change is passed on to every view. But among very many, one that nobody changes stops listening
# until it is next read, or changing each of them in turn would take quadratic time.
_MANY_VIEWS = 32
_PATIENCE = 8


def view_of(x: JaggedTensor, data: Tensor, layout: Layout) -> JaggedTensor:
    """A jagged view of `x`, given a view of `buffer_of(x)`."""
    if data is x._data:
        data = data.view_as(data)  # its own object, or it would share hooks with x
    view = wrap(data, layout)
    register_view(x, view)
    if not is_grad_enabled():
        view._is_untracked_view = True
    return view


def register_view(x: JaggedTensor, view: JaggedTensor) -> None:
    """Note that `view` shares memory with `x`, so that a change to one reaches both."""
    views = x._views
    if views is None:
        views = x._views = [weakref.ref(x)]
    elif len(views) >= _MANY_VIEWS:
        x._view_count += 1
        if len(views).bit_count() == 1:
            views[:] = [member for member in views if member() is not None]
    views.append(weakref.ref(view))
    view._views, view._is_a_view = views, True
    if x._versions is not None:
        view._versions = Versions(x._versions.data, 0)
    if x._copied_view is not None:
        view._copied_view, view._catch_up = x._copied_view, catch_up
    if x._exported_copies is not None:
        view._exported_copies, view._catch_up = x._exported_copies, catch_up


def count_changes(x: JaggedTensor) -> None:
    """Outside inference mode: gives the inference data of `x` and its views a version counter."""
    if functorch_is_active():
        return
    dtype = x._data.dtype
    first: Tensor | None = None
    for member in (x, *_other_views(x)):
        data = member._data
        if type(data) is Tensor and data.dtype is dtype and not (data.is_conj() or data.is_neg()):
            counted = data.new_empty(0) if first is None else first.detach()
            member._data = counted.set_(data)  # type: ignore[call-overload]
            member._forget_inner_tensors()
            first = member._data


def follow_in_export(copy: JaggedTensor) -> None:
    """An exported dense view has no class to keep it in step, so the base of its `copy` does."""
    base = copy._copied_view.base
    if not isinstance(base, JaggedTensor):
        return
    copies = [] if base._exported_copies is None else base._exported_copies
    copies.append(copy)
    for member in (base, *_other_views(base)):
        member._exported_copies, member._catch_up = copies, catch_up


def _synchronize_exported(copies: list[JaggedTensor]) -> None:
    waiting = copies[:]
    copies.clear()  # each of them reads the base, which would come back here
    try:
        for copy in sorted(waiting, key=lambda copy: not copy._copied_view.was_changed()):
            if copy._catch_up is not None:
                copy._catch_up(copy)
    finally:
        copies.extend(waiting)


def read_only_view(view: Tensor, base: Tensor) -> Tensor:
    """`view`, jagged or dense, tied to `base` so that autograd refuses a change to either."""
    data, base_data = (buffer_of(t) if isinstance(t, JaggedTensor) else t for t in (view, base))
    if base_data.requires_grad and not data.requires_grad:
        base_data = base_data.detach()
    data = _ReadOnlyView.apply(data, [base_data])
    return wrap(data, view._layout) if isinstance(view, JaggedTensor) else data


def _other_views(x: JaggedTensor) -> list[JaggedTensor]:
    return [view for ref in x._views or () if (view := ref()) is not None and view is not x]


def stop_following_views(leaf: JaggedTensor) -> None:
    """A leaf has no `grad_fn` to relink, and `Module.to` refuses one that has a weak reference."""
    if leaf._views is not None:
        refresh(leaf)
        leaf._views[:] = [ref for ref in leaf._views if ref() is not leaf]


def mutate(x: JaggedTensor, change: Callable[[Tensor], object]) -> JaggedTensor:
    """Run `change`, which modifies `packed_values(x)` in place. `x` and its views follow."""
    layout = x._layout
    if layout.gaps is None:
        return mutate_buffer(x, change)

    def change_between_gaps(data: Tensor) -> None:
        packed = layout.pack(data if layout.ragged.traced else _straight_from_base(data))
        change(packed)
        layout.put(data, packed)

    return mutate_buffer(x, change_between_gaps)


def _straight_from_base(data: Tensor) -> Tensor:
    """The gradient of a change to a view goes past the views in between, and their hooks."""
    if not (data.requires_grad and is_grad_enabled()) or functorch_is_active():
        return data
    base = base_of(data)
    if base is data or base.dtype is not data.dtype or base.grad_fn is None or data.is_conj():
        return data
    return base.as_strided(data.shape, data.stride(), data.storage_offset())


def mutate_buffer(x: JaggedTensor, change: Callable[[Tensor], object]) -> JaggedTensor:
    """As `mutate`, for a `change` that takes `buffer_of(x)` and leaves its gaps alone."""
    if x._catch_up is not None:
        x._catch_up(x)
    copied = x._copied_view
    if copied is None:
        change_shared_buffer(x, change)
        return x
    is_detached = copied.base.requires_grad and not x.requires_grad
    is_tracked = is_grad_enabled() and not is_detached
    with torch.set_grad_enabled(is_tracked):
        copied.require_writable()
    change_shared_buffer(x, change)
    with torch.set_grad_enabled(is_tracked):
        copied.write_back()
    return x


def change_shared_buffer(x: JaggedTensor, change: Callable[[Tensor], object]) -> None:
    family = [x, *_other_views(x)]
    if is_grad_enabled():
        with without_torch_function():
            if x.requires_grad and x.is_leaf:
                raise RuntimeError("a leaf that requires grad cannot be modified in place")
        for member in family:
            buffer_of(member)  # take hold of each grad_fn while it is still true
    try:
        if x._layout.ragged.traced and is_functional(x._data):
            _change_in_a_graph(buffer_of(x), change)
        else:
            change(buffer_of(x))
    except RuntimeError as error:
        if "of _Unwrap" not in str(error) and "of _ReadOnlyView" not in str(error):
            raise
        raise RuntimeError(_READ_ONLY_VIEW) from None
    if is_grad_enabled() and x._data.requires_grad and x._layout.ragged.traced:
        refuse_tracked_change_to_an_input(x._data)
    for member in family:
        note_change(member)
    if x._views is not None and len(x._views) > _MANY_VIEWS:
        _drop_idle_views(x, family)
    if x._exported_copies:
        _synchronize_exported(x._exported_copies)


@contextlib.contextmanager
def changed_unseen(batches: list[JaggedTensor]) -> Iterator[None]:
    """Wraps a graph that changes these tensors. Inductor does not update their version counters."""
    unseen = [x for x in batches if not (is_grad_enabled() and x.requires_grad)]
    for x in unseen:
        refresh(x)
        watch_for_changes(x)
        if not x._data.is_inference():
            torch.autograd.graph.increment_version(x._data)
        if x._copied_view is not None:
            x._copied_view.require_writable()
            x._copied_view.record_versions()
    yield
    for x in unseen:
        for member in (x, *_other_views(x)):
            member._changes += 1
        if x._copied_view is not None:
            x._copied_view.write_back()


def _drop_idle_views(x: JaggedTensor, family: list[JaggedTensor]) -> None:
    """Bases stay. To those that are dropped, further changes are as if through a dense view."""
    listening = []
    for member in family:
        member._changes_through_others += 1
        if member is x or member._view_count >= _PATIENCE or not member._is_a_view:
            member._changes_through_others = 0
        if member._changes_through_others <= _PATIENCE:
            listening.append(weakref.ref(member))
        else:
            member._catch_up = catch_up
    assert x._views is not None
    x._views[:] = listening


def catch_up(x: JaggedTensor) -> None:
    """Before `x` is read: listen to its views again, and follow the base that it is a copy of."""
    x._catch_up, changes = None, x._changes
    try:
        if x._changes_through_others > _PATIENCE and x._views is not None:
            x._changes_through_others = 0
            x._views.append(weakref.ref(x))
            record_versions(x)
            # In a custom Function it is too late, and backward raises.
            if forward_grad_is_enabled():
                with torch.enable_grad():
                    note_change(x)
        if x._copied_view is not None:
            x._copied_view.synchronize(x)
        if x._exported_copies:
            _synchronize_exported(x._exported_copies)
        if x._changes != changes:
            refuse_if_saved(x)
    finally:
        is_alone = x._copied_view is None and x._exported_copies is None
        x._catch_up = None if is_alone else catch_up


def _change_in_a_graph(data: Tensor, change: Callable[[Tensor], object]) -> None:
    """A graph makes the change out of place, which may give `data` other strides.

    Torch 2.14 counts on an input keeping them, as it does through `copy_`.
    """
    if is_known_contiguous(data, torch.contiguous_format):
        change(data)
    else:
        copy = data.clone(memory_format=torch.contiguous_format)
        change(copy)
        data.copy_(copy)


class _ReadOnlyView(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, base: list[Tensor]) -> Tensor:
        view = base[0].view_as(base[0])
        view.data = data  # it keeps its base, whose changes autograd counts
        return view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
