"""Tensors that differ between sequences and are no `JaggedTensor`, such as `x.sum(1)`.

A rule works on the *stack* of each operand: what every sequence would have alone, along a new dim
0. That is a jagged tensor, or a dense one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.autograd import has_backward_hooks
from njt._torch.dispatch import without_any_torch_function
from njt._torch.symbolic import is_traced
from njt._torch.vmap import vmap_is_asking_for_a_size
from njt.core.autograd.link import as_view, wrap
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor, SequenceFirst
from njt.vectorize.call import ALL, Argument
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.state import ANOTHER_CALL, NAME_THE_ARGUMENTS, CannotReturn, current
from njt.vectorize.values.base import ScopedTensor, linked
from njt.vectorize.values.count import batch_size, batch_value, count_in, counted, is_count
from njt.vectorize.values.length import Length, Number, are_surely_equal, is_literally, length_of
from njt.vectorize.values.unfolding import unfolded


class Axis(NamedTuple):
    """Where the batch lies in the tensor that the dense code would have.

    That dim is `(outer, B, inner)` flattened. So `outer` is 1 for `(B * H)` and H for `(H * B)`.
    """

    dim: int
    outer: Number = 1

    def at(self, dim: int) -> Axis:
        return Axis(dim, self.outer)


FIRST = Axis(0)


class PerSequence(ScopedTensor):
    """With no `axis` the dense code would have one tensor for all sequences, as `arange(T)` is."""

    _kind = "per-sequence"
    axis: Axis | None
    arange: tuple[int, int] | None = None  # the first value and a version, if it counts up by one
    # A stack, and the dense form that it is a view of. If the caller gets that form, it lies on the
    # path of every gradient, and `retain_grad` and `autograd.grad` see all of it.
    source: tuple[Tensor, Tensor] | None = None
    source_node: object = None
    truth: bool | None = None  # if it is one element, and the host knows that
    is_known_as_packed = False  # it is `values()`, whose user expects no equal lengths
    over_the_batch: Callable[[Tensor], Tensor] | None = None  # for the result of `any` or `all`

    def __new__(cls, held: Tensor, axis: Axis | None) -> PerSequence:
        if isinstance(held, JaggedTensor):
            data, sizes = held._data, list(held._data.shape)
            for dim in held._layout.dims:
                sizes[dim] = 0
        else:
            data, sizes = held, list(held.shape)
        return cls._new(
            wrapper_sizes(sizes[1:], axis), data.dtype, data.device, held=held, axis=axis
        )

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def holding(self, held: Tensor) -> PerSequence:
        return PerSequence(held, self.axis)

    def rebind(self, held: Tensor, axis: Axis | None) -> None:
        self.held, self.axis, self.arange = held, axis, None

    def gradient_maker(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(per_sequence, axis=self.axis)

    def after_its_call(self) -> Tensor:
        if self.over_the_batch is not None:
            return self.over_the_batch(self.held)
        if self.axis is None:
            raise RuntimeError(ANOTHER_CALL)
        return as_dense_code_has_it(self)

    def on_the_gradient_s_path(self) -> Tensor | None:
        """The dense form, unless the stack has changed, or has a hook that it would bypass."""
        stack, dense = self.source or (None, None)
        if stack is not self.unwrap() or self.axis != FIRST or stack is None:
            return None
        is_untouched = stack.grad_fn is self.source_node and not stack.retains_grad
        return dense if is_untouched and not has_backward_hooks(stack) else None

    @property
    def count(self) -> Size:
        return len_of(self.held)

    def sizes_for_one(self) -> list[Number]:
        return sizes_of(self.held)[1:]

    def size(self, dim: int | None = None) -> Argument:
        if thread.scope is not self.scope:
            with self.scope.reopened():
                is_over = not self.scope.depth and self.axis is not None
                return _size(self.after_its_call(), dim) if is_over else self.size(dim)
        sizes = self.sizes_for_one()
        if self.axis is not None:
            each = sizes[self.axis.dim]
            whole = each.total if type(each) is Length else each * self.count
            sizes[self.axis.dim] = counted(whole, each, self.scope)
            sizes[self.axis.dim].outer = self.axis.outer
        if dim is not None and type(sizes[dim]) is Length and vmap_is_asking_for_a_size():
            return self.scope.size_for_vmap(sizes[dim])
        return torch.Size(sizes) if dim is None else sizes[dim]

    def dim(self) -> int:
        return self.held.ndim - 1

    def __repr__(self) -> str:  # type: ignore[override]
        with self.scope.reopened():
            if self.axis == FIRST and not has_length(self.sizes_for_one()[1:]):
                return repr(self.after_its_call())
            return f"<a tensor of shape {list(self.shape)} for each sequence>"


def wrapper_sizes(sizes: Iterable[Number], axis: Axis | None) -> list[Size]:
    """What C++ sees of the `sizes` for one sequence. TorchScript takes a head's size from these.

    A length and the batch's dim show as 0, and some size always does: that marks a wrapper's node.
    """
    shown: list[Size] = [size if type(size) is int else 0 for size in sizes]
    if axis is not None:
        shown[axis.dim] = 0
    return shown if 0 in shown else [0] * len(shown)


def _size(x: Tensor, dim: int | None) -> Argument:
    return x.size() if dim is None else x.size(dim)


def per_sequence(stack: Tensor, axis: Axis | None = None) -> PerSequence:
    dense = None
    is_tracked = type(stack) is Tensor and stack.requires_grad and not is_traced(stack)
    if is_tracked and axis == FIRST and (stack.shape[1] == 1 or stack.is_contiguous()):
        dense = stack.flatten(0, 1)
        stack = dense.unflatten(0, stack.shape[:2])
    wrapper = PerSequence(stack, axis)
    if dense is not None:
        wrapper.source, wrapper.source_node = (stack, dense), stack.grad_fn
    return linked(wrapper)


# Sizes


def len_of(stack: Tensor) -> Size:
    return stack._layout.ragged.count if isinstance(stack, JaggedTensor) else stack.shape[0]


def sizes_of(stack: Tensor) -> list[Number]:
    """The sizes of a stack, with a `Length` for each ragged dim."""
    with without_any_torch_function():
        if not isinstance(stack, JaggedTensor):
            return list(stack.shape)
        sizes: list[Number] = list(stack._data.shape)
    layout = stack._layout
    sizes[0] = layout.ragged.count
    for dim in layout.dims:
        sizes[dim] = length_of(layout.ragged_at(dim))
    return sizes


def shape_of(x: Tensor) -> list[Number]:
    """What the user's `x.shape` gives."""
    if isinstance(x, ScopedTensor):
        return list(x.size())
    sizes = sizes_of(x)
    if isinstance(x, JaggedTensor):
        sizes[0] = batch_size(sizes[0])
    if isinstance(x, SequenceFirst):
        sizes[:2] = sizes[1], sizes[0]
    return sizes


