"""Follows flattened tokens through a graph, where they are plain tensors.

A graph has fixed what each result is, so a reshape by the batch size cannot be jagged there. It
checks that the lengths are equal instead.
"""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from njt._torch import dynamo
from njt._torch.symbolic import assert_on_device
from njt._torch.tensors import tree_leaves
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.core.views.flat_tokens import (
    EQUAL_ROWS,
    JOIN_PIECES,
    RESHAPES,
    FlatTokens,
    Tokens,
    place_of_tokens,
    with_tokens,
)

Run = Callable[..., Sequence[object]]
_SPLITS = "split split_with_sizes chunk tensor_split narrow".split()


class _Mark(NamedTuple):
    """Marks a node whose value has tokens.

    Attributes:
        source: The batch, mask or dense input that they are from.
        is_a_mask: Whether `source` picked them, as the last of two batches in `x[mask]`.
        rows: The size of `dim`, or for a piece that of the whole.
    """

    source: Node
    is_a_mask: bool
    dim: int
    rows: Size
    is_piece: bool = False


class _Cut(NamedTuple):
    """A reshape that splits the tokens of `mark` into `parts`, which is dim `dim` of `node`."""

    mark: _Mark
    parts: Size
    node: Node
    dim: int


def follow_flat_tokens(module: GraphModule, inputs: Sequence[object]) -> Callable[[Run], Run]:
    """Adds checks and results to the graph. Gives what must go around the compiled function."""
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    marks = {
        node: _Mark(node, False, x._tokens.dim, dynamo.example_value(node).shape[x._tokens.dim])
        for node, x in zip(placeholders, inputs)
        if isinstance(x, FlatTokens) and x._tokens.dim < x.ndim
    }
    cuts = _follow(module, marks)
    if dynamo.graph_is_stored() or not marks:
        return lambda run: run

    output = graph.find_nodes(op="output")[0]
    results = list(output.args[0])
    returned = [
        (at, marks[x])
        for at, x in enumerate(results)
        if isinstance(x, Node)
        and x in marks
        and _is_dense(dynamo.example_value(x))
        and not marks[x].is_piece
    ]
    with graph.inserting_before(output):
        extra = [
            graph.call_method("size", (cut.node, cut.dim))
            for cut in cuts
            if isinstance(cut.parts, torch.SymInt)
        ] + [
            graph.call_function(_rows_of_each, (mark.source, mark.is_a_mask))
            for _, mark in returned
            if _is_a_batch(mark.source)
        ]
    output.args = ((*results, *extra),)
    module.recompile()
    checks = [
        (placeholders.index(cut.mark.source), cut.parts if type(cut.parts) is int else None)
        for cut in cuts
    ]
    origins = [
        (at, None if _is_a_batch(x.source) else placeholders.index(x.source), x.dim)
        for at, x in returned
    ]
    if not (checks or origins):
        return lambda run: run
    return lambda run: functools.partial(_run, run, checks, origins, len(results))


def _follow(module: GraphModule, marks: dict[Node, _Mark]) -> list[_Cut]:
    """Marks the nodes, and checks the cuts of this graph's batches. Gives the other cuts."""
    left = []
    for node in list(module.graph.nodes):
        value = dynamo.example_value(node)
        dense = [x for x in tree_leaves(value) if _is_dense(x)]
        if not dense or node in marks:
            continue
        given = [each for each in node.all_input_nodes if each in marks]
        cuts, mark, parts = [], None, _subgraphs(module, node)
        if "_is_flat" in vars(dense[0]) and not parts and (batches := _batches_among(node)):
            is_a_mask = bool(node.args) and node.args[0] is not batches[-1]
            mark = _Mark(batches[-1], is_a_mask, 0, dense[0].shape[0])
        elif given:
            whole = min(given, key=lambda each: marks[each].is_piece)
            cuts = _cuts(node, whole, marks[whole])
            mark = _mark_after(node, dense, marks[whole])
        for part in reversed(parts):  # a Function's forward comes first, and has the last word
            inner_cuts, inner_mark = _follow_into(part, node, marks)
            cuts, mark = cuts + inner_cuts, inner_mark or mark
        for cut in cuts:
            source = cut.mark.source
            if source.graph is not module.graph or not _is_a_batch(source):
                left.append(cut)
            elif guard_or_false(cut.parts == _count_of(source)):
                with module.graph.inserting_before(node):
                    module.graph.call_function(_require_equal_rows, (source, cut.mark.is_a_mask))
                mark = None
        if mark is not None:
            marks[node] = mark
    if marks:
        module.recompile()
    return left


def _subgraphs(module: GraphModule, node: Node) -> list[GraphModule]:
    """The subgraphs of a checkpoint, a custom Function or the like."""
    names = [each.target for each in node.all_input_nodes if each.op == "get_attr"]
    parts = (getattr(module, str(name), None) for name in names)
    return [part for part in parts if isinstance(part, GraphModule)]


