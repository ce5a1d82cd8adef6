"""What backward can do for attention by hand, and not for the kernel that ran in its place.

That is a second derivative, and a gradient for the scores and weights. `_Start` and `_End` enclose
the kernel. The gradient that reaches `_End` is handed to `_Start`, which usually passes on the
kernel's own gradients and otherwise replaces them.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from njt._torch.autograd import bare_apply, retains_the_graph, version_of, will_run
from njt.core.autograd.link import to_packed, wrap
from njt.core.autograd.piece_gradients import materialized
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument, Call, run
from njt.vectorize.rules.linalg import matmul
from njt.vectorize.values.base import data_of
from njt.vectorize.values.lazy_scores import (
    USE_MATH,
    LazyScores,
    Slot,
    are_watched,
    as_when_put_off,
)
from njt.vectorize.values.per_sequence import FIRST, PerSequence, per_sequence, stack_of

_Gradients = Sequence[Tensor | None]
_Maker = Callable[[Tensor], Tensor]
# That graph leads to weights of its own, so these would miss a part.
_AFTER_A_GRAPH = "a gradient after a backward with create_graph=True"


def differentiable(kernel: Callable[..., Tensor], weights: LazyScores, value: Tensor) -> Tensor:
    """`kernel(query, keys, value)`, which computes `weights @ value`."""
    operands = weights.chain.query, weights.chain.keys, value
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in map(_held, operands))):
        return kernel(*operands)
    data, makers = zip(*map(_taken_apart, operands))
    fused = _Fused(weights, makers)
    out, fused.make_result = _taken_apart(kernel(*fused.operands(_start(fused, *data))))
    weights.chain.bypasses.add(fused)
    return fused.make_result(_end(fused, out))


def _held(x: Argument) -> JaggedTensor:
    return x.unwrap() if isinstance(x, PerSequence) else x  # type: ignore[return-value]


def _taken_apart(x: Tensor) -> tuple[Tensor, _Maker]:
    """The packed values, and a function that gives others like them the form of `x`."""
    data, layout = to_packed(_held(x))
    return data, functools.partial(_put_together, layout, isinstance(x, PerSequence))


def _put_together(layout: Layout, is_a_stack: bool, data: Tensor) -> Tensor:
    return per_sequence(wrap(data, layout), FIRST) if is_a_stack else wrap(data, layout)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return matmul(Call(torch.matmul, (a, b), {}))


class _Fused:
    """One run of a kernel. The graph owns this, so it refers to the graph's nodes weakly."""

    start: Callable[[], Argument]
    end: Callable[[], Argument]
    make_result: _Maker

    def __init__(self, weights: LazyScores, makers: Sequence[_Maker]) -> None:
        chain = weights.chain
        self.scope, self.modes = weights.scope, chain.modes._replace(pack_hook=None)
        self.steps, self.weights = chain.steps_to(weights.slot), weights.slot
        self.makers, self.used, self.siblings = makers, chain.used, chain.bypasses
        self.gradient: Tensor | None = None
        self.was_recomputed = False

    def operands(self, data: Sequence[Tensor]) -> list[Tensor]:
        return [make(each) for make, each in zip(self.makers, data)]

    def edge(self) -> GradientEdge | None:
        if (node := self.end()) is None:
            return None
        _require(not self.was_recomputed, _AFTER_A_GRAPH)
        _require(not are_watched(self.used), "both autograd.grad and a hook or retain_grad()")
        return GradientEdge(node, 0)

    def gradient_of(self, data: Tensor, gradient: Tensor, create_graph: bool) -> Tensor | None:
        value = self.start().saved_tensors[2]
        return self._through_the_weights([data], value, gradient, create_graph, True)[0]

    def backward(self, node: Argument, of_the_kernel: _Gradients) -> _Gradients:
        gradient, self.gradient = self.gradient, None
        if gradient is None:
            return of_the_kernel
        earlier = [each for each, _ in node.next_functions[:2] if each is not None]
        if are_watched(self.used) and any(map(will_run, earlier)):
            return *self._with_hooks(node.saved_tensors, gradient), of_the_kernel[2]
        if torch.is_grad_enabled():
            return self._recomputed(node.saved_tensors, gradient)
        return of_the_kernel

    def release(self) -> None:
        self.steps, self.weights, self.used = [], Slot(), []

    @contextlib.contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        with self.scope.reopened(), as_when_put_off(self.modes):
            yield

    def _recomputed(self, saved: Sequence[Tensor], gradient: Tensor) -> _Gradients:
        """Computes the result again by the calls that were put off, which have all derivatives."""
        self.was_recomputed = True
        own = [x.view_as(x) for x in saved]  # one of them may depend on another
        with self._as_in_forward():
            query, keys, value = self.operands(own)
            weights = functools.reduce(lambda x, step: step(x), self.steps, _product(query, keys))
            root = stack_of(_product(weights, value))
            given = stack_of(self.make_result(materialized(gradient)))
        return _gradients(root, own, given, create_graph=True, retain_graph=True)

    def _with_hooks(self, saved: Sequence[Tensor], gradient: Tensor) -> _Gradients:
        """A hook must get the whole gradient at once, and here gets only this kernel's part."""
        nodes = [node for x in self.used if (node := data_of(x).grad_fn) is not None]
        is_only_use = len(self.siblings) == 1 and not any(map(will_run, nodes))
        _require(is_only_use, "a hook or retain_grad() if they have another use in the loss")
        _require(not torch.is_grad_enabled(), "a hook or retain_grad() with create_graph=True")
        _require(not self.was_recomputed, _AFTER_A_GRAPH)
        return self._through_the_weights(saved[:2], saved[2], gradient, False, retains_the_graph())

    def _through_the_weights(
        self,
        targets: Sequence[Tensor],
        value: Tensor,
        gradient: Tensor,
        create_graph: bool,
        retain_graph: bool,
    ) -> _Gradients:
        weights = self.weights.value
        is_unchanged = version_of(data_of(weights)) == self.weights.version
        _require(is_unchanged, "a gradient after a change in place")
        with self._as_in_forward():
            root = stack_of(weights)
            with torch.set_grad_enabled(create_graph):
                columns = run(Tensor.transpose, self.makers[2](value), -1, -2)
                given = stack_of(_product(self.make_result(materialized(gradient)), columns))
                given = given.to(root.dtype)
        return _gradients(root, targets, given, create_graph, retain_graph)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise RuntimeError(
            f"attention ran on a fused kernel, so its weights do not support {what}. {USE_MATH}"
        )


def _gradients(
    root: Tensor, targets: Sequence[Tensor], given: Tensor, create_graph: bool, retain_graph: bool
) -> _Gradients:
    needed = [x for x in targets if x.requires_grad]
    options = {"create_graph": create_graph, "retain_graph": retain_graph, "allow_unused": True}
    found = iter(torch.autograd.grad(root, needed, given, **options))
    return [next(found) if x.requires_grad else None for x in targets]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Argument, fused: _Fused, *data: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*data)
        ctx.fused, fused.start = fused, weakref.ref(ctx)
        results = tuple(x.detach() for x in data)
        ctx.mark_non_differentiable(*(y for x, y in zip(data, results) if not x.requires_grad))
        return results

    @staticmethod
    def backward(ctx: Argument, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        results = ctx.fused.backward(ctx, gradients)
        if not retains_the_graph():
            ctx.fused.release()
        return None, *results


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Argument, fused: _Fused, data: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.fused, fused.end = fused, weakref.ref(ctx)
        return data.detach()

    @staticmethod
    def backward(ctx: Argument, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        ctx.fused.gradient = gradient
        return None, gradient


_start, _end = bare_apply(_Start), bare_apply(_End)
