"""`view`, `permute` and `expand`, and their kin, with sizes that may be lengths and counts."""

import math

import torch
from torch import Tensor

from njt.core.structure.sizes import Size, as_sizes, guard_or_false, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_view
from njt.ops.common.regrouping import is_channels_last, reshaped_copy
from njt.vectorize.call import RESHAPES, Argument, Call, Declined, rule, run
from njt.vectorize.containers import leaves
from njt.vectorize.copies import note_copy
from njt.vectorize.rules import routing
from njt.vectorize.rules.factories import as_number, axis_among
from njt.vectorize.rules.pointwise import as_arange, at_one_length, first_of_arange
from njt.vectorize.rules.reductions import require_no_unnamed_rows
from njt.vectorize.rules.whole_batch import on_the_whole_batch
from njt.vectorize.state import current
from njt.vectorize.values.batch_total import BatchTotal
from njt.vectorize.values.count import batch_value, is_a_total, is_count, value_for_one
from njt.vectorize.values.length import Length, Number, are_surely_equal, is_literally
from njt.vectorize.values.per_sequence import (
    Axis,
    Operands,
    PerSequence,
    axis_of,
    count_among,
    differs,
    for_each,
    for_njt,
    from_stack,
    has_length,
    is_regular,
    len_of,
    require_count,
    rows,
    shape_of,
    sizes_for_one,
    sizes_of,
    stack_of,
)

PERMUTATIONS = "permute transpose swapdims swapaxes movedim moveaxis t T mT"
_VIEWS = ("view", "unflatten")
_NO_EQUAL_ROWS = (
    "these elements are not known to lie sequence by sequence, so they cannot take a shape with "
    "the batch size or a length in it"
)


def new_shape(call: Call) -> list[Number]:
    """The sizes that a call of `RESHAPES`, `expand` or `repeat` asks for."""
    x, rest = call.args[0], [*call.args[1:], *call.kwargs.values()]
    if call.name not in ("flatten", "ravel", "unflatten"):
        return [n.item() if type(n) is Tensor else as_number(n) for n in as_sizes(rest)]
    sizes = shape_of(x) or [1]
    if call.name == "unflatten":
        dim = wrap_dim(call.argument(1, "dim"), len(sizes))
        return [*sizes[:dim], *call.argument(2, "sizes"), *sizes[dim + 1 :]]
    ends = call.argument(1, "start_dim", 0), call.argument(2, "end_dim", -1)
    start, end = (wrap_dim(dim, len(sizes)) for dim in ends)
    return [*sizes[:start], math.prod(sizes[start : end + 1]), *sizes[end + 1 :]]


def _quotient(factors: list[Number], divisors: list[Number]) -> Number:
    """The quotient, or None if it is not whole. Equal lengths cancel first, for a graph's sake."""
    factors, rest = list(factors), []
    for size in divisors:
        same = [
            at
            for at, n in enumerate(factors)
            if type(n) is type(size) and are_surely_equal(n, size)
        ]
        if same:
            del factors[same[0]]
        else:
            rest.append(size)
    product, divisor = math.prod(factors), math.prod(rest)
    if is_literally(divisor, 1):
        return product
    if (type(divisor) is Length and not divisor.values.all()) or is_literally(divisor, 0):
        return None
    if not are_surely_equal(product % divisor, 0):
        return None
    whole = product // divisor
    is_one_number = type(whole) is type(divisor) is Length and whole.is_surely(whole.values[:1])
    return int(whole) if is_one_number else whole


