"""Reopens the scope where backward runs the user's code: checkpoints, Functions and hooks."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from njt._torch.autograd import (
    expected_shape,
    forward_grad_is_enabled,
    is_njt_s,
    node_number,
    replace_backward,
    replace_saved_tensors_hooks,
    saved_tensors_hooks,
)
from njt._torch.callers import context_of_the_running_forward
from njt._torch.dispatch import without_mode
from njt._torch.distributed import is_dtensor_node
from njt._torch.dynamo import run_eagerly
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument
from njt.vectorize.containers import leaves
from njt.vectorize.state import Current, ScopeState, current
from njt.vectorize.values.base import ScopedTensor
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.per_sequence import (
    FIRST,
    PerSequence,
    as_dense_code_has_it,
    differs,
    per_sequence,
    stack_of,
)


class _InScope:
    """It starts from what the scope had seen when it was made, as a checkpoint's first run did."""

    def __init__(self, scope: ScopeState, function: Callable[..., Argument]) -> None:
        self.scope, self.function, self.leak = scope, function, scope.leak
        self.contexts = scope.contexts
        scope.is_needed_in_backward = True

    def __call__(self, *args: Argument) -> Argument:
        if thread.active is self.scope:
            return self.function(*args)
        return run_eagerly(lambda: self._run(args))

    def _run(self, args: tuple) -> Argument:
        with contextlib.ExitStack() as contexts:
            contexts.callback(setattr, self.scope, "leak", self.scope.leak)
            self.scope.leak = self.leak
            for context in [*(make() for make in self.contexts), self.scope]:
                contexts.enter_context(context)  # type: ignore[arg-type]
            return self.function(*args)


class _OutOfScope:
    """A hook of a checkpoint around the whole call, which saves the inputs of checkpoints inside.

    Its second run has another scope, so a value of this scope is kept as it is.
    """

    def __init__(self, hook: Callable[[Argument], Argument]) -> None:
        self.hook = hook

    def __call__(self, saved: Argument) -> Argument:
        if type(saved) in (PerSequence, BatchTotal):
            with saved.scope.reopened():
                return saved.holding(saved.held)  # a node must not hold its own result
        if isinstance(saved, ScopedTensor):
            return saved
        scope = thread.active
        with Current(None), contextlib.nullcontext() if scope is None else without_mode(scope):
            return self.hook(saved)


def keep_scope(scope: ScopeState) -> None:
    """Call this before each op."""
    # The usual kind of checkpoint runs again when a saved tensor is first unpacked. One that lies
    # around the whole call makes that call again, and so opens a scope of its own.
    hooks = saved_tensors_hooks()
    if hooks is not None and type(hooks[1]) not in (_InScope, _OutOfScope):
        if hooks == scope.outer_hooks:
            replace_saved_tensors_hooks(*map(_OutOfScope, hooks))
        else:
            replace_saved_tensors_hooks(hooks[0], _InScope(scope, hooks[1]))
    if not forward_grad_is_enabled() and not torch.is_inference_mode_enabled():
        ctx = context_of_the_running_forward()
        if ctx is not None and any(ctx.needs_input_grad):
            adopt(scope, ctx)


def adopt(scope: ScopeState, node: Argument) -> None:
    """If `node` is that of a user's Function in this call, its backward will run in the scope."""
    is_new = isinstance(node, BackwardCFunction) and "apply" not in vars(node)
    if (
        is_new
        and not (is_njt_s(node) or is_dtensor_node(node))
        and node_number(node) >= scope.first_node
    ):
        replace_backward(node, _InScope(scope, _backward))
        for earlier, _ in node.next_functions:  # one Function may feed the next
            adopt(scope, earlier)


def _backward(ctx: Argument, backward: Callable[..., Argument], *gradients: Argument) -> Argument:
    """Autograd wants each gradient to be of its input's kind."""
    may_mix = not any(map(differs, leaves(gradients)))
    # For a result that was not used, autograd has made zeros in the wrapper's empty shape.
    is_blank = [type(g) is Tensor and 0 in g.shape for g in gradients]
    results = backward(ctx, *(g.new_zeros(()) if b else g for g, b in zip(gradients, is_blank)))
    edges = (edge for edge in ctx.next_functions if edge[0] is not None)
    is_one = not isinstance(results, tuple)
    with current().reopened():
        given = [
            _for_an_input(result, next(edges), may_mix) if is_needed else None
            for result, is_needed in zip([results] if is_one else results, ctx.needs_input_grad)
        ]
    return given[0] if is_one else (*given, *results[len(given) :])


def _for_an_input(gradient: Argument, edge: tuple[Node, int], may_mix: bool) -> Argument:
    node, place = edge
    shape = expected_shape(node, place)
    is_scoped = isinstance(node, BackwardCFunction) and not (shape and all(shape))
    is_scoped &= getattr(node, "kind", None) is not BatchTotal
    if type(gradient) is BatchTotal:
        if differs(gradient.held) and not may_mix:
            gradient.after_its_call()  # which raises
        gradient = gradient.unwrap()
    if may_mix and isinstance(gradient, PerSequence) and gradient.axis is None:
        raise RuntimeError(
            "this backward got one gradient for the whole batch, and cannot use a length"
        )
    if is_scoped and type(gradient) is JaggedTensor:  # of scores that were put off
        return per_sequence(stack_of(gradient), FIRST)
    if is_scoped or not isinstance(gradient, PerSequence):
        return gradient
    # A shared input gets the sum of what each sequence gives it.
    return gradient.unwrap().sum(0) if gradient.axis is None else as_dense_code_has_it(gradient)


def hook_in_the_scope(
    hook: Callable[[Tensor], Tensor | None], makers: list[Callable[[Tensor], Tensor]]
) -> Callable[[Tensor], Tensor | None]:
    """`makers` give the gradient of what a tensor holds the tensor's own kind, innermost last."""

    def on_held(held: Tensor) -> Tensor | None:
        with current().reopened():
            gradient = functools.reduce(lambda x, make: make(x), reversed(makers), held)
        result: Argument = hook(gradient)
        if result is None:
            return None
        if differs(gradient) and not differs(result):
            result = torch.zeros_like(gradient) + result  # which raises if it is a total
        with current().reopened():
            if type(result) is BatchTotal and differs(gradient):
                result.after_its_call()
                raise RuntimeError("this hook mixes the gradients of the sequences")
            while isinstance(result, ScopedTensor):
                result = result.unwrap()
            return result

    return _InScope(current(), on_held)
