"""`flex_attention` inside a compiled graph, on a CPU.

1. Dynamo traces the two functions inline, on 0-dim probes, and then one call of `_marker`.
2. Before the backend gets that graph, `_move_mods_out` moves what depends on the probes into
   graphs of their own. The rest of what those use becomes the call's `captured` tensors.
3. The backend sees two opaque ops, which give those graphs to the eager route as its functions.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from njt._torch import dynamo
from njt._torch.dispatch import with_transforms
from njt.attention.flex import routes
from njt.attention.flex.plan import FlexPlan, wide_dtype
from njt.attention.flex.routes import Mod
from njt.attention.flex.trace import as_replayed
from njt.attention.operands import pack_operands
from njt.core.autograd.link import buffer_of
from njt.core.compile.backend import GRAPH_PASSES
from njt.core.compile.graph_op import graph_op
from njt.core.compile.source import source_hash
from njt.core.errors import explaining
from njt.core.tensor import JaggedTensor
from njt.kernels.attention.inputs import Incoming

_NOT_MOVED = -1
_BROKEN = "the graph broke inside score_mod or mask_mod. Call this under torch.compiler.disable"
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class _Mod(NamedTuple):
    """A graph of a function's own arguments, and then of some of the call's captured tensors."""

    graph: GraphModule
    captured: list[tuple[int, bool]]  # where each is, and whether it stands for a Python number

    def bound(self, captured: Sequence[Tensor]) -> Mod:
        own = [
            captured[at].item() if is_number else captured[at] for at, is_number in self.captured
        ]
        return lambda *arguments: self.graph.forward(*arguments, *own)


@dataclass
class _Mods:
    score: _Mod | None
    mask: _Mod | None


# A cached graph holds only the key, so it runs the functions of the process that loads it.
_keys = itertools.count()
_mods_by_key: WeakValueDictionary[int, _Mods] = WeakValueDictionary()
# They live as long as the graph that they came from, or a backward that needs them.
_mods_by_graph: WeakKeyDictionary[GraphModule, list[_Mods]] = WeakKeyDictionary()


class _AsReplayed(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return as_replayed("score_mod or mask_mod", func, types)(*args, **(kwargs or {}))


def can_trace() -> bool:
    """Whether flex attention can go into this graph.

    A stored graph would run without its functions.
    """
    return not torch.compiler.is_exporting() and not dynamo.graph_is_stored()


dynamo.assume_constant_result(can_trace)


def trace(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Mod | None, mask_mod: Mod | None, scale: Any
) -> list[Tensor]:
    """Flex attention for Dynamo to inline. It gives the output, lse and max scores."""
    subgraphs = dynamo.subgraph_calls()
    with torch.autocast("cpu", enabled=False):
        scores = [] if score_mod is None else _probe(score_mod, _score_probe(q, k))
        mask = [] if mask_mod is None else _probe(mask_mod)
    if dynamo.subgraph_calls() != subgraphs:  # such as a custom Function, which tiles cannot replay
        dynamo.break_graph()
    return _marker(q, k, v, scores, mask, [], _NOT_MOVED, scale)


def _stand_in_for_a_score(query: Tensor, key: Tensor) -> Tensor:
    """It needs a gradient if the scores do, or Dynamo would drop a custom Function's backward."""
    q, k = (buffer_of(x) if isinstance(x, JaggedTensor) else x for x in (query, key))
    return (q.sum() + k.sum()).to(wide_dtype(q.dtype))


_score_probe = graph_op("flex_score_probe(Tensor q, Tensor k) -> Tensor", _stand_in_for_a_score)


def _probe(mod: Mod, *score: Tensor) -> list[Tensor]:
    """The arguments of one call, and then its result."""
    probes = [*score, *[torch.zeros((), dtype=torch.int64, device="cpu") for _ in "bhij"]]
    with _AsReplayed():
        result = mod(*probes)
    # A node of its own, which marks the end of the function.
    return [*probes, torch.as_tensor(result, device="cpu").clone()]


@explaining("njt.flex_attention", shown=3)
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: list[Tensor],
    mask: list[Tensor],
    captured: list[Tensor],
    mods: int,
    scale: float | None,
) -> list[Tensor]:
    if mods == _NOT_MOVED:  # Dynamo only wants to know shapes, and what needs a gradient
        captured = scores[-1:]
    operands = pack_operands(query, key, value, grouped=True).without_gaps()
    q, k, v, queries, keys, *_ = operands
    if torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v, *captured)):
        captured = [_snapshot(tensor, source_hash()) for tensor in captured]
    results = _forward(q, k, v, queries.offsets, keys.offsets, captured, mods, scale, source_hash())
    return [operands.restore(result) for result in results]


_marker = graph_op(
    "flex_attention(Tensor q, Tensor k, Tensor v, Tensor[] scores, Tensor[] mask, "
    "Tensor[] captured, int mods, float? scale) -> Tensor[]",
    _attend,
)


def _move_mods_out(module: GraphModule) -> None:
    graph = module.graph
    calls = graph.find_nodes(op="call_function", target=torch.ops.njt.flex_attention.default)
    for call in calls:
        q, k, v, scores, mask, _, _, *rest = call.args
        captured: list[Node] = []
        moved: list[Node] = []
        with graph.inserting_before(call):
            cut = [_cut(probed, captured, moved) if probed else None for probed in (scores, mask)]
        key, mods = next(_keys), _Mods(*cut)
        _mods_by_key[key] = mods
        _mods_by_graph.setdefault(module, []).append(mods)
        call.args = q, k, v, [], [], captured, key, *rest
        for node in reversed(moved):
            if node.users:
                raise RuntimeError(
                    "njt.flex_attention: what score_mod or mask_mod computes from its arguments "
                    "cannot be used outside it"
                )
            graph.erase_node(node)
    if calls:
        module.recompile()