def _follow_into(
    part: GraphModule, call: Node, marks: dict[Node, _Mark]
) -> tuple[list[_Cut], _Mark | None]:
    """The cuts that a subgraph leaves to its caller, and the mark of what it returns."""
    given = {id(dynamo.example_value(x)): marks[x] for x in call.all_input_nodes if x in marks}
    inner = {
        node: given[id(dynamo.example_value(node))]
        for node in part.graph.find_nodes(op="placeholder")
        if id(dynamo.example_value(node)) in given
    }
    # A size inside is out of the caller's reach, so it has to be a number.
    cuts = [cut._replace(parts=int(cut.parts)) for cut in _follow(part, inner)]
    results = part.graph.find_nodes(op="output")[0].all_input_nodes
    mark = next((inner[node] for node in results if node in inner), None)
    if mark is None or mark.source.graph is not part.graph:
        return cuts, mark
    blocks = dynamo.example_value(mark.source)._layout.blocks
    same = [x for x in _batches_among(call) if dynamo.example_value(x)._layout.blocks is blocks]
    return cuts, mark._replace(source=same[0]) if same and not mark.is_a_mask else None


def _mark_after(node: Node, values: list[Tensor], mark: _Mark) -> _Mark | None:
    shapes, name = [value.shape for value in values], _name_of(node)
    if mark.is_piece:
        sizes = shapes[0][mark.dim :][:1]
        is_joined = name in JOIN_PIECES and [_hint(n) for n in sizes] == [_hint(mark.rows)]
        return mark._replace(is_piece=not is_joined)
    if name in _SPLITS and all(_hint(mark.rows) not in map(_hint, shape) for shape in shapes):
        return mark._replace(is_piece=True)
    for shape in shapes:
        dims = [at for at, size in enumerate(shape) if _is_a_multiple(size, mark.rows)]
        if dims:
            return mark._replace(dim=mark.dim if mark.dim in dims else dims[0])
    return mark._replace(is_piece=True) if name == "getitem" and shapes[0] else None


def _run(
    run: Run,
    checks: list[tuple[int, int | None]],
    origins: list[tuple[int, int | None, int]],
    count: int,
    *inputs: Tensor,
) -> list[object]:
    """No guard knows the batch of a dense input, so each call checks the cuts against it."""
    found = run(*inputs)
    results, extra = list(found[:count]), iter(found[count:])
    for at, parts in checks:
        tokens: Tokens = inputs[at]._tokens  # type: ignore[attr-defined]
        parts = next(extra) if parts is None else parts  # type: ignore[assignment]
        if not tokens.is_piece and tokens.cut_into(parts) is not None:  # type: ignore[arg-type]
            raise RuntimeError(EQUAL_ROWS)
    for at, source, dim in origins:
        result: Tensor = results[at]  # type: ignore[assignment]
        if source is None:
            each: Tensor = next(extra)  # type: ignore[assignment]
            tokens = Tokens(functools.partial(Ragged.from_lengths, each), len(each), 0)
        else:
            tokens = inputs[source]._tokens  # type: ignore[attr-defined]
        rows = tokens.rows if tokens.is_piece else result.shape[dim]
        results[at] = with_tokens(result, tokens._replace(rows=rows, dim=dim, is_in_order=False))
    return results


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, JaggedTensor)


def _name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _is_a_batch(node: Node) -> bool:
    return isinstance(dynamo.example_value(node), JaggedTensor)


def _batches_among(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if _is_a_batch(each)]


def _count_of(batch: Node) -> Size:
    return dynamo.example_value(batch)._layout.ragged.count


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


def _cuts(node: Node, given: Node, mark: _Mark) -> list[_Cut]:
    """The cut that `node` makes, if it is a reshape that names a number of parts."""
    name, operands = _name_of(node), [*node.args, *node.kwargs.values()]
    if name not in RESHAPES or mark.is_piece or node.kwargs.get("input", operands[0]) is not given:
        return []
    shape, sizes = (dynamo.example_value(x).shape for x in (given, node))
    at = place_of_tokens(prod(map(_hint, shape[: mark.dim])), [_hint(n) for n in sizes])
    if at is None or _hint(sizes[at]) < 2:
        return []
    if isinstance(mark.rows, torch.SymInt) and _is_a_multiple(sizes[at], mark.rows):
        return []
    asked = [n for n in tree_leaves(operands[1 + (name == "unflatten") :]) if n is not given]
    is_named = _hint(sizes[at]) in map(_hint, asked) or any(
        isinstance(n, Node) and isinstance(dynamo.example_value(n), (Tensor, tuple)) for n in asked
    )
    return [_Cut(mark, sizes[at], node, at)] if is_named else []


def _rows_of_each(batch: JaggedTensor, is_a_mask: bool) -> Tensor:
    """The number of rows of each sequence, or a multiple of it."""
    return batch.flatten(1).sum(1) if is_a_mask else batch._layout.blocks.lengths.clone()


def _require_equal_rows(batch: JaggedTensor, is_a_mask: bool) -> None:
    rows = _rows_of_each(batch, is_a_mask)
    assert_on_device((rows == rows[:1]).all(), f"njt: {EQUAL_ROWS}")
