"""Attention scores that are not computed yet, because a fused kernel may make them needless."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from njt._torch.autograd import (
    bare_apply,
    forward_grad_is_enabled,
    has_backward_hooks,
    saved_tensors_hooks,
    version_of,
)
from njt.core.autograd.bypasses import Bypass, note_bypasses
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument
from njt.vectorize.state import current
from njt.vectorize.values.base import data_of
from njt.vectorize.values.length import Number
from njt.vectorize.values.per_sequence import (
    FIRST,
    PerSequence,
    count_among,
    for_the_caller,
    from_stack,
    stack_of,
    wrapper_sizes,
)

USE_MATH = "Run the call under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"


class Modes(NamedTuple):
    """The thread's settings on which a result, or its graph, depends."""

    device_type: str
    has_grad: bool
    is_inference: bool
    autocast: torch.dtype | None
    pack_hook: Callable[[Tensor], object] | None

    @classmethod
    def now(cls, device_type: str) -> Modes:
        is_cast, hooks = torch.is_autocast_enabled(device_type), saved_tensors_hooks()
        autocast = torch.get_autocast_dtype(device_type) if is_cast else None
        grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(device_type, *grad_modes, autocast, hooks and hooks[0])

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if Modes.now(self.device_type).pack_hook not in (None, self.pack_hook):
                # A checkpoint that began later would not repeat these calls.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detached, _detached))
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            is_cast = self.autocast is not None
            stack.enter_context(torch.autocast(self.device_type, self.autocast, is_cast))
            yield


def _detached(x: Tensor) -> Tensor:
    return x.detach()


@contextlib.contextmanager
def as_when_put_off(modes: Modes) -> Iterator[None]:
    """For calls that are made late. No count had leaked when the user made them."""
    scope = current()
    leak, scope.leak = scope.leak, None
    try:
        with modes.restored():
            yield
    finally:
        scope.leak = leak


@dataclasses.dataclass
class Slot:
    """Where one tensor of a chain goes when it is computed, and its version and steps then."""

    value: Argument = None
    version: int | None = None
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()


class Chain:
    """The calls that were put off since `query @ keys`. It has its own copies of their operands.

    Attributes:
        steps: Each computes its second slot from its first.
        bypasses: The runs of a kernel, and the custom Functions, to which gradients may come.
        used: What the user got of these results.
    """

    def __init__(self, query: Tensor, keys: Tensor) -> None:
        self.query, self.keys, self.modes = query, keys, Modes.now(query.device.type)
        self.steps: list[tuple[Callable[[Tensor], Tensor], Slot, Slot]] = []
        self.has_views = False
        self.bypasses: weakref.WeakSet[Bypass] = weakref.WeakSet()
        self.used: list[Tensor] = []

    def steps_to(self, slot: Slot) -> list[Callable[[Tensor], Tensor]]:
        """The steps that lead from the product to the current value of `slot`."""
        found = []
        for step, source, target in reversed(self.steps[1:]):
            if target is slot:
                found.append(step)
                slot = source
        return found[::-1]

    def fill(self) -> None:
        """Makes all the calls in order, so views and changes in place act as they would have."""
        with as_when_put_off(self.modes):
            while self.steps:
                step, source, target = self.steps[0]
                target.value, target.steps = step(source.value), (*source.steps, step)
                if self.modes.has_grad:
                    target.version = version_of(data_of(target.value))
                del self.steps[0]


def are_watched(tensors: list[Tensor]) -> bool:
    return any(x.retains_grad or has_backward_hooks(x) for x in map(data_of, tensors))


@dataclasses.dataclass
class Dropout:
    """`kept` tells which weights a kernel has kept, once one has drawn them."""

    p: float
    kept: Callable[[], Tensor] | None = None


class Form(NamedTuple):
    """`dropout(softmax(scale * query @ keys + bias + line))`, or the first part of that.

    Attributes:
        line: As in a `LazyMask`, with one row or one for each head.
        bias: It has the dims of the scores at that step, with a row for each query or for all.
    """

    scale: float = 1.0
    line: Tensor | None = None
    bias: Tensor | None = None
    has_softmax: bool = False
    dropout: Dropout | None = None