def _placed(x: Tensor, sizes: list[Number], count: Size) -> tuple[list[Number], Axis] | None:
    """The shape that one sequence gets, and where the batch goes. None if sequences would mix.

    Elements keep their order, so as many of them come before the batch's index as did before.
    """
    own, (at, outer) = sizes_for_one(x), axis_of(x)  # type: ignore[misc]
    counts = [dim for dim, size in enumerate(sizes) if is_count(size)]
    for dim in counts[:1] or range(len(sizes)):
        size, before, after = sizes[dim], sizes[:dim], sizes[dim + 1 :]
        if counts:
            require_count(size, count)
            size = size.value_for_one
        elif type(size) is Length:
            continue
        elif not is_literally(size, -1):  # such as `len(x)`. It means what it does on a dense batch
            if not guard_or_false(size % count == 0) or (current().is_group and count != 1):
                continue
            size = size // count
        if len(counts) > 1:
            return None
        if any(is_literally(n, -1) for n in before):
            inner = _quotient(own[at:], [outer, *after])
            new_outer = None if inner is None else _quotient([size], [inner])
        else:
            new_outer = _quotient([*own[:at], outer], before)
            if is_literally(size, -1):
                is_open = is_literally(new_outer, 1) and has_length(own)  # the reshape will tell
                fits = is_open or _quotient(own[at:], [outer, *after]) is not None
            else:
                fits = new_outer is not None and _quotient([size], [new_outer]) is not None
            new_outer = new_outer if fits else None
        if new_outer is not None:
            return [*before, size, *after], Axis(dim, new_outer)
    return None


@rule(*RESHAPES)
def _reshape(call: Call) -> Argument:
    x = call.args[0]
    if isinstance(call.found[-1], torch.dtype):
        return from_stack(stack_of(x).view(call.found[-1]), axis_of(x))
    if (
        type(x) is JaggedTensor
        and call.name in ("flatten", "unflatten")
        and not has_length(call.found)
    ):
        first = call.argument(1, "dim", call.kwargs.get("start_dim", 0))
        if wrap_dim(first, x.ndim) and not any(map(is_count, call.found)):
            return call.op(*call.args, **call.kwargs)
    sizes = new_shape(call)
    if not differs(x):
        return _reshape_a_shared_tensor(x, sizes)
    count, axis = count_among([x]), None
    if (
        (
            type(x) is JaggedTensor
            and sizes
            and is_count(sizes[0])
            and not any(map(is_count, sizes[1:]))
        )
        and is_literally(sizes[0].value_for_one, 1)
        and guard_or_false(sizes[0].batch_value == count)
    ):
        return rows(reshaped(x, sizes[1:], call.name in _VIEWS))  # the usual case
    if axis_of(x) is None:
        if x.ndim and not (
            sizes and type(sizes[0]) is int and are_surely_equal(sizes[0], sizes_for_one(x)[0])
        ):
            require_no_unnamed_rows(x, [0])
        sizes, axis = [value_for_one(size) for size in sizes], axis_among(sizes)
    elif (placed := _placed(x, sizes, count)) is not None:
        sizes, axis = placed
    elif is_regular(x) and not has_length(sizes):
        return on_the_whole_batch(call)
    else:
        raise RuntimeError(f"the shape {sizes} would cut across the sequences")
    stack = reshaped(stack_of(x), sizes, call.name in _VIEWS)
    return as_arange(from_stack(stack, axis), first_of_arange(x))


def _reshape_a_shared_tensor(x: Tensor, sizes: list[Number]) -> Argument:
    counts = [size for size in sizes if is_count(size)]
    if not has_length(sizes):
        if any(map(is_a_total, counts)):
            raise Declined
        return x.reshape([batch_value(size) for size in sizes])
    if not counts:
        return x.reshape([int(size) for size in sizes])  # it fits only lengths that are equal
    lengths = [size for size in sizes if type(size) is Length]
    if not is_count(sizes[0]) or len(counts) > 1:
        raise RuntimeError(_NO_EQUAL_ROWS)
    each: Number = math.prod(lengths)  # as on a dense batch, it has a row for each token
    return run(Tensor.reshape, rows(x.reshape(each.total, -1), each), sizes)


@rule(*RESHAPES, with_totals=True)
def _reshape_a_total(call: Call) -> Argument:
    """Tokens that are back from their experts become a batch again."""
    x = call.args[0]
    if type(x) is not BatchTotal or differs(x.held) or isinstance(call.found[-1], torch.dtype):
        raise Declined
    sizes = new_shape(call)
    has_the_batch = has_length(sizes) or any(
        getattr(n, "value_for_one", None) is not None for n in sizes
    )
    may_be_back = x.origins is not None and (has_the_batch or _merges_rows(x.held, sizes))
    if may_be_back and (tokens := routing.as_tokens(x)) is not None:
        is_unknown = [is_count(size) and size.value_for_one is None for size in sizes]
        return run(Tensor.reshape, tokens, [-1 if u else n for u, n in zip(is_unknown, sizes)])
    if has_length(sizes) and x.traits.lists_tokens and not x.traits.is_arange:
        raise RuntimeError(_NO_EQUAL_ROWS)
    raise Declined


