"""The link between a jagged tensor and autograd.

The autograd graph is that of the dense data, so every derivative is PyTorch's own or a kernel's.
But a custom Function takes the jagged tensor itself, and a compiled graph is such a Function. So
the jagged tensor needs a `grad_fn` too:

- `_Wrap` leads from data to the jagged tensor that a rule made of it. Later rules go on from the
  data, so this node runs only if a custom Function took the tensor.
- `_Unwrap` leads from a leaf, or from the result of a custom Function, to its data.
- `_Relink` points a jagged tensor at the new `grad_fn` of its data after a change in place.

`x._link` is the `grad_fn` that `x._data` agrees with.
"""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge

from njt._torch.autograd import (
    any_requires_grad,
    bare_apply,
    base_of,
    forward_grad_is_enabled,
    node_class,
    raw_version_of,
)
from njt._torch.dispatch import without_torch_function
from njt._torch.functorch import below_transforms, forward_ad_is_active, functorch_is_active
from njt.core.autograd.piece_gradients import materialized, pack_piece
from njt.core.autograd.versions import count_unseen_change, record_versions
from njt.core.bases import DenseBase
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, require
from njt.core.tensor import JaggedTensor, make_wrapper

_CHANGED_THROUGH_VIEW = (
    "a jagged tensor was modified in place through a dense view of its values, and also passed "
    "to a custom autograd.Function or a compiled function, which cannot see that change. Modify "
    "the jagged tensor itself, or pass a clone() of it"
)


def wrap(data: Tensor, layout: Layout) -> JaggedTensor:
    """The jagged tensor that `data` stores in `layout`. No other one may hold the same object."""
    if isinstance(data, DenseBase):
        return data._as_data_of(functools.partial(wrap, layout=layout))
    if data.requires_grad and is_grad_enabled() and not functorch_is_active():
        return _wrap(data, layout)
    return make_wrapper(data, layout)


def as_view(x: JaggedTensor) -> JaggedTensor:
    """Mark a result that the dense op gives as a view of a dense tensor."""
    x._is_a_view = True  # autograd's hooks treat it differently
    record_versions(x)
    return x


def buffer_of(x: JaggedTensor) -> Tensor:
    """The data of `x`, gaps included, linked to the autograd graph."""
    if x._catch_up is not None:
        x._catch_up(x)
    if x._versions is not None:
        count_unseen_change(x)
    if not is_grad_enabled():
        if not forward_grad_is_enabled() and not is_inference_mode_enabled():
            _refuse_unlinked_grad_fn(x)
        return x._data
    if not any_requires_grad(x):
        return x._data
    with without_torch_function():
        node = x.grad_fn
    if node is None:
        return _unwrap(x, True)  # not kept: the data would lead back to x, a cycle
    if node is not x._link:
        x._data, x._link = _unwrap(x, x._is_untracked_view), node
        if thread.scope is not None:
            thread.scope.adopt(node)
    return x._data


def to_packed(x: JaggedTensor) -> tuple[Tensor, Layout]:
    """The sequences of `x` packed into a dense batch of one, without gaps, and its layout."""
    layout = x._layout
    if layout.gaps is None:
        return buffer_of(x), layout
    if layout.gaps.is_piece:
        return pack_piece(buffer_of(x), layout), layout.packed
    return layout.pack(buffer_of(x)), layout.packed


def packed_values(x: JaggedTensor) -> Tensor:
    return to_packed(x)[0]


def packed_values_as(x: JaggedTensor, layout: Layout) -> Tensor:
    """`packed_values(x)` in the order of `layout`, whose lengths `x` must have."""
    layout.require_same(x._layout)
    data, own = to_packed(x)
    return own.with_major(layout.dim, data)[0]


def gradient_for(gradient: JaggedTensor, layout: Layout, buffer_rows: Size) -> Tensor:
    """A jagged gradient as the gradient of data that is stored in `layout`."""
    if not isinstance(gradient, JaggedTensor):
        raise RuntimeError("the gradient of a jagged tensor must be jagged")
    if not layout.ragged.traced:
        return layout.spread(packed_values_as(gradient, layout), buffer_rows)
    # The compiler makes up this gradient. Autograd compares the real one's sizes.
    require(gradient._layout.total == layout.total, lambda: "the gradient has other lengths")
    data, own = to_packed(gradient)
    return layout.spread(own.with_major(layout.dim, data)[0], buffer_rows)


