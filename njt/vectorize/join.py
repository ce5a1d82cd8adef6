"""Joins what a function gave on groups of sequences into values of the whole batch's scope."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from njt._torch.autograd import any_requires_grad
from njt._torch.dispatch import without_any_torch_function
from njt.core.tensor import JaggedTensor
from njt.kernels.common.streams import upload
from njt.ops.common.fallback import batch_results
from njt.vectorize.call import Argument, Call, run
from njt.vectorize.containers import Unlike, is_an_array, leaves, parts_of, with_parts, zipped
from njt.vectorize.rules.whole_batch import is_unchanged
from njt.vectorize.state import ScopeState, current
from njt.vectorize.values.base import ScopedTensor, data_of
from njt.vectorize.values.batch_total import BatchTotal, Traits, batch_total
from njt.vectorize.values.count import COUNTS, batch_size
from njt.vectorize.values.length import Length, is_a_number, is_literally
from njt.vectorize.values.per_sequence import (
    Axis,
    axis_of,
    differs,
    from_stack,
    is_regular,
    len_of,
    sizes_for_one,
    stack_of,
)


class CannotJoin(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"njt.vectorize cannot join the results of the groups: {reason}")


_NO_BATCH = (
    "njt cannot compute a value of the whole batch from the values of the groups. Return the "
    "batch, and reduce it outside njt.vectorize"
)


def _are_equal(a: Argument, b: Argument) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and torch.equal(a, b)
    if type(a) is not type(b):
        return False
    outcome = a is b or a == b
    return outcome if type(outcome) is bool else outcome.all()


def _may_be_misplaced(x: Tensor) -> bool:
    """In a group of one, `reshape(len(x), -1)` looks like a merge of the batch into one row."""
    axis, is_one = axis_of(x), [is_literally(size, 1) for size in sizes_for_one(x)]
    return axis is not None and any(is_one[: axis.dim]) and not is_one[axis.dim]


class _Results:
    def __init__(self, groups: list[Tensor], results: list[Argument]) -> None:
        self.groups, self.results, self.order = groups, results, torch.cat(groups).argsort()

    def _in_order(self, items: list[Argument]) -> list[Argument]:
        return [items[at] for at in self.order.tolist()]

    def _each(self, parts: Argument) -> list[Argument]:
        """For each sequence, what its group has."""
        return self._in_order(
            [x for x, group in zip(parts, self.groups) for _ in range(len(group))]
        )

    def _length(self, parts: Argument) -> Length:
        dtype = torch.float64 if any(isinstance(x, float) for x in parts) else torch.int64
        values = [
            x.values.to("cpu", dtype)
            if type(x) is Length
            else torch.full((len(group),), x, dtype=dtype, device="cpu")
            for x, group in zip(parts, self.groups)
        ]
        return Length(torch.cat(values)[self.order])


class ScopedResults(_Results):
    """A total is computed again by its recipe, from the joined values that it came from."""

    def __init__(
        self, groups: list[Tensor], results: list[Argument], scopes: list[ScopeState]
    ) -> None:
        super().__init__(groups, results)
        self.scopes, self.done = scopes, {}  # type: ignore[var-annotated]
        self.knows_the_count = any(scope.knows_the_count for scope in scopes)

    def joined(self) -> Argument:
        return zipped(self._result, self.results, opens_objects=True)

    def _result(self, *parts: Argument) -> Argument:
        if self.knows_the_count and type(parts[0]) in (int, float):
            raise CannotJoin("a number may come from the size of a group")
        return self._value(*parts)

    def _value(self, *parts: Argument) -> Argument:
        key = tuple(map(id, parts))
        if key not in self.done:
            self.done[key] = parts, self._joined(parts)
        return self.done[key][1]

    def _joined(self, parts: tuple) -> Argument:
        first, kinds = parts[0], set(map(type, parts))
        if kinds == {BatchTotal}:
            return self._total(parts)
        if kinds <= set(COUNTS):
            if all(x.value_for_one is not None for x in parts):
                return batch_size(len(self.order)) * self._value(*(x.value_for_one for x in parts))
            return self._again([x.recipe for x in parts])
        if not kinds.isdisjoint((BatchTotal, *COUNTS)):
            raise CannotJoin(_NO_BATCH)
        if type(first) is slice:
            return slice(*(self._value(*ends) for ends in zip(*(leaves([x]) for x in parts))))
        if not any(map(differs, parts)) and all(_are_equal(first, x) for x in parts):
            return first
        if all(is_a_number(x) and type(x) is not bool for x in parts):
            return self._length(parts)
        if not all(isinstance(x, Tensor) for x in parts):
            raise CannotJoin(f"they gave {[type(x).__name__ for x in parts]}")
        return self._per_sequence(parts)

    def _per_sequence(self, parts: tuple) -> Tensor:
        axes = [axis_of(x) for x in parts]
        if len({axis and axis.dim for axis in axes}) > 1 or len({x.dtype for x in parts}) > 1:
            raise CannotJoin("a result has another dtype, or has its batch dim in another place")
        if self.knows_the_count and (not all(map(differs, parts)) or _may_be_misplaced(parts[0])):
            raise CannotJoin("a tensor may come from the size of a group")
        axis = axes[0] and Axis(axes[0].dim, self._value(*(axis.outer for axis in axes)))  # type: ignore[union-attr]
        if (
            all(type(x) is JaggedTensor for x in parts)
            and len({x._layout.dims for x in parts}) == 1
        ):
            return torch.cat(parts)[self.order]
        stacks = [
            stack_of(x) if differs(x) else x.expand(len(group), *x.shape)
            for x, group in zip(parts, self.groups)
        ]
        if any(len_of(x) != len(group) for x, group in zip(stacks, self.groups)):
            raise CannotJoin("a result has another number of sequences")
        if (
            not any(isinstance(x, JaggedTensor) for x in stacks)
            and len({x.shape[1:] for x in stacks}) == 1
        ):
            return from_stack(torch.cat(stacks)[upload(self.order, stacks[0].device)], axis)
        return from_stack(
            batch_results(self._in_order([y for x in stacks for y in x.unbind()]), []), axis
        )

    def _total(self, parts: tuple) -> Argument:
        for x, scope in zip(parts, self.scopes):
            with without_any_torch_function():
                is_custom = any_requires_grad(x) and not hasattr(x.grad_fn, "watched")
            with scope.reopened():
                if x.recipe is None or is_custom or self.knows_the_count or not is_unchanged(x):
                    raise CannotJoin(_NO_BATCH)
        with torch.set_grad_enabled(any(data_of(x).requires_grad for x in parts)):
            result = leaves([self._again([x.recipe[0] for x in parts])])[parts[0].recipe[1]]
            return run(Tensor.to, result, parts[0].dtype)

    def _again(self, calls: list[Call | None]) -> Argument:
        first = calls[0]
        if first is None or any(call is None or call.op != first.op for call in calls):
            raise CannotJoin(_NO_BATCH)
        key = tuple(map(id, calls))
        if key in self.done:
            return self.done[key][1]
        args, kwargs = zipped(self._value, [(call.args, call.kwargs) for call in calls])  # type: ignore[union-attr]
        if first.is_in_place:
            args = run(Tensor.clone, args[0]), *args[1:]
        with current():  # type: ignore[attr-defined]
            result = first.op(*args, **kwargs)
        self.done[key] = calls, args[0] if first.is_in_place else result
        return self.done[key][1]


class DenseResults(_Results):
    """`probe` is the result for the first sequence in a batch of `copies` of its size."""

    def __init__(
        self,
        groups: list[Tensor],
        results: list[Argument],
        probe: Argument,
        copies: int,
        in_a_scope: Callable[[], tuple[Argument, ScopeState] | None],
    ) -> None:
        super().__init__(groups, results)
        self.probe, self.copies, self.in_a_scope = probe, copies, in_a_scope

    def joined(self) -> Argument:
        return self._joined(self.results, self.probe, ())

    def _joined(self, parts: list[Argument], probe: Argument, path: tuple) -> Argument:
        first = parts[0]
        if all(x is probe for x in parts):
            return first
        has_an_item_each = isinstance(first, (list, tuple)) and len(probe) == self.copies != len(
            first
        )
        if has_an_item_each and all(len(x) == len(group) for x, group in zip(parts, self.groups)):
            return type(first)(self._in_order([item for x in parts for item in x]))
        inner = [parts_of(x, True) for x in (probe, *parts)]
        if inner[0] is not None:
            if any(each is None or each.keys() != inner[0].keys() for each in inner):
                raise Unlike(f"the results are not alike: a {type(first).__name__} has other parts")
            new = {
                key: self._joined([each[key] for each in inner[1:]], part, (*path, key))  # type: ignore[index]
                for key, part in inner[0].items()
            }
            return with_parts(first, new)
        if is_an_array(first) and len(probe) != len(first):
            rows = self._in_order([row for x in parts for row in x])
            return rows if len({x.shape for x in rows}) > 1 else sys.modules["numpy"].stack(rows)
        if isinstance(first, Tensor) and isinstance(probe, Tensor) and probe.shape != first.shape:
            return self._batch(parts, probe, path)
        if all(_are_equal(probe, x) for x in parts) and not getattr(first, "requires_grad", False):
            return first
        return self._without_a_batch_dim(parts, path)

    def _batch(self, parts: list[Tensor], probe: Tensor, path: tuple) -> Tensor:
        count, first = len(self.groups[0]), parts[0]
        dims = [dim for dim, (a, b) in enumerate(zip(probe.shape, first.shape)) if a != b]
        if probe.ndim != first.ndim or len(dims) != 1:
            raise CannotJoin(_NO_BATCH)
        dim, size = dims[0], probe.shape[dims[0]] // self.copies
        if size * count != first.shape[dim] or size * self.copies != probe.shape[dim]:
            raise CannotJoin(_NO_BATCH)
        if not _are_close(probe.narrow(dim, 0, size), first.narrow(dim, 0, size)):
            # It is random, or mixes the sequences, or has their rows in another order.
            kind = self._kind_at(path)
            is_on_purpose = type(kind) is BatchTotal and not (
                kind.traits.mixed or differs(kind.held)
            )
            axis = axis_of(getattr(kind, "held", kind) if type(kind) is BatchTotal else kind)
            if is_on_purpose or (size > 1 and (axis is None or not is_literally(axis.outer, 1))):
                raise CannotJoin(_NO_BATCH)
        if any(
            len(group) > 1 and x.shape[dim] % len(group) for x, group in zip(parts, self.groups)
        ):
            raise CannotJoin("the sequences of a group have different numbers of rows in a result")
        pieces = [
            y for x, group in zip(parts, self.groups) for y in x.tensor_split(len(group), dim)
        ]
        return from_stack(batch_results(self._in_order(pieces), []), Axis(dim))

    def _kind_at(self, path: tuple) -> Argument:
        """Only a run in a scope shows what kind of value a result is. None if that run fails."""
        probe = self.in_a_scope()
        return probe and functools.reduce(lambda x, key: parts_of(x, True)[key], path, probe[0])  # type: ignore[index]

    def _without_a_batch_dim(self, parts: list[Argument], path: tuple) -> Argument:
        probe, kind = self.in_a_scope(), self._kind_at(path)
        if probe is None:
            raise CannotJoin(_NO_BATCH)
        is_own = not probe[1].knows_the_count or differs(kind)
        if is_own and not isinstance(kind, BatchTotal) and type(kind) not in COUNTS:
            if all(is_a_number(x) for x in parts):
                return self._length(parts)
            if (
                all(isinstance(x, Tensor) for x in parts)
                and getattr(kind, "over_the_batch", None) is None
            ):
                return from_stack(batch_results(self._each(parts), []), None)
        weights = self._weights(kind)
        if weights is None:
            raise CannotJoin(_NO_BATCH)
        # The scope had two copies of the first sequence. `len(x)` may have gone into their terms.
        twice = parts[0] * (2 if kind.traits.is_a_sum else 1)
        if probe[1].knows_the_count and not _are_close(data_of(kind), twice):
            raise CannotJoin(_NO_BATCH)
        total = torch.stack([x * weight for x, weight in zip(parts, weights)]).sum(0)
        return batch_total(total, Traits(is_pooled=True))

    def _weights(self, total: Argument) -> list[float] | None:
        """The weight of each group's value, if `total` is a sum or a mean over the sequences."""
        if type(total) is not BatchTotal or total.recipe is None:
            return None
        call, own = (
            total.recipe[0],
            [x for x in total.recipe[0].found if isinstance(x, ScopedTensor)],
        )
        if total.traits.is_a_sum:
            return [1] * len(self.groups)
        if call.name == "mean" and is_regular(call.args[0]) and call.args[0].ndim == 1:
            return [len(group) / len(self.order) for group in self.groups]
        is_scaled = (
            call.name.strip("_") in ("neg", "mul", "rmul") and len(own) == len(call.tensors) == 1
        )
        return (
            self._weights(own[0])
            if is_scaled and set(map(type, call.found)).isdisjoint(COUNTS)
            else None
        )


def _are_close(a: Tensor, b: Tensor) -> bool:
    noise = torch.finfo(a.dtype).eps ** 0.5 if a.is_floating_point() else 0
    return torch.allclose(a, b, noise, noise, equal_nan=True)
