"""What njt does eagerly, after each compiled graph that has a jagged tensor in it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from njt._torch import dynamo
from njt._torch.autograd import change_counter, saved_by_running_node, storage_id, version_of
from njt._torch.dispatch import with_torch_function
from njt.core.autograd.link import refresh
from njt.core.autograd.versions import count_unseen_change
from njt.core.compile.flat_tokens import follow_flat_tokens
from njt.core.compile.guards import (
    changes_a_shared_input,
    refuse_tracked_changes_through_dense_views,
)
from njt.core.compile.returned_sizes import read_sizes, return_size_carriers
from njt.core.compile.returned_views import ReturnedViews, viewed_data
from njt.core.errors import warn_once
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.core.views.dense_views import (
    DenseView,
    as_plain,
    copy_behind,
    kept_in_step,
    link_traced_views,
)
from njt.core.views.mutation import changed_unseen

_STORED_GRAPH = (
    "a function that is compiled ahead of time cannot return a view that shares memory with a "
    "jagged input or result. Return a clone(), or take the view outside"
)
_SHARED_INPUT = (
    "a function that is compiled ahead of time cannot modify an input that is an alias of a jagged "
    "input: pass one of them and take the view inside, or pass a clone()"
)
_RUNS_EAGERLY = (
    "a compiled function that has a backward changes a jagged input in place, so it runs eagerly. "
    "Use the out-of-place op, or make the change before the call"
)
_CHANGED_SINCE_SAVED = (
    "a compiled function needs one of its inputs or results for its gradient, and that tensor has "
    "been modified in place since. Use the out-of-place op, or modify a clone()"
)

# Each may rewrite a graph that Dynamo has traced, or one of its subgraphs, before all else.
GRAPH_PASSES: list[Callable[[GraphModule], None]] = []


def enter_graph() -> None:
    """Call this wherever a jagged tensor enters a trace: as an input, or from a constructor."""
    dynamo.check_hooks()
    if torch.compiler.is_exporting():
        return
    dynamo.keep_graph_whole()
    dynamo.wrap_backend(_compile)


@rule("DenseView.enter_graph")
def _enter_with_a_dense_view(op: Op) -> None:
    enter_graph()


def _compile(backend: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    around = follow_flat_tokens(module, args[0])
    return around(_compile_graph(backend, module, *args, **kwargs))


def _compile_graph(
    backend: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    for part, rewrite in itertools.product(module.modules(), GRAPH_PASSES):
        if isinstance(part, GraphModule):
            rewrite(part)
    if all(_is_ours_or_plain(tensor) for tensor in args[0]):
        dynamo.keep_torch_functions_on()  # what was inlined belongs to a batch with two levels
    link_traced_views(dynamo.example_value(node) for node in module.graph.nodes)
    if changes_a_shared_input() or _leaves_a_dense_view_behind(module):
        if dynamo.graph_is_stored():
            raise RuntimeError(_SHARED_INPUT)
        return module.forward  # eagerly, where the change reaches both
    refuse_tracked_changes_through_dense_views()
    views = ReturnedViews(module.graph)
    if dynamo.graph_is_stored():  # and will be run without what is added here
        if views:
            raise RuntimeError(_STORED_GRAPH)
        return backend(module, *args, **kwargs)
    placeholders = module.graph.find_nodes(op="placeholder")
    values = [dynamo.example_value(node) for node in placeholders]
    jagged = [at for at, value in enumerate(values) if isinstance(value, JaggedTensor)]
    tensors = [at for at, value in enumerate(values) if isinstance(value, Tensor)]
    changed = [at for at in tensors if views.was_changed(placeholders[at])]
    if changed and any(isinstance(value, DenseView) for value in args[0]):
        return module.forward  # eagerly, where a copy and its base follow each other
    if _may_save_a_changed_input(module, [values[at] for at in changed if at in jagged]):
        warn_once(_RUNS_EAGERLY)
        return module.forward
    take_views = views.move_out() if views else None
    _refresh_returned_copies(module.graph)
    carried = return_size_carriers(module.graph)
    module.recompile()
    compiled = backend(module, *args, **kwargs)

    def run(*inputs: Any) -> Any:
        grad_mode = torch.is_grad_enabled()  # the graph may leave another one behind
        batches = [inputs[at] for at in jagged]
        for batch in batches:  # the graph reads their data without `buffer_of`
            if batch._versions is not None:
                count_unseen_change(batch)
        if not changed:
            results = compiled(*inputs)
        elif _share_memory(batches, inputs):  # no guard tells these from the traced inputs
            results = module.forward(*inputs)
        else:
            with changed_unseen([inputs[at] for at in changed if at in jagged]):
                results = compiled(*inputs)
        _prepare_backward(module, batches, results)
        if carried:
            results = read_sizes(results, carried)
        if take_views is None:
            return results
        with torch.set_grad_enabled(grad_mode), with_torch_function():
            return take_views(*inputs, *results)

    dense_views = [at for at, value in enumerate(args[0]) if isinstance(value, DenseView)]

    def run_in_step(*inputs: Tensor) -> object:
        with kept_in_step(inputs[at] for at in dense_views):  # type: ignore[misc]
            return run(*map(as_plain, inputs))

    return run_in_step if dense_views else run


def _leaves_a_dense_view_behind(module: GraphModule) -> bool:
    """Whether the graph takes `values()` of a slice, and then changes either of the two."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    copies = (copy_behind(dynamo.example_value(node)) for graph in graphs for node in graph.nodes)
    return any(copy is not None and not copy._copied_view.is_in_step() for copy in copies)


