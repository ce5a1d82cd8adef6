"""Results of a compiled graph that share memory with a jagged input or result.

AOTAutograd cannot see such sharing, so a later change in place would not reach the other tensor's
gradient. njt therefore has the graph return the bases, and takes the views again after it, eagerly.
A view that cannot be taken again, such as a custom Function's, becomes read-only to autograd.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from njt._torch import dynamo
from njt._torch.autograd import storage_id, version_of
from njt._torch.dispatch import HigherOrderOperator
from njt._torch.tensors import torch_nested_values
from njt.core.tensor import JaggedTensor
from njt.core.views.dense_views import copy_behind
from njt.core.views.mutation import read_only_view

# Calls that do nothing but take a view, if their result shares memory with an argument.
_VIEWS = frozenset(
    """
    getattr getitem adjoint alias as_strided atleast_1d atleast_2d atleast_3d broadcast_to chunk
    conj detach diagonal dsplit expand expand_as flatten hsplit imag moveaxis movedim narrow permute
    ravel real reshape reshape_as select slice split split_with_sizes squeeze swapaxes swapdims t
    tensor_split to_torch transpose unbind unflatten unfold unsqueeze values view view_as
    view_as_complex view_as_real vsplit linalg_diagonal mT mH numpy_T matrix_H
    jagged_from_dense jagged_from_dense_along jagged_from_values jagged_from_windows
    jagged_merged jagged_sequences_at
""".split()
)
# After one of these, taking a view again would give another tensor than it gave the first time.
_METADATA_CHANGES = frozenset(
    """
    as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_
    transpose_ unsqueeze_ register_hook retain_grad