def _merges_rows(x: Tensor, sizes: list[Number]) -> bool:
    return bool(sizes) and guard_or_false(
        x.reshape(list(map(batch_value, sizes))).shape[0] < x.shape[0]
    )


def reshaped(stack: Tensor, sizes: list[Number], is_view: bool = False) -> Tensor:
    """Each sequence in the shape `sizes`. Where that needs a copy, njt keeps it in step."""
    result = _reshaped(stack, sizes, is_view)
    if not (is_view and type(result) is type(stack) is JaggedTensor):
        return result
    if result._copied_view is not None and result._layout.grid is None and is_channels_last(stack):
        result = result.clone()  # `reshape` could not tell whether it is a view, but `view` says so
    return result if result._is_a_view else _kept_in_step(result, stack)  # type: ignore[attr-defined, arg-type]


def _kept_in_step(copy: JaggedTensor, stack: JaggedTensor) -> JaggedTensor:
    """`reshape` goes by the strides, and njt may hold channels last what is contiguous alone."""
    copies, layout, shape = [copy], copy._layout, copy._data.shape

    def put(base: JaggedTensor, changed: JaggedTensor) -> None:
        own, own_shape = base._layout.packed, list(base._data.shape)
        own_shape[own.dim] = own.total
        base.copy_(reshaped_copy(changed, own, own_shape))

    def take(base: JaggedTensor) -> JaggedTensor:
        return copies.pop() if copies else reshaped_copy(base, layout, shape)

    return copied_view(stack, take, put)


def _reshaped(stack: Tensor, sizes: list[Number], is_view: bool) -> Tensor:
    count, device = len_of(stack), stack.device
    dims = [dim for dim, size in enumerate(sizes) if type(size) is Length]
    free = [dim for dim, size in enumerate(sizes) if is_literally(size, -1)]
    if not isinstance(stack, JaggedTensor) or not (dims or free):
        # A length meets a plain size, so the sequences must agree on it.
        dense = at_one_length(stack) if isinstance(stack, JaggedTensor) else stack
        if isinstance(stack, JaggedTensor):
            note_copy(dense, stack)
        return dense.reshape(count, *(int(n) if type(n) is Length else n for n in sizes))
    layout = stack._layout
    if layout.grid is None and len(dims) == 1 and sizes[dims[0]].structure() is layout.ragged:
        return stack.reshape(
            count, *(layout.ragged.size if type(n) is Length else n for n in sizes)
        )
    own = sizes_of(stack)[1:]
    if free and dims:
        given = [size for size in sizes if not is_literally(size, -1)]
        missing = _quotient(own, given)
        missing = math.prod(own) // math.prod(given) if missing is None else missing
        sizes = [missing if dim in free else size for dim, size in enumerate(sizes)]
        return _reshaped(stack, sizes, is_view)
    if len(dims) < 2:
        result: Argument = stack.reshape(count, *(-1 if type(n) is Length else n for n in sizes))
        for dim in dims:
            result._layout.ragged.require_same(sizes[dim].structure(device))
        return result
    if len(dims) > 2:
        return _reshaped(stack, _with_two_lengths(sizes, dims), is_view)
    return (stack.view if is_view and _is_regrouped(own, sizes) else stack.reshape)(
        count, *for_njt(sizes, device)
    )


def _is_regrouped(own: list[Number], sizes: list[Number]) -> bool:
    """Whether a dim lies between the two lengths of either shape, so that no strides can serve."""
    places = ([dim for dim, n in enumerate(each) if type(n) is Length] for each in (own, sizes))
    lengths = [[n for n in each if type(n) is Length] for each in (own, sizes)]
    is_kept = len(lengths[0]) == 2 and all(a.is_surely(b) for a, b in zip(*lengths))
    return not is_kept and any(dims[-1] - dims[0] > 1 for dims in places)


