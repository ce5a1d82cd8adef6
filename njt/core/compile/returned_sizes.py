"""Ragged sizes that a compiled graph makes and returns, as it does at a graph break.

The compiler has no value to return for such a symbol. So the graph returns a batch without elements
that has those lengths, and the size is read from that.
"""

from collections.abc import Sequence
from typing import Any

from torch import SymInt, Tensor
from torch.fx import Graph, Node

from njt._torch import dynamo
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import eager_parts, is_ragged_size
from njt.core.structure.traced_size import ragged_of
from njt.core.tensor import make_wrapper


def return_size_carriers(graph: Graph) -> list[int]:
    """Change the graph's results, and say which ones `read_sizes` must turn back."""
    output = graph.find_nodes(op="output")[0]
    results: Any = list(output.args[0])
    carried = [at for at, node in enumerate(results) if _is_a_new_size(node)]
    with graph.inserting_before(output):
        for at in carried:
            results[at] = graph.call_function(_size_carrier, (results[at],))
    output.args = (tuple(results),)
    return carried


def read_sizes(results: Sequence[Any], carried: list[int]) -> list[Any]:
    return [result.size(1) if at in carried else result for at, result in enumerate(results)]


def _is_a_new_size(node: Any) -> bool:
    size = dynamo.example_value(node) if isinstance(node, Node) else None
    return is_ragged_size(size) and not eager_parts(size.node.hint)  # type: ignore[union-attr]


def _size_carrier(size: SymInt) -> Tensor:
    ragged, factor = ragged_of(size)
    if factor < 0:
        raise RuntimeError("a graph cannot return a negative multiple of a ragged size")
    ragged = ragged.affine(factor)
    return make_wrapper(ragged.offsets.new_empty(1, ragged.total, 0), Layout(ragged, 1))