""".split()
)
_CHANGED_INPUT = (
    "a compiled function cannot change an input in place and also return a view of it that a "
    "custom Function, a checkpoint or an uncommon op made. Return a clone() of that view"
)


class ReturnedViews:
    """Divides one of Dynamo's graphs into what is compiled and an epilogue that takes views."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.output = graph.find_nodes(op="output")[0]
        self.inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        self.results: Sequence[Any] = self.output.args[0]
        self.shared = self._shared_memory()
        self.reformed = {
            _memory(argument)
            for node in graph.nodes
            if _name(node) in _METADATA_CHANGES
            for argument in node.all_input_nodes
        }
        self.can_repeat = functools.cache(self._can_repeat)

    def __bool__(self) -> bool:
        return bool(self.shared)

    def _shared_memory(self) -> set[int | None]:
        """The memory of each result that is also another's or an input's, one of them jagged."""
        results = [node for node in self.results if isinstance(node, Node)]
        holders = defaultdict(list)
        for node in (*self.inputs, *results):
            holders[_memory(node)].append(node)
        return {
            memory
            for memory in map(_memory, results)
            if memory is not None
            and len(holders[memory]) > 1
            and any(map(_is_jagged, holders[memory]))
        }

    def _can_repeat(self, node: Node) -> bool:
        """Whether to run `node` in the epilogue, where it must give what it gave in the graph."""
        if isinstance(dynamo.example_value(node), torch.Size):
            return _name(node) in ("size", "getattr")  # a graph cannot return a tuple
        memory, arguments = _memory(node), node.all_input_nodes
        if memory is None or memory in self.reformed or _name(node) not in _VIEWS:
            return False
        return any(_memory(argument) == memory for argument in arguments) and all(
            self._lasts(argument, memory) for argument in arguments
        )

    def _lasts(self, argument: Node, viewed: int) -> bool:
        """Whether the epilogue can have `argument` of a view as it was, as offsets must be."""
        value = dynamo.example_value(argument)
        if isinstance(value, Tensor):
            return _memory(argument) == viewed or not self.was_changed(argument)
        return not isinstance(value, (tuple, list)) or self.can_repeat(argument)

    def was_changed(self, node: Node) -> bool:
        data = viewed_data(dynamo.example_value(node))
        sharing = [other for other in self.inputs if _memory(other) == _memory(node)]
        untouched = dynamo.first_version(data, len(sharing) == 1) if sharing else 0
        return version_of(data) > untouched

    def move_out(self) -> Callable[..., Any]:
        """Change the graph's results. Returns a function from its inputs and those to the old."""
        repeated, fetched = self._needs()
        placeholders = self.graph.find_nodes(op="placeholder")
        fetched = [node for node in fetched if node not in placeholders]
        epilogue = Graph()
        given = placeholders + fetched
        twins = {node: epilogue.placeholder(f"given_{at}") for at, node in enumerate(given)}
        for view, base in self._views_among(fetched):
            twins[view] = epilogue.call_function(_tie, (twins[view], twins[base]))
        for node in self.graph.nodes:
            if node in repeated or dynamo.switches_grad_mode(node):
                twins[node] = epilogue.node_copy(node, lambda argument: twins[_origin(argument)])
        epilogue.output(torch.fx.map_arg(tuple(self.results), lambda node: twins[_origin(node)]))
        self.output.args = (tuple(fetched),)
        return GraphModule(torch.nn.Module(), epilogue).forward

    def _needs(self) -> tuple[set[Node], list[Node]]:
        """The nodes that the epilogue repeats, and in order those that it takes from the graph."""
        repeated: set[Node] = set()
        fetched: set[Node] = set()

        def need(node: Node) -> None:
            node = _origin(node)
            if not self.can_repeat(node):
                fetched.add(node)
            elif node not in repeated:
                repeated.add(node)
                for argument in node.all_input_nodes:
                    need(argument)

        for node in self.results:
            if not isinstance(node, Node):
                continue
            if _memory(node) in self.shared:
                need(node)
            else:
                fetched.add(_origin(node))
        fetched.update(n for n in self.inputs if n.op == "get_attr" and _memory(n) in self.shared)
        return repeated, [node for node in self.graph.nodes if node in fetched]

    def _views_among(self, fetched: list[Node]) -> list[tuple[Node, Node]]:
        """Each result that still shares memory, with the first input or result that has it."""
        pairs = []
        for view in fetched:
            if view in self.inputs or _memory(view) not in self.shared:
                continue
            base = next(n for n in (*self.inputs, *fetched) if _memory(n) == _memory(view))
            if base is not view and (_is_jagged(base) or _is_jagged(view)):
                if base in self.inputs and self.was_changed(base):
                    raise RuntimeError(_CHANGED_INPUT)  # the graph would return a copy
                pairs.append((view, base))
        return pairs


def _tie(view: Tensor, base: Tensor) -> Tensor:
    return (
        view if view.is_nested else read_only_view(view, base.values() if base.is_nested else base)
    )


def _name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    return getattr(node.target, "__name__", "").split(".")[0]


def _is_jagged(node: Node) -> bool:
    return isinstance(dynamo.example_value(node), JaggedTensor)


def viewed_data(tensor: Tensor) -> Tensor:
    if (copy := copy_behind(tensor)) is not None:
        return viewed_data(copy)
    if isinstance(tensor, JaggedTensor):  # a copy that stands for a view counts as that view
        return (
            tensor._data if tensor._copied_view is None else viewed_data(tensor._copied_view.base)
        )
    return torch_nested_values(tensor) if tensor.layout is torch.jagged else tensor


def _memory(node: Node) -> int | None:
    """Names the memory of the node's tensor, or of all the pieces that a split gives."""
    value = dynamo.example_value(node)
    found = {
        storage_id(viewed_data(piece))
        if isinstance(piece, Tensor) and piece.layout in (torch.strided, torch.jagged)
        else None
        for piece in (value if isinstance(value, (tuple, list)) else [value])
    }
    return found.pop() if len(found) == 1 else None


def _origin(node: Node) -> Node:
    """The node that made this tensor. A change in place only hands its argument on."""
    value = dynamo.example_value(node)
    while isinstance(value, Tensor) and not isinstance(node.target, HigherOrderOperator):
        source = next((n for n in node.all_input_nodes if dynamo.example_value(n) is value), None)
        if source is None:
            break
        node = source
    return node
