"""Rules for autograd's own interface, which lead it to the data, which is in the autograd graph."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from njt._torch.autograd import any_requires_grad, base_of, is_registering_a_multi_grad_hook
from njt._torch.dispatch import without_torch_function
from njt.core.autograd.bypasses import bypasses_of, gradients_with_bypasses
from njt.core.autograd.hooks import Hook, hook_data, is_a_hidden_view
from njt.core.autograd.link import (
    LINK_NODES,
    buffer_of,
    follows_its_data,
    gradient_for,
    gradient_target,
    refresh,
    wrap,
)
from njt.core.autograd.piece_gradients import materialized
from njt.core.autograd.versions import count_unseen_change
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor, make_wrapper
from njt.core.views.mutation import register_view, stop_following_views

_rule = functools.partial(rule, takes_sequence_first=True)


@_rule("detach aten.data Tensor.data.__get__")
def _detach(op: Op, x: JaggedTensor) -> Tensor:
    if x._versions is not None:  # autograd detaches a result as it saves it, and as it unpacks it
        count_unseen_change(x)
    detached = make_wrapper(x._data.detach(), x._layout)
    register_view(x, detached)
    return detached


@_rule("detach_")
def _detach_in_place(op: Op, x: JaggedTensor) -> Tensor:
    with without_torch_function():
        Tensor.detach_(x)
    x._data, x._link = x._data.detach(), None
    return x


@_rule("Tensor.data.__set__")
def _set_data(op: Op, x: Tensor, source: Tensor) -> None:
    """How `Module.to` converts a parameter."""
    if not (isinstance(x, JaggedTensor) and isinstance(source, JaggedTensor)):
        raise RuntimeError("a tensor cannot change between dense and jagged")
    if follows_its_data(x):
        raise RuntimeError("only the data of a leaf can be replaced")
    with without_torch_function():
        op(x, source)
    for name in [name for name in vars(x) if name.startswith("_inner_")]:
        delattr(x, name)
    x._data, x._layout, x._views, x._link = source._data.detach(), source._layout, None, None
    x._versions = None
    register_view(source, x)


@_rule("Tensor.requires_grad.__get__")
def _requires_grad(op: Op, x: JaggedTensor) -> bool:
    refresh(x)
    # Under torch.func only the data has a grad_fn.
    return any_requires_grad(x) or (x._data.requires_grad and not x._is_untracked_view)


@_rule("requires_grad_ Tensor.requires_grad.__set__")
def _set_requires_grad(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    if x.is_leaf:
        stop_following_views(x)
    return _on_the_jagged_tensor(op, x, *args, **kwargs)


@_rule(
    "Tensor.is_leaf.__get__",
    "Tensor.output_nr.__get__ Tensor._version.__get__ Tensor._base.__get__",
    "Tensor.register_post_accumulate_grad_hook Tensor.grad.__delete__",
    "Tensor.grad_dtype.__get__ Tensor.grad_dtype.__set__",
    "Tensor._backward_hooks.__get__ Tensor._backward_hooks.__set__",
    "Tensor._post_accumulate_grad_hooks.__get__ Tensor._post_accumulate_grad_hooks.__set__",
)
def _on_the_jagged_tensor(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    refresh(x)
    with without_torch_function():
        return op(x, *args, **kwargs)


@_rule("Tensor.retain_grad Tensor.retains_grad.__get__")
def _on_the_tensor_in_the_graph(op: Op, x: JaggedTensor) -> Any:
    holder = x._data if follows_its_data(x) else x
    with without_torch_function():
        return op(holder)


@_rule("Tensor.grad.__get__ Tensor._grad.__get__")
def _get_grad(op: Op, x: JaggedTensor) -> Tensor | None:
    if follows_its_data(x) and x._data.retains_grad:
        gradient = x._data.grad
        return None if gradient is None else wrap(materialized(gradient), x._layout)
    with without_torch_function():
        return op(x)


@_rule("Tensor.grad.__set__ Tensor._grad.__set__")
def _set_grad(op: Op, x: JaggedTensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        if not isinstance(gradient, JaggedTensor):
            raise RuntimeError("the gradient of a jagged tensor must be jagged")
        x._layout.require_same(gradient._layout)
    if follows_its_data(x) and x._data.retains_grad:
        x._data.grad = None if gradient is None else _as_data_gradient(gradient, x)
        return
    with without_torch_function():
        op(x, gradient)


@_rule("Tensor.register_hook")
def _register_hook(op: Op, x: JaggedTensor, hook: Hook) -> Any:
    if not follows_its_data(x):
        with without_torch_function():
            return op(x, hook)
    return hook_data(x._data, x._layout, x._is_a_view, hook, Tensor.register_hook)


@_rule("Tensor.grad_fn.__get__")
def _grad_fn(op: Op, x: JaggedTensor) -> Any:
    refresh(x)
    with without_torch_function():
        node = op(x)
    if x.requires_grad and is_registering_a_multi_grad_hook():
        # It asks whether the node will run, which that of the jagged tensor seldom does.
        target = gradient_target(x)
        if isinstance(target, GradientEdge):
            return target.node
        is_hidden = is_a_hidden_view(target, x._layout, x._is_a_view)
        return (base_of(target) if is_hidden else target).grad_fn
    if isinstance(node, LINK_NODES):
        node.is_a_view = x._is_a_view
    return node


# The engine is given dense tensors and edges only. Calling it with torch functions disabled would
# be simpler, but it would hand that state on to hooks, custom Functions and checkpoints.


def _as_data_gradient(gradient: Any, x: JaggedTensor) -> Tensor:
    return gradient_for(gradient, x._layout, x._data.shape[x._layout.dim])


def _as_tuple(tensors: Any) -> tuple:
    return tuple(tensors) if isinstance(tensors, (list, tuple)) else (tensors,)


def _dense_roots(outputs: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    outputs = _as_tuple(outputs)
    gradients = [None] * len(outputs) if gradients is None else list(_as_tuple(gradients))
    roots = list(outputs)
    for at, (output, gradient) in enumerate(zip(outputs, gradients)):
        if isinstance(output, JaggedTensor):
            with torch.enable_grad():
                roots[at] = buffer_of(output)
                if gradient is None:
                    raise RuntimeError("a jagged output is no scalar, so it needs a gradient")
            gradients[at] = _as_data_gradient(gradient, output)
    return roots, gradients


@_rule("Tensor.backward")
def _backward_method(op: Op, x: Tensor, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
    torch.autograd.backward(x, gradient, *args, **kwargs)


@_rule("torch.autograd.backward")
def _backward(
    op: Op, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any
) -> None:
    if inputs is not None:
        inputs = _as_tuple(inputs)
        if any(map(bypasses_of, inputs)):
            raise NotImplementedError(
                "one of the inputs was bypassed by a fused kernel or a custom Function, so "
                "backward(inputs=...) cannot reach it. Use torch.autograd.grad"
            )
        for tensor in inputs:
            if isinstance(tensor, JaggedTensor) and not tensor.is_leaf:
                tensor.retain_grad()
        inputs = [gradient_target(tensor) for tensor in inputs]
    op(*_dense_roots(tensors, grad_tensors), inputs=inputs, **options)


@_rule("torch.autograd.grad")
def _grad(
    op: Op,
    outputs: Any,
    inputs: Sequence[Any],
    grad_outputs: Any = None,
    materialize_grads: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise NotImplementedError("is_grads_batched needs dense outputs and inputs: use packed()")
    roots, gradients = _dense_roots(outputs, grad_outputs)
    targets = [gradient_target(tensor) for tensor in inputs]
    if any(bypasses := [bypasses_of(tensor) for tensor in inputs]):
        flags = {name: bool(options.get(name)) for name in ("create_graph", "allow_unused")}
        found = gradients_with_bypasses(roots, targets, gradients, bypasses, **flags)
    else:
        found = list(op(roots, targets, gradients, **options))
    with torch.set_grad_enabled(options.get("create_graph", False)):
        for at, (tensor, target, gradient) in enumerate(zip(inputs, targets, found)):
            if gradient is None and materialize_grads:
                found[at] = torch.zeros_like(tensor, requires_grad=torch.is_grad_enabled())
            elif gradient is not None and target is not tensor and isinstance(target, Tensor):
                found[at] = wrap(materialized(gradient), tensor._layout)
    return tuple(found)


# What autograd's C++ asks of a tensor with the NestedTensor keys

# It holds that no such tensor has its gradient's strides, and says so when it adds to `.grad`.
# Only a jagged tensor gives this message with strides that are all 0.
STRIDES_WARNING = r"(?s)grad and param do not obey.*param.sizes.*, strides\(\) = \[0(, 0)+\]"
warnings.filterwarnings("ignore", STRIDES_WARNING, UserWarning)


@_rule("aten._nested_tensor_size")
def _sizes_for_error_messages(op: Op, x: JaggedTensor) -> Tensor:
    return torch.tensor([x._layout.ragged.count, *x._data.shape[1:]])


@_rule("aten.new_empty_strided")
def _buffer_for_a_gradient(op: Op, x: JaggedTensor, size: Any, stride: Any, **options: Any) -> Any:
    if any(stride):
        raise RuntimeError("a jagged tensor cannot be given strides")
    return torch.empty_like(x, dtype=options.get("dtype"), device=options.get("device"))
