"""Calls that make a `Diagonals`, or keep one lazy. All may decline, and it is then filled in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from njt._torch.autograd import version_of
from njt._torch.symbolic import is_traced
from njt.core.scope import thread
from njt.vectorize.calls import DECLINED, Call, is_all, mapped
from njt.vectorize.diagonals import Diagonals, distances, is_in_a_graph, on_the_host, reach_for
from njt.vectorize.notes import CONVERSIONS, Copy, changes_to, note_of, noted
from njt.vectorize.numbers import Length, alone, is_count, is_literally, whole
from njt.vectorize.per_sequence import PerSequence, differs, has_length, hidden
from njt.vectorize.rules.dims import order_of
from njt.vectorize.rules.factories import factory_arguments
from njt.vectorize.rules.indexing import items_of
from njt.vectorize.rules.pointwise import is_ramp
from njt.vectorize.rules.shapes import new_shape
from njt.vectorize.scope import OWN_TYPES, SHORTCUTS

OWN_TYPES.add(Diagonals)
_KEEP_LAZY: dict[str, Callable[[Call, Diagonals], Any]] = {}


def keeps_lazy(names: str) -> Callable[[Any], Any]:
    return lambda function: _KEEP_LAZY.update(dict.fromkeys(names.split(), function)) or function


@SHORTCUTS.append
def _lazily(call: Call) -> Any:
    lazy = [x for x in call.found if type(x) is Diagonals]
    if not lazy:
        if call.name in _CONSTANTS:
            return _constant(call)
        if call.name == "__getitem__":
            return _slice_of_a_table(call)
        return _of_two_ramps(call) if call.name.strip("_") in _BY_DISTANCE else DECLINED
    for x in lazy:
        x.require_fresh()
    keep = _pointwise if call.is_pointwise else _KEEP_LAZY.get(call.name)
    may_keep = keep is not None and not any(x.is_written for x in lazy) and _may_keep(call)
    if may_keep and (result := keep(call, lazy[0])) is not DECLINED:  # type: ignore[misc]
        return result
    if call.name in ("shape", "size", "numel", "dim", "expand_as", "view_as"):
        return DECLINED
    unnoted: list[Any] = [x for x in lazy if x.table is not None and note_of(x) is None]
    for x in unnoted:  # what is filled in is no view of the table
        noted(x).copy = Copy(x, x.table[0], None)
    return thread.scope.run(call.op, call.args, call.kwargs) if unnoted else DECLINED


def _may_keep(call: Call) -> bool:
    shared = [x for x in call.tensors if not differs(x)] if call.is_pointwise else []
    if torch.is_grad_enabled() and any(x.requires_grad for x in shared):
        return False
    if not call.is_in_place:
        return True
    x = call.args[0]
    if type(x) is not Diagonals or x.table is not None:
        return False
    return all(view is None or view.filled is None for view in (ref() for ref in x.views))


def _like(x: Diagonals, line: Tensor, **changes: Any) -> Diagonals:
    same: dict[str, Any] = {"dims": x.dims, "lengths": x.lengths, "device": x.home, "axis": x.axis}
    return Diagonals(line, **same | changes)


# Sources

_CONSTANTS = frozenset("zeros ones full new_zeros new_ones new_full".split())
_BY_DISTANCE = frozenset("sub subtract lt le gt ge eq ne".split())


def _constant(call: Call) -> Any:
    like, sizes, fill, options = factory_arguments(call)
    dims: Any = tuple(dim for dim, size in enumerate(sizes) if type(size) is Length)
    axes = [dim for dim, size in enumerate(sizes) if is_count(size)]
    lengths: Any = tuple(sizes[dim] for dim in dims)
    if len(dims) != 2 or len(axes) > 1 or options.get("requires_grad") or has_length(fill):
        return DECLINED
    shape = [1 if type(size) is Length else alone(size) for size in sizes]
    reach = reach_for(lengths)
    if reach is None or any(type(x) is not int for x in shape) or any(map(torch.is_tensor, fill)):
        return DECLINED
    shape[dims[1]] = 2 * reach + 1
    result = call.op(*like, [0], *fill, **options)
    with on_the_host(lengths):
        value = whole(fill[0]) if fill else int("ones" in call.name)
        line = torch.full(shape, value, dtype=result.dtype, device="cpu")
    return Diagonals(line, dims, lengths, result.device, axes[0] if axes else None)


def _of_two_ramps(call: Call) -> Any:
    """Such as `i[:, None] - j`, or `j <= i`."""
    if len(call.found) != 2 or not all(map(is_ramp, call.found)):
        return DECLINED
    (a, b), ndim = call.found, max(x.ndim for x in call.found)
    places = [
        (dim + ndim - x.ndim, size)
        for x in (a, b)
        for dim, size in enumerate(x.alone_sizes())
        if type(size) is Length
    ]
    axes = {x.axis + ndim - x.ndim for x in (a, b) if x.axis is not None}
    lengths, dims = (places[1][1], places[0][1]), (places[1][0], places[0][0])
    reach = reach_for(lengths)
    if dims[0] == dims[1] or len(axes) > 1 or axes & set(dims) or reach is None:
        return DECLINED
    with on_the_host(lengths):
        first = (distances(reach, dims, ndim) + a.ramp[0]).to(a.dtype)
        line = call.op(first, torch.full((1,), b.ramp[0], dtype=b.dtype, device="cpu"))
    return Diagonals(line, dims, lengths, a.device, axes.pop() if axes else None)


_lines_of_tables = WeakIdKeyDictionary()


def _slice_of_a_table(call: Call) -> Any:
    """Such as `self.bias[:, :, :T, :T]`."""
    table = call.args[0]
    if type(table) is not Tensor or table.ndim < 2 or differs(table) or table.requires_grad:
        return DECLINED
    items = items_of(call.args[1], table.ndim)
    if any(type(item) is not slice or item.step is not None for item in items[-2:]):
        return DECLINED
    if not all(item is None or is_all(item) for item in items[:-2]):
        return DECLINED
    lengths: Any = tuple(item.stop for item in items[-2:])
    from_zero = all(item.start is None or is_literally(item.start, 0) for item in items[-2:])
    if any(type(n) is not Length for n in lengths) or not from_zero:
        return DECLINED
    reach = reach_for(lengths)
    if reach is None or reach >= min(table.shape[-2:]) or is_traced(table):
        return DECLINED
    if any(length.base.min_length * length.scale + length.shift < 0 for length in lengths):
        return DECLINED
    line = _line_of(table)
    if line is None:
        return DECLINED
    line = line.narrow(-1, table.shape[-2] - 1 - reach, 2 * reach + 1)[(*items[:-2], ...)]
    result = Diagonals(line, (line.ndim - 2, line.ndim - 1), lengths, table.device)
    result.table = table, changes_to(table)
    return result


def _line_of(table: Tensor) -> Tensor | None:
    """If `table` is constant along its diagonals. It is read once for each version."""
    state = version_of(table), table.data_ptr(), table.shape
    if _lines_of_tables.get(table, (None,))[0] != state or table.is_inference():
        line = None
        if table.shape[-1] == table.shape[-2] and torch.equal(
            table[..., 1:, 1:], table[..., :-1, :-1]
        ):
            line = torch.cat([table[..., 1:, :1].mT.flip(-1), table[..., :1, :]], -1).cpu()
        _lines_of_tables[table] = state, line
    return _lines_of_tables[table][1]


# Each element alone


def _fits(constant: Tensor, x: Diagonals) -> bool:
    """Whether it broadcasts to `x`, and so may stand as a number."""
    if type(constant) is not PerSequence or constant.dtype is not torch.bool:
        return constant.ndim == 0
    pairs = zip(constant.alone_sizes()[::-1], x.alone_sizes()[::-1])
    fit = (is_literally(a, 1) or (type(a) is Length and a.is_surely(b)) for a, b in pairs)
    return constant.ndim <= x.ndim and constant.axis is None and all(fit)


def _pointwise(call: Call, x: Diagonals) -> Any:
    ndim = max(each.ndim for each in call.tensors)
    dims = x.dims[0] + ndim - x.ndim, x.dims[1] + ndim - x.ndim
    lines, axes = {}, set()
    for each in call.tensors:
        if type(each) is Diagonals:
            own = tuple(dim + ndim - each.ndim for dim in each.dims)
            turn = 1 if own == dims else -1
            if own[::turn] != dims or each.reach != x.reach:
                return DECLINED
            if not all(a.is_surely(b) for a, b in zip(each.lengths[::turn], x.lengths)):
                return DECLINED
            axes |= set() if each.axis is None else {each.axis + ndim - each.ndim}
            with on_the_host(x.lengths):
                turned = each.line if turn == 1 else each.line.flip(each.dims[1])
                lines[id(each)] = turned if turn == 1 else turned.transpose(*each.dims)
        elif (number := thread.scope.constant_in(each)) is not None and _fits(each, x):
            with on_the_host(x.lengths):
                lines[id(each)] = torch.tensor(number, dtype=each.dtype, device="cpu")
        elif (
            differs(each)
            or is_traced(each)
            or any(dim >= ndim - each.ndim and each.shape[dim - ndim] != 1 for dim in dims)
        ):
            return DECLINED
        else:
            lines[id(each)] = each.cpu()
    axis = min(axes, default=None)
    if len(axes) > 1 or has_length(call.found) or any(map(is_count, call.found)):
        return DECLINED
    if axis is not None and any(
        line.ndim >= ndim - axis and line.shape[axis - ndim] != x.line.shape[axis - ndim]
        for line in lines.values()
    ):
        return DECLINED  # such rows may be the sequences'
    with on_the_host(x.lengths):
        line = call.run_on(lambda each: lines.get(id(each), each))
    if call.is_in_place:
        return call.args[0]
    return _like(x, line, dims=dims, axis=axis) if isinstance(line, Tensor) else DECLINED


@keeps_lazy(" ".join(CONVERSIONS) + " zeros_like ones_like full_like")
def _converted(call: Call, x: Diagonals) -> Any:
    def stand_in(each: Any) -> Any:
        is_own = isinstance(each, PerSequence)
        return torch.empty(0, dtype=each.dtype, device=each.device) if is_own else each

    if has_length(call.found) or call.kwargs.get("requires_grad"):
        return DECLINED
    args = mapped(stand_in, call.args)
    if call.args[0] is not x:
        return thread.scope.run(call.op, (call.args[0], *args[1:]), call.kwargs)
    target = call.op(*args, **call.kwargs)
    if not isinstance(target, Tensor):
        return target
    is_strided = x.dims[0] > x.dims[1] or x.table is not None or not x.line.is_contiguous()
    if target is args[0] and not (call.name == "contiguous" and is_strided):
        return x
    if any(map(torch.is_tensor, call.found[1:])) and call.name == "full_like":
        return DECLINED
    with on_the_host(x.lengths):
        if call.name in ("detach", "data"):
            return _like(x, x.line, base=x)
        line = x.line.to(target.dtype, copy=True)
        if call.name.endswith("_like"):
            line.fill_(call.argument(1, "fill_value", int(call.name == "ones_like")))
    return _like(x, line, device=target.device)


@keeps_lazy("is_cuda is_cpu is_meta is_floating_point is_complex requires_grad layout get_device")
def _question(call: Call, x: Diagonals) -> Any:
    if len(call.args) > 1:
        return DECLINED
    return call.op(torch.empty(0, dtype=x.dtype, device=x.home))


@keeps_lazy("is_nested")
def _is_nested(call: Call, x: Diagonals) -> bool:
    return False


@keeps_lazy("triu tril triu_ tril_")
def _triangle(call: Call, x: Diagonals) -> Any:
    diagonal = call.argument(1, "diagonal", 0)
    if type(diagonal) is not int or sorted(x.dims) != [x.ndim - 2, x.ndim - 1]:
        return DECLINED
    with on_the_host(x.lengths):
        above = distances(x.reach, x.dims, x.ndim) * (x.dims[1] - x.dims[0]) - diagonal
        dropped = above < 0 if call.name.startswith("triu") else above > 0
        line = (x.line.masked_fill_ if call.is_in_place else x.line.masked_fill)(dropped, 0)
    return x if call.is_in_place else _like(x, line)


@keeps_lazy("all any")
def _all_or_any(call: Call, x: Diagonals) -> Any:
    """As by which `nn.TransformerEncoder` tells whether its mask is causal."""
    if len(call.found) > 1 or x.axis is not None or x.dtype is not torch.bool:
        return DECLINED
    is_all_of = call.name == "all"
    with on_the_host(x.lengths):
        decides = (x.line != is_all_of).movedim(x.dims[1], 0).flatten(1).any(1)
        is_decided, before = bool(decides.any()), torch.nn.functional.pad(decides.cumsum(0), (1, 0))
    if not is_decided:
        result = hidden(torch.full((x.count,), is_all_of, device=x.home))
        result.truth = is_all_of
        return result
    if is_in_a_graph(x.lengths):
        return DECLINED
    rows, columns = (length.values for length in x.lengths)
    found = (before[x.reach + columns] > before[x.reach + 1 - rows]) & (rows * columns > 0)
    result = hidden((found != is_all_of).to(x.home))
    result.truth = (not is_all_of) if found.all() else None
    return result


# Views


def _with_dims(x: Diagonals, sources: list[int | None]) -> Diagonals:
    """A view whose dims are those of `x` that `sources` names, or new ones of size 1."""
    with on_the_host(x.lengths):
        kept = [dim for dim in sources if dim is not None]
        dropped = [dim for dim in range(x.ndim) if dim not in kept]
        line = x.line.permute(*dropped, *kept)[(0,) * len(dropped)]
        line = line[tuple(None if dim is None else slice(None) for dim in sources)]
    dims = sources.index(x.dims[0]), sources.index(x.dims[1])
    axis = sources.index(x.axis) if x.axis is not None and x.axis in sources else None
    return _like(x, line, dims=dims, axis=axis, base=x)


@keeps_lazy("permute transpose swapdims swapaxes movedim moveaxis t T mT")
def _permuted(call: Call, x: Diagonals) -> Any:
    return _with_dims(x, [*order_of(call)])


@keeps_lazy("unsqueeze")
def _unsqueezed(call: Call, x: Diagonals) -> Any:
    at = range(x.ndim + 1)[call.argument(1, "dim")]
    return _with_dims(x, [*range(at), None, *range(at, x.ndim)])


@keeps_lazy("__getitem__")
def _indexed(call: Call, x: Diagonals) -> Any:
    if call.args[0] is not x:
        return DECLINED
    sources: list[int | None] = []
    dims = iter(enumerate(x.alone_sizes()))
    for item in items_of(call.args[1], x.ndim):
        dim, size = (None, None) if item is None else next(dims)
        if type(item) is slice and (item.start is None or is_literally(item.start, 0)):
            is_whole = item.stop is None or (type(size) is Length and size.is_surely(item.stop))
            if not is_whole or item.step is not None:
                return DECLINED
        elif item is not None:
            return DECLINED
        sources.append(dim)
    return _with_dims(x, sources)


@keeps_lazy("view reshape expand broadcast_to repeat")
def _resized(call: Call, x: Diagonals) -> Any:
    if call.args[0] is not x or any(isinstance(each, torch.dtype) for each in call.found):
        return DECLINED
    sizes, own = new_shape(call), x.alone_sizes()
    axes = [dim for dim, size in enumerate(sizes) if is_count(size)]
    sizes, added = [alone(size) for size in sizes], len(sizes) - x.ndim
    if added < 0 or len(axes) > 1 or (x.axis is not None and axes != [x.axis + added]):
        return DECLINED
    own = [1] * added + own
    if call.name == "repeat":
        if has_length(sizes) or any(n != 1 and not is_literally(a, 1) for n, a in zip(sizes, own)):
            return DECLINED
        sizes = [-1 if n == 1 else n for n in sizes]
    for dim, (size, had) in enumerate(zip(sizes, own)):
        if is_literally(size, -1) or (type(had) is Length and had.is_surely(size)):
            sizes[dim] = -1
        elif (
            type(had) is Length
            or type(size) is not int
            or (size != had and call.name in ("view", "reshape"))
        ):
            return DECLINED
    if call.name in ("view", "reshape") and axes and x.axis is None:
        return DECLINED
    view = _with_dims(x, [*[None] * added, *range(x.ndim)])
    with on_the_host(x.lengths):
        line = view.line.expand(sizes)
        line, base = (line.clone(), None) if call.name == "repeat" else (line, x)
    return _like(view, line, axis=axes[0] if axes else None, base=base)