def follows_its_data(x: JaggedTensor) -> bool:
    """Whether every gradient of `x` passes through its data, so that hooks belong there."""
    refresh(x)
    with without_torch_function():
        return isinstance(x.grad_fn, LINK_NODES)


def gradient_target(tensor: Any) -> Any:
    """What the engine should collect the gradient of `tensor` at."""
    if not isinstance(tensor, JaggedTensor):
        return tensor
    if follows_its_data(tensor):
        return tensor._data
    if not any_requires_grad(tensor):
        return tensor._data  # it has a grad_fn under torch.func; otherwise the engine objects
    with torch.enable_grad():
        data = buffer_of(tensor)  # kept, because in torch 2.11 its node dies with it
    unwrap = data.grad_fn
    assert unwrap is not None
    return GradientEdge(*unwrap.next_functions[0])  # type: ignore[arg-type]


def standard_form(x: JaggedTensor) -> Tensor:
    """`x` without gaps, and with its first ragged dim major."""
    if x._layout.gaps is None and x._layout.dim == min(x._layout.dims):
        return x
    data, layout = to_packed(x)
    return wrap(*layout.with_major(min(layout.dims), data))


def note_change(x: JaggedTensor) -> None:
    """Bring `x` up to date after its data has been changed in place."""
    x._changes += 1
    x._forget_inner_tensors()
    if isinstance(x._link, LINK_NODES):
        x._link.watched = None
    if is_grad_enabled() and x._data.requires_grad and not x._is_untracked_view:
        _relink(x)
    else:
        with without_torch_function():
            if not x.is_inference():
                torch.autograd.graph.increment_version(x)
    if x._versions is not None:
        record_versions(x)


def _relink(x: JaggedTensor) -> None:
    if not functorch_is_active():
        with without_torch_function():
            _Relink.apply(x, x._data)


# Changes that njt does not see: those made through `x.values()`, `x[i]` or a constructor's input.
# Rules stay right, because they follow the data. A custom Function must not go wrong silently.


def _has_unlinked_grad_fn(x: JaggedTensor) -> bool:
    data = x._data
    return (
        data.requires_grad
        and not any_requires_grad(x)
        and not x._is_untracked_view
        and data.grad_fn is not None
    )


def refresh(x: JaggedTensor) -> None:
    """Give `x` a `grad_fn` if a change in place has made its data require grad."""
    if x._catch_up is not None:
        x._catch_up(x)
    if _has_unlinked_grad_fn(x) and forward_grad_is_enabled():
        with torch.enable_grad():
            _relink(x)


def _refuse_unlinked_grad_fn(x: JaggedTensor) -> None:
    """`x` is read in the forward of a custom Function, which took it to need no gradient."""
    if _has_unlinked_grad_fn(x) and not x._layout.ragged.traced:
        raise RuntimeError(_CHANGED_THROUGH_VIEW)


def _watch(node: Any, x: JaggedTensor, data: Tensor) -> None:
    node.set_materialize_grads(False)  # zeros of the C++ sizes would be B times too large
    node.watched = data, raw_version_of(data)
    node.layout, node.shape = x._layout, data.shape
    x._link = node


def _pass_to_data(node: Any, gradient: JaggedTensor | None) -> Tensor | None:
    watched, node.watched = node.watched, None
    if gradient is None:
        return None
    if watched is not None and raw_version_of(watched[0]) != watched[1]:
        base = base_of(watched[0])
        if base.grad_fn is not None and base.grad_fn is not node.next_functions[-1][0]:
            raise RuntimeError(_CHANGED_THROUGH_VIEW)
    return gradient_for(gradient, node.layout, node.shape[node.layout.dim])


def _unwrap(x: JaggedTensor, read_only: bool) -> Tensor:
    if forward_ad_is_active() and forward_ad.unpack_dual(x._data).tangent is not None:
        raise NotImplementedError("forward-mode AD cannot pass through a batch that requires grad")
    if not functorch_is_active():
        return _apply_unwrap(x, read_only)
    with below_transforms():  # a function under torch.func has captured x
        return _apply_unwrap(x, read_only)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, layout: Layout) -> JaggedTensor:
        x = make_wrapper(data, layout)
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
        return wrap(materialized(gradient), ctx.layout), None


_wrap = bare_apply(_Wrap)
_apply_unwrap = bare_apply(_Unwrap)
LINK_NODES: Any = (node_class(_Wrap), node_class(_Relink))
