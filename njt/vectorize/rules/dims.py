"""Ops along some dims, which are the same ops one dim further on, and ops that move dims."""

from typing import Any

from torch import Tensor

from njt.core.scope import thread
from njt.core.structure.sizes import as_sizes, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.vectorize import notes
from njt.vectorize.calls import (
    DECLINED,
    DIM_ARGUMENTS,
    REDUCTIONS,
    Call,
    dims_argument,
    intercept,
    leaves,
    mapped,
    rule,
    works_along,
)
from njt.vectorize.numbers import Length, whole
from njt.vectorize.per_sequence import (
    axis_of,
    common_axis,
    count_among,
    differs,
    finished,
    for_each,
    has_length,
    shape_of,
    sizes_of,
    stacked,
)
from njt.vectorize.rules.pointwise import as_ramp, is_ramp, make_writable

_EXTREMES = ("max", "min", "amax", "amin")
_JOINS = ("cat", "concat", "concatenate")


@rule(*DIM_ARGUMENTS)
def _along_dims(call: Call) -> Any:
    (place, dims), name = dims_argument(call), call.name
    if has_length(call.found):
        return DECLINED
    first = next(x for x in call.tensors if not _is_blank(x, name))
    ndim, count = first.ndim, count_among(call.found)
    if name == "squeeze" and dims is None:
        dims = [dim for dim, size in enumerate(sizes_of(stacked(first, count))[1:]) if size == 1]
        dims = [dim for dim in dims if dim != axis_of(first)]
        if not dims:
            return first
    if dims is None or not leaves([dims]):
        return _over_all_dims(call) if name in REDUCTIONS else DECLINED
    if ndim == 0 and name not in ("unsqueeze", "stack"):
        return DECLINED
    is_added = name in ("unsqueeze", "stack")
    wrapped = mapped(lambda dim: wrap_dim(dim, ndim + is_added), dims)
    is_index = name.startswith("index_")  # its one dim stands for a dim of the input
    operands = [x for x in call.tensors if x.ndim == ndim and not _is_blank(x, name)]
    if is_index:
        index = call.argument(2, "index")
        operands = [x for x in operands if x is not index]
    if any(differs(x) and not any(x is y for y in operands) for x in call.tensors):
        return DECLINED
    axis = common_axis(operands, ndim)
    if name in _JOINS and axis is not None and wrapped == axis:
        thread.scope.has_batch_inside_a_dim = True
    if call.is_in_place and axis is None:
        make_writable(first, count)
    stacks = {id(x): for_each(stacked(x, count, axis), count) for x in operands}
    args, kwargs = (
        mapped(lambda x: stacks.get(id(x), whole(x)), each)
        for each in (list(call.args), call.kwargs)
    )
    shifted = mapped(lambda dim: dim + 1, wrapped)
    if isinstance(place, str):
        kwargs[place] = shifted
    else:
        args[place : None if name == "flip" else place + 1] = [shifted]
    if name == "squeeze":
        return _squeezed(args[0], leaves([shifted]), axis)
    result = call.op(*args, **kwargs)
    if call.is_in_place:
        return first

    def axis_in(stack: Tensor) -> int | None:
        if axis is None or stack.ndim - 1 == ndim or name == "unfold":
            return axis
        if is_added:
            return axis + (wrapped <= axis)
        removed = leaves([wrapped])
        return None if axis in removed else axis - sum(dim < axis for dim in removed)

    result = finished(result, axis_in)
    return as_ramp(result, first.ramp[0]) if name == "unsqueeze" and is_ramp(first) else result


def _is_blank(x: Tensor, name: str) -> bool:
    """`cat` skips a part of shape (0,), as caches start with."""
    return name in _JOINS and not differs(x) and x.shape == (0,)


def _squeezed(stack: Tensor, dims: list[int], axis: int | None) -> Any:
    for dim in sorted(dims, reverse=True):
        size = sizes_of(stack)[dim]
        if size == 1:  # for a length, all sequences must agree on that
            stack = stack.select(dim, 0) if type(size) is Length else stack.squeeze(dim)
            axis = None if axis is None or axis == dim - 1 else axis - (dim - 1 < axis)
    return finished(stack, axis)


