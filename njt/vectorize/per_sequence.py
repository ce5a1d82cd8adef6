"""Tensors that differ between sequences and are no ordinary batch, and the way between the two.

A rule works on the *stacked* form of each operand: what every sequence would have alone, along a
new dim 0. That is a jagged tensor, or a dense one. `axis` is the dim that holds the batch as the
user sees it, where one sequence has 1, or H of `B * H`. It only affects what `shape` shows, and
how the tensor meets plain ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from njt._torch.autograd import any_requires_grad, bare_apply, forward_grad_is_enabled, version_of
from njt._torch.dispatch import (
    as_if_called_from_python,
    make_wrapper_subclass,
    without_any_torch_function,
)
from njt._torch.functorch import functorch_is_active
from njt._torch.symbolic import is_traced
from njt.core.autograd.link import as_view, wrap
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor, SequenceFirst
from njt.vectorize.calls import ALL, leaves, mapped
from njt.vectorize.notes import Kind, data_of, is_batch, kind_of, mark, note_of
from njt.vectorize.numbers import Length, counted, is_literally, require_own, whole


class PerSequence(Tensor):
    """Such as `arange(T)`, which has no batch dim, or `x.transpose(0, 1)`."""

    _kind = "per-sequence"
    held: Tensor  # read it through `stacked`
    axis: int | None
    scope: Any
    link: Any = None  # the `grad_fn` that `held` agrees with
    ramp: tuple[int, int] | None = None  # the first value and a version, if it counts up by one
    truth: bool | None = None  # if it is one element, and the host knows that

    def __new__(cls, held: Tensor, axis: int | None = None) -> Any:
        # Autograd compares these sizes with a gradient's, and nothing else reads them.
        self = make_wrapper_subclass(
            cls, [0] * (held.ndim - 1), dtype=held.dtype, device=held.device
        )
        self.__dict__ = {"held": held, "axis": axis, "scope": thread.scope}
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def stack(self) -> Tensor:
        if any_requires_grad(self) and torch.is_grad_enabled():
            with without_any_torch_function():
                node = self.grad_fn
            if node is None:  # a leaf, as a reentrant checkpoint makes of its inputs
                return _show(self)
            if node is not self.link:  # the result of a custom Function
                self.held, self.link = _show(self), node
        elif not forward_grad_is_enabled() and not torch.is_inference_mode_enabled():
            is_cut_off = data_of(self).requires_grad and not any_requires_grad(self)
            if is_cut_off:
                raise RuntimeError("a custom Function would not give this tensor its gradient")
        return self.held

    @property
    def count(self) -> Size:
        return len_of(self.held)

    def alone_sizes(self) -> list[Any]:
        return sizes_of(self.held)[1:]

    def size(self, dim: int | None = None) -> Any:
        if thread.scope is None:  # as for the message of an error in backward
            with self.scope.reopened():
                return self.size(dim)
        sizes = self.alone_sizes()
        if self.axis is not None:
            sizes[self.axis] = counted(self.count, 1) * sizes[self.axis]
        return torch.Size(sizes) if dim is None else sizes[dim]

    def dim(self) -> int:
        return self.held.ndim - 1

    shape: Any = property(size)
    ndim: Any = property(dim)
    dtype: Any = property(lambda self: self.held.dtype)
    device: Any = property(lambda self: self.held.device)

    def __repr__(self) -> str:  # type: ignore[override]
        with self.scope.reopened():
            return f"<a tensor of shape {list(self.shape)} for each sequence>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only when no scope is open, as in the backward of a custom Function."""
        own = next(
            x for x in leaves((args, *(kwargs or {}).values())) if isinstance(x, PerSequence)
        )
        require_own(own)
        with own.scope:
            return op(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Autograd's engine adds up and keeps gradients."""
        if op.overloadpacket.__name__ not in ("add", "add_", "detach", "alias", "clone"):
            raise NotImplementedError(f"{op} cannot take a per-sequence tensor from C++")
        with as_if_called_from_python(), args[0].scope.reopened():
            held = op(
                *(x.held if isinstance(x, PerSequence) else x for x in args), **(kwargs or {})
            )
            return args[0] if held is args[0].held else PerSequence(held, args[0].axis)


class _Hide(torch.autograd.Function):
    """With `_Show`, lets gradients through a custom Function that takes the wrapper itself."""

    @staticmethod
    def forward(ctx: Any, held: Tensor, axis: int | None) -> Tensor:
        ctx.set_materialize_grads(False)
        result = PerSequence(held, axis)
        result.link, ctx.data, ctx.version = ctx, data_of(held), version_of(data_of(held))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        if version_of(ctx.data) != ctx.version or not isinstance(gradient, PerSequence):
            raise RuntimeError("a custom Function cannot give this per-sequence tensor a gradient")
        with gradient.scope.reopened():
            return gradient.stack(), None


class _Show(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: PerSequence) -> Tensor:
        ctx.scope, ctx.axis = x.scope, x.axis
        return x.held.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        with ctx.scope.reopened():
            return PerSequence(gradient, ctx.axis)


_hide, _show = bare_apply(_Hide), bare_apply(_Show)


def hidden(held: Tensor, axis: int | None = None) -> PerSequence:
    data = data_of(held)
    if (
        data.requires_grad
        and torch.is_grad_enabled()
        and not (is_traced(data) or functorch_is_active())
    ):
        return _hide(held, axis)
    return PerSequence(held, axis)


# Sizes


def len_of(stack: Tensor) -> Size:
    return stack._layout.ragged.count if isinstance(stack, JaggedTensor) else stack.shape[0]


def sizes_of(stack: Tensor) -> list[Any]:
    """With a Length for each ragged dim."""
    if not isinstance(stack, JaggedTensor):
        with without_any_torch_function():
            return list(stack.shape)
    layout = stack._layout
    with without_any_torch_function():
        sizes: list[Any] = list(stack._data.shape)
    sizes[0] = layout.ragged.count
    for dim in layout.dims:
        sizes[dim] = thread.scope.length_of(layout.ragged_at(dim))
    return sizes


def shape_of(x: Tensor) -> list[Any]:
    """What the user's `x.shape` gives."""
    return list(thread.scope.size_of(x))


def for_njt(sizes: Any, device: torch.device | None = None) -> Any:
    """Sizes as njt's own rules take them."""
    return mapped(lambda n: n.structure(device).size if type(n) is Length else whole(n), sizes)


def has_length(*values: Any) -> bool:
    return any(type(leaf) is Length for leaf in leaves(values))


def is_own(value: Any) -> bool:
    return type(value) is Length or isinstance(value, PerSequence)


def count_among(values: Iterable[Any]) -> Size:
    """The number of sequences that a call is about."""
    for value in leaves(values):
        if is_own(value):
            return value.count
        if is_batch(value):
            return len_of(value)
    return thread.scope.count


# To and from the stacked form


def axis_of(value: Any) -> int | None:
    if isinstance(value, PerSequence):
        return value.axis
    return 0 if is_batch(value) or kind_of(value) is Kind.TOKENS else None


def common_axis(tensors: Iterable[Tensor], ndim: int) -> int | None:
    """Where the batch lies once `tensors` broadcast to `ndim` dims."""
    axes = {ndim - x.ndim + axis for x in tensors if (axis := axis_of(x)) is not None}
    if len(axes) > 1:
        raise RuntimeError("the batch dims of the operands do not line up, so sequences would mix")
    return axes.pop() if axes else None


def differs(value: Any) -> bool:
    """Whether `value` is not known to be the same for all sequences."""
    return is_own(value) or type(value) is JaggedTensor or kind_of(value) is not None


def stacked(value: Any, count: Size, axis: int | None = None) -> Tensor:
    """The stacked form of a tensor. If all sequences share it, dim 0 has size 1.

    Where another operand has the batch in `axis`, a plain dim of that many rows is the batch too.
    """
    if is_batch(value):
        thread.scope.require_in_order(value)
        return value.unsqueeze(1)
    if kind_of(value) is Kind.TOKENS:
        ragged = note_of(value).tokens.structure(value.device)  # type: ignore[union-attr]
        return as_view(wrap(value.unsqueeze(0), Layout(ragged, 1)))
    size = None
    if axis is not None and axis >= 0 and axis_of(value) is None:
        size = value.alone_sizes()[axis] if isinstance(value, PerSequence) else value.shape[axis]
    has_rows = size is not None and type(size) is not Length and not is_literally(size, 1)
    has_rows = has_rows and guard_or_false(size % count == 0) and not guard_or_false(count == 1)
    if isinstance(value, PerSequence):
        stack = value.stack()
        if not (has_rows and guard_or_false(size == count)):
            return stack
        # Such as `ones(len(x), T)`, where nothing said that the first size was the batch's.
        assert axis is not None
        each = torch.arange(count, device=value.device)
        return stack.movedim(axis + 1, 1)[each, each].unsqueeze(axis + 1)
    tokens = getattr(note_of(value), "tokens", None)
    if size is not None and tokens is not None and guard_or_false(size == tokens.total):
        layout = Layout(tokens.structure(value.device), axis + 1)  # type: ignore[operator]
        return as_view(wrap(value.unsqueeze(0), layout))
    if has_rows:
        assert axis is not None
        if not guard_or_false(size == count):
            _require_batch_first_in_its_dim()
        return value.unflatten(axis, (count, -1)).movedim(axis, 0)
    if kind_of(value) is not None and not guard_or_false(count == 1):
        raise RuntimeError(
            "an operand comes from the whole batch, and njt cannot tell which part of it goes with "
            "which sequence's length"
        )
    return value.unsqueeze(0)


def _require_batch_first_in_its_dim() -> None:
    """Only what each sequence has is kept, so `(H * B)` and `(B * H)` look alike."""
    if thread.scope.has_batch_inside_a_dim:
        raise RuntimeError(
            "a dim such as (heads * batch) has the batch second, and njt cannot tell which rows "
            "are whose. Fold it as (batch * heads), or keep the dims apart"
        )


def broadcastable(value: Tensor, count: Size, ndim: int, axis: int | None) -> Tensor:
    """The stacked form, with `ndim` dims after the first."""
    missing = ndim - value.ndim
    stack = stacked(value, count, None if axis is None else axis - missing)
    return stack[(ALL, *[None] * missing)] if missing > 0 else stack


def for_each(stack: Tensor, count: Size) -> Tensor:
    return stack if isinstance(stack, JaggedTensor) else stack.expand(count, *stack.shape[1:])


def finished(results: Any, axis: int | Callable[[Tensor], int | None] | None) -> Any:
    """Stacked results as the user gets them: ordinary tensors, where such can hold them."""

    def finish(stack: Any) -> Any:
        if not isinstance(stack, Tensor):
            return stack
        return _finished(stack, axis(stack) if callable(axis) else axis)

    return mapped(finish, results)


def _finished(stack: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return hidden(stack)
    is_in_order = not thread.scope.has_batch_inside_a_dim
    if not isinstance(stack, JaggedTensor):
        is_one = guard_or_false(stack.shape[axis + 1] == 1)
        if axis or not (is_one or is_in_order):
            return hidden(stack, axis)
        return mark(stack.flatten(0, 1), Kind.ROWS if is_one else Kind.DERIVED)
    dims = stack._layout.dims
    if axis == 0 and dims == (1,) and is_in_order:
        return mark(stack.flatten(0, 1), Kind.TOKENS, sizes_of(stack)[1])
    if axis == 0 and 1 not in dims and guard_or_false(stack._data.shape[1] == 1):
        return stack.squeeze(1)
    return hidden(stack, axis)


def from_sequence_first(x: Any) -> Any:
    return hidden(x.transpose(0, 1).unsqueeze(2), 1) if type(x) is SequenceFirst else x


def from_a_layer(results: Any, name: str) -> Any:
    """What njt gave for a recurrent or attention layer. A final state is `(layers, B, H)`."""
    output, *others = mapped(from_sequence_first, results)
    if name != "multi_head_attention_forward":
        others = [hidden(state.transpose(0, 1).unsqueeze(2), 1) for state in others]
    return output, *others


def as_batch(value: Any) -> Any:
    """For njt's own functions, and for the caller: the nearest ordinary tensor."""
    if type(value) is Length:
        return value.on(thread.scope.device)
    if not isinstance(value, PerSequence):
        return whole(value)
    require_own(value)
    stack, sizes, axis = value.stack(), value.alone_sizes(), value.axis
    if axis in (None, 0) and sizes and is_literally(sizes[0], 1):
        return stack.squeeze(1)
    if axis is None:
        if sizes and type(sizes[0]) is int and guard_or_false(sizes[0] == value.count):
            raise RuntimeError(
                f"njt cannot tell whether dim 0 of the shape {sizes} is the batch dim. If it is, "
                "take its size from x.shape[0], not from len(x) or a list. If not, unsqueeze(0)"
            )
        return stack
    if not is_literally(sizes[axis], 1):
        _require_batch_first_in_its_dim()
    if not has_length(sizes):
        return stack.movedim(0, axis).flatten(axis, axis + 1)
    if axis == 0 and type(sizes[0]) is not Length:
        return stack.flatten(0, 1)
    if (
        axis == 1
        and is_literally(sizes[1], 1)
        and has_length(sizes[0])
        and not has_length(sizes[1:])
    ):
        return stack.squeeze(2).transpose(0, 1)
    raise RuntimeError(
        f"a jagged tensor cannot have the shape {list(value.shape)}, with the batch in dim {axis}. "
        "Move the batch dim to the front, or return a list"
    )
