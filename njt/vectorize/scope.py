"""The scope: a torch function mode that lasts for one call, and sends each call to its rule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from njt._torch.dispatch import (
    insert_mode,
    mode_count,
    remove_mode,
    without_any_torch_function,
    without_mode,
)
from njt._torch.distributed import collective_about_to_write
from njt._torch.dynamo import eager_stance, is_compiling
from njt._torch.symbolic import is_traced
from njt.core.scope import open_scopes, thread
from njt.core.tensor import JaggedTensor
from njt.core.views.flat_tokens import flat_tokens
from njt.vectorize import checkpoint
from njt.vectorize.call import Argument, Call, Op
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.dispatch import dispatch
from njt.vectorize.fast_path import QUESTIONS, SHARED, fast_path
from njt.vectorize.rules import distributed, vmap
from njt.vectorize.rules.fallback import as_tokens
from njt.vectorize.rules.questions import size_of
from njt.vectorize.rules.whole_batch import as_a_total_if_it_holds_one, as_totals
from njt.vectorize.state import Current, ScopeState
from njt.vectorize.values.base import ScopedTensor, data_of
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.count import batch_value
from njt.vectorize.values.length import is_literally
from njt.vectorize.values.per_sequence import (
    FIRST,
    PerSequence,
    differs,
    for_the_caller,
    is_tokens,
    rows,
)

# Their dense results have a row for each sequence.
_GIVE_ROWS = frozenset("lengths padding_mask to_padded_tensor map reduce".split())


class Scope(ScopeState, TorchFunctionMode):
    def __init__(self, is_group: bool = False) -> None:
        super().__init__(is_group)
        self._outer: list[tuple[object, object, object]] = []
        self._modes_below, self.has_opened = mode_count(), False
        self.late = contextlib.ExitStack()  # closing it undoes `open_late`

    def __enter__(self) -> Scope:
        self._become_current()
        return super().__enter__()

    def __exit__(self, *error: Argument) -> None:
        super().__exit__(*error)
        self._step_back()

    def _become_current(self) -> None:
        if thread.active is not self:
            self.scripts.overlook()
        self._outer.append((thread.scope, thread.active, thread.waiting))
        thread.scope, thread.active, thread.waiting = self, self, None
        open_scopes.append(self)
        self.depth, self.has_opened = self.depth + 1, True

    def _step_back(self) -> None:
        open_scopes.remove(self)
        thread.scope, thread.active, thread.waiting = self._outer.pop()
        self.depth -= 1
        if not self.depth:  # these refer to this scope, or keep memory alive
            for table in (
                self.lengths,
                self.constants,
                self.copies,
                self.totals_in,
                self.new_tensors,
                self.mapped_lengths,
            ):
                table.clear()

    def open_late(self) -> None:
        """Opens the scope for a call that began with dense arguments, and has now met a batch."""
        if not is_compiling():
            self.has_unnamed_rows = True  # of any dense argument, since the count was not known
            self.late.enter_context(eager_stance())
            self._become_current()
            insert_mode(self, self._modes_below)
            self.late.callback(self._step_back)
            self.late.callback(remove_mode, self)

    def close(self) -> None:
        """Ends the call. Values that hooks and modules have kept become plain tensors."""
        kept = [] if self.is_needed_in_backward or self.is_group else list(self.wrappers.values())
        self.wrappers.clear()
        if not self.is_needed_in_backward:
            self.contexts.clear()
        for x in kept:
            if x.is_filled and not (data_of(x).requires_grad or is_traced(data_of(x))):
                # It may have no dense form, or be in use. It then raises or converts when used.
                with self.reopened(), contextlib.suppress(RuntimeError):
                    plain = x.after_its_call().detach()
                    if type(plain) is Tensor:
                        with without_any_torch_function():
                            torch.utils.swap_tensors(x, plain)

    def __torch_function__(
        self, op: Op, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Argument:
        if thread.active is not self:
            return op(*args, **(kwargs or {}))
        if self.mapped_lengths and vmap.maps_over_a_length():
            with self.reopened():
                return vmap.under_vmap(op, args, kwargs or {})
        if op is Tensor.is_complex and collective_about_to_write(op, args[0], or_read=True):
            distributed.before_an_unseen_collective(self, args[0])
        if op in QUESTIONS and type(args[0]) in SHARED:
            return op(*args)
        self.scripts.check()
        thread.active, kwargs = None, kwargs or {}
        try:
            checkpoint.keep_scope(self)
            if distributed.is_inside_dtensor():
                return distributed.for_dtensor(Call(op, args, kwargs))
            is_usual = args and not (self.leak or self.totals_in or self.is_reordered)
            is_usual = is_usual and id(args[0]) not in self.constants
            result = fast_path(op, args, kwargs) if is_usual else None
            return dispatch(self, op, args, kwargs) if result is None else result
        finally:
            thread.active = self
            self.scripts.overlook()

    def note_an_op_from_cpp(self, args: tuple) -> None:
        self.scripts.note_operands(map(_has_a_regular_last_dim, leaves(args)))

    def run(self, op: Op, args: tuple, kwargs: dict) -> Argument:
        return dispatch(self, op, args, kwargs)

    def adopt(self, node: object) -> None:
        checkpoint.adopt(self, node)

    def size_of(self, x: JaggedTensor, dim: int | None) -> Argument:
        checkpoint.keep_scope(self)
        if distributed.is_inside_dtensor():
            with self.reopened():
                return x.size(dim)
        return size_of(x, dim)

    def run_after_the_call(self, op: Op, args: tuple, kwargs: dict) -> Argument:
        """A kept value stands for an ordinary tensor. Its gradient is that of what it holds."""
        call = Call(op, args, kwargs)
        if call.name in ("grad", "retains_grad", "requires_grad"):
            with self:
                return mapped(self.ordinary, op(*args, **kwargs))
        return call.run_on(_after_its_call)

    def ordinary(self, value: Argument) -> Argument:
        """What the caller gets in the place of a value."""
        with self.reopened():
            if self.totals_in:
                value = as_a_total_if_it_holds_one(value)
            if isinstance(value, ScopedTensor) and value.scope is not self:
                return _after_its_call(value)
            return value.after_its_call() if type(value) is BatchTotal else for_the_caller(value)

    def returned(self, value: Argument) -> Argument:
        """As `ordinary`, for a result. Flattened tokens go on remembering their batch."""
        is_used_inside = type(value) is PerSequence and value.is_read
        if self.read and differs(value):
            self.require_no_number_collected()
        result = self.ordinary(value)
        if self._is_of_one_slice(value) and result.ndim > value.ndim:
            return result[0]
        if is_used_inside and type(result) is Tensor and value.scope is self and not self.totals_in:
            with self.reopened():
                dense = value.on_the_gradient_s_path()
            result = result if dense is None else dense
        if type(value) is JaggedTensor:
            with without_any_torch_function():
                self.adopt(value.grad_fn)
        if is_tokens(value) and type(result) is Tensor and value.axis == FIRST:
            ragged = value.held._layout.ragged
            with Current(None):
                result = flat_tokens(result, lambda: ragged, ragged.count)
            vars(result)["_is_a_side_branch"] = is_used_inside
        return result

    def _is_of_one_slice(self, value: Argument) -> bool:
        """Such as `x[i : i + 1][0]`. It is no value for each sequence of the caller's batch."""
        is_of_one = type(value) is PerSequence and value.axis is None
        is_of_one = is_of_one and is_literally(value.count, 1)
        return is_of_one and any(type(count) is int and count > 1 for count in self.counts)

    def call_njt(self, function: Callable[..., Argument], args: tuple, kwargs: dict) -> Argument:
        """Calls one of njt's own functions or methods, which take ordinary batches."""
        with self.reopened(), without_mode(self):
            call, name = Call(function, args, kwargs), function.__name__
            results = call.run_on(self.ordinary)
            batch = next((x for x in call.found if type(x) is JaggedTensor), None)
            if batch is None or name not in (*_GIVE_ROWS, "packed", "offsets", "max_length"):
                return results
            if name in _GIVE_ROWS:
                return mapped(rows, results)
            if name != "packed":
                return as_totals(call, results)
            return as_tokens(call, results[0]), as_totals(call, results[1])


def _has_a_regular_last_dim(x: Argument) -> bool:
    if type(x) is PerSequence and x.axis is not None and x.axis.dim == x.held.ndim - 2:
        return False
    x = x.held if type(x) is PerSequence else x
    return not isinstance(x, JaggedTensor) or x.ndim - 1 not in x._layout.dims


def _after_its_call(value: Argument) -> Argument:
    if not isinstance(value, ScopedTensor):
        return batch_value(value)
    with value.scope.reopened():
        return value.after_its_call()