def _with_two_lengths(sizes: list[Number], dims: list[int]) -> list[Number]:
    """A batch has two ragged dims at most, so the sequences must agree on the other sizes."""
    are_even = sorted(dims, key=lambda dim: not sizes[dim].is_surely(sizes[dim].values[:1]))
    return [int(n) if dim in are_even[:-2] else n for dim, n in enumerate(sizes)]


def order_of(call: Call) -> list[int]:
    """The dims of the input, in the order in which the result has them."""
    x, rest, name = call.args[0], [*call.args[1:], *call.kwargs.values()], call.name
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


@rule(PERMUTATIONS)
def _permute(call: Call) -> Argument:
    x, order = call.args[0], order_of(call)
    if type(x) is JaggedTensor and order[0] == 0:
        return x.permute(order)
    axis, stack = axis_of(x), stack_of(x).permute(0, *(dim + 1 for dim in order))
    return as_arange(from_stack(stack, axis and axis.at(order.index(axis.dim))), first_of_arange(x))


@rule("unsqueeze_ squeeze_ transpose_ t_")
def _change_the_shape_in_place(call: Call) -> Argument:
    x = call.args[0]
    result = run(getattr(Tensor, call.name[:-1]), *call.args, **call.kwargs)
    if type(x) is not PerSequence or type(result) is not PerSequence:
        raise Declined
    x.rebind(result.unwrap(), result.axis)
    return x


@rule("as_strided as_strided_ data_ptr untyped_storage")
def _by_address(call: Call) -> Argument:
    if not is_regular(call.args[0]):
        raise RuntimeError(
            "the strides of a batch differ from those of a sequence alone, so a kernel that uses "
            "them would read the wrong elements. Pass split=True to njt.vectorize"
        )
    return on_the_whole_batch(call)


@rule("expand broadcast_to repeat tile")
def _expand(call: Call) -> Argument:
    x, sizes = call.args[0], new_shape(call)
    is_repeat = call.name in ("repeat", "tile")
    if call.name == "tile":
        sizes = [1] * (x.ndim - len(sizes)) + sizes
    if len(sizes) < x.ndim:
        raise RuntimeError(f"expected at least {x.ndim} sizes")
    count, ndim = count_among([x, sizes]), len(sizes)
    operands = Operands([x], count, ndim)
    axis = operands.axis
    counts = [dim for dim, size in enumerate(sizes) if is_count(size)]
    if len(counts) > 1 or (
        axis is not None and counts not in ([], [] if is_repeat else [axis.dim])
    ):
        return on_the_whole_batch(call)
    if counts:
        require_count(sizes[counts[0]], count)
    if axis is None and counts:
        operands.place(
            Axis(counts[0], 1 if is_repeat else sizes[counts[0]].outer),
            1 if is_repeat else sizes[counts[0]].value_for_one,
        )
        axis = operands.axis
    elif axis is not None and is_repeat:
        axis = Axis(axis.dim, sizes[axis.dim] * axis.outer)
    elif axis is not None and not counts and not is_literally(count, 1):
        sizes[axis.dim] = -1
    elif axis is not None and not counts and sizes[axis.dim] not in (-1, operands.size):
        axis = None  # in a batch of one, what looked like the batch dim was only a 1
    sizes = [value_for_one(size) for size in sizes]
    if is_repeat and counts:
        operands.axis = None  # the rows of `x` are repeated, and are not the sequences'
    stack = operands.stack(x)
    own, times = sizes_of(stack)[1:], [1] * ndim
    if is_repeat:  # a dim of size 1 expands, and the others repeat
        times = [1 if is_literally(size, 1) else n for size, n in zip(own, sizes)]
        sizes = [n if is_literally(size, 1) else -1 for size, n in zip(own, sizes)]
    for dim, (size, wanted) in enumerate(zip(own, sizes)):
        if not is_literally(size, 1) and are_surely_equal(size, wanted):
            sizes[dim] = -1
        elif has_length(size, wanted) and not (is_literally(size, 1) or is_literally(wanted, -1)):
            raise Declined
    if has_length(times):
        raise Declined
    stack = for_each(stack, count).expand(count, *for_njt(sizes, x.device))
    result = from_stack(stack.repeat(1, *times) if is_repeat else stack, axis)
    return result if is_repeat else as_arange(result, first_of_arange(x))
