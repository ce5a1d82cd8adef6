"""Views and changes in place: a change to one tensor must reach all that share its memory."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from njt._torch.dispatch import without_torch_function
from njt._torch.symbolic import is_functional, is_known_contiguous
from njt.core.autograd import buffer_of, note_change, wrap
from njt.core.compile.guards import refuse_tracked_change_to_an_input
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor

_READ_ONLY_VIEW = (
    "autograd cannot follow a change in place to a view of a leaf, or to a view that a custom "
    "Function returned. Use the out-of-place op, or clone() the view"
)
_COPY_FOR_A_VIEW = (
    "this would be a view in dense PyTorch, but the ragged dim makes it a copy, so the change "
    "would not reach its base. Use the out-of-place op, or clone() it"
)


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
    elif len(views) % 64 == 0:
        views[:] = [member for member in views if member() is not None]
    views.append(weakref.ref(view))
    view._views = views
    if x._is_copied_view:
        view._is_copied_view = True


def read_only_view(view: Tensor, base: Tensor) -> Tensor:
    """`view`, jagged or dense, tied to `base` so that autograd refuses a change to either."""
    data, base_data = (buffer_of(t) if isinstance(t, JaggedTensor) else t for t in (view, base))
    if base_data.requires_grad and not data.requires_grad:
        base_data = base_data.detach()
    data = _ReadOnlyView.apply(data, [base_data])
    return wrap(data, view._layout) if isinstance(view, JaggedTensor) else data


def mark_as_copied_view(copy: Tensor) -> Tensor:
    """Mark a copy that is a view in dense PyTorch, so that a change meant for its base raises."""
    if isinstance(copy, JaggedTensor):
        copy._is_copied_view = True
    return copy


def _other_views(x: JaggedTensor) -> list[JaggedTensor]:
    return [view for ref in x._views or () if (view := ref()) is not None and view is not x]


def stop_following_views(leaf: JaggedTensor) -> None:
    """A leaf has no `grad_fn` to relink, and `Module.to` refuses one that has a weak reference."""
    if leaf._views is not None:
        leaf._views[:] = [ref for ref in leaf._views if ref() is not leaf]


def mutate(x: JaggedTensor, change: Callable[[Tensor], object]) -> JaggedTensor:
    """Run `change`, which modifies `packed_values(x)` in place. `x` and its views follow."""
    layout = x._layout
    if layout.gaps is None:
        return mutate_buffer(x, change)

    def change_between_gaps(data: Tensor) -> None:
        packed = layout.pack(data)
        change(packed)
        layout.put(data, packed)

    return mutate_buffer(x, change_between_gaps)


def mutate_buffer(x: JaggedTensor, change: Callable[[Tensor], object]) -> JaggedTensor:
    """As `mutate`, for a `change` that takes `buffer_of(x)` and leaves its gaps alone."""
    if x._is_copied_view:
        raise RuntimeError(_COPY_FOR_A_VIEW)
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
    return x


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