class LazyScores(PerSequence):
    """It stands for the tensor in its slot. Any call that cannot be put off gets that tensor."""

    chain: Chain
    slot: Slot
    form: Form
    sizes: list[Number]
    own_dtype: torch.dtype
    changed: Tensor | None = None  # `held`, for a moment in which no view can be taken

    def __new__(
        cls, chain: Chain, slot: Slot, form: Form, sizes: list[Number], dtype: torch.dtype
    ) -> LazyScores:
        self = cls._new(
            wrapper_sizes(sizes, FIRST), dtype, chain.query.device, chain=chain, slot=slot
        )
        self.form, self.sizes, self.own_dtype, self.axis = form, sizes, dtype, FIRST
        sources = data_of(chain.query), data_of(chain.keys)
        return _link([self], *sources) if any(x.requires_grad for x in sources) else self

    dtype: torch.dtype = property(lambda self: self.own_dtype)  # type: ignore[assignment]
    device: torch.device = property(lambda self: self.chain.query.device)  # type: ignore[assignment]
    is_filled: bool = property(lambda self: not self.chain.steps)  # type: ignore[assignment]

    @property
    def count(self) -> Size:
        return count_among([self.chain.query])

    def sizes_for_one(self) -> list[Number]:
        return list(self.sizes)

    def dim(self) -> int:
        return len(self.sizes)

    @property
    def held(self) -> Tensor:
        if self.changed is not None:
            return self.changed
        with self.scope.reopened():
            if self.chain.steps:
                self.chain.fill()
            return stack_of(self.slot.value)

    @held.setter
    def held(self, held: Tensor) -> None:
        self.slot = Slot(from_stack(held, FIRST))

    def note_change(self) -> None:
        self.changed = self.held
        try:
            super().note_change()
        finally:
            self.changed = None

    def value(self) -> Tensor:
        self.unwrap()
        value, chain = self.slot.value, self.chain
        if not any(x is value for x in chain.used):
            chain.used.append(value)
        if data_of(value).requires_grad:
            note_bypasses(data_of(value), chain.bypasses)
        is_in_a_function = not (forward_grad_is_enabled() or torch.is_inference_mode_enabled())
        if is_in_a_function and hasattr(self.link, "bypass"):
            chain.bypasses.add(self.link.bypass)
        return value

    def after_its_call(self) -> Tensor:
        return for_the_caller(self.value())

    def __getattr__(self, name: str) -> Argument:
        """The methods that only a batch has, such as `lengths`."""
        if name.startswith("_") or not hasattr(JaggedTensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return self._of_the_value(name)

    def _of_the_value(self, name: str) -> Argument:
        with self.scope.reopened():
            value = self.value()
        return getattr(value, name)


for _name in "to_padded_tensor", "__reduce_ex__", "__deepcopy__":  # a batch has its own
    setattr(LazyScores, _name, property(functools.partial(LazyScores._of_the_value, name=_name)))


class _Link(torch.autograd.Function):
    """For a custom Function that takes the scores. It reads their `grad_fn` before they exist."""

    @staticmethod
    def forward(ctx: Argument, wrapper: list[LazyScores], *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        x = wrapper.pop()
        ctx.watched, ctx.scope, ctx.slot, ctx.sources, x.link = None, x.scope, x.slot, sources, ctx
        ctx.bypass, ctx.used = _ToAFunction(ctx), x.chain.used
        ctx.modes, ctx.is_random = (
            x.chain.modes._replace(pack_hook=None),
            x.form.dropout is not None,
        )
        return x

    @staticmethod
    def backward(ctx: Argument, gradient: Argument) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        needed = [x for x in ctx.sources if x.requires_grad]
        value = _value_at(ctx)
        if not (ctx.is_random or are_watched(ctx.used)):
            # Another use of these scores may have freed their own graph by now.
            with ctx.scope.reopened(), as_when_put_off(ctx.modes):
                value = functools.reduce(lambda x, step: step(x), ctx.slot.steps, value)
        found = iter(_gradients(ctx, value, needed, gradient, torch.is_grad_enabled()))
        return None, *(next(found) if x.requires_grad else None for x in ctx.sources)


def _value_at(link: Argument) -> Tensor:
    value = link.slot.value
    if value is None or version_of(data_of(value)) != link.slot.version:
        raise RuntimeError(f"a custom autograd.Function cannot follow these scores. {USE_MATH}")
    return value


def _gradients(
    link: Argument, value: Tensor, targets: list[Tensor], gradient: PerSequence, create_graph: bool
) -> tuple[Tensor | None, ...]:
    with link.scope.reopened(), torch.enable_grad():
        options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        return torch.autograd.grad(stack_of(value), targets, gradient.unwrap(), **options)


class _ToAFunction:
    """A `_Link` leads straight to the query and the keys, so it is a `Bypass` of the scores."""

    def __init__(self, link: Argument) -> None:
        self.link = weakref.ref(link)

    def edge(self) -> GradientEdge | None:
        return None if (link := self.link()) is None else GradientEdge(link, 0)

    def gradient_of(self, data: Tensor, gradient: Argument, create_graph: bool) -> Tensor | None:
        link = self.link()
        return _gradients(link, _value_at(link), [data], gradient, create_graph)[0]


_link = bare_apply(_Link)
