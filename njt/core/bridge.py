"""The link between a jagged tensor and autograd.

History lives on the dense data, so every derivative is PyTorch's own or a kernel's. But custom
Functions and compiled graphs take the jagged tensor itself, so it needs a `grad_fn` too:

- `_Wrap` leads from data to the jagged tensor that a rule made of it. Later rules go on from the
  data, so this node runs only if such foreign code took the tensor.
- `_Unwrap` leads from a leaf, or from the result of foreign code, to its data.
- `_Relink` points a jagged tensor at the new history of its data after a change in place.

`x._link` is the `grad_fn` that `x._data` agrees with.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from njt import _torch_subclass as private
from njt._torch import functorch_is_active
from njt._torch_subclass import any_requires_grad, forward_grad_is_enabled, without_torch_function
from njt.core.layout import Layout
from njt.core.rules import rule
from njt.core.sizes import Size, require
from njt.core.tensor import JaggedTensor, shell
from njt.core.tracing import refuse_tracked_change_to_an_input

_CHANGED_THROUGH_VIEW = (
    "a jagged tensor was modified in place through a dense view of its values, and also passed "
    "to a custom autograd.Function or a compiled function, which cannot see that change. Modify "
    "the jagged tensor itself, or pass a clone() of it"
)
_READ_ONLY_VIEW = (
    "autograd cannot follow a change in place to a view of a leaf, or to a view that a custom "
    "Function returned. Use the out-of-place op, or clone() the view"
)
_COPY_FOR_A_VIEW = (
    "this would be a view in dense PyTorch, but the ragged dim makes it a copy, so the change "
    "would not reach its base. Use the out-of-place op, or clone() it"
)


def wrap(data: Tensor, layout: Layout) -> JaggedTensor:
    """The jagged tensor that `data` stores in `layout`. No other one may hold the same object."""
    if data.requires_grad and is_grad_enabled() and not functorch_is_active():
        return _wrap(data, layout)
    return shell(data, layout)


def stored(x: JaggedTensor) -> Tensor:
    """The data of `x`, gaps included, with the history that gradients must follow."""
    if x._lent_at is not None:
        _check_loan(x)
    if not is_grad_enabled():
        if not forward_grad_is_enabled() and not is_inference_mode_enabled():
            _lend(x)
        return x._data
    if not any_requires_grad(x):
        return x._data
    with without_torch_function():
        node = x.grad_fn
    if node is None:
        return _unwrap(x, True)  # not kept: the data would lead back to x, a cycle
    if node is not x._link:
        x._data, x._link = _unwrap(x, x._is_untracked_view), node
    return x._data


def unpack(x: JaggedTensor) -> tuple[Tensor, Layout]:
    """The sequences of `x` joined into a dense batch of one, without gaps, and its layout."""
    layout = x._layout
    if layout.gaps is None:
        return stored(x), layout
    return layout.pack(stored(x)), layout.packed


def joined(x: JaggedTensor) -> Tensor:
    return unpack(x)[0]


def joined_as(x: JaggedTensor, layout: Layout) -> Tensor:
    """`joined(x)` in the order of `layout`, whose lengths `x` must have."""
    layout.require_same(x._layout)
    data, own = unpack(x)
    return own.with_major(layout.dim, data)[0]


def gradient_for(gradient: JaggedTensor, layout: Layout, buffer_rows: Size) -> Tensor:
    """A jagged gradient as the gradient of data that is stored in `layout`."""
    if not isinstance(gradient, JaggedTensor):
        raise RuntimeError("the gradient of a jagged tensor must be jagged")
    if not layout.ragged.traced:
        return layout.spread(joined_as(gradient, layout), buffer_rows)
    # The compiler makes up this gradient. Autograd compares the real one's sizes.
    require(gradient._layout.total == layout.total, lambda: "the gradient has other lengths")
    data, own = unpack(gradient)
    return layout.spread(own.with_major(layout.dim, data)[0], buffer_rows)


def follows_its_data(x: JaggedTensor) -> bool:
    """Whether every gradient of `x` passes through its data, so that hooks belong there."""
    refresh(x)
    with without_torch_function():
        return isinstance(x.grad_fn, _LINK_NODES)


@rule("JaggedTensor.from_graph")
def _from_graph(_: None, data: Tensor, layout: Layout) -> Tensor:
    return shell(data, layout)


@rule("JaggedTensor.standard_form")
def _standard_form(_: None, x: JaggedTensor) -> Tensor:
    """`x` without gaps, and with its first ragged dim major."""
    if x._layout.gaps is None and x._layout.dim == min(x._layout.dims):
        return x
    data, layout = unpack(x)
    return wrap(*layout.with_major(min(layout.dims), data))


# Views and changes in place


def view_of(x: JaggedTensor, data: Tensor, layout: Layout) -> JaggedTensor:
    """A jagged view of `x`, given a view of `stored(x)`."""
    if data is x._data:
        data = data.view_as(data)  # its own object, or it would share hooks with x
    view = wrap(data, layout)
    adopt(x, view)
    if not is_grad_enabled():
        view._is_untracked_view = True
    return view


def adopt(x: JaggedTensor, view: JaggedTensor) -> None:
    """Note that `view` shares memory with `x`, so that a change to one reaches both."""
    views = x._views
    if views is None:
        views = x._views = [weakref.ref(x)]
    elif len(views) % 64 == 0:
        views[:] = [member for member in views if member() is not None]
    views.append(weakref.ref(view))
    view._views = views
    if x._stands_for_a_view:
        view._stands_for_a_view = True


def read_only_view(view: Tensor, base: Tensor) -> Tensor:
    """`view`, jagged or dense, tied to `base` so that autograd refuses a change to either."""
    data, base_data = (stored(t) if isinstance(t, JaggedTensor) else t for t in (view, base))
    if base_data.requires_grad and not data.requires_grad:
        base_data = base_data.detach()
    data = _ReadOnlyView.apply(data, [base_data])
    return wrap(data, view._layout) if isinstance(view, JaggedTensor) else data


def standing_for_a_view(copy: Tensor) -> Tensor:
    """Mark a copy that is a view in dense PyTorch, so that a change meant for its base raises."""
    if isinstance(copy, JaggedTensor):
        copy._stands_for_a_view = True
    return copy


def _other_views(x: JaggedTensor) -> list[JaggedTensor]:
    return [view for ref in x._views or () if (view := ref()) is not None and view is not x]


def stop_following_views(leaf: JaggedTensor) -> None:
    """A leaf has no history to relink, and `Module.to` refuses one that has a weak reference."""
    if leaf._views is not None:
        leaf._views[:] = [ref for ref in leaf._views if ref() is not leaf]


def mutate(x: JaggedTensor, change: Callable[[Tensor], object]) -> JaggedTensor:
    """Run `change`, which modifies `joined(x)` in place, and make `x` and its views follow."""
    layout = x._layout
    if layout.gaps is None:
        return mutate_stored(x, change)

    def change_between_gaps(data: Tensor) -> None:
        packed = layout.pack(data)
        change(packed)
        layout.put(data, packed)

    return mutate_stored(x, change_between_gaps)


def mutate_stored(x: JaggedTensor, change: Callable[[Tensor], object]) -> JaggedTensor:
    """As `mutate`, for a `change` that takes `stored(x)` and leaves its gaps alone."""
    if x._stands_for_a_view:
        raise RuntimeError(_COPY_FOR_A_VIEW)
    family = [x, *_other_views(x)]
    if is_grad_enabled():
        with without_torch_function():
            if x.requires_grad and x.is_leaf:
                raise RuntimeError("a leaf that requires grad cannot be modified in place")
        for member in family:
            stored(member)  # take hold of each history while it is still true
    try:
        if x._layout.ragged.traced and private.is_functional(x._data):
            _change_in_a_graph(stored(x), change)
        else:
            change(stored(x))
    except RuntimeError as error:
        if "of _Unwrap" not in str(error) and "of _ReadOnlyView" not in str(error):
            raise
        raise RuntimeError(_READ_ONLY_VIEW) from None
    if is_grad_enabled() and x._data.requires_grad and x._layout.ragged.traced:
        refuse_tracked_change_to_an_input(x._data)
    for member in family:
        _note_change(member)
    return x


def _change_in_a_graph(data: Tensor, change: Callable[[Tensor], object]) -> None:
    """A graph makes the change out of place, which may give `data` other strides.

    Torch 2.14 counts on an input keeping them, as it does through `copy_`.
    """
    if private.is_known_contiguous(data, torch.contiguous_format):
        change(data)
    else:
        copy = data.clone(memory_format=torch.contiguous_format)
        change(copy)
        data.copy_(copy)


def _note_change(x: JaggedTensor) -> None:
    x._lent_at = None
    x._forget_inner_tensors()
    if isinstance(x._link, _LINK_NODES):
        x._link.watched = None
    if is_grad_enabled() and x._data.requires_grad and not x._is_untracked_view:
        _relink(x)
        return
    with without_torch_function():
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)


def _relink(x: JaggedTensor) -> None:
    if not functorch_is_active():
        with without_torch_function():
            _Relink.apply(x, x._data)


# Changes that njt does not see: those made through `x.values()`, `x[i]` or a constructor's input.
# Rules stay right, because they follow the data. Foreign code must not silently go wrong.


def _has_unlinked_history(x: JaggedTensor) -> bool:
    data = x._data
    return (
        data.requires_grad
        and not any_requires_grad(x)
        and not x._is_untracked_view
        and data.grad_fn is not None
    )


def refresh(x: JaggedTensor) -> None:
    """Give `x` a `grad_fn` if such a change has made its data require grad."""
    if _has_unlinked_history(x) and forward_grad_is_enabled():
        with torch.enable_grad():
            _relink(x)


rule("JaggedTensor.refresh")(lambda _, x: refresh(x))


def _lend(x: JaggedTensor) -> None:
    """`x` is read in the forward of a custom Function, which may save it for backward."""
    if any_requires_grad(x):
        with without_torch_function():
            x._lent_at = private.version(x._data), private.version(x)
    elif _has_unlinked_history(x) and not x._layout.ragged.traced:
        raise RuntimeError(_CHANGED_THROUGH_VIEW)


def _check_loan(x: JaggedTensor) -> None:
    """Make a saved `x` fail autograd's version check once its data has changed."""
    assert x._lent_at is not None
    data_version, own_version = x._lent_at
    if private.version(x._data) == data_version:
        return
    x._lent_at = None
    with without_torch_function():
        if private.version(x) != own_version:
            return
        if private.in_custom_backward():
            raise RuntimeError(_CHANGED_THROUGH_VIEW)
        torch.autograd.graph.increment_version(x)


