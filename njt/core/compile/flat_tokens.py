"""Follows flattened tokens through a graph, where they are plain tensors.

A graph has fixed what each result is, so a reshape by the batch size cannot be jagged there. It
checks that the lengths are equal instead.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from njt._torch import dynamo
from njt._torch.symbolic import assert_on_device
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.core.views.flat_tokens import (
    EQUAL_ROWS,
    RESHAPES,
    FlatTokens,
    Tokens,
    cuts_by_the_batch_size,
    with_tokens,
)

Run = Callable[..., Sequence[object]]


def follow_flat_tokens(module: GraphModule, inputs: Sequence[object]) -> Callable[[Run], Run]:
    """Adds checks and results to the graph. Gives what must go around the compiled function."""
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    # For each node with tokens: the batch, mask or input that they are from, and their dim.
    marks = {
        node: (node, x._tokens.dim)
        for node, x in zip(placeholders, inputs)
        if isinstance(x, FlatTokens) and x._tokens.dim is not None
    }
    counts = {node: inputs[placeholders.index(node)]._tokens.batch_size for node in marks}  # type: ignore[attr-defined]
    cut: set[int] = set()
    for node in list(graph.nodes):
        value = dynamo.example_value(node)
        if not isinstance(value, Tensor) or isinstance(value, JaggedTensor) or node in marks:
            continue
        if "_is_flat" in vars(value) and (batches := _batches_among(node)):
            marks[node], counts[batches[-1]] = (batches[-1], 0), _hint(_count_of(batches[-1]))
        elif given := next((each for each in node.all_input_nodes if each in marks), None):
            (source, dim), shape = marks[given], dynamo.example_value(given).shape
            if _cuts(node, given, dim, counts[source]):
                if source in placeholders and not _is_a_batch(source):
                    cut.add(placeholders.index(source))
                else:
                    with graph.inserting_before(node):
                        graph.call_function(
                            _require_equal_rows, (source, _is_a_mask(source, marks))
                        )
            elif dims := [
                at for at, size in enumerate(value.shape) if _is_a_multiple(size, shape[dim])
            ]:
                marks[node] = source, dims[0]

    output = graph.find_nodes(op="output")[0]
    results = list(output.args[0])
    returned = (
        []
        if dynamo.graph_is_stored()
        else [(at, *marks[x]) for at, x in enumerate(results) if isinstance(x, Node) and x in marks]
    )
    with graph.inserting_before(output):
        extra = [
            graph.call_function(_rows_of_each, (source, _is_a_mask(source, marks)))
            for _, source, _ in returned
            if _is_a_batch(source)
        ]
    if extra:
        output.args = ((*results, *extra),)
    module.recompile()
    origins = [
        (at, None if _is_a_batch(x) else placeholders.index(x), dim) for at, x, dim in returned
    ]
    if not (cut or origins):
        return lambda run: run
    return lambda run: functools.partial(_run, run, sorted(cut), origins, len(results))


def _run(
    run: Run,
    cut: list[int],
    origins: list[tuple[int, int | None, int]],
    count: int,
    *inputs: Tensor,
) -> list[object]:
    for at in cut:
        ragged = inputs[at]._tokens.structure()  # type: ignore[attr-defined]
        if ragged.min_length != ragged.max_length:
            raise RuntimeError(EQUAL_ROWS)
    found = run(*inputs)
    results, lengths = list(found[:count]), iter(found[count:])
    for at, source, dim in origins:
        result: Tensor = results[at]  # type: ignore[assignment]
        if source is None:
            each: Tensor = next(lengths)  # type: ignore[assignment]
            tokens = Tokens(functools.partial(Ragged.from_lengths, each), len(each), 0)
        else:
            tokens = inputs[source]._tokens  # type: ignore[attr-defined]
        results[at] = with_tokens(
            result, tokens._replace(rows=result.shape[dim], dim=dim, is_in_order=False)
        )
    return results


def _is_a_batch(node: Node) -> bool:
    return isinstance(dynamo.example_value(node), JaggedTensor)


def _batches_among(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if _is_a_batch(each)]


def _count_of(batch: Node) -> Size:
    return dynamo.example_value(batch)._layout.ragged.count


def _is_a_mask(batch: Node, marks: dict[Node, tuple[Node, int]]) -> bool:
    """Whether it picked the tokens, as the last of two batches in `x[mask]`."""
    first = next(node for node, (source, _) in marks.items() if source is batch)
    return first.args[0] is not batch


def _hint(size: object) -> int:
    """What a size was in the call that is traced. Reading it adds no guard. -2 if it is unknown."""
    size = dynamo.example_value(size) if isinstance(size, Node) else size
    size = size.node.hint if isinstance(size, torch.SymInt) else size
    return size if type(size) is int else -2


def _is_a_multiple(size: Size, tokens: Size) -> bool:
    if isinstance(tokens, torch.SymInt) and tokens.node.expr.free_symbols:
        return (
            isinstance(size, torch.SymInt)
            and tokens.node.expr.free_symbols <= size.node.expr.free_symbols
        )
    return _hint(tokens) > 0 and _hint(size) > 0 and _hint(size) % _hint(tokens) == 0


def _cuts(node: Node, given: Node, dim: int, count: int) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if name not in RESHAPES or node.args[0] is not given:
        return False
    shape, sizes = ([_hint(n) for n in dynamo.example_value(x).shape] for x in (given, node))
    rest = [*node.args[1 + (name == "unflatten") :], *node.kwargs.values()]
    asked = rest[0] if isinstance(rest[0], (tuple, list)) else rest
    is_named = any(
        isinstance(dynamo.example_value(n), (Tensor, tuple)) if isinstance(n, Node) else False
        for n in asked
    ) or count in map(_hint, asked)
    return is_named and cuts_by_the_batch_size(shape, dim, sizes, count)


def _rows_of_each(batch: JaggedTensor, is_a_mask: bool) -> Tensor:
    """Or a multiple of those."""
    return batch.flatten(1).sum(1) if is_a_mask else batch._layout.blocks.lengths.clone()


def _require_equal_rows(batch: JaggedTensor, is_a_mask: bool) -> None:
    rows = _rows_of_each(batch, is_a_mask)
    assert_on_device((rows == rows[:1]).all(), f"njt: {EQUAL_ROWS}")