def sizes_for_one(x: Tensor) -> list[Number]:
    if isinstance(x, PerSequence):
        return x.sizes_for_one()
    return [1, *sizes_of(x)[1:]] if isinstance(x, JaggedTensor) else sizes_of(x)


def for_njt(sizes: Argument, device: torch.device | None = None) -> Argument:
    """Sizes as njt's own rules take them."""
    return mapped(lambda n: n.structure(device).size if type(n) is Length else n, sizes)


def has_length(*values: Argument) -> bool:
    return any(type(leaf) is Length for leaf in leaves(values))


def differs(value: Argument) -> bool:
    """Whether each sequence has its own value."""
    return isinstance(value, (JaggedTensor, PerSequence)) or type(value) is Length


def count_among(values: Iterable[Argument]) -> Size:
    """The number of sequences that a call is about. What has no dense form goes first."""
    count = None
    for value in leaves(values):
        if isinstance(value, JaggedTensor):
            return len_of(value)
        if type(value) is Length or (isinstance(value, PerSequence) and not is_regular(value)):
            return value.count
        if count is None and isinstance(value, PerSequence):
            count = value.count
        elif count is None and is_count(value) and value.value_for_one is not None:
            count = count_in(value)
    return 1 if count is None else count  # only of a size that is 0 for any batch


def require_count(size: Number, count: Size) -> None:
    own = count_in(size)
    if own is not None and guard_or_false(own != count):
        raise RuntimeError(f"the operands come from batches of {own} and of {count} sequences")


# To and from the tensors that the dense code has


def axis_of(value: Argument) -> Axis | None:
    if isinstance(value, PerSequence):
        return value.axis
    return FIRST if isinstance(value, JaggedTensor) else None


def is_regular(value: Argument) -> bool:
    """Whether it has a batch dim, and all sequences have the same shape."""
    has_a_stack = type(value) is PerSequence and value.axis is not None
    return has_a_stack and not isinstance(value.held, JaggedTensor)


def is_tokens(value: Argument) -> bool:
    """Whether the sequences lie end to end along the batch dim, as in `x.flatten(0, 1)`."""
    if type(value) is not PerSequence or value.axis is None:
        return False
    return isinstance(value.held, JaggedTensor) and value.held._layout.dims == (value.axis.dim + 1,)


def has_one_row_each(value: Argument) -> bool:
    if type(value) is not PerSequence:
        return type(value) is JaggedTensor
    return is_regular(value) and value.axis.dim == 0 and is_literally(value.held.shape[1], 1)  # type: ignore[union-attr]


