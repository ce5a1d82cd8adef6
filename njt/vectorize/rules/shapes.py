"""`view` and `expand`, and their kin, with sizes that may be lengths and counts."""

import math
from typing import Any

from torch import Tensor

from njt.core.autograd.link import as_view, to_packed, wrap
from njt.core.scope import thread
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, as_sizes, guard_or_false, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_view
from njt.vectorize.calls import DECLINED, Call, intercept, rule
from njt.vectorize.notes import Kind, is_batch, is_plain, kind_of, mark, note_of
from njt.vectorize.numbers import Length, alone, is_count, is_literally, whole
from njt.vectorize.per_sequence import (
    axis_of,
    broadcastable,
    count_among,
    finished,
    for_each,
    for_njt,
    has_length,
    len_of,
    shape_of,
    sizes_of,
    stacked,
)
from njt.vectorize.rules.pointwise import as_ramp, is_ramp

_RESHAPES = "view reshape view_as reshape_as flatten ravel unflatten"


def new_shape(call: Call) -> list[Any]:
    """The sizes that a call of `_RESHAPES`, `expand` or `repeat` asks for."""
    x, *rest = *call.args, *call.kwargs.values()
    if call.name.endswith("_as"):
        return shape_of(rest[0])
    if call.name not in ("flatten", "ravel", "unflatten"):
        return [size.item() if isinstance(size, Tensor) else size for size in as_sizes(rest)]
    sizes = shape_of(x) or [1]
    if call.name == "unflatten":
        dim = wrap_dim(call.argument(1, "dim"), len(sizes))
        return [*sizes[:dim], *call.argument(2, "sizes"), *sizes[dim + 1 :]]
    ends = call.argument(1, "start_dim", 0), call.argument(2, "end_dim", -1)
    start, end = (wrap_dim(dim, len(sizes)) for dim in ends)
    return [*sizes[:start], math.prod(sizes[start : end + 1]), *sizes[end + 1 :]]