def _over_all_dims(call: Call) -> Any:
    x = call.args[0]
    if call.kwargs.get("keepdim") or call.name in ("median", "nanmedian"):
        return DECLINED
    stack = stacked(x, count_among([x]))
    if axis_of(x) is not None and not call.name.startswith("arg") and call.name not in _EXTREMES:
        # As for any batch: this may be a loss.
        over_all = Call(call.op, (stack, *call.args[1:]), call.kwargs)
        result = over_all.run_on(whole)
        notes.follow(over_all, leaves([result]))
        return result
    if len(call.args) > DIM_ARGUMENTS[call.name][0]:
        return DECLINED
    flat = stack.flatten(1) if x.ndim else stack.unsqueeze(1)
    result = call.op(flat, *call.args[1:], **call.kwargs | {"dim": 1})
    return finished(result[0] if call.name in ("max", "min") else result, None)


@intercept(*_EXTREMES)
def _extreme_of_a_batch(call: Call) -> Any:
    """Such as the longest length, or the largest position. Each sequence has its own."""
    is_over_all = len(call.found) == 1 and notes.is_surely_a_batch(call.found[0])
    return _over_all_dims(call) if is_over_all else DECLINED


@intercept("repeat_interleave squeeze unbind")
def _along_the_batch(call: Call) -> Any:
    x = call.args[0] if call.args else None
    if type(x) is not JaggedTensor:
        return DECLINED
    if call.name == "squeeze":  # a ragged dim goes if all lengths are 1, and stays if none is
        result = _along_dims(call)
        if notes.is_plain(result):  # a view for one sequence
            notes.noted(result).copy = notes.Copy(result, x, None)
        return result
    if dims_argument(call)[1] is None or not works_along(call, 0, x.ndim):
        return DECLINED
    if call.name == "unbind":
        raise RuntimeError(ONE_AT_A_TIME)
    return _along_dims(call)


ONE_AT_A_TIME = (
    "under njt.vectorize a batch cannot be taken apart, or one sequence's length would pass for "
    "all. Use njt.map(fn, x)"
)


@intercept("__iter__")
def _iterate_over_the_batch(call: Call) -> Any:
    if type(call.args[0]) is JaggedTensor:
        raise RuntimeError(ONE_AT_A_TIME)
    return DECLINED


@rule("__iter__")
def _iterate(call: Call) -> Any:
    x = call.args[0]
    if axis_of(x) == 0:
        raise RuntimeError(ONE_AT_A_TIME)
    stack, axis = x.stack(), axis_of(x)
    return iter([finished(stack.select(1, at), axis and axis - 1) for at in range(shape_of(x)[0])])


def order_of(call: Call) -> list[int]:
    """The dims of the input, in the order in which the result has them."""
    (x, *rest), name = (*call.args, *call.kwargs.values()), call.name
    ndim = x.ndim
    order = list(range(ndim))
    if name == "permute":
        return [wrap_dim(dim, ndim) for dim in as_sizes(rest)]
    if name in ("t", "T"):
        return order[::-1]
    if name in ("movedim", "moveaxis"):
        rest = [call.argument(1, "source"), call.argument(2, "destination")]
        sources, places = ([wrap_dim(dim, ndim) for dim in leaves([each])] for each in rest)
        order = [dim for dim in order if dim not in sources]
        for place, dim in sorted(zip(places, sources)):
            order.insert(place, dim)
        return order
    a, b = (wrap_dim(dim, max(ndim, 1)) for dim in rest or (-2, -1))
    if ndim:
        order[a], order[b] = b, a
    return order


@rule("permute transpose swapdims swapaxes movedim moveaxis t T mT")
def _permuted(call: Call) -> Any:
    x, order = call.args[0], order_of(call)
    axis = axis_of(x)
    stack = stacked(x, count_among([x])).permute(0, *(dim + 1 for dim in order))
    result = finished(stack, None if axis is None else order.index(axis))
    return as_ramp(result, x.ramp[0]) if is_ramp(x) else result


@intercept("transpose swapdims swapaxes permute")
def _moving_the_batch(call: Call) -> Any:
    is_moved = call.args and type(call.args[0]) is JaggedTensor and order_of(call)[0] != 0
    return _permuted(call) if is_moved else DECLINED
