"""Random programs: chains of steps over a pool of tensors, which later steps read or change."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.support import Square


@dataclass(frozen=True)
class Step:
    """`source` is an expression in `x`, the chosen tensor, and `per_sequence`, a dense operand."""

    source: str
    target: int
    fn: Callable

    def __repr__(self):
        return f"x = pool[{self.target}]; pool.append({self.source})"


def _step(source, target):
    names = {
        "torch": torch,
        "F": F,
        "Square": Square,
        "weights": weights,
        "after_a_break": after_a_break,
    }
    return Step(source, target, eval(f"lambda x, per_sequence: {source}", names))


def after_a_break(value):
    torch._dynamo.graph_break()
    return value


def weights(*shape):
    count = 1
    for size in shape:
        count *= size
    return torch.arange(count, dtype=torch.float64).cos().view(shape)


def _slices(draw):
    start, stop = (draw(st.sampled_from(["", "", "1", "2", "-1", "-2", "7"])) for _ in range(2))
    return f"{start}:{stop}:{draw(st.sampled_from(['', '', '2']))}"


def _views(draw, shape, dim):
    other = draw(st.integers(1, len(shape) - 1))
    return [
        f"x.transpose({dim}, {other})",
        f"x.movedim({dim}, {other})",
        f"x[{':, ' * dim}{_slices(draw)}]",
        f"x[{':, ' * dim}{_slices(draw)}]",
        *([f"x.unsqueeze({dim})"] if len(shape) < 5 else []),
    ]


def _changes(draw, shape, dim):
    spread = f"per_sequence.view(-1, {'1, ' * (len(shape) - 1)})"
    return [
        "x.mul_(1.5)",
        f"x.add_({spread})",
        "x.add_(x.clone().sin())",
        f"x.copy_(x.flip({dim}))",
        "x.masked_fill_(x > 0.3, -0.5)",
        f"x[{':, ' * dim}{_slices(draw)}].fill_(0.25)",
        f"x[{':, ' * dim}{_slices(draw)}].sub_({spread})",
    ]


def _computations(draw, shape, dim):
    spread = f"per_sequence.view(-1, {'1, ' * (len(shape) - 1)})"
    pads = (0, 0) * (len(shape) - 1 - dim) + (draw(st.integers(0, 2)), draw(st.integers(0, 2)))
    return [
        "x.clone().sin()",
        "Square.apply(x.clone().cos())",
        "x.contiguous().clone()",
        f"x.clone() * {spread}",
        f"torch.where(x > 0.1, x, {spread})",
        f"x - x.sum({dim}, keepdim=True)",
        f"x.softmax({dim}).clone()",
        f"x.log_softmax({dim}).clone()",
        f"x.cumsum({dim})",
        f"x.flip({dim})",
        f"x.roll({draw(st.integers(-3, 3))}, {dim})",
        f"x.sort(dim={dim}, stable=True).values.clone()",
        f"torch.cat([x, x * 2], {dim})",
        f"F.pad(x, {pads}, value=0.5)",
        *([f"torch.stack([x, -x], {dim})"] if len(shape) < 5 else []),
    ]


def _comparisons(draw, shape, dim):
    """Branches on sizes, of a kind that every sequence takes alike."""
    pads = (0, 0) * (len(shape) - 1 - dim)
    tests = [
        "x.sin().shape == x.shape",
        f"x.flip({dim}).size({dim}) != x.size({dim})",
        f"F.pad(x, {(*pads, 1, 0)}).shape == x.shape",
        f"F.pad(x, {(*pads, 1, 0)}).shape == F.pad(x, {(*pads, 0, 1)}).shape",
        f"torch.cat([x, x], {dim}).size({dim}) == 2 * x.size({dim})",
        f"x.size({dim}) == 999",
    ]
    return [f"x * (2 if {test} else 3)" for test in tests]


def _breaks(draw, shape, dim):
    longer = f"F.pad(x, {(0, 0) * (len(shape) - 1 - dim) + (1, 0)})"
    return [
        "after_a_break(x) * 1",
        "x * (2 if after_a_break(x.shape) == x.cos().shape else 3)",
        f"x * (2 if x.cos().size({dim}) == after_a_break(x.size({dim})) else 3)",
        f"x * (2 if after_a_break({longer}.shape) == {longer}.shape else 3)",
    ]


def _depending_on_the_shape(shape, dim):
    """`shape` has None for each ragged size."""
    last, ragged = shape[-1], shape.count(None)
    sources = []
    if shape[dim] is not None:
        sources += [f"x.sum({dim})"] + ([f"x.select({dim}, -1)"] if shape[dim] else [])
    if last is not None:
        sources += [f"x.clone() @ weights({last}, 3)", f"x + weights({last})"]
    if ragged == 1:
        sources += ["x.flatten(1).clone()"]
    if ragged == 1 and len(shape) > 2 and shape[-2] is None:
        sources += [
            "x.clone() @ x.mT.clone()",
            "(x.clone() @ x.mT.clone()).softmax(-1) @ x.clone()",
        ]
    if ragged == 1 and len(shape) == 3 and shape[1] is None and last:
        heads = "*[x.unsqueeze(1).clone()] * 3"
        sources += [f"F.scaled_dot_product_attention({heads}, is_causal=True).squeeze(1).clone()"]
    if ragged == 2 and shape[dim] is None:
        sources += [f"x.sum({dim})"]
    return sources


def draw_step(draw, shapes, with_breaks=False):
    target = draw(st.integers(max(0, len(shapes) - 4), len(shapes) - 1))
    shape = shapes[target]
    dim = draw(st.integers(1, len(shape) - 1))
    kind = draw(
        st.sampled_from(
            [_views, _changes, _computations, _comparisons, None] + [_breaks] * 2 * with_breaks
        )
    )
    sources = _depending_on_the_shape(shape, dim) if kind is None else kind(draw, shape, dim)
    return _step(draw(st.sampled_from(sources or ["x * 2"])), target)


def as_function(program):
    """In straight lines, since a graph break inside a loop would leave all of it uncompiled."""
    lines = [f"    t{at + 1} = steps[{at}](t{step.target}, s)" for at, step in enumerate(program)]
    results = ", ".join(f"t{at}" for at in range(len(program) + 1))
    names = {"steps": [step.fn for step in program]}
    exec("\n".join(["def run(x, s):", "    t0 = x * 1", *lines, f"    return [{results}]"]), names)
    return names["run"]
