"""Calls that make a `LazyMask`, or keep one lazy. Where they decline, it is filled in."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from njt._torch.functorch import functorch_is_active
from njt._torch.symbolic import is_traced
from njt.core.structure.sizes import guard_or_false
from njt.kernels.common.streams import is_capturing, upload
from njt.vectorize.call import CONVERSIONS, Argument, Call, Declined, is_all
from njt.vectorize.containers import mapped
from njt.vectorize.copies import before_a_change
from njt.vectorize.rules.factories import axis_among, factory_arguments
from njt.vectorize.rules.indexing import items_of
from njt.vectorize.rules.pointwise import first_of_arange
from njt.vectorize.rules.shapes import PERMUTATIONS, new_shape, order_of
from njt.vectorize.values.base import changes_to, constant_in, data_of, memory_of
from njt.vectorize.values.count import batch_value, count_in, is_a_total, is_count, value_for_one
from njt.vectorize.values.lazy_mask import (
    LazyMask,
    distances,
    is_in_a_graph,
    on_the_host,
    reach_for,
)
from njt.vectorize.values.length import Length, are_surely_equal, is_literally
from njt.vectorize.values.per_sequence import (
    FIRST,
    Axis,
    PerSequence,
    axis_of,
    count_among,
    differs,
    has_length,
    per_sequence,
    sizes_for_one,
)

_LazyRule = Callable[[Call, LazyMask], Argument]
_KEEP_LAZY: dict[str, _LazyRule] = {}


def keeps_lazy(*names: str) -> Callable[[_LazyRule], _LazyRule]:
    return lambda rule: _KEEP_LAZY.update(dict.fromkeys(" ".join(names).split(), rule)) or rule


def lazily(call: Call) -> Argument:
    lazy = [x for x in call.found if type(x) is LazyMask]
    if not lazy:
        if call.name in _CONSTANTS:
            return _constant(call)
        if call.name == "expand":
            return _expanded_constant(call)
        if call.name == "__getitem__":
            return _slice_of_a_table(call)
        if call.name.strip("_") in _BY_DISTANCE and not call.is_in_place:
            return _of_two_aranges(call)
        raise Declined
    for x in lazy:
        x.require_fresh()
    keep = _pointwise if call.is_pointwise else _KEEP_LAZY.get(call.name)
    if keep is not None and not any(x.is_written for x in lazy) and _may_keep(call):
        with contextlib.suppress(Declined):
            return keep(call, lazy[0])
    if call.is_in_place and type(call.args[0]) is LazyMask:
        before_a_change(memory_of(call.args[0]))  # now that it has memory
    raise Declined


def is_random(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    return op is not None and any(
        torch.Tag.nondeterministic_seeded in getattr(op, each).tags for each in op.overloads()
    )


def _may_keep(call: Call) -> bool:
    if call.is_pointwise and is_random(call.name):
        return False
    shared = [x for x in call.tensors if not differs(x)] if call.is_pointwise else []
    if torch.is_grad_enabled() and any(x.requires_grad for x in shared):
        return False
    if not call.is_in_place:
        return True
    x = call.args[0]
    return type(x) is LazyMask and x.table is None and not x.family


def _like(x: LazyMask, line: Tensor, **changes: Argument) -> LazyMask:
    same: dict[str, Argument] = {
        "dims": x.dims,
        "lengths": x.lengths,
        "device": x.home,
        "axis": x.axis,
    }
    return LazyMask(line, **same | changes)


# Sources

_CONSTANTS = frozenset("zeros ones full new_zeros new_ones new_full".split())
_BY_DISTANCE = frozenset("sub subtract lt le gt ge eq ne".split())


def _constant(call: Call) -> Argument:
    like, sizes, fill, options = factory_arguments(call)
    dims: Argument = tuple(dim for dim, size in enumerate(sizes) if type(size) is Length)
    lengths: Argument = tuple(sizes[dim] for dim in dims)
    if (
        len(dims) != 2
        or options.get("requires_grad")
        or has_length(fill)
        or any(map(is_a_total, fill))
    ):
        raise Declined
    shape = [1 if type(size) is Length else value_for_one(size) for size in sizes]
    reach = reach_for(lengths)
    if reach is None or any(type(x) is not int for x in shape) or any(map(torch.is_tensor, fill)):
        raise Declined
    shape[dims[1]] = 2 * reach + 1
    result = call.op(*like, [0], *map(batch_value, fill), **options)
    with on_the_host(lengths):
        value = batch_value(fill[0]) if fill else int("ones" in call.name)
        line = torch.full(shape, value, dtype=result.dtype, device="cpu")
    return LazyMask(line, dims, lengths, result.device, axis_among(sizes))


def found_constant(mask: Tensor) -> float | None:
    """As `constant_in`, but it reads a mask of keys, which is cheaper than filling in all pairs."""
    if (number := constant_in(mask)) is not None or mask.dtype is not torch.bool:
        return number
    if type(mask) is LazyMask or sum(type(n) is Length for n in sizes_for_one(mask)) != 1:
        return None
    data = data_of(mask)
    if data.is_meta or functorch_is_active() or is_capturing(data.device):
        return None
    count = int(data.count_nonzero())
    return False if count == 0 else True if count == data.numel() else None


def _expanded_constant(call: Call) -> Argument:
    """Recognises an expanded constant, such as `padding[:, None, None].expand_as(scores)`."""
    x = call.args[0]
    if axis_of(x) != FIRST or is_traced(data_of(x)):
        raise Declined
    sizes, own = new_shape(call), sizes_for_one(x)
    if len(sizes) != x.ndim or not is_count(sizes[0]) or any(map(is_count, sizes[1:])):
        raise Declined
    if not are_surely_equal(sizes[0].value_for_one, own[0]) or count_in(sizes[0]) != count_among(
        [x]
    ):
        raise Declined
    if not all(is_literally(a, 1) or are_surely_equal(a, b) for a, b in zip(own[1:], sizes[1:])):
        raise Declined
    if not all(type(n) is Length or (type(n) is int and n >= 0) for n in sizes[1:]):
        raise Declined
    if sum(type(n) is Length for n in sizes) != 2 or (number := found_constant(x)) is None:
        raise Declined
    result = _constant(Call(torch.full, (sizes, number), {"dtype": x.dtype, "device": x.device}))
    result.table = x, changes_to(x)
    return result


def _of_two_aranges(call: Call) -> Argument:
    """Recognises a mask made of two aranges, such as `i[:, None] - j` or `j <= i`."""
    firsts = [first for x in call.found if (first := first_of_arange(x)) is not None]
    if len(call.found) != 2 or len(firsts) != 2:
        raise Declined
    (a, b), ndim = call.found, max(x.ndim for x in call.found)
    places = [
        (dim + ndim - x.ndim, size)
        for x in (a, b)
        for dim, size in enumerate(x.sizes_for_one())
        if type(size) is Length
    ]
    axes = {x.axis.dim + ndim - x.ndim for x in (a, b) if x.axis is not None}
    lengths, dims = (places[1][1], places[0][1]), (places[1][0], places[0][0])
    reach = reach_for(lengths)
    if dims[0] == dims[1] or len(axes) > 1 or axes & set(dims) or reach is None:
        raise Declined
    with on_the_host(lengths):
        left = (distances(reach, dims, ndim) + firsts[0]).to(a.dtype)
        line = call.op(left, torch.full((1,), firsts[1], dtype=b.dtype, device="cpu"))
    return LazyMask(line, dims, lengths, a.device, Axis(axes.pop()) if axes else None)


def _slice_of_a_table(call: Call) -> Argument:
    """Recognises a mask that is sliced from a table, such as `self.bias[:, :, :T, :T]`."""
    table = call.args[0]
    if type(table) is not Tensor or table.ndim < 2 or table.requires_grad:
        raise Declined
    if sum(type(x) is Length for x in call.found) != 2:
        raise Declined
    items = items_of(call.args[1], table)
    if any(type(item) is not slice or item.step is not None for item in items[-2:]):
        raise Declined
    if not all(item is None or is_all(item) for item in items[:-2]):
        raise Declined
    lengths: Argument = tuple(item.stop for item in items[-2:])
    from_zero = all(item.start is None or is_literally(item.start, 0) for item in items[-2:])
    if any(type(n) is not Length for n in lengths) or not from_zero:
        raise Declined
    reach = reach_for(lengths)
    if reach is None or reach >= min(table.shape[-2:]) or is_traced(table):
        raise Declined
    if any(length.base.min_length * length.scale + length.shift < 0 for length in lengths):
        raise Declined
    corner = table[..., : reach + 1, : reach + 1]
    if not torch.equal(corner[..., 1:, 1:], corner[..., :-1, :-1]):
        raise Declined
    line = torch.cat([corner[..., 1:, :1].mT.flip(-1), corner[..., :1, :]], -1)
    line = line.cpu()[(*items[:-2], ...)]
    result = LazyMask(line, (line.ndim - 2, line.ndim - 1), lengths, table.device)
    result.table = table, changes_to(table)
    return result


# Each element alone


def _fits(constant: Tensor, x: LazyMask) -> bool:
    """Whether it adds at most dims of size 1 to `x`, and so may stand as one element."""
    if not differs(constant):
        return constant.ndim == 0
    sizes, axis = sizes_for_one(constant)[::-1], axis_of(constant)
    own = [*x.sizes_for_one()[::-1], *[1] * constant.ndim]
    if axis is not None and not is_literally(own[constant.ndim - 1 - axis.dim], 1):
        return False
    fit = (is_literally(a, 1) or (type(a) is Length and a.is_surely(b)) for a, b in zip(sizes, own))
    return all(fit) and not guard_or_false(count_among([constant]) != x.count)


def _pointwise(call: Call, x: LazyMask) -> Argument:
    ndim = max(each.ndim for each in call.tensors)
    dims = x.dims[0] + ndim - x.ndim, x.dims[1] + ndim - x.ndim
    lines, axes = {}, set()
    for each in call.tensors:
        if type(each) is LazyMask:
            own = tuple(dim + ndim - each.ndim for dim in each.dims)
            turn = 1 if own == dims else -1
            if own[::turn] != dims or each.reach != x.reach:
                raise Declined
            if not all(a.is_surely(b) for a, b in zip(each.lengths[::turn], x.lengths)):
                raise Declined
            axes |= set() if each.axis is None else {each.axis.dim + ndim - each.ndim}
            with on_the_host(x.lengths):
                turned = each.line if turn == 1 else each.line.flip(each.dims[1])
                lines[id(each)] = turned if turn == 1 else turned.transpose(*each.dims)
        elif (number := constant_in(each)) is not None and _fits(each, x):
            with on_the_host(x.lengths):
                one = torch.tensor(number, dtype=each.dtype, device="cpu")
                lines[id(each)] = one.view([1] * each.ndim)
            axes |= {theirs.dim + ndim - each.ndim} if (theirs := axis_of(each)) else set()
        elif (
            differs(each)
            or is_traced(each)
            or any(dim >= ndim - each.ndim and each.shape[dim - ndim] != 1 for dim in dims)
        ):
            raise Declined
        else:
            lines[id(each)] = each.cpu()
    axis = min(axes, default=None)
    if len(axes) > 1 or has_length(call.found) or any(map(is_count, call.found)):
        raise Declined
    if axis is not None:
        rows = {line.shape[axis - ndim] for line in lines.values() if line.ndim >= ndim - axis}
        if len(rows) > 1:
            raise Declined  # such rows may be the sequences'
        if call.is_in_place and axis_of(call.args[0]) is None:
            raise Declined
    with on_the_host(x.lengths):
        line = call.run_on(lambda each: lines.get(id(each), each))
    if call.is_in_place:
        return call.args[0]
    if not isinstance(line, Tensor):
        raise Declined
    return _like(x, line, dims=dims, axis=None if axis is None else Axis(axis))


@keeps_lazy(*CONVERSIONS, "zeros_like ones_like full_like")
def _converted(call: Call, x: LazyMask) -> Argument:
    def stand_in(each: Argument) -> Argument:
        is_own = isinstance(each, PerSequence)
        return torch.empty(0, dtype=each.dtype, device=each.device) if is_own else each

    if has_length(call.found) or call.kwargs.get("requires_grad") or call.args[0] is not x:
        raise Declined
    args = mapped(stand_in, call.args)
    target = call.op(*args, **call.kwargs)
    if not isinstance(target, Tensor):
        return target
    is_strided = x.dims[0] > x.dims[1] or x.table is not None or not x.line.is_contiguous()
    if target is args[0] and not (call.name == "contiguous" and is_strided):
        return x
    if any(map(torch.is_tensor, call.found[1:])) and call.name == "full_like":
        raise Declined
    with on_the_host(x.lengths):
        if call.name in ("detach", "data"):
            return _like(x, x.line, base=x)
        line = x.line.to(target.dtype, copy=True)
        if call.name.endswith("_like"):
            line.fill_(call.argument(1, "fill_value", int(call.name == "ones_like")))
    return _like(x, line, device=target.device)


@keeps_lazy("triu tril triu_ tril_")
def _triangle(call: Call, x: LazyMask) -> Argument:
    diagonal = call.argument(1, "diagonal", 0)
    if type(diagonal) is not int or sorted(x.dims) != [x.ndim - 2, x.ndim - 1]:
        raise Declined
    with on_the_host(x.lengths):
        above = distances(x.reach, x.dims, x.ndim) * (x.dims[1] - x.dims[0]) - diagonal
        dropped = above < 0 if call.name.startswith("triu") else above > 0
        line = (x.line.masked_fill_ if call.is_in_place else x.line.masked_fill)(dropped, 0)
    return x if call.is_in_place else _like(x, line)


@keeps_lazy("all any")
def _all_or_any(call: Call, x: LazyMask) -> Argument:
    """`nn.TransformerEncoder` compares two masks in this way, to detect a causal one."""
    if len(call.found) > 1 or x.axis is not None or x.dtype is not torch.bool:
        raise Declined
    is_all_of = call.name == "all"
    with on_the_host(x.lengths):
        decides = (x.line != is_all_of).movedim(x.dims[1], 0).flatten(1).any(1)
        is_decided, before = bool(decides.any()), torch.nn.functional.pad(decides.cumsum(0), (1, 0))
    if not is_decided:
        result = per_sequence(torch.full((x.count,), is_all_of, device=x.home))
        result.truth = is_all_of
        return result
    if is_in_a_graph(x.lengths):
        raise Declined
    rows, columns = (length.values for length in x.lengths)
    found = (before[x.reach + columns] > before[x.reach + 1 - rows]) & (rows * columns > 0)
    result = per_sequence(upload(found != is_all_of, x.home))
    result.truth = (not is_all_of) if found.all() else None
    return result


# Views


def _with_dims(x: LazyMask, sources: list[int | None]) -> LazyMask:
    """A view whose dims are those of `x` that `sources` names, or new ones of size 1."""
    with on_the_host(x.lengths):
        kept = [dim for dim in sources if dim is not None]
        dropped = [dim for dim in range(x.ndim) if dim not in kept]
        line = x.line.permute(*dropped, *kept)[(0,) * len(dropped)]
        line = line[tuple(None if dim is None else slice(None) for dim in sources)]
    dims = sources.index(x.dims[0]), sources.index(x.dims[1])
    axis = x.axis and x.axis.at(sources.index(x.axis.dim))
    return _like(x, line, dims=dims, axis=axis, base=x)


@keeps_lazy(PERMUTATIONS)
def _permuted(call: Call, x: LazyMask) -> Argument:
    return _with_dims(x, [*order_of(call)])


@keeps_lazy("unsqueeze")
def _unsqueezed(call: Call, x: LazyMask) -> Argument:
    at = range(x.ndim + 1)[call.argument(1, "dim")]
    return _with_dims(x, [*range(at), None, *range(at, x.ndim)])


@keeps_lazy("__getitem__")
def _indexed(call: Call, x: LazyMask) -> Argument:
    if call.args[0] is not x:
        raise Declined
    sources: list[int | None] = []
    dims = iter(enumerate(x.sizes_for_one()))
    for item in items_of(call.args[1], x):
        dim, size = (None, None) if item is None else next(dims)
        if type(item) is slice and (item.start is None or is_literally(item.start, 0)):
            is_whole = item.stop is None or (type(size) is Length and size.is_surely(item.stop))
            if not is_whole or item.step is not None:
                raise Declined
        elif item is not None:
            raise Declined
        sources.append(dim)
    return _with_dims(x, sources)


@keeps_lazy("view reshape expand broadcast_to repeat")
def _resized(call: Call, x: LazyMask) -> Argument:
    if call.args[0] is not x or any(isinstance(each, torch.dtype) for each in call.found):
        raise Declined
    sizes, own = new_shape(call), x.sizes_for_one()
    axes = [dim for dim, size in enumerate(sizes) if is_count(size)]
    sizes, added = [value_for_one(size) for size in sizes], len(sizes) - x.ndim
    if added < 0 or len(axes) > 1 or (x.axis is not None and axes != [x.axis.dim + added]):
        raise Declined
    own = [1] * added + own
    if call.name == "repeat":
        if (
            x.axis is not None
            or has_length(sizes)
            or any(n != 1 and not is_literally(a, 1) for n, a in zip(sizes, own))
        ):
            raise Declined
        sizes = [-1 if n == 1 else n for n in sizes]
    for dim, (size, had) in enumerate(zip(sizes, own)):
        if is_literally(size, -1) or (type(had) is Length and had.is_surely(size)):
            sizes[dim] = -1
        elif (
            type(had) is Length
            or type(size) is not int
            or (size != had and call.name in ("view", "reshape"))
        ):
            raise Declined
    if call.name in ("view", "reshape") and axes and x.axis is None:
        raise Declined
    view = _with_dims(x, [*[None] * added, *range(x.ndim)])
    with on_the_host(x.lengths):
        line = view.line.expand(sizes)
        line, base = (line.clone(), None) if call.name == "repeat" else (line, x)
    return _like(view, line, axis=Axis(axes[0]) if axes else None, base=base)
