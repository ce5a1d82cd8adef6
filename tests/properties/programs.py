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
    names = {"torch": torch, "F": F, "Square": Square, "weights": weights}
    return Step(source, target, eval(f"lambda x, per_sequence: {source}", names))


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


def draw_step(draw, shapes):
    target = draw(st.integers(max(0, len(shapes) - 4), len(shapes) - 1))
    shape = shapes[target]
    dim = draw(st.integers(1, len(shape) - 1))
    kind = draw(st.sampled_from([_views, _changes, _computations, None]))
    sources = _depending_on_the_shape(shape, dim) if kind is None else kind(draw, shape, dim)
    return _step(draw(st.sampled_from(sources or ["x * 2"])), target)


def run(program, x, per_sequence):
    pool = [x * 1]
    for step in program:
        pool.append(step.fn(pool[step.target], per_sequence))
    return pool