def in_any_order(x: PerSequence) -> Tensor:
    """The batch dim and the stack's dim as one, with each sequence's rows together."""
    assert x.axis is not None
    stack, dim = x.unwrap(), x.axis.dim
    if not isinstance(stack, JaggedTensor):
        return stack.movedim(0, dim).flatten(dim, dim + 1) if dim else stack.flatten(0, 1)
    if is_tokens(x):
        return stack.packed()[0]
    if dim == 0 and 1 not in stack._layout.dims:
        return stack.squeeze(1) if is_literally(stack._data.shape[1], 1) else stack.flatten(0, 1)
    sizes = x.sizes_for_one()
    if dim == 1 and is_literally(sizes[1], 1) and stack._layout.dims == (1,):
        return stack.squeeze(2).transpose(0, 1)
    raise CannotReturn(
        f"a jagged tensor cannot have the shape {list(x.shape)}, with the batch in dim {dim}. "
        "Move the batch dim to the front, or return a list"
    )


def as_dense_code_has_it(value: Argument) -> Argument:
    """A plain or jagged tensor, with the batch where the dense code has it."""
    if not isinstance(value, PerSequence):
        return value
    if value.axis is None:
        raise RuntimeError("this tensor differs between sequences, and has no batch dim")
    dim, outer = value.axis
    if is_literally(outer, 1):
        return in_any_order(value)
    if type(outer) is Length and is_tokens(value):
        raise RuntimeError(
            "these tokens were flattened with time first, which has no order for sequences of "
            "different lengths. Flatten them with the batch first"
        )
    apart = value.unwrap().unflatten(dim + 1, (int(outer), -1))
    if dim == 0 and not is_tokens(value) and isinstance(apart, JaggedTensor):
        return torch.cat(apart.unbind(1)).flatten(0, 1)
    return in_any_order(PerSequence(apart, Axis(dim + 1))).flatten(dim, dim + 1)


def for_the_caller(value: Argument) -> Argument:
    """The nearest ordinary tensor. What has no batch dim gets one."""
    if type(value) is Length:
        return value.on(current().device if value.base is None else value.base.device)
    if not isinstance(value, PerSequence):
        return batch_value(value)
    if value.axis is not None or value.over_the_batch is not None:
        return value.after_its_call()
    stack, sizes = value.unwrap(), value.sizes_for_one()
    if sizes and is_literally(sizes[0], 1):
        return stack.squeeze(1)
    if sizes and type(sizes[0]) is int and guard_or_false(sizes[0] == value.count):
        raise RuntimeError(
            f"njt cannot tell whether dim 0 of the shape {sizes} is the batch dim. If it is not, "
            f"unsqueeze(0). {NAME_THE_ARGUMENTS}"
        )
    return stack


