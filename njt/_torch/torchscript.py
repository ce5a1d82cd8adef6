"""What a scripted function has done. It calls no torch function, so only its graph tells."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch._C import Block, Graph, Node, Value

# That of the last scripted call which returned in this thread, or None.
last_graph: Callable[[], object] = torch.jit.last_executed_optimized_graph

_READS = ("aten::size", "aten::numel", "aten::len")


class SizeRead(NamedTuple):
    dim: int | None  # None if it is no constant, or there are several
    source: str


def forget_last_graph() -> object:
    """Gives the new `last_graph`, which the next scripted call replaces, even a repeated one."""
    _nothing()()
    return last_graph()


@functools.cache
def _nothing() -> Callable[[], object]:
    return torch.jit.CompilationUnit("def nothing():\n    return 0\n").nothing


def size_reads(graph: object) -> Iterator[SizeRead]:
    """Where a graph reads sizes.

    It skips `a.size(dim) != b.size(dim)`, and the branch in which those differ.
    """
    assert isinstance(graph, Graph)
    nodes = dict.fromkeys(_nodes_of(graph, graph.return_node()))
    for node in nodes:
        if node.kind() in _READS and isinstance(node.inputsAt(0).type(), torch.TensorType):
            for dim, value, reader in _sizes_from(node):
                users = [use.user for use in value.uses() if use.user in nodes]
                if _is_the_user_s(reader) and not all(map(_compares_sizes, users)):
                    yield SizeRead(dim, str(reader.sourceRange()))


def _nodes_of(block: Graph | Block, end: Node) -> Iterator[Node]:
    for node in (*block.nodes(), end):
        yield node
        branches = list(node.blocks())
        if node.kind() == "prim::If" and _compares_sizes(test := node.input().node()):
            del branches[test.kind() == "aten::eq"]
        for branch in branches:
            yield from _nodes_of(branch, branch.returnNode())
        if node.hasAttribute("Subgraph"):
            inner = node.g("Subgraph")
            yield from _nodes_of(inner, inner.return_node())


def _is_the_user_s(node: Node) -> bool:
    """Whether a size is read by the user's code. The fuser's own reads come from no file."""
    source = str(node.sourceRange()).lstrip()
    return source.startswith("File") and not source.startswith('File "<string>"')


def _sizes_from(node: Node) -> Iterator[tuple[int | None, Value, Node]]:
    """Each with its dim, and a node that has a line of source. That of `x.shape` has none."""
    if node.kind() != "aten::size" or node.inputsSize() == 2:
        yield _dim_of(node), node.output(), node
        return
    for user in (use.user for use in node.output().uses()):
        if user.kind() == "aten::__getitem__":
            yield _dim_of(user), user.output(), user
        elif user.kind() == "prim::ListUnpack":
            for dim, size in enumerate(user.outputs(), -user.outputsSize()):
                yield from ((dim, size, use.user) for use in size.uses())
        elif user.kind() != "aten::len":
            yield None, node.output(), user


def _dim_of(node: Node) -> int | None:
    """The `dim` of `x.size(dim)` or `x.shape[dim]`, if the value is one of those."""
    is_indexed = node.kind() == "aten::__getitem__"
    read = node.inputsAt(0).node() if is_indexed else node
    is_one_size = read.kind() == "aten::size" and node.inputsSize() == 2
    dim: object = node.inputsAt(1).toIValue() if is_one_size else None
    return dim if isinstance(dim, int) else None


def _compares_sizes(node: Node) -> bool:
    if node.kind() not in ("aten::eq", "aten::ne"):
        return False
    first, second = (_dim_of(value.node()) for value in node.inputs())
    return first is not None and first == second