def _cut(probed: Any, captured: list[Node], moved: list[Node]) -> _Mod:
    """The graph of one function. Appends the nodes that it reads, and those that it replaces."""
    *probes, result = probed
    if any(probe.op == "placeholder" for probe in probed):
        raise RuntimeError(f"njt.flex_attention: {_BROKEN}")
    inner, places = Graph(), []
    copies = {probe: inner.placeholder(probe.name) for probe in probes}
    varying, last_input = set(probes), copies[probes[-1]]
    moved += probes

    def copy_of(node: Node) -> Node:
        nonlocal last_input
        if node not in copies:
            with inner.inserting_after(last_input):
                copies[node] = last_input = inner.placeholder(node.name)
            dtype = _NUMBERS.get(type(dynamo.example_value(node)))
            places.append((len(captured), dtype is not None))
            if dtype is not None:
                like: Any = {"dtype": dtype, "device": "cpu"}
                captured.append(node.graph.call_function(torch.full, ((), node), like))
            else:
                captured.append(node)
        return copies[node]

    node = probes[-1]
    while node is not result:
        node = node.next
        if node is result or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            moved.append(node)
        if node in varying or dynamo.switches_grad_mode(node):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy_of)
            copies[node] = inner.create_node(node.op, node.target, args, kwargs)
    inner.output(copies[result])
    return _Mod(GraphModule({}, inner), places)


GRAPH_PASSES.append(_move_mods_out)


@torch.library.custom_op("njt::flex_snapshot", mutates_args=())
def _snapshot(tensor: Tensor, source_hash: str) -> Tensor:
    """A copy that the compiler keeps. A graph cannot tell which inputs NumPy may refill."""
    return routes.snapshot(tensor)


_snapshot.register_fake(lambda tensor, _: routes.snapshot(tensor))
_snapshot.register_autograd(lambda ctx, gradient: (gradient, None))


def _plan(
    q: Tensor, offsets: Sequence[Tensor], captured: Sequence[Tensor], mods: int, scale: float | None
) -> FlexPlan:
    if mods == _NOT_MOVED:
        raise RuntimeError(f"njt.flex_attention: {_BROKEN}")
    found = _mods_by_key[mods]
    score_mod, mask_mod = (mod and mod.bound(captured) for mod in (found.score, found.mask))
    with torch.no_grad():  # which also undoes a switch that the functions make
        return routes.make_plan(q, offsets[0], offsets[1], score_mod, mask_mod, scale)


@torch.library.custom_op("njt::flex_forward", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    captured: list[Tensor],
    mods: int,
    scale: float | None,
    source_hash: str,
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast("cpu", enabled=False), with_transforms(), torch.no_grad():
        plan = _plan(q, (q_offsets, k_offsets), captured, mods, scale)
        return routes.route_for(plan, q, k, v, *captured).forward(plan, q, k, v, plan.captured)


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:2], dtype=wide_dtype(q.dtype))
    return q.new_empty((*q.shape[:2], v.shape[2])), lse, torch.empty_like(lse)


@torch.library.custom_op("njt::flex_backward", mutates_args=())
def _backward(
    operands: list[Tensor],
    offsets: list[Tensor],
    incoming: list[Tensor],
    learns: list[bool],
    mods: int,
    scale: float | None,
    source_hash: str,
) -> list[Tensor]:
    """The gradients of the operands that `learns` marks: q, k, v and the captured tensors."""
    q, k, v, *captured = (operand.detach() for operand in operands)  # each its own object
    with torch.autocast("cpu", enabled=False), with_transforms(), torch.no_grad():
        plan = _plan(q, offsets, captured, mods, scale)
        learned = {id(t): t for t, wanted in zip(captured, learns[3:]) if wanted}
        needed = [id(t) in learned for t in plan.captured]
        grads = routes.gradients(plan, [q, k, v, *plan.captured], Incoming(*incoming), needed)
    found = {id(t): grad for t, grad in zip([q, k, v, *plan.captured], grads) if grad is not None}
    wanted = [t for t, learn in zip((q, k, v, *captured), learns) if learn]
    return [(found[id(t)] if id(t) in found else torch.zeros_like(t)).contiguous() for t in wanted]


@_backward.register_fake
def _(operands: list[Tensor], offsets: Any, incoming: Any, learns: list[bool], *rest: Any) -> Any:
    return [t.new_empty(t.shape) for t, learn in zip(operands, learns) if learn]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, q_offsets, k_offsets, captured, *ctx.rest = inputs
    ctx.kept_alive = _mods_by_key.get(ctx.rest[0])
    ctx.learns = [t.requires_grad for t in (q, k, v, *captured)]
    ctx.save_for_backward(q_offsets, k_offsets, *output[:2], q, k, v, *captured)
    ctx.mark_non_differentiable(output[2])


def _derivative(ctx: Any, grad: Tensor, grad_lse: Tensor, _: Tensor) -> tuple:
    q_offsets, k_offsets, out, lse, *operands = ctx.saved_tensors
    incoming = [grad, grad_lse, out, lse]
    found = iter(_backward(operands, [q_offsets, k_offsets], incoming, ctx.learns, *ctx.rest))
    grads = [next(found) if learn else None for learn in ctx.learns]
    return *grads[:3], None, None, grads[3:], None, None, None


_forward.register_autograd(_derivative, setup_context=_save)