def _for_one_sequence(
    sizes: list[Any], axis: int | None, count: Size
) -> tuple[list[Any], int | None]:
    """The shape that a sequence alone is given, and where the batch goes from `axis`."""
    counts = [dim for dim, size in enumerate(sizes) if is_count(size)]
    if counts or axis is None:
        return [alone(size) for size in sizes], counts[0] if counts else None
    # No size came from `shape`. Elements keep their order, so a batch that was first stays there.
    sizes = [whole(size) for size in sizes]
    dims = [dim for dim, size in enumerate(sizes) if not is_literally(size, 1)]
    if axis == 0:
        dims = [0] if guard_or_false(count == 1) else dims[:1]
    elif any(is_literally(size, -1) for size in sizes):
        dims = []  # a size that only equals the batch's counts for less than a free one
    for dim in dims:
        size = sizes[dim]
        if type(size) is Length or is_literally(size, -1):
            continue
        if guard_or_false(size % count == 0 if axis == 0 else size == count):
            return [*sizes[:dim], size // count, *sizes[dim + 1 :]], dim
    return sizes, next((dim for dim, size in enumerate(sizes) if is_literally(size, -1)), None)


@intercept(_RESHAPES)
def _reshape_an_ordinary_tensor(call: Call) -> Any:
    x = call.args[0] if call.args else None
    if type(x) is JaggedTensor:
        if (
            call.name in ("flatten", "unflatten")
            and call.argument(1, "dim", call.kwargs.get("start_dim", 0)) % x.ndim
        ):
            return DECLINED
        return _reshape(call)
    is_from_tokens = getattr(note_of(x), "tokens", None) is not None
    return _reshape(call) if is_from_tokens or call.name.endswith("_as") else DECLINED


@rule(_RESHAPES)
def _reshape(call: Call) -> Any:
    x = call.args[0]
    if (
        call.name == "view"
        and not isinstance(call.found[-1], (int, Tensor))
        and not hasattr(call.found[-1], "node")
    ):
        return (
            DECLINED
            if is_plain(x) or is_batch(x)
            else finished(x.stack().view(call.found[-1]), x.axis)
        )
    sizes, count = new_shape(call), count_among(call.found)
    keeps_the_batch = sizes and is_count(sizes[0]) and is_literally(sizes[0].alone, 1)
    if type(x) is JaggedTensor and keeps_the_batch and not any(map(is_count, sizes[1:])):
        return reshaped(x, [whole(size) for size in sizes[1:]])  # the usual case
    if is_plain(x) and kind_of(x) is not Kind.ROWS:
        return _reshape_plain(x, sizes, count)
    sizes, axis = _for_one_sequence(sizes, axis_of(x), count)
    stack = stacked(x, count)
    result = reshaped(stack, sizes)
    if axis is not None and _copies_before(result, axis) < _copies_before(stack, axis_of(x) or 0):
        thread.scope.has_batch_inside_a_dim = True
    result = finished(result, axis)
    return as_ramp(result, x.ramp[0]) if is_ramp(x) else result


def _copies_before(stack: Tensor, axis: int) -> int:
    return math.prod(size for size in sizes_of(stack)[1 : axis + 1] if type(size) is int)


def _reshape_plain(x: Tensor, sizes: list[Any], count: Size) -> Any:
    """Tokens that were flattened become a batch again, where the shape has a batch dim."""
    lengths = [size for size in sizes if type(size) is Length]
    tokens, is_in_order = getattr(note_of(x), "tokens", None), kind_of(x) is Kind.TOKENS
    starts_with_batch = len(sizes) > 1 and (
        type(sizes[0].alone) is int
        if is_count(sizes[0])
        else type(sizes[0]) is not Length
        and is_in_order
        and guard_or_false(sizes[0] == count)
        and count != 1
    )
    at = next((d for d, n in enumerate(sizes) if type(n) is Length or is_count(n)), 0)
    has_batch = starts_with_batch or any(is_count(n) and type(n.alone) is int for n in sizes[1:])
    if not lengths and not (tokens is not None and has_batch):
        result = x.reshape(for_njt(sizes))
        if tokens is not None:
            _mark_regrouped(x, result, sizes, tokens, is_in_order)
        return result
    if kind_of(x) is None and not any(is_count(size) or is_literally(size, -1) for size in sizes):
        return x.reshape([int(size) for size in sizes])  # it fits only lengths that are equal
    rows: Any = tokens if is_in_order or not lengths else math.prod(lengths)
    ragged = rows.structure(x.device)
    if (
        not is_in_order
        and guard_or_false(ragged.total > 0)
        and guard_or_false(x.numel() % ragged.total != 0)
    ):
        raise RuntimeError(
            f"{x.numel()} elements do not divide among the batch's {ragged.total} tokens"
        )
    if is_in_order:
        flat = wrap(x.unsqueeze(0), Layout(ragged, 1))
    elif any(is_literally(size, -1) for size in sizes[:at]):
        raise RuntimeError("njt cannot tell which of these dims held the tokens: give each size")
    else:  # the sizes before the batch's, such as the experts', come before the tokens too
        flat = wrap(x.reshape(1, math.prod(sizes[:at]), ragged.total, -1), Layout(ragged, 2))
    sizes, axis = _for_one_sequence(sizes, 0, count)
    return finished(reshaped(as_view(flat), sizes), axis)


def _mark_regrouped(
    x: Tensor, result: Tensor, sizes: list[Any], tokens: Length, is_in_order: bool
) -> None:
    if result is x:
        return
    mark(result, Kind.DERIVED, tokens)
    if sizes and is_count(sizes[0]) and type(sizes[0].alone) is Length:
        mark(result, Kind.TOKENS, sizes[0].alone)
    elif is_in_order and result.ndim:
        width, new_width = math.prod(x.shape[1:]), math.prod(result.shape[1:])
        if type(width) is type(new_width) is int and new_width and width:
            left_over = tokens * width % new_width
            if left_over.is_surely(0) if type(left_over) is Length else left_over == 0:
                mark(result, Kind.TOKENS, tokens * width // new_width)


def reshaped(stack: Tensor, sizes: list[Any]) -> Tensor:
    """Each sequence in the shape `sizes`. Where that needs a copy, njt keeps it in step."""
    count, device = len_of(stack), stack.device
    dims = [dim for dim, size in enumerate(sizes) if type(size) is Length]
    free = [dim for dim, size in enumerate(sizes) if is_literally(size, -1)]
    if not isinstance(stack, JaggedTensor) or not (dims or free):
        return _reshaped_at_one_length(stack, sizes)
    layout = stack._layout
    if layout.grid is None and len(dims) == 1 and sizes[dims[0]].structure() is layout.ragged:
        return stack.reshape(
            count, *(layout.ragged.size if type(n) is Length else n for n in sizes)
        )
    if free and dims:
        missing = _missing_size(sizes_of(stack)[1:], [n for n in sizes if not is_literally(n, -1)])
        return reshaped(stack, [missing if dim in free else size for dim, size in enumerate(sizes)])
    if len(dims) < 2:
        result: Any = stack.reshape(
            count, *(-1 if dim in dims else size for dim, size in enumerate(sizes))
        )
        for dim in dims:
            result._layout.ragged.require_same(sizes[dim].structure(device))
        return result
    own = [size for size in sizes_of(stack) if type(size) is Length]
    if len(dims) == len(own) == 2 and all(a.is_surely(sizes[dim]) for a, dim in zip(own, dims)):
        return stack.reshape(count, *for_njt(sizes, device))
    if len(dims) > 2 or dims[1] != dims[0] + 1:
        raise NotImplementedError("a shape may have two lengths, next to each other")
    return _with_a_grid(stack, sizes, dims[0])


def _reshaped_at_one_length(stack: Tensor, sizes: list[Any]) -> Tensor:
    """A length meets a plain size, so the sequences must agree on it."""
    count = len_of(stack)
    if isinstance(stack, JaggedTensor):
        sizes_alone = [int(size) for size in sizes_of(stack)[1:]]
        flat: Any = stack.flatten(1)
        stack = flat.packed()[0].view(count, *sizes_alone)
    return stack.reshape(count, *(int(n) if type(n) is Length else n for n in sizes))


def _missing_size(own: list[Any], given: list[Any]) -> Any:
    """What -1 stands for. Equal lengths cancel first, so that a graph knows it too."""
    own, divisors = list(own), []
    for size in given:
        same = [
            at for at, n in enumerate(own) if type(n) is type(size) is Length and n.is_surely(size)
        ]
        if same:
            del own[same[0]]
        else:
            divisors.append(size)
    missing = math.prod(own) // math.prod(divisors)
    if type(missing) is Length and has_length(divisors) and missing.is_surely(missing.values[:1]):
        return int(missing)  # a ratio of two lengths is a plain number if all agree
    return missing


def _with_a_grid(stack: JaggedTensor, sizes: list[Any], dim: int) -> Tensor:
    """Such as `view(H, T + 1, T)`, by which relative positions are shifted."""
    grid = Grid(*(size.structure(stack.device) for size in sizes[dim : dim + 2]))

    def take(base: JaggedTensor) -> JaggedTensor:
        cells: Any = base.reshape(grid.major.count, *sizes[:dim], -1, *sizes[dim + 2 :])
        data, layout = to_packed(cells)
        layout.ragged.require_same(grid.cells)
        return wrap(data.unsqueeze(dim + 2).clone(), Layout.of_grid(grid, dim + 1, dim + 2))

    return copied_view(stack, take)


@intercept("as_strided")
@rule("as_strided")
def _as_strided(call: Call) -> Any:
    if is_plain(call.args[0]):
        return DECLINED
    raise RuntimeError("the strides of a batch are not those of a sequence alone")


@intercept("repeat expand_as")
def _repeat_the_batch(call: Call) -> Any:
    x = call.args[0]
    if call.name == "expand_as":
        return _expand(call) if any(type(x) is JaggedTensor for x in call.args) else DECLINED
    if type(x) is not JaggedTensor:
        return DECLINED
    times = new_shape(call)
    return DECLINED if len(times) == x.ndim and is_literally(times[0], 1) else _expand(call)


@rule("expand expand_as broadcast_to repeat tile")
def _expand(call: Call) -> Any:
    x, sizes = call.args[0], new_shape(call)
    is_repeat = call.name in ("repeat", "tile")
    if call.name == "tile":
        sizes = [1] * (x.ndim - len(sizes)) + sizes
    if len(sizes) < x.ndim:
        raise RuntimeError(f"expected at least {x.ndim} sizes")
    count, ndim = count_among([x, sizes]), len(sizes)
    axis = None if axis_of(x) is None else axis_of(x) + ndim - x.ndim  # type: ignore[operator]
    if axis is not None and is_repeat and not is_literally(sizes[axis], 1):
        thread.scope.has_batch_inside_a_dim = True
    if axis is not None and not is_repeat:
        sizes[axis] = -1 if not is_count(sizes[axis]) or is_batch(x) else sizes[axis]
    counts = [dim for dim, size in enumerate(sizes) if is_count(size) and size.alone is not None]
    axis = counts[0] if axis is None and counts else axis
    sizes = [alone(size) if dim == axis else whole(size) for dim, size in enumerate(sizes)]
    stack = broadcastable(x, count, ndim, None if is_repeat else axis)
    own, times = sizes_of(stack)[1:], [1] * ndim
    if is_repeat:  # a dim of size 1 expands, and the others repeat
        times = [1 if is_literally(size, 1) else n for size, n in zip(own, sizes)]
        sizes = [n if is_literally(size, 1) else -1 for size, n in zip(own, sizes)]
        if has_length(times):
            return DECLINED
    for dim, (size, wanted) in enumerate(zip(own, sizes)):
        if (
            (type(size) is Length) != (type(wanted) is Length)
            and not is_literally(size, 1)
            and not is_literally(wanted, -1)
        ):
            return DECLINED
        if type(size) is Length and size.is_surely(wanted):
            sizes[dim] = -1
    stack = for_each(stack, count).expand(count, *for_njt(sizes, x.device))
    result = finished(stack.repeat(1, *times) if is_repeat else stack, axis)
    return as_ramp(result, x.ramp[0]) if is_ramp(x) and not is_repeat else result
