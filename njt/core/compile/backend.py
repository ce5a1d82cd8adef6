"""What njt does eagerly, after each compiled graph that has a jagged tensor in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from njt._torch import dynamo
from njt._torch.autograd import saved_by_running_node, storage_id, version_of
from njt._torch.dispatch import with_torch_function
from njt.core.compile.guards import refuse_tracked_changes_through_dense_views
from njt.core.compile.returned_views import ReturnedViews
from njt.core.tensor import JaggedTensor

_STORED_GRAPH = (
    "a function that is compiled ahead of time cannot return a view that shares memory with a "
    "jagged input or result. Return a clone(), or take the view outside"
)
_CHANGED_SINCE_SAVED = (
    "a compiled function needs one of its inputs or results for its gradient, and that tensor has "
    "been modified in place since. Use the out-of-place op, or modify a clone()"
)


def enter_graph() -> None:
    """Call this wherever a jagged tensor enters a trace: as an input, or from a constructor."""
    dynamo.check_hooks()
    if torch.compiler.is_exporting():
        return
    dynamo.keep_graph_whole()
    dynamo.wrap_backend(_compile)


def _compile(backend: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    refuse_tracked_changes_through_dense_views()
    views = ReturnedViews(module.graph)
    if dynamo.graph_is_stored():  # and will be run without what is added here
        if views:
            raise RuntimeError(_STORED_GRAPH)
        return backend(module, *args, **kwargs)
    take_views = views.move_out() if views else None
    module.recompile()
    compiled = backend(module, *args, **kwargs)
    placeholders = enumerate(module.graph.find_nodes(op="placeholder"))
    jagged = [
        at for at, node in placeholders if isinstance(dynamo.example_value(node), JaggedTensor)
    ]

    def run(*inputs: Any) -> Any:
        grad_mode = torch.is_grad_enabled()  # the graph may leave another one behind
        results = compiled(*inputs)
        _watch_for_changes([inputs[at] for at in jagged], results)
        if take_views is None:
            return results
        with torch.set_grad_enabled(grad_mode), with_torch_function():
            return take_views(*inputs, *results)

    return run


def _watch_for_changes(inputs: list[Tensor], results: Sequence[Any]) -> None:
    """Make backward raise if it needs one of these tensors, and that has been changed in place.

    Autograd misses this where Inductor reshapes a tensor, since the two then count their changes
    apart. For dense tensors that is the odd case, but nearly every rule reshapes.
    """
    tensors = [result for result in results if isinstance(result, Tensor)]
    if nodes := dynamo.compiled_backwards(tensors):
        check = functools.partial(_check_saved, list(_counters(inputs + tensors)))
        for node in nodes:
            node.register_prehook(check)


def _counters(tensors: list[Tensor]) -> Iterable[tuple[int, Tensor, int]]:
    """For each one its memory, an empty tensor that counts its changes, and the count so far."""
    for tensor in tensors:
        data = tensor._data if isinstance(tensor, JaggedTensor) else tensor
        if _is_plain(data) and not data.is_inference():
            counter = data.detach()
            counter.data = counter.new_empty(0)  # or it would keep the memory alive
            yield storage_id(data), counter, version_of(counter)


def _check_saved(counters: list[tuple[int, Tensor, int]], _: Any) -> None:
    changed = {memory for memory, counter, count in counters if version_of(counter) != count}
    if changed and any(
        _is_plain(saved) and storage_id(saved) in changed for saved in saved_by_running_node()
    ):
        raise RuntimeError(_CHANGED_SINCE_SAVED)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided
