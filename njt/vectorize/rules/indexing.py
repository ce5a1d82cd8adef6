"""`x[key]` and `x[key] = value`, where a slice or an index may differ between sequences."""

from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import assert_on_device, is_traced
from njt.core.autograd.link import buffer_of, wrap
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import view_of
from njt.ops.common.indexing.slices import window
from njt.vectorize import notes
from njt.vectorize.calls import ALL, DECLINED, Call, intercept, is_all, mapped, rule, works_along
from njt.vectorize.notes import Copy, Kind, is_batch, is_plain, kind_of, mark, noted
from njt.vectorize.numbers import Length, alone, is_count, is_literally, whole
from njt.vectorize.per_sequence import (
    axis_of,
    broadcastable,
    common_axis,
    count_among,
    differs,
    finished,
    has_length,
    hidden,
    is_own,
    len_of,
    sizes_of,
    stacked,
)
from njt.vectorize.rules.dims import ONE_AT_A_TIME
from njt.vectorize.rules.factories import as_number, ramp
from njt.vectorize.rules.pointwise import as_ramp, is_ramp, make_writable


def items_of(key: Any, ndim: int) -> list[Any]:
    """The items of a key, one for each dim and each None, with no ellipsis."""
    is_tuple = type(key) is tuple or (type(key) is list and any(type(i) is slice for i in key))
    items = [mapped(as_number, i) if type(i) is slice else i for i in (key if is_tuple else [key])]
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not ... for i in items)
    if used > ndim:
        raise IndexError(f"too many indices for {ndim} dims")
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    return [*items[:at], *[ALL] * (ndim - used), *items[at + 1 :]]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _bounds(piece: slice, size: Any, count: Size) -> tuple[Any, Any, int]:
    """The start, length and step of a slice, by Python's rules, for each sequence."""
    start, stop = piece.start or 0 if type(piece.start) is not Length else piece.start, piece.stop
    step = 1 if piece.step is None else int(piece.step)
    if step < 1:
        raise ValueError("step must be greater than zero")
    stop = size if stop is None else stop
    ends = [_surely_within(end, size) for end in (start, stop)]
    if all(end is not None for end in ends) and _is_at_least_zero(ends[1] - ends[0]):
        return ends[0], (ends[1] - ends[0] + (step - 1)) // step, step
    like = next(x for x in (start, stop, size) if type(x) is Length).values
    start, stop, size = (
        x.values.to(like.device) if type(x) is Length else torch.full_like(like, _in_range(x))
        for x in (start, stop, size)
    )
    start, stop = (
        torch.where(x < 0, x + size, x).clamp(min=0).minimum(size) for x in (start, stop)
    )
    return Length(start), Length(((stop - start).clamp(min=0) + (step - 1)) // step), step


def _in_range(bound: Any) -> Any:
    return min(bound, 2**62) if type(bound) is int else bound


def _is_at_least_zero(number: Any) -> bool:
    if type(number) is not Length:
        return guard_or_false(number >= 0)
    base = number.base
    if base is not None and number.scale >= 0 and number.shift >= 0:
        return True
    if base is not None and base.is_on_host and base.count:
        return min(map(number._transformed, (base.min_length, base.max_length))) >= 0
    return not is_traced(number.values) and bool((number.values >= 0).all())


def _surely_within(end: Any, size: Any) -> Any:
    """`end` counted from the front, or None unless no sequence needs it clamped."""
    if not _is_at_least_zero(end):
        if not _is_at_least_zero(-1 - end):
            return None
        end = end + size
        return end if _is_at_least_zero(end) else None
    if _is_at_least_zero(size - end):
        return end
    if type(end) is Length and type(size) is not Length and is_traced(end.values):
        # A table that is too short would only fail later, so a graph may count on it and check.
        end.structure().require(lambda lengths: lengths <= size, "the table must be long enough")
        return end
    return None


class _Target:
    """A stacked tensor after the parts of a key that give a view, and the indices that remain."""

    def __init__(self, x: Tensor, items: list[Any], count: Size) -> None:
        self.count, self.device, self.axis = count, x.device, axis_of(x)
        stack, dim = stacked(x, count), 0
        basic: list[Any] = [ALL]
        sizes, source_axis = sizes_of(stack)[1:], self.axis
        self.indices: dict[int, Any] = {}  # by dim of `view`, not counting the first
        self.ramps: dict[int, tuple] = {}
        self.axis, self.picks_rows = None, False
        for item in items:
            at = sum(type(each) is slice or each is None for each in basic) - 1
            if item is None:
                basic.append(None)
                continue
            size, is_axis, dim = sizes[dim], dim == source_axis, dim + 1
            item = (
                mapped(alone if is_axis else whole, item)
                if type(item) not in (list, range)
                else torch.tensor(item, device=x.device)
            )
            if type(item) is slice:
                self.axis = at if is_axis else self.axis
                if has_length(item):
                    start, length, step = _bounds(item, size, count)
                    item = ALL
                    if type(size) is Length:
                        stack = _window(stack, dim, start, length, step)
                    else:
                        self.ramps[at] = start, length, step
            elif isinstance(item, Tensor) or type(item) is Length or type(size) is Length:
                if is_axis and isinstance(item, Tensor) and item.ndim and not is_own(item):
                    item, self.picks_rows = _own_row(item, count), True
                self.indices[at], item = item, ALL
            basic.append(item)
        self.view = stack if all(map(is_all, basic)) else stack[tuple(basic)]

    def prepare(self) -> None:
        """Puts the indexed dims first. Sets the key for those, and where its dims belong."""
        tensors = [i for i in self.indices.values() if isinstance(i, Tensor)]
        width, dims = max((i.ndim for i in tensors), default=0), [*self.indices, *self.ramps]
        index_axis = 0 if self.picks_rows else common_axis(tensors, width)
        rank = width + len(self.ramps)

        def column(index: Tensor, before: int = 0) -> Tensor:
            after = rank + 1 - before - index.ndim
            return (
                index[(ALL, *[None] * before, ..., *[None] * after)] if before or after else index
            )

        rows = len_of(self.view)
        key = [column(torch.arange(rows, device=self.device))]
        for index in self.indices.values():
            if isinstance(index, Tensor):
                key.append(column(broadcastable(index, self.count, width, index_axis)))
            else:
                number = (
                    index.on(self.device)
                    if type(index) is Length
                    else torch.full((1,), index, device=self.device)
                )
                key.append(column(number))
        for at, (start, length, step) in enumerate(self.ramps.values()):
            if type(length) is Length:
                steps = ramp(start, length, step, self.device)
            else:
                steps = (
                    start.on(self.device)[:, None] + torch.arange(length, device=self.device) * step
                )
            key.append(column(steps, width + at))
        self.key = tuple(key)
        self.view = self.view.movedim([dim + 1 for dim in dims], list(range(1, len(dims) + 1)))

        # As in PyTorch, indices that stand together keep their place, and others go first.
        picked = [
            dim for dim, index in self.indices.items() if isinstance(index, Tensor) and index.ndim
        ]
        kept = [dim for dim in range(self.view.ndim - 1) if dim not in self.indices]
        are_together = picked and not any(picked[0] < dim < picked[-1] for dim in kept)
        first = sum(dim < picked[0] for dim in kept) if are_together else 0

        def place(dim: int) -> int:
            return kept.index(dim) + width * (kept.index(dim) >= first)

        self.places = [1 + at for at in (*range(first, first + width), *map(place, self.ramps))]
        self.ndim = len(kept) + width
        self.axis = (
            place(self.axis)
            if self.axis is not None
            else None
            if index_axis is None
            else first + index_axis
        )

    def read(self) -> Tensor:
        if not (self.indices or self.ramps):
            return self.view
        self.prepare()
        picked = self.view[self.key]
        if not isinstance(picked, JaggedTensor) and picked.shape[0] != self.count:
            picked = picked.expand(self.count, *picked.shape[1:])
        return picked.movedim(list(range(1, len(self.places) + 1)), self.places)

    def write(self, value: Any) -> None:
        is_view = not (self.indices or self.ramps)
        if not is_view:
            self.prepare()
        ndim = self.view.ndim - 1 if is_view else self.ndim
        if type(value) is Length:
            value = value.on(self.device).view(-1, *[1] * ndim)
        elif isinstance(value, Tensor):
            while value.ndim > ndim:
                value = thread.scope.run(Tensor.squeeze, (value, 0), {})
                if value.ndim > ndim and not is_literally(alone(thread.scope.size_of(value, 0)), 1):
                    raise RuntimeError("the value has more dims than its place")
            value = broadcastable(value, self.count, ndim, self.axis)
        if is_view:
            self.view[...] = whole(value)
            return
        if isinstance(value, Tensor):
            value = value.movedim(self.places, list(range(1, len(self.places) + 1))).to(
                self.view.dtype
            )
        self.view[self.key] = whole(value)


def _own_row(index: Tensor, count: Size) -> Tensor:
    """`arange(B)` along the batch dim, which for one sequence is [0]."""
    each = torch.arange(count, device=index.device)
    fits = index.numel() == index.shape[0] == count
    if not fits or (
        index.is_cpu and not is_traced(index) and not torch.equal(index.flatten(), each)
    ):
        raise NotImplementedError("beside a length, the index of the batch dim must be arange(B)")
    assert_on_device(
        (index.flatten() == each).all(), "njt: the index of the batch dim must be arange(B)"
    )
    return mark(torch.zeros_like(index), Kind.ROWS)


def _window(stack: Any, dim: int, start: Any, length: Any, step: int) -> Tensor:
    layout, device = stack._layout, stack.device
    if type(length) is not Length:
        length = Length(torch.full_like(sizes_of(stack)[dim].values, length))
    if is_literally(start, 0) and step == 1 and length.is_surely(sizes_of(stack)[dim]):
        return stack
    ragged = length.structure(device)

    def starts(lengths: Tensor) -> Tensor:
        is_each = type(start) is Length
        return start.on(lengths.device) if is_each else torch.full_like(lengths, start)

    return view_of(stack, buffer_of(stack), window(layout, dim, ragged, starts, step))


def _rows_of_a_table(x: Tensor, items: list[Any]) -> Any:
    """`table[:T]` and `table[:, start : start + T]`, as one `index_select`."""
    dims = [dim for dim, item in enumerate(items) if not is_all(item)]
    if len(dims) != 1 or type(items[dims[0]]) is not slice or len(items) != x.ndim:
        return DECLINED
    (dim,), piece = dims, mapped(whole, items[dims[0]])
    start, length, step = _bounds(piece, x.shape[dim], None)
    if type(length) is not Length or type(start) is Length or step != 1:
        return DECLINED
    ragged = length.structure(x.device)
    rows = x if is_literally(start, 0) else x.narrow(dim, start, x.shape[dim] - start)
    return hidden(
        wrap(rows.index_select(dim, ragged.positions).unsqueeze(0), Layout(ragged, dim + 1))
    )


def _prepared(call: Call) -> tuple[Any, list[Any]]:
    x, items = call.args[0], items_of(call.args[1], call.args[0].ndim)
    if not differs(x) and items and type(items[0]) is slice and is_count(items[0].stop):
        x, items[0] = (
            mark(x[mapped(whole, items[0])], Kind.ROWS),
            ALL,
        )  # cache[:B] has a row for each
    if kind_of(x) is Kind.TOKENS and any(is_own(i) or is_batch(i) for i in items[:1]):
        raise RuntimeError(_FLAT_ADDRESSES)
    return x, items


_FLAT_ADDRESSES = (
    "flattened tokens have no common length, so a flat index such as `b * T + t` would reach other "
    "sequences. Index the batch before it is flattened"
)


@rule("__getitem__")
def _get(call: Call) -> Any:
    x, items = _prepared(call)
    if any(_is_mask(item) or type(item) is bool for item in items):
        return DECLINED
    result = DECLINED if differs(x) else _rows_of_a_table(x, items)
    is_copy = result is not DECLINED
    if not is_copy:
        target = _Target(x, items, count_among(call.found))
        stack = target.read()
        result, is_copy = finished(stack, target.axis), bool(target.indices or target.ramps)
    if is_copy and not any(isinstance(item, (Tensor, list)) for item in items):
        noted(result).copy = Copy(result, call.args[0], call.args[1] if differs(x) else None)
    is_whole = all(item is None or is_all(item) for item in items)
    return as_ramp(result, x.ramp[0]) if is_whole and is_ramp(x) else result


@rule("__setitem__")
def _set(call: Call) -> None:
    (x, items), value, count = _prepared(call), call.args[2], count_among(call.found)
    if not differs(x) and not (x.ndim and guard_or_false(x.shape[0] == count) and is_batch(value)):
        make_writable(x, count)
    elif not differs(x):
        mark(x, Kind.ROWS)
    if (
        items
        and _is_mask(items[0])
        and all(map(is_all, items[1:]))
        and getattr(value, "ndim", 0) == 0
    ):
        mask = thread.scope.run(
            Tensor.__getitem__, (items[0], (..., *[None] * (len(items) - 1))), {}
        )
        thread.scope.run(Tensor.copy_, (x, thread.scope.run(torch.where, (mask, value, x), {})), {})
    elif any(_is_mask(item) or type(item) is bool for item in items):
        raise NotImplementedError("beside a length, a mask can only be assigned one value")
    else:
        _Target(x, items, count).write(value)


@intercept("gather take index_select embedding")
def _with_flat_addresses(call: Call) -> Any:
    tensors = call.tensors
    table, index = tensors[1::-1] if call.name == "embedding" else (tensors[0], tensors[-1])
    is_along_tokens = call.name in ("take", "embedding") or works_along(call, 0, table.ndim)
    if kind_of(table) is Kind.TOKENS and is_batch(index) and is_along_tokens:
        raise RuntimeError(_FLAT_ADDRESSES)
    return DECLINED


@intercept("select narrow")
def _part_of_a_batch(call: Call) -> Any:
    x, dim = call.argument(0, "input"), call.argument(1, "dim")
    if type(x) is not JaggedTensor or type(dim) is not int:
        return DECLINED
    if call.name == "select":
        key = (*[ALL] * (dim % x.ndim), call.argument(2, "index"))
        return thread.scope.run(Tensor.__getitem__, (x, key), {})
    result = call.run_on(whole)
    if is_plain(result):
        notes.follow(call, [result])
        noted(result).copy = Copy(result, x, None)
    return result


@intercept("__getitem__")
def _get_from_a_batch(call: Call) -> Any:
    x, key = call.args
    first = key[0] if type(key) is tuple and key else key
    if type(x) is not JaggedTensor:
        if kind_of(x) is Kind.TOKENS and is_batch(first):
            raise RuntimeError(_FLAT_ADDRESSES)
        return DECLINED
    if isinstance(first, int) and not isinstance(first, bool):
        if first not in (0, -1):
            raise RuntimeError(ONE_AT_A_TIME)
        return _get(call)  # alone, that is each sequence itself
    if first is None:
        return _get(call)
    if not any(type(item) is int for item in call.found):
        return DECLINED
    result = call.run_on(whole)
    if is_plain(result):
        notes.follow(call, [result])
        if (
            not any(isinstance(item, Tensor) for item in call.found[1:])
            and type(key) is tuple
            and list not in map(type, key)
        ):
            noted(result).copy = Copy(result, x, key)
    return result
