"""Backward hooks on a jagged tensor, which must sit on its data, where the gradient passes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from njt._torch.autograd import (
    base_of,
    change_counter,
    version_of,
)
from njt._torch.functorch import functorch_is_active
from njt.core.autograd.link import LINK_NODES, gradient_for, wrap
from njt.core.autograd.piece_gradients import materialized
from njt.core.structure.layout import Layout

Hook = Callable[[Any], Any]


def is_a_hidden_view(data: Tensor, layout: Layout, is_a_view: bool) -> bool:
    """Whether a rule made the data as a view, although the dense op's result is not a view."""
    base = base_of(data)
    is_transformed = layout.ragged.traced or functorch_is_active()
    return not (is_a_view or is_transformed) and base is not data and base.dtype is data.dtype


def hook_data(data: Tensor, layout: Layout, is_a_view: bool, hook: Hook, attach: Any) -> Any:
    """`attach(tensor, hook)` registers a hook on a dense tensor."""
    buffer_rows = data.shape[layout.dim]

    def on_data(gradient: Tensor | None) -> Tensor | None:
        replacement = hook(None if gradient is None else wrap(materialized(gradient), layout))
        return None if replacement is None else gradient_for(replacement, layout, buffer_rows)

    if not is_a_hidden_view(data, layout, is_a_view):
        return attach(data, on_data)

    # Once a view is changed in place, autograd goes past its hooks, straight to its base.
    base = base_of(data)
    counter, version = change_counter(data), version_of(data)
    base_geometry = base.shape, base.stride()
    geometry = data.shape, data.stride(), data.storage_offset() - base.storage_offset()

    def while_unchanged(gradient: Tensor | None) -> Tensor | None:
        return on_data(gradient) if version_of(counter) == version else None

    def once_changed(gradient: Tensor | None) -> Tensor | None:
        if version_of(counter) == version or gradient is None:
            return None
        whole = gradient.new_empty_strided(*base_geometry).copy_(gradient)
        replacement = on_data(whole.as_strided(*geometry).clone())
        if replacement is None:
            return None
        whole.as_strided(*geometry).copy_(replacement)
        return whole

    return _Handles(attach(data, while_unchanged), attach(base, once_changed))


class _Handles(RemovableHandle):
    def __init__(self, first: RemovableHandle, second: RemovableHandle) -> None:
        vars(self).update(vars(first))
        self.second = second

    def remove(self) -> None:
        super().remove()
        self.second.remove()


# Hooks on `x.grad_fn`. That node only runs if a custom Function took `x`.


def _register_prehook(node: Any, hook: Hook) -> Any:
    if node.layout.ragged.traced:  # the compiler's own hooks, which label the nodes that do run
        return BackwardCFunction.register_prehook(node, hook)
    if node.watched is None:
        raise RuntimeError(
            "it is too late for a hook: this grad_fn has run, or its jagged tensor has been "
            "changed in place. Register the hook earlier"
        )

    def on_gradient(gradient: Tensor | None) -> Tensor | None:
        replacements = hook((gradient,))
        return None if replacements is None else replacements[0]

    is_a_view = getattr(node, "is_a_view", True)
    return hook_data(node.watched[0], node.layout, is_a_view, on_gradient, _attach_prehook)


def _attach_prehook(tensor: Tensor, hook: Hook) -> Any:
    at = tensor.output_nr

    def on_gradients(gradients: tuple) -> tuple | None:
        replacement = hook(gradients[at])
        return None if replacement is None else (*gradients[:at], replacement, *gradients[at + 1 :])

    assert tensor.grad_fn is not None
    return tensor.grad_fn.register_prehook(on_gradients)


def _refuse_node_hook(node: Any, hook: Hook) -> Any:
    if node.layout.ragged.traced:
        return BackwardCFunction.register_hook(node, hook)
    raise NotImplementedError(
        "a jagged tensor's grad_fn is not the node of the op that made it, so it cannot give the "
        "gradients of that op's inputs. Use grad_fn.register_prehook, register_hook on the inputs, "
        "or Module.register_full_backward_hook"
    )


for _node_class in LINK_NODES:
    _node_class.register_prehook, _node_class.register_hook = _register_prehook, _refuse_node_hook
