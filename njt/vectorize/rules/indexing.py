"""`x[key]` and `x[key] = value`, where a slice or an index may differ between sequences."""

import torch
from torch import Tensor

from njt._torch.symbolic import assert_on_device, is_traced
from njt.core.autograd.link import buffer_of, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import view_of
from njt.kernels.common.streams import upload
from njt.ops.common.indexing import keys
from njt.ops.common.indexing.keys import is_mask
from njt.ops.common.indexing.slices import window
from njt.vectorize.call import ALL, Argument, Call, Declined, is_all, rule, run
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.copies import note_copy
from njt.vectorize.rules.factories import as_number
from njt.vectorize.rules.pointwise import (
    as_arange,
    beside,
    first_of_arange,
    fitted,
    make_writable,
    on_rows,
)
from njt.vectorize.rules.reductions import ONE_AT_A_TIME, require_no_unnamed_rows
from njt.vectorize.rules.whole_batch import has_a_dense_form, on_the_whole_batch, rearranged
from njt.vectorize.state import current
from njt.vectorize.values.base import data_of
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.count import batch_value, is_a_total, is_count
from njt.vectorize.values.length import Length, Number, are_surely_equal, is_literally, length_of
from njt.vectorize.values.per_sequence import (
    FIRST,
    Axis,
    Operands,
    as_dense_code_has_it,
    axis_of,
    count_among,
    counting,
    differs,
    for_each,
    from_stack,
    has_length,
    has_one_row_each,
    is_regular,
    is_tokens,
    len_of,
    rows,
    shape_of,
    sizes_for_one,
    sizes_of,
    stack_of,
    stack_of_rows,
)


def items_of(key: Argument, x: Tensor) -> list[Argument]:
    """The items of a key, one for each dim and each None, with no ellipsis."""
    items = [_as_item(item, x.device) for item in keys.items_of(key)]
    return keys.without_ellipsis(items, x.ndim, complete=True)


def _as_item(item: Argument, device: torch.device) -> Argument:
    if type(item) is slice:
        return item if is_all(item) else mapped(as_number, item)
    if type(item) in (list, tuple, range) or hasattr(item, "__array_interface__"):
        options: Argument = {} if len(item) else {"dtype": torch.long}
        if device.type != "cpu" and all(type(x) in (int, bool) for x in item):
            return upload(torch.tensor(item, device="cpu", **options), device)
        return run(torch.tensor, item, device=device, **options)
    return item


def _place_of_dim(items: list[Argument], dim: int) -> int:
    """Which item covers `dim`."""
    for at, item in enumerate(items):
        dim -= keys.dims_taken(item)
        if dim < 0:
            return at
    raise AssertionError


def _bounds(piece: slice, size: Number) -> tuple[Number, Number, int]:
    """The start, length and step of a slice, by Python's rules, for each sequence."""
    start = 0 if piece.start is None else piece.start
    stop, step = size if piece.stop is None else piece.stop, int(piece.step or piece.step is None)
    if step < 1:
        raise ValueError("step must be greater than zero")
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


def _in_range(bound: Number) -> Number:
    return min(bound, 2**62) if type(bound) is int else bound


def _is_at_least_zero(number: Number) -> bool:
    if type(number) is not Length:
        return guard_or_false(number >= 0)
    if number.base is not None and number.scale >= 0 and number.shift >= 0:
        return True
    if (ends := number.host_range()) is not None:
        return ends[0] >= 0
    return not is_traced(number.values) and bool((number.values >= 0).all())


def _surely_within(end: Number, size: Number) -> Number:
    """`end` counted from the front, or None unless no sequence needs it clamped."""
    if not _is_at_least_zero(end):
        if not _is_at_least_zero(-1 - end):
            return None
        return end + size if _is_at_least_zero(end + size) else None
    if _is_at_least_zero(size - end):
        return end
    if type(end) is Length and type(size) is not Length and is_traced(end.values):
        # A table that is too short would only fail later, so a graph may count on it and check.
        end.structure().require(lambda lengths: lengths <= size, "the table must be long enough")
        return end
    return None


class _Target:
    """A stack after the parts of a key that give a view, and the indices that remain."""

    def __init__(self, x: Tensor, items: list[Argument], count: Size) -> None:
        self.count, self.device, source = count, x.device, axis_of(x)
        stack, sizes, dim = stack_of(x), sizes_for_one(x), 0
        basic: list[Argument] = [ALL]
        self.indices: dict[int, Argument] = {}  # by dim of `view`, not counting the first
        self.ranges: dict[int, tuple[Number, Number, int]] = {}
        self.axis: Axis | None = None
        for item in items:
            at = sum(type(each) is slice or each is None for each in basic) - 1
            if item is None:
                basic.append(None)
                continue
            size, is_axis, dim = sizes[dim], source is not None and dim == source.dim, dim + 1
            if type(item) is slice:
                self.axis = source.at(at) if source is not None and is_axis else self.axis
                if has_length(item):
                    (start, length, step), item = _bounds(item, size), ALL
                    if type(size) is Length:
                        stack = _window(stack, dim, start, length, step)  # type: ignore[arg-type]
                    else:
                        self.ranges[at] = start, length, step
            elif isinstance(item, Tensor) or type(item) is Length or type(size) is Length:
                self.indices[at], item = item, ALL
            basic.append(item)
        self.view = stack if all(map(is_all, basic)) else stack[tuple(basic)]
        self.is_view, self.ndim = not (self.indices or self.ranges), self.view.ndim - 1
        if not self.is_view:
            self._index_all_lengths()
            self._prepare()

    def _index_all_lengths(self) -> None:
        """A jagged index leaves no ragged dim whole, so such a dim becomes a range."""
        sizes = [sizes_for_one(i) for i in self.indices.values() if isinstance(i, Tensor)]
        if has_length(sizes, [length for _, length, _ in self.ranges.values()]):
            for at, size in enumerate(sizes_of(self.view)[1:]):
                if type(size) is Length and at not in self.indices:
                    self.ranges[at] = 0, size, 1

    def _prepare(self) -> None:
        """Puts the indexed dims first. Sets the key for those, and where its dims belong."""
        tensors = [i for i in self.indices.values() if isinstance(i, Tensor)]
        operands, dims = Operands(tensors, self.count), [*self.indices, *self.ranges]
        width, rank = operands.ndim, operands.ndim + len(self.ranges)

        def column(index: Tensor, before: int = 0) -> Tensor:
            after = rank + 1 - before - index.ndim
            return (
                index[(ALL, *[None] * before, ..., *[None] * after)] if before or after else index
            )

        # Where ragged dims remain, the host must know the sequences to tell the new lengths.
        layout = self.view._layout if isinstance(self.view, JaggedTensor) else None
        keeps_a_length = layout is not None and any(dim - 1 not in dims for dim in layout.dims)
        where = layout.ragged.checked_on if layout and keeps_a_length else self.device
        key = [column(torch.arange(len_of(self.view), device=where))]
        for index in self.indices.values():
            if isinstance(index, Tensor):
                key.append(column(beside(operands.stack(index), self.device)))
            elif type(index) is Length:
                key.append(column(index.on(self.device)))
            else:
                key.append(column(torch.full((1,), index, device=self.device)))
        for at, (start, length, step) in enumerate(self.ranges.values()):
            if type(length) is Length:
                steps = counting(start, length, step, self.device)
            else:
                steps = torch.arange(length, device=self.device) * step
                steps = (
                    start.on(self.device)[:, None] if type(start) is Length else start
                ) + steps[None]
            key.append(column(steps, width + at))
        self.key = tuple(key)
        self.view = self.view.movedim([dim + 1 for dim in dims], list(range(1, len(dims) + 1)))

        # As in PyTorch, indices that stand together keep their place, and others go first.
        picked = [dim for dim, i in self.indices.items() if isinstance(i, Tensor) and i.ndim]
        kept = [dim for dim in range(self.view.ndim - 1) if dim not in self.indices]
        are_together = picked and not any(picked[0] < dim < picked[-1] for dim in kept)
        first = sum(dim < picked[0] for dim in kept) if are_together else 0

        def place(dim: int) -> int:
            return kept.index(dim) + width * (kept.index(dim) >= first)

        self.places = [1 + at for at in (*range(first, first + width), *map(place, self.ranges))]
        self.ndim = len(kept) + width
        if self.axis is not None:
            self.axis = self.axis.at(place(self.axis.dim))
        elif operands.axis is not None:
            self.axis = operands.axis.at(first + operands.axis.dim)

    def read(self) -> Tensor:
        if self.is_view:
            return self.view
        picked = for_each(self.view[self.key], self.count)
        return picked.movedim(list(range(1, len(self.places) + 1)), self.places)

    def write(self, stack: Argument) -> None:
        if self.is_view:
            self.view[...] = fitted(stack, self.view) if isinstance(stack, Tensor) else stack
            return
        if isinstance(stack, Tensor):
            stack = stack.movedim(self.places, list(range(1, len(self.places) + 1)))
            stack = stack.to(self.view.dtype)
        self.view[self.key] = stack


def _window(stack: JaggedTensor, dim: int, start: Number, length: Number, step: int) -> Tensor:
    if type(length) is not Length:
        length = Length(torch.full_like(sizes_of(stack)[dim].values, length))
    if is_literally(start, 0) and step == 1 and length.is_surely(sizes_of(stack)[dim]):
        return stack

    def starts(lengths: Tensor) -> Tensor:
        return (
            start.on(lengths.device) if type(start) is Length else torch.full_like(lengths, start)
        )

    layout = window(stack._layout, dim, length.structure(stack.device), starts, step)
    return view_of(stack, buffer_of(stack), layout)


def _rows_of_a_table(x: Tensor, items: list[Argument]) -> Tensor | None:
    """The stack of `table[:T]` or `table[:, start : start + T]`, by one `index_select`."""
    dims = [dim for dim, item in enumerate(items) if not is_all(item)]
    if len(dims) != 1 or type(items[dims[0]]) is not slice or len(items) != x.ndim:
        return None
    dim = dims[0]
    start, length, step = _bounds(items[dim], x.shape[dim])
    if type(length) is not Length or type(start) is Length or step != 1:
        return None
    ragged = length.structure(x.device)
    table = x if is_literally(start, 0) else x.narrow(dim, start, x.shape[dim] - start)
    return wrap(table.index_select(dim, ragged.positions).unsqueeze(0), Layout(ragged, dim + 1))


def _own_rows(index: Argument, x: Tensor, has_others: bool) -> Tensor | None:
    """If `index` is `arange(B)` or `arange(B * T)`, what it is for each sequence alone."""
    axis, count = axis_of(x), count_among([x])
    is_arange = type(index) is BatchTotal and index.traits.is_arange
    if (
        not isinstance(index, Tensor)
        or is_mask(index)
        or not (index.ndim and (has_others or is_arange))
    ):
        return None
    if axis is None or not is_literally(axis.outer, 1) or differs(index):
        return None
    index, size = index.unwrap() if type(index) is BatchTotal else index, sizes_for_one(x)[axis.dim]
    if differs(index):  # expanded to a length
        if axis_of(index) != FIRST or not is_literally(size, 1):
            return None
        stack = stack_of(index)
    elif guard_or_false(index.shape[0] == (size.total if type(size) is Length else size * count)):
        stack = stack_of_rows(index, count, size, FIRST)
    else:
        return None
    if type(size) is Length:
        own, starts = counting(0, size, 1, index.device), size.structure(index.device).starts
    else:
        own = torch.arange(size, device=index.device).expand(count, size)
        starts = torch.arange(count, device=index.device) * size
    local = stack - starts.view(-1, *[1] * index.ndim)
    holds = (local == own[(..., *[None] * (index.ndim - 1))]).all()
    if is_traced(holds) or (is_arange and not holds.is_cpu):
        assert_on_device(holds, "njt: the index of the batch dim must be arange(B)")
    elif not holds:
        return None
    return from_stack(local, FIRST)


def _prepared(call: Call) -> tuple[Argument, list[Argument], bool]:
    """The tensor, the items of the key, and whether each sequence stays with its own rows."""
    x = call.args[0]
    items = items_of(call.args[1], x)
    stop: Number = _stop_of(items[0]) if items and not differs(x) else None
    if is_count(stop) and type(stop.value_for_one) is int:  # such as cache[:B]
        current().require_the_whole_batch("the function keeps a row for each sequence")
        x, items[0] = rows(x[: stop.batch_value], stop.value_for_one), ALL
    axis = axis_of(x)
    if axis is not None:
        at = _place_of_dim(items, axis.dim)
        stop, size = _stop_of(items[at]), sizes_for_one(x)[axis.dim]
        if stop is ALL or (is_count(stop) and stop == shape_of(x)[axis.dim]):
            items[at] = ALL
        has_others = not all(map(is_all, items[:at] + items[at + 1 :]))
        if (own := _own_rows(items[at], x, has_others)) is not None:
            items[at] = own
            return x, mapped(_as_plain, items), _have_one_axis(items)
    if any(map(is_a_total, leaves(items))) or BatchTotal in map(type, items):
        raise Declined
    items = mapped(batch_value, items)
    if axis is None:
        return x, items, _have_one_axis(items)
    item = items[at]
    if is_all(item):
        return x, items, not any(map(axis_of, items))
    # Alone, the first sequence and the last are each sequence itself.
    is_itself = type(item) is int and item in (0, -1) and is_literally(size, 1)
    is_itself = is_itself and (not is_regular(x) or is_literally(x.count, 1))
    current().reads_as_alone |= is_itself
    current().has_read_the_first |= is_itself
    return x, items, is_itself and not any(map(axis_of, items))


def _stop_of(item: Argument) -> Argument:
    """The end of a slice that starts at the beginning. ALL if it has no end."""
    if type(item) is not slice or not (item.start is None or is_literally(item.start, 0)):
        return None
    if item.step is not None and not is_literally(item.step, 1):
        return None
    return ALL if item.stop is None else item.stop


def _as_plain(item: Argument) -> Argument:
    if is_a_total(item) or type(item) is BatchTotal:
        raise Declined
    return batch_value(item)


def _have_one_axis(items: list[Argument]) -> bool:
    tensors = [item for item in items if isinstance(item, Tensor)]
    return not (any(map(differs, tensors)) and Operands(tensors, count_among(tensors)).would_mix)


def _is_own_mask(x: Tensor, items: list[Argument]) -> bool:
    """Whether the key is one mask, which picks elements of each sequence."""
    mask: Argument = items[0] if items else None
    is_one = is_mask(mask) and all(type(item) is slice and is_all(item) for item in items[1:])
    if not is_one or axis_of(mask) != FIRST or (differs(x) and axis_of(x) != FIRST):
        return False
    return not differs(x) or mask.ndim > 1 or is_tokens(mask) or is_regular(x)


def _selected(mask: Tensor, total: Size) -> Length:
    counts = stack_of(mask).flatten(1).sum(1)
    return length_of(Ragged.from_lengths(counts, total if is_traced(counts) else None))


@rule("__getitem__")
@rule("__getitem__", with_totals=True)
def _get(call: Call) -> Argument:
    if type(call.args[0]) is BatchTotal:
        raise Declined
    x, items, stays_apart = _prepared(call)
    if not (differs(x) or any(map(differs, leaves(items)))):
        return x[tuple(items)]
    if _is_own_mask(x, items):
        picked = as_dense_code_has_it(x)[as_dense_code_has_it(items[0])]
        return rows(picked, _selected(items[0], picked.shape[0]))
    if not stays_apart:
        return _across_the_batch(call, x, items)
    if any(is_mask(item) or type(item) is bool for item in items):
        raise Declined
    if axis_of(x) is None and items and not is_all(items[0]) and items[0] is not None:
        require_no_unnamed_rows(x, [0])
    count, is_basic = count_among([x, items]), not any(isinstance(i, Tensor) for i in items)
    if type(x) is JaggedTensor and is_all(items[0]) and is_basic and not has_length(items):
        stack = x[tuple(items)]
        if isinstance(stack, JaggedTensor):
            return stack
        stack, axis = stack.unsqueeze(1), FIRST
    elif not differs(x) and (table := _rows_of_a_table(x, items)) is not None:
        stack, axis = table, None
    elif not differs(x) and type(items[0]) is JaggedTensor and all(map(is_all, items[1:])):
        return x[items[0]]
    else:
        target = _Target(x, items, count)
        stack, axis = target.read(), target.axis
        is_basic &= not target.is_view
    if is_basic:
        write = (lambda copy: _Target(x, items, count).write(copy)) if differs(x) else None
        note_copy(stack, x, lambda: _Target(x, items, count).read(), write)
    is_whole = all(item is None or is_all(item) for item in items)
    return as_arange(from_stack(stack, axis), first_of_arange(x) if is_whole else None)


def _picks_sequences(x: Tensor, items: list[Argument]) -> bool:
    first, rest = items[0], leaves(items[1:])
    if (
        axis_of(x) != FIRST
        or is_tokens(x)
        or any(isinstance(i, Tensor) or differs(i) for i in rest)
    ):
        return False
    return not is_all(first) and (type(first) is slice or getattr(first, "ndim", 0) == 1)


def _across_the_batch(call: Call, x: Tensor, items: list[Argument]) -> Argument:
    first, rest = items[0], items[1:]
    if type(x) is JaggedTensor and type(first) is int:
        raise RuntimeError(ONE_AT_A_TIME)
    if is_tokens(x) and any(map(differs, leaves([first]))):
        raise RuntimeError(
            "flattened tokens have no common length, so a flat index such as `b * T + t` would "
            "reach other sequences. Index the batch before it is flattened"
        )
    if _picks_sequences(x, items):
        batch = rearranged(Call(call.op, (x, first), {}))
        return batch if all(map(is_all, rest)) else run(call.op, batch, (ALL, *rest))
    return on_the_whole_batch(call)


@rule("__getitem__ __setitem__ index_select", with_totals=True)
def _by_positions_in_the_batch(call: Call) -> Argument:
    """Indexes across the batch, as in `x[torch.where(mask)]` or `x[lengths.argsort()]`."""
    x = call.args[0]
    is_dense = all(
        has_a_dense_form(t) and not differs(t.held if type(t) is BatchTotal else None)
        for t in call.found
    )
    if not is_dense or axis_of(x) != FIRST or is_tokens(x):
        raise Declined
    if call.name == "__getitem__":
        return _across_the_batch(call, x, items_of(call.args[1], x))
    if call.name == "index_select" and call.argument(1, "dim") % x.ndim == 0:
        return rearranged(call)
    if call.name == "__setitem__" and isinstance((items := items_of(call.args[1], x))[0], Tensor):
        is_a_batch = _picks_sequences(x, items) and axis_of(call.args[2]) == FIRST
        return rearranged(call) if is_a_batch else on_the_whole_batch(call)
    raise Declined


@rule("__setitem__")
@rule("__setitem__", with_totals=True)
def _set(call: Call) -> None:
    value = call.args[2]
    if BatchTotal in (type(call.args[0]), type(value)) or is_a_total(value):
        raise Declined
    (x, items, stays_apart), value = _prepared(call), batch_value(value)
    if not any(map(differs, leaves([x, items, value]))):
        x[tuple(items)] = value
        return
    if not differs(x):
        return _set_in_a_shared_tensor(call, items)
    if items and is_mask(items[0]) and all(map(is_all, items[1:])):
        if getattr(value, "ndim", 0) < len(items) and axis_of(value) is None:
            mask = run(Tensor.__getitem__, items[0], (..., *[None] * (len(items) - 1)))
            run(Tensor.copy_, x, run(torch.where, mask, value, x))
            return
        if _is_own_mask(x, items) and _fills(value, items[0]):
            dense = as_dense_code_has_it(x).clone()
            dense[as_dense_code_has_it(items[0])] = as_dense_code_has_it(value)
            run(Tensor.copy_, x, rows(dense, sizes_for_one(x)[0]))
            return
    if not stays_apart and _picks_sequences(x, items) and axis_of(value) == FIRST:
        return rearranged(call)
    if not stays_apart or any(is_mask(item) or type(item) is bool for item in items):
        if stays_apart and type(x) is JaggedTensor and not any(map(differs, (*items, value))):
            x[tuple(items)] = value
            return
        return on_the_whole_batch(call)
    count = count_among([x, items, value])
    target = _Target(x, items, count)
    if type(value) is Length:
        value = value.on(x.device).view(-1, *[1] * target.ndim)
    elif isinstance(value, Tensor):
        while value.ndim > target.ndim:
            if not is_literally(sizes_for_one(value)[0], 1):
                raise RuntimeError("the value has more dims than its place")
            value = run(Tensor.squeeze, value, 0)
        operands = Operands([value], count, target.ndim)
        if operands.axis is not None and operands.axis != target.axis:
            if target.axis is not None or axis_of(x) is not None:
                return on_the_whole_batch(call)
            raise RuntimeError("this tensor has no batch dim, so it cannot hold a batch's values")
        if operands.axis is None and target.axis is not None:
            operands.place(target.axis, sizes_of(target.read())[target.axis.dim + 1])
        stack = operands.stack(value)
        value = stack if value.ndim and not target.is_view else beside(stack, x.device)
    target.write(value)


def _fills(value: Argument, mask: Tensor) -> bool:
    """Whether each sequence has as many rows in `value` as `mask` picks of it."""
    if not differs(value):
        return True  # it means what it means on the dense batch
    if axis_of(value) != FIRST:
        return False
    size = sizes_for_one(value)[0]
    return is_traced(data_of(mask)) or are_surely_equal(_selected(mask, 0), size)


def _set_in_a_shared_tensor(call: Call, items: list[Argument]) -> None:
    x, count = call.args[0], count_among(call.found)
    has_axis = any(map(axis_of, call.found))
    has_rows = has_axis and x.ndim > 0 and guard_or_false(x.shape[0] == count) and is_all(items[0])
    if has_rows and (has_one_row_each(call.args[2]) or has_length(items)):
        if not make_writable(x, x.detach().clone().unsqueeze(1), FIRST):
            current().require_the_whole_batch("the function keeps a row for each sequence")
            x = rows(x)
    elif has_axis:
        return on_the_whole_batch(call)
    elif not make_writable(x, for_each(x.detach().clone().unsqueeze(0), count), None):
        raise RuntimeError("a tensor that all sequences share cannot hold a value for each")
    run(call.op, x, *call.args[1:])


@rule("masked_scatter masked_scatter_")
def _masked_scatter(call: Call) -> Argument:
    """Serves models that put the features of images among their tokens."""
    x, mask, source = call.tensors
    if not all(has_one_row_each(t) and t.ndim == x.ndim for t in (x, mask)):
        raise Declined
    if differs(source):
        picked = run(Tensor.expand, mask, shape_of(x))
        if not _fills(run(Tensor.flatten, source), picked):
            return on_the_whole_batch(call)
        source = as_dense_code_has_it(run(Tensor.flatten, source))
    return on_rows(Call(call.op, (x, mask, source), {}))