def _watch(node: Any, x: JaggedTensor, data: Tensor) -> None:
    node.set_materialize_grads(False)  # zeros of the C++ sizes would be B times too large
    node.watched = data, private.raw_version(data)
    node.layout, node.shape = x._layout, data.shape
    x._link = node


def _pass_to_data(node: Any, gradient: JaggedTensor | None) -> Tensor | None:
    watched, node.watched = node.watched, None
    if gradient is None:
        return None
    if watched is not None and private.raw_version(watched[0]) != watched[1]:
        base = private.base_of(watched[0])
        if base.grad_fn is not None and base.grad_fn is not node.next_functions[-1][0]:
            raise RuntimeError(_CHANGED_THROUGH_VIEW)
    return gradient_for(gradient, node.layout, node.shape[node.layout.dim])


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, layout: Layout) -> JaggedTensor:
        x = shell(data, layout)
        _watch(ctx, x, data)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: JaggedTensor | None) -> tuple[Tensor | None, None]:
        return _pass_to_data(ctx, gradient), None


class _Relink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: JaggedTensor, data: Tensor) -> JaggedTensor:
        ctx.mark_dirty(x)
        _watch(ctx, x, data)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: JaggedTensor | None) -> tuple[None, Tensor | None]:
        return None, _pass_to_data(ctx, gradient)


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: JaggedTensor, read_only: bool) -> Tensor:
        ctx.layout = x._layout
        data = x._data.detach()
        # Autograd refuses to follow a change to a view that a Function made.
        return data.view_as(data) if read_only else data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[JaggedTensor, None]:
        return wrap(gradient, ctx.layout), None


class _ReadOnlyView(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, base: list[Tensor]) -> Tensor:
        view = base[0].view_as(base[0])
        view.data = data  # it keeps its base, whose changes autograd counts
        return view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


_wrap = private.bare_apply(_Wrap)
_unwrap = private.bare_apply(_Unwrap)
_LINK_NODES: Any = (private.node_class(_Wrap), private.node_class(_Relink))