def _is_ours_or_plain(value: Any) -> bool:
    is_subclass = isinstance(value, Tensor) and torch.overrides.has_torch_function((value,))
    return isinstance(value, (JaggedTensor, DenseView)) or not is_subclass


def _refresh_returned_copies(graph: Graph) -> None:
    """A copy that stands for a view follows its base when read, which must be inside the graph."""
    output = graph.find_nodes(op="output")[0]
    with graph.inserting_before(output):
        for node in output.all_input_nodes:
            if getattr(dynamo.example_value(node), "_copied_view", None) is not None:
                graph.call_function(refresh, (node,))


def _may_save_a_changed_input(module: GraphModule, changed: list[Any]) -> bool:
    """A graph changes an untracked input itself, and may then save it as if it had not.

    Backward would repeat the change on the new values, and no version check would tell.
    """
    if all(x.requires_grad for x in changed):
        return False
    results = module.graph.find_nodes(op="output")[0].all_input_nodes
    return any(getattr(dynamo.example_value(node), "requires_grad", False) for node in results)


def _share_memory(batches: list[JaggedTensor], inputs: Sequence[Any]) -> bool:
    data = (viewed_data(t) for t in inputs if isinstance(t, Tensor))
    memories = [storage_id(t) for t in data if _is_plain(t)]
    return any(memories.count(storage_id(viewed_data(x))) > 1 for x in batches)


def _prepare_backward(module: GraphModule, inputs: list[Tensor], results: Sequence[Any]) -> None:
    """Make backward raise if it needs one of these tensors, and that has been changed in place.

    Autograd misses this where Inductor reshapes a tensor, since the two then count their changes
    apart. For dense tensors that is the odd case, but nearly every rule reshapes.
    """
    tensors = [result for result in results if isinstance(result, Tensor)]
    if nodes := dynamo.compiled_backwards(tensors):
        check = functools.partial(_check_saved, list(_counters(inputs + tensors)))
        for node in nodes:
            node.register_prehook(check)
            node.metadata["njt_graph"] = module  # what a pass took out of it lives as long


def _counters(tensors: list[Tensor]) -> Iterable[tuple[int, Tensor, int]]:
    """For each tensor: its memory, an empty tensor that counts changes, and the count so far."""
    for tensor in tensors:
        data = tensor._data if isinstance(tensor, JaggedTensor) else tensor
        if _is_plain(data) and not data.is_inference():
            counter = change_counter(data)
            yield storage_id(data), counter, version_of(counter)


def _check_saved(counters: list[tuple[int, Tensor, int]], _: Any) -> None:
    changed = {memory for memory, counter, count in counters if version_of(counter) != count}
    if changed and any(
        _is_plain(saved) and storage_id(saved) in changed for saved in saved_by_running_node()
    ):
        raise RuntimeError(_CHANGED_SINCE_SAVED)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided
