"""A Python loop over the batch, as in `torch.stack([f(row) for row in x])`.

A *piece* is a batch total with an `Owner`: a dense tensor that depends on one sequence only. Calls
on the pieces of one sequence run as they are, and give pieces. Pieces that are stacked, or written
back to their own sequence, become a batch again. Anywhere else they are totals like any other.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from njt._torch.bytecode import caller_is_in_a_loop, index_is_computed
from njt._torch.symbolic import is_traced
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.ops.common.fallback import batch_results
from njt.ops.common.indexing import keys
from njt.vectorize.call import ALL, Argument, Call, Declined, is_all, run
from njt.vectorize.containers import mapped
from njt.vectorize.rules import whole_batch
from njt.vectorize.rules.pointwise import give_an_axis, make_writable, replace_if_new
from njt.vectorize.rules.tables import dims_argument
from njt.vectorize.state import current
from njt.vectorize.values.base import data_of, memory_of
from njt.vectorize.values.batch_total import MIXED, BatchTotal, Owner, Traits, batch_total
from njt.vectorize.values.count import batch_value, is_a_total
from njt.vectorize.values.length import Length, is_literally
from njt.vectorize.values.per_sequence import (
    FIRST,
    Axis,
    Operands,
    PerSequence,
    axis_of,
    count_among,
    differs,
    from_stack,
    is_regular,
    sizes_for_one,
    stack_of,
)

TAKE_APART = frozenset("__getitem__ __setitem__ unbind select".split())
_CONCATENATE = frozenset("cat concat concatenate".split())
_JOIN = _CONCATENATE | {"stack", "pad_sequence", "tensor", "as_tensor"}
_ACROSS = "was stacked from a loop over the batch in which one sequence reached another's part"


def in_a_loop(call: Call) -> Argument:
    """The first rule that any call tries."""
    scope = current()
    if call.name in TAKE_APART and axis_of(call.args[0]) is not None:
        return _take_apart(call)
    if not scope.taken_apart:
        raise Declined
    with contextlib.suppress(Declined):
        return join(call)
    owners = [owner for x in call.found if (owner := owner_of(x)) is not None]
    if not owners:
        scope.note_a_call(None)
        raise Declined
    if _are_all_of_a_batch_of_one(owners, call):
        return call.run_again(lambda x: x.unwrap() if owner_of(x) else x)
    if _joins_across(call, owners):
        result = whole_batch.with_totals(call)
        result.traits = dataclasses.replace(result.traits, mixed=_ACROSS)
        return result
    owner = _one_of(owners, call)
    if call.name == "__setitem__" and _gains_rows(call, owner):
        return _take_apart(call)
    if call.is_in_place:
        _claim(call.args[0], owner)
        target = owner_of(call.args[0])
        if target is None or target.view_of == "shared":
            raise Declined
        if target.view_of == "batch":
            scope.note_a_batch(owner.count)
    return _run_for(owner, call)


def owner_of(x: Argument) -> Owner | None:
    return x.owner if type(x) is BatchTotal else None


def require_no_foreign_write(call: Call) -> None:
    """For a call that `in_a_loop` has declined. A piece that it changes loses its owner."""
    target: Argument = call.args[0] if call.args and call.is_in_place else None
    if (owner := owner_of(target)) is not None:
        if owner.view_of == "batch" and owner.batches:
            raise RuntimeError(f"this would write into sequence {owner.index} what {MIXED}")
        current().totals_in[memory_of(target)] = target, Traits(is_pooled=True)


# Calls on the pieces of one sequence


def _are_all_of_a_batch_of_one(owners: list[Owner], call: Call) -> bool:
    """Then there is no other sequence that a piece could reach through the batch."""
    batches = [x for x in call.found if axis_of(x) is not None]
    counts = {*(owner.count for owner in owners), *(count_among([x]) for x in batches)}
    return bool(batches) and counts == {1} and not (call.is_in_place and owner_of(call.args[0]))


def _batches_of(owners: list[Owner]) -> tuple[Tensor, ...]:
    return tuple({id(x): x for owner in owners for x in owner.batches}.values())


def _one_of(owners: list[Owner], call: Call) -> Owner:
    """The one sequence that all operands are about."""
    first = owners[0]
    if not all(_has_a_value_for(first, x) for x in call.found):
        raise Declined
    return Owner(first.index, first.count, _batches_of(owners))


def _has_a_value_for(owner: Owner, x: Argument) -> bool:
    """A length, or a tensor such as `arange(T)`, has the value that it has for the owner alone."""
    if type(x) is BatchTotal:
        return x.owner is not None and x.owner[:2] == owner[:2]
    if not differs(x):
        return not is_a_total(x)
    scope = current()
    if axis_of(x) is not None or x.count != owner.count or scope.is_reordered:
        return False
    # What came from `x[0]` is another thing for the dense code than for the owner alone.
    return type(x) is Length or owner.index == 0 or not scope.has_read_the_first


def _value_for(index: int, x: Argument) -> Argument:
    if type(x) is BatchTotal:
        return x.unwrap()
    if type(x) is Length:
        return x.values[index].item()
    return stack_of(x)[index] if differs(x) else batch_value(x)


def _run_for(owner: Owner, call: Call) -> Argument:
    dense = call.with_leaves(lambda x: _value_for(owner.index, x))
    results = dense.op(*dense.args, **dense.kwargs)
    sources = [pair for pair in zip(call.found, dense.found) if isinstance(pair[0], Tensor)]

    def piece(result: Argument) -> Argument:
        if not isinstance(result, Tensor):
            return result
        base, held = next(
            (pair for pair in sources if memory_of(pair[1]) == memory_of(result)), (None, None)
        )
        if (own := owner_of(base)) is not None:
            return base if result is held else _piece(result, owner._replace(view_of=own.view_of))
        return _piece(result, owner if base is None else owner._replace(view_of="shared"))

    if call.name == "__iter__":
        results = list(results)
    is_a_record = hasattr(results, "n_fields")  # such as the values and indices of `max`
    if not (isinstance(results, Tensor) or is_a_record or call.is_in_place):  # it may tell a size
        _note_a_result(owner, results)
    else:
        current().note_a_call(owner)
    return iter(mapped(piece, results)) if call.name == "__iter__" else mapped(piece, results)


def _note_a_result(owner: Owner, result: Argument) -> None:
    if type(result) is bool:  # as of `torch.equal`
        current().note_a_read(owner, [result], is_a_branch=True)
    elif type(result) in (tuple, list):
        current().note_a_call(owner)
        current().note_sizes_read(owner, [len(result)])
    else:
        current().note_sizes_read(owner, [result] if type(result) is int else [])


def _piece(held: Tensor, owner: Owner) -> Tensor:
    return batch_total(held, Traits(is_pooled=True, owner=owner))


# Taking a sequence out, and writing to one


def _take_apart(call: Call) -> Argument:
    x, scope = call.args[0], current()
    dim, outer = axis_of(x)  # type: ignore[misc]
    if call.name in ("unbind", "select"):
        if wrap_dim(call.argument(1, "dim", 0), x.ndim) != dim:
            raise Declined
    else:
        items = keys.without_ellipsis(keys.items_of(call.args[1]), x.ndim, complete=True)
        taken = 0
        at = next(
            at for at, item in enumerate(items) if (taken := taken + keys.dims_taken(item)) > dim
        )
        if is_all(items[at]):
            raise Declined
    has_one_each = is_literally(outer, 1) and is_literally(sizes_for_one(x)[dim], 1)
    if not has_one_each or scope.is_group or is_traced(data_of(x)):
        raise Declined
    count = int(count_among([x]))
    if call.name == "unbind":
        stack = _without_the_batch_dim(x)
        return tuple(_piece_of(x, row, at, count) for at, row in enumerate(stack.unbind()))
    if call.name == "select":
        index = _as_an_int(call.argument(2, "index"))
        if index is None or (index in (0, -1) and not caller_is_in_a_loop()):
            raise Declined
        return _piece_of(x, _without_the_batch_dim(x)[index], index % count, count)
    index, kept = _sequence_in(call, items, at, count)
    rest = (*items[:at], *kept, *items[at + 1 :])
    others = Call(call.op, (None, rest, *call.args[2:]), {})
    owners = [owner for each in others.found if (owner := owner_of(each)) is not None]
    if call.name == "__getitem__":
        row = _piece_of(x, _without_the_batch_dim(x)[index], index, count)
        return row if all(map(is_all, rest)) else run(call.op, row, rest)
    _one_of([Owner(index, count), *owners], others)
    _note_taken_apart(count)
    scope.note_a_batch(count)
    _write(
        _without_the_batch_dim(x), index, *mapped(lambda x: _value_for(index, x), others.args[1:])
    )
    return None


def _write(stack: Tensor, index: int, key: tuple, value: Argument) -> None:
    if not all(map(is_all, key)):
        row = stack[index].clone()
        row[key], value = value, row
    stack[index] = value


def _without_the_batch_dim(x: Tensor) -> Tensor:
    """The stack, in which each sequence is what `x[i]` gives."""
    return x if type(x) is JaggedTensor else stack_of(x).squeeze(axis_of(x).dim + 1)  # type: ignore[union-attr]


def _note_taken_apart(count: int) -> None:
    current().taken_apart.add(count)
    current().knows_the_count = True


def _piece_of(x: Tensor, row: Tensor, index: int, count: int) -> Tensor:
    _note_taken_apart(count)
    current().seen_across.add(memory_of(row))
    batches = () if is_regular(x) else (_without_the_batch_dim(x),)
    return _piece(row, Owner(index, count, batches, "batch"))


def _as_an_int(item: Argument) -> int | None:
    if type(item) is BatchTotal and item.traits.is_positions and not differs(item.held):
        item = item.held
    if type(item) is Tensor:
        is_an_index = item.ndim == 0 and item.dtype in (torch.int64, torch.int32)
        return int(item) if is_an_index else None
    is_numpy_s = type(item).__module__ == "numpy" and type(item).__name__.startswith("int")
    return int(item) if type(item) is int or is_numpy_s else None


def _sequence_in(call: Call, items: list[Argument], at: int, count: int) -> tuple[int, list[None]]:
    """The sequence that `items[at]` picks, and what takes that item's place in a key for it."""
    item, has_a_piece = items[at], any(map(owner_of, call.found))
    if type(item) is slice:
        start, stop = _as_an_int(item.start), _as_an_int(item.stop)
        if not has_a_piece or start is None or stop != start + 1 or not 0 <= start < count:
            raise Declined
        return start, [None]
    index = _as_an_int(item)
    if index is None:
        raise Declined
    if not -count <= index < count:
        raise IndexError(f"index {index} is out of bounds for a batch of {count} sequences")
    if type(item) is int and index in (0, -1) and not has_a_piece:
        # As a constant it stands for any sequence, since alone each is the first and the last.
        given = keys.items_of(call.args[1])
        is_after_dots = any(each is ... for each in given[: at + 1])
        place = at - (len(items) - len(given)) if is_after_dots else at
        if not (index_is_computed(place) and caller_is_in_a_loop()):
            raise Declined
    return index % count, []


def _gains_rows(call: Call, owner: Owner) -> bool:
    """Makes a batch of a new tensor such as `zeros(len(x), D)`, when `out[i]` gets a piece."""
    out, (first, *_) = call.args[0], keys.items_of(call.args[1]) or [ALL]
    if type(out) not in (Tensor, PerSequence) or not out.ndim or _as_an_int(first) != owner.index:
        return False
    if not is_literally(sizes_for_one(out)[0], owner.count):
        return False
    if type(out) is Tensor:
        return make_writable(out, out.detach().clone().unsqueeze(1), FIRST)
    operands = Operands([out], owner.count)
    operands.place(FIRST, 1)
    give_an_axis(out, operands)
    return True


def _claim(target: Argument, owner: Owner) -> None:
    """A new shared tensor, such as a buffer within the loop, goes to its first writer."""
    if type(target) is Tensor:
        traits = Traits(is_pooled=True, owner=owner)
        replace_if_new(target, lambda: BatchTotal(target.detach().clone(), traits))


# Joining


def join(call: Call) -> Argument:
    """The batch that has, for each sequence, what its own parts give when they are joined."""
    parts: Argument = call.args[0] if call.args else None
    name = call.name
    if name in ("tensor", "as_tensor", "new_tensor") and current().read:
        with contextlib.suppress(Declined):
            return _numbers_as_rows(call)
    if (
        name not in _JOIN
        or type(parts) not in (list, tuple)
        or not all(map(torch.is_tensor, parts))
    ):
        raise Declined
    indices, count = _sequences_of(parts, call)
    own: list[list[Tensor]] = [[] for _ in range(count)]
    for index, part in zip(indices, parts):
        own[index].append(_value_for(index, part))
    batches = _batches_of([owner for part in parts if (owner := owner_of(part)) is not None])
    if count > 1 or name not in _CONCATENATE:
        current().note_a_batch(count)
    if name in ("tensor", "as_tensor"):
        stack = torch.stack([part.detach().reshape(()) for (part,) in own])
        return from_stack(
            stack.to(call.kwargs.get("device"), call.kwargs.get("dtype"))[:, None], FIRST
        )
    if name == "pad_sequence":  # alone, nothing is padded
        dim = 0 if call.argument(1, "batch_first", False) else 1
    else:
        dim = wrap_dim(dims_argument(call)[1], parts[0].ndim + (name == "stack"))
    if name in _CONCATENATE:
        alone = [torch.cat(each, dim) for each in own]
        if any(x.shape[dim] != 1 for x in alone):
            if count == 1:  # it may as well be a step within the loop
                raise Declined
            return from_stack(_batch_of(alone, batches), Axis(dim))
        own = [[x.squeeze(dim)] for x in alone]
    return from_stack(_batch_of([x for (x,) in own], batches).unsqueeze(dim + 1), Axis(dim))


def _numbers_as_rows(call: Call) -> Tensor:
    """Such as `torch.tensor([len(row) for row in x])`."""
    numbers: Argument = call.argument(int(call.name == "new_tensor"), "data")
    is_a_list = type(numbers) in (list, tuple) and set(map(type, numbers)) <= {bool, int, float}
    if not is_a_list or any(map(differs, call.found)) or not _were_read_from_each(numbers):
        raise Declined
    current().note_a_batch(len(numbers))
    return from_stack(call.op(*call.args, **call.kwargs)[:, None], FIRST)


def _were_read_from_each(numbers: Sequence[object]) -> bool:
    readings = current().read.get(len(numbers))
    return readings is not None and readings.are_their_own(numbers)


def _joins_across(call: Call, owners: list[Owner]) -> bool:
    """Whether a join that is no batch looks like one, with a part for each sequence."""
    parts, first = call.argument(0, "tensors", ()), owners[0]
    if call.name not in _JOIN or type(parts) not in (list, tuple) or len(parts) != first.count:
        return False
    is_from_a_loop = first.count > 1 and all(type(x) is BatchTotal for x in parts)
    return is_from_a_loop and not all(_has_a_value_for(first, x) for x in parts)


def _sequences_of(parts: Sequence[Tensor], call: Call) -> tuple[Sequence[int], int]:
    """For each part the sequence that it is for, and their number. Each must have one, in order."""
    owners, count = [owner for x in parts if (owner := owner_of(x)) is not None], len(parts)
    name = call.name
    if name in _CONCATENATE and len(owners) == count and count > 1:  # several may be one's own
        indices, count = [owner.index for owner in owners], owners[0].count
        is_in_order = indices == sorted(indices) and set(indices) == set(range(count))
        if count > 1 and is_in_order and all(owner.count == count for owner in owners):
            return indices, count
        raise Declined
    if not all(_has_a_value_for(Owner(at, count), x) for at, x in enumerate(parts)):
        raise Declined
    # Shared parts may be those of a step within the loop, as in `cat([start, row])`.
    is_across = sum(differs(x) or type(x) is BatchTotal for x in parts) >= min(count, 2)
    is_ragged = name == "stack" and len({_value_for(*pair).shape for pair in enumerate(parts)}) > 1
    if name in (*_CONCATENATE, "pad_sequence") and all(type(x) is Tensor and x.ndim for x in parts):
        dim = dims_argument(call)[1] if name in _CONCATENATE else 0  # of `table[: len(row)]`
        is_ragged = _were_read_from_each([x.size(dim if x.numel() else 0) for x in parts])
    if not ((owners and is_across) or (is_ragged and count in current().taken_apart)):
        if name == "stack" and not owners:  # a dense batch, which needs no rule
            current().note_a_batch(count)
        raise Declined
    return range(count), count


def _batch_of(alone: list[Tensor], batches: tuple[Tensor, ...]) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in alone))
    return batch_results([x.to(dtype) for x in alone], batches)
