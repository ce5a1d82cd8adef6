"""Version counters, views and custom Functions."""

import itertools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from njt._torch.functorch import forward_ad_is_active


def autograd_kernel(op: Any, save: Callable, backward: Callable) -> Callable[..., torch.Tensor]:
    """The Autograd kernel, taking a keyset, of an op.

    Unlike that of `torch.library.register_autograd`, it serves each level of `torch.func`, in a
    compiled graph too, and refuses forward-mode tangents rather than dropping them.
    """

    def below_autograd(keyset: Any, args: Sequence[Any]) -> torch.Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, *args: Any) -> torch.Tensor:
        keyset, grad_mode = args[-1]
        # A Function turns both modes off, but the outer levels of torch.func still need them.
        with torch.set_grad_enabled(grad_mode), forward_ad._set_fwd_grad_enabled(True):
            result = below_autograd(keyset, args[:-1])
        save(ctx, args[:-1], result)
        return result

    members = {
        "forward": staticmethod(forward),
        "backward": staticmethod(lambda ctx, *grads: (*backward(ctx, *grads), None)),
    }
    name = op.name().partition("::")[2].title().replace("_", "")
    function: Any = type(name, (torch.autograd.function._SingleLevelFunction,), members)

    def kernel(keyset: Any, *args: Any) -> torch.Tensor:
        grad_mode = torch.is_grad_enabled()
        if (grad_mode and torch._C._any_requires_grad(*args)) or forward_ad_is_active():
            with enable_single_level_autograd_function():
                return function.apply(*args, (keyset, grad_mode))
        return below_autograd(keyset, args)

    return kernel


any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
# False inside the forward of an autograd.Function, and in inference mode.
forward_grad_is_enabled = torch._C._is_fwd_grad_enabled


raw_version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def version_of(tensor: Tensor) -> int:
    """How many times `tensor` has been changed in place. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


def has_backward_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def storage_id(tensor: Tensor) -> int:
    """Unlike the data pointer, this exists for the zeros that autograd never allocates."""
    return tensor.untyped_storage()._cdata


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def was_changed_through_a_view(tensor: Tensor) -> bool:
    """Whether the last change that autograd followed was made to a view of `tensor`'s base."""
    node = base_of(tensor).grad_fn
    return node is not None and node.name().endswith("CopySlices")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def node_class(function: type[torch.autograd.Function]) -> type:
    return function._backward_cls


def next_node_number() -> int:
    """Autograd numbers the nodes of a thread in the order that they are made."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def held_by_running_node() -> list[Tensor]:
    """The tensors that the running node saved directly, without a pack hook."""
    node = torch._C._current_autograd_node()
    found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = itertools.chain.from_iterable(s if isinstance(s, tuple) else (s,) for s in found)
    return [s.data for s in saved if s is not None and s.unpack_hook is None]


def saved_by_running_node() -> list[Any]:
    """What a custom Function's backward is about to get, without running any unpack hook."""
    node: Any = torch._C._current_autograd_node()
    return [saved.data for saved in node._raw_saved_tensors]


def change_counter(tensor: Tensor) -> Tensor:
    """An empty tensor that has the version of `tensor`, and does not keep its memory alive."""
    counter = tensor.detach()
    counter.data = counter.new_empty(0)
    return counter


def is_registering_a_multi_grad_hook() -> bool:
    """Whether `register_multi_grad_hook` is among the nearest callers."""
    registers = torch.autograd.graph.register_multi_grad_hook.__code__
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code is registers for frame, _ in frames)


def saved_tensors_hooks() -> tuple[Callable, Callable] | None:
    """The pack and unpack hooks that are in force, such as those of a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def replace_saved_tensors_hooks(pack: Callable, unpack: Callable) -> None:
    """Swaps in other hooks. The code that set the current ones will remove these instead."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_run(node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward runs this node, or takes its gradient."""
    return torch._C._will_engine_execute_node(node)


def retains_the_graph() -> bool:
    """The `retain_graph` of the running backward."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def replace_backward(ctx: Any, around: Callable[..., object]) -> None:
    """The engine will call `around(ctx, backward, *gradients)`, for this one node."""
    node = weakref.ref(ctx)  # a cycle would keep the saved tensors until the next collection
    for name in "apply", "apply_boxed":
        if hasattr(type(ctx), name):
            backward = getattr(type(ctx), name)
            setattr(ctx, name, lambda *given, backward=backward: around(node(), backward, *given))


def expected_shape(node: Any, place: int) -> list[int]:
    """The shape of the gradient that a node takes."""
    return node._input_metadata[place].shape


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor has the same memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # with Python's own


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_njt_s(node: Any) -> bool:
    """Whether a custom Function's node belongs to one of njt's own Functions."""
    return node._forward_cls.__module__.startswith(("njt.", "torch._functorch."))


def when_backward_ends(callback: Callable[[], None]) -> None:
    """Call this during the backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