def stack_of_rows(dense: Tensor, count: Size, size: Number, axis: Axis) -> Tensor:
    """The inverse of `as_dense_code_has_it`, where each sequence has `size` rows along `axis`."""
    dim, outer = axis
    if not is_literally(outer, 1):
        apart = dense.unflatten(dim, (int(outer), -1))
        inner = stack_of_rows(apart, count, size // outer, Axis(dim + 1))
        return inner.flatten(dim + 1, dim + 2)
    if type(size) is Length:
        layout = Layout(size.structure(dense.device), dim + 1)
        return as_view(wrap(dense.unsqueeze(0), layout))
    if dim == 0 and is_literally(size, 1):
        return dense.unsqueeze(1)
    if dim == 0 and isinstance(dense, JaggedTensor):
        return unfolded(dense, size)
    return dense.unflatten(dim, (count, size)).movedim(dim, 0)


def rows(dense: Tensor, size: Number = 1) -> Tensor:
    """A plain tensor whose dim 0 has `size` rows for each sequence. A batch is left as it is."""
    if isinstance(dense, JaggedTensor):
        return dense
    count = size.count if type(size) is Length else dense.shape[0] // size
    return per_sequence(stack_of_rows(dense, count, size, FIRST), FIRST)


def as_tokens_of(batch: JaggedTensor, flat: Tensor | None) -> Tensor | None:
    """A plain tensor with a row for each token of `batch`."""
    return flat if flat is None else rows(flat.as_subclass(Tensor), length_of(batch._layout.ragged))


def from_sequence_first(x: Argument) -> Argument:
    return per_sequence(x.transpose(0, 1).unsqueeze(2), Axis(1)) if type(x) is SequenceFirst else x


# To and from stacks


def counting(start: Number, length: Length, step: Number, device: torch.device) -> Tensor:
    """For each sequence `start + step * arange(length)`, as a `(B, j)` batch."""
    ragged = length.structure(device)
    steps = ragged.positions
    if type(step) is Length:
        steps = steps * step.on(device).index_select(0, ragged.ids)
    elif not is_literally(step, 1):
        steps = steps * step
    start = start.on(device).index_select(0, ragged.ids) if type(start) is Length else start
    return wrap((steps + start).unsqueeze(0), Layout(ragged, 1))


def stack_of(value: Tensor) -> Tensor:
    """The stack of a value. If all sequences share the value, dim 0 has size 1."""
    if isinstance(value, PerSequence):
        return value.unwrap()
    return value.unsqueeze(1 if isinstance(value, JaggedTensor) else 0)


def for_each(stack: Tensor, count: Size) -> Tensor:
    return stack if isinstance(stack, JaggedTensor) else stack.expand(count, *stack.shape[1:])


def from_stack(stack: Tensor, axis: Axis | None) -> Tensor:
    """A stack as the user gets it: a `JaggedTensor` if that can hold it."""
    is_first = axis is not None and axis.dim == 0
    if is_first and isinstance(stack, JaggedTensor) and 1 not in stack._layout.dims:
        return (
            stack.squeeze(1)
            if guard_or_false(stack._data.shape[1] == 1)
            else per_sequence(stack, axis)
        )
    return per_sequence(stack, axis)


def from_stacks(results: Argument, axis: Axis | None) -> Argument:
    return mapped(lambda x: from_stack(x, axis) if isinstance(x, Tensor) else x, results)


class Operands:
    """Some tensors of a call, lined up as they broadcast to `ndim` dims.

    Attributes:
        axis: Where they have the batch.
        size: What each sequence has along that dim.
        would_mix: Whether they have the batch in different places, so that sequences meet.
    """

    def __init__(self, tensors: list[Tensor], count: Size, ndim: int | None = None) -> None:
        self.count, self.would_mix = count, False
        self.ndim = max((x.ndim for x in tensors), default=0) if ndim is None else ndim
        self.axis: Axis | None = None
        self._carriers = [x for x in tensors if axis_of(x) is not None and self._is_counted(x)]
        if not self._carriers and any(map(axis_of, tensors)):
            raise RuntimeError("the operands come from batches of different sizes")
        for x in self._carriers:
            dim, outer = axis_of(x)  # type: ignore[misc]
            own = Axis(dim + self.ndim - x.ndim, outer)
            self.axis = self.axis or own
            self.would_mix |= own.dim != self.axis.dim or not are_surely_equal(
                outer, self.axis.outer
            )

    def place(self, axis: Axis, size: Number) -> None:
        """Says where the batch is, when no operand does."""
        self.axis, self.size = axis, size

    def _is_counted(self, x: Tensor) -> bool:
        count = len_of(x) if isinstance(x, JaggedTensor) else x.count  # type: ignore[attr-defined]
        return not guard_or_false(count != self.count)

    @functools.cached_property
    def size(self) -> Number:
        sizes = [sizes_for_one(x)[axis_of(x).dim] for x in self._carriers]  # type: ignore[union-attr]
        return next((size for size in sizes if not is_literally(size, 1)), 1)

    def stack(self, value: Tensor) -> Tensor:
        """The stack of an operand, with `ndim` dims after the first."""
        missing = self.ndim - value.ndim
        stack = self._stack(value, -1 if self.axis is None else self.axis.dim - missing)
        return stack[(ALL, *[None] * missing)] if missing > 0 else stack

    def _stack(self, value: Tensor, dim: int) -> Tensor:
        """Along `dim`, a tensor with no batch dim means what it means on the dense batch."""
        if differs(value) and not self._is_counted(value):
            if not is_regular(value):
                raise RuntimeError("the operands come from batches of different sizes")
            value = as_dense_code_has_it(value)
        if dim < 0 or axis_of(value) is not None:
            return stack_of(value)
        assert self.axis is not None
        own = sizes_for_one(value)[dim]
        if is_literally(own, 1):
            return stack_of(value)
        size = self.size
        if type(own) is Length:
            if type(size) is not Length and not is_literally(self.count, 1):
                raise RuntimeError("a length meets the batch dim")
            return stack_of(value)
        if not guard_or_false(own == (size.total if type(size) is Length else size * self.count)):
            return stack_of(value)
        if not isinstance(value, PerSequence):
            return stack_of_rows(value, self.count, size, self.axis.at(dim))
        # Such as `ones(len(x), T)`, of which each sequence takes its own rows.
        places = stack_of_rows(
            torch.arange(own, device=value.device), self.count, size, self.axis.at(0)
        )
        stack, where = value.unwrap(), value.device
        if isinstance(stack, JaggedTensor) and not isinstance(places, JaggedTensor):
            where = stack._layout.ragged.checked_on  # the host must know the sequences
        each = torch.arange(self.count, device=where)[:, None]
        return stack.movedim(dim + 1, 1)[each, places].movedim(1, dim + 1)

    def finish(self, results: Argument) -> Argument:
        return from_stacks(results, self.axis)
