"""Ops along some dims, which on the stacks are the same ops one dim further on."""

import torch
from torch import Tensor

from njt.core.structure.sizes import guard_or_false, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.ops.common.dim_arguments import DIM_ARGUMENTS, REDUCTIONS
from njt.vectorize.call import Argument, Call, Declined, Op, rule
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.copies import note_copy
from njt.vectorize.rules.pointwise import (
    are_rows,
    as_arange,
    first_of_arange,
    on_rows,
    ready_for_a_write,
    with_equal_lengths,
)
from njt.vectorize.rules.tables import dims_argument
from njt.vectorize.rules.whole_batch import as_totals, on_the_whole_batch, rearranged
from njt.vectorize.state import NAME_THE_ARGUMENTS, current
from njt.vectorize.values.length import Length, are_surely_equal, is_literally, read_numbers
from njt.vectorize.values.per_sequence import (
    Axis,
    Operands,
    PerSequence,
    as_dense_code_has_it,
    axis_of,
    count_among,
    differs,
    for_each,
    from_stack,
    has_length,
    is_regular,
    rows,
    sizes_for_one,
    sizes_of,
    stack_of,
)

ONE_AT_A_TIME = (
    "a batch cannot be taken apart in a compiled graph, or in one group of a split batch. Call "
    "the function eagerly, or use njt.map(fn, x)"
)
_JOINS = ("cat", "concat", "concatenate")
_REARRANGE = frozenset(
    [*_JOINS, *"flip roll index_select split split_with_sizes chunk tensor_split".split()]
)
_GIVE_PLACES = ("argmax", "argmin", "max", "min", "median", "nanmedian")
_VIEWS = frozenset("unbind split split_with_sizes chunk tensor_split unfold select narrow".split())
_OF_EACH_ALONE: dict[str, Op] = {
    **dict.fromkeys(["any", "_is_any_true"], torch.any),
    **dict.fromkeys(["all", "_is_all_true"], torch.all),
    **dict.fromkeys(["max", "amax"], torch.amax),
    **dict.fromkeys(["min", "amin"], torch.amin),
}


@rule("squeeze")
def _squeeze(call: Call) -> Argument:
    """A ragged dim goes if all lengths are 1, and stays if none is."""
    x, dims = call.args[0], dims_argument(call)[1]
    axis, sizes = axis_of(x), sizes_for_one(x)
    if dims is None:
        dims = [dim for dim in range(x.ndim) if axis is None or dim != axis.dim]
    dims = [wrap_dim(dim, x.ndim) for dim in leaves([dims])] if x.ndim else []
    dims = sorted((dim for dim in dims if sizes[dim] == 1), reverse=True)
    if type(x) is JaggedTensor and 0 not in dims and not has_length([sizes[dim] for dim in dims]):
        return x.squeeze(dims)
    stack = stack_of(x)
    current().reads_as_alone |= axis is not None and axis.dim in dims
    for dim in dims:
        stack = stack.select(dim + 1, 0) if type(sizes[dim]) is Length else stack.squeeze(dim + 1)
    note_copy(stack, x)
    return from_stack(stack, _without(axis, dims))


def _without(axis: Axis | None, removed: list[int]) -> Axis | None:
    if axis is None or axis.dim in removed:
        return None
    return axis.at(axis.dim - sum(dim < axis.dim for dim in removed))


@rule(*(name for name in DIM_ARGUMENTS if name not in ("squeeze", "unflatten")))
def _along_dims(call: Call) -> Argument:
    (place, dims), name = dims_argument(call), call.name
    tensors = [x for x in call.tensors if not _is_blank(x, name)]
    first, is_added = tensors[0] if tensors else None, name in ("unsqueeze", "stack")
    if (
        first is None
        or has_length(call.found)
        or (name == "unfold" and call.op is not Tensor.unfold)
    ):
        raise Declined
    if dims is None or not leaves([dims]):
        return _over_all_dims(call)
    if first.ndim == 0 and not is_added:
        raise Declined
    if name in ("normalize", "cosine_similarity", "linalg_vecdot", "linalg_cross"):
        first = max(tensors, key=lambda x: x.ndim)
    ndim, count = first.ndim, count_among(call.found)
    wrapped = leaves([mapped(lambda dim: wrap_dim(dim, ndim + is_added), dims)])
    # The one dim of such an index stands for a dim of the input.
    index = call.argument(2, "index") if name.startswith("index_") else None
    index = call.argument(1, "repeats") if name == "repeat_interleave" else index
    tensors = [x for x in tensors if x is not index and (x.ndim or first.ndim == 0)]
    operands = Operands(tensors, count, ndim)
    axis = operands.axis
    if operands.would_mix:
        return on_the_whole_batch(call)
    stays_apart = is_added or (name == "repeat_interleave" and not isinstance(index, Tensor))
    if axis is not None and axis.dim in wrapped and not stays_apart:
        return _along_the_batch(call, operands)
    if differs(index) or name == "select" or (name == "narrow" and type(first) is not JaggedTensor):
        raise Declined
    if call.is_in_place and not differs(first):
        return _along_dims(call) if ready_for_a_write(call, operands) else on_the_whole_batch(call)
    if axis is None and not is_added:
        require_no_unnamed_rows(first, wrapped)
    if axis is not None and 0 not in wrapped and are_rows(tensors, count, ndim):
        return _noting_copies(call, on_rows(call))

    stacks = {id(x): for_each(operands.stack(x), count) for x in tensors}
    if name in _JOINS or name == "stack":
        stacks = {
            key: _beside(x, list(stacks.values()), wrapped[0] + 1, name)
            for key, x in stacks.items()
        }
    args, kwargs = mapped(lambda x: stacks.get(id(x), x), (list(call.args), call.kwargs))
    shifted = mapped(lambda dim: wrap_dim(dim, ndim + is_added) + 1, dims)
    if isinstance(place, str):
        kwargs[place] = shifted
    else:
        args[place : None if name == "flip" else place + 1] = [shifted]
    results = call.op(*args, **kwargs)
    if call.is_in_place:
        return first

    def finish(stack: Tensor) -> Tensor:
        if axis is None or stack.ndim - 1 == ndim or name == "unfold":
            return from_stack(stack, axis)
        if is_added:
            return from_stack(stack, axis.at(axis.dim + (wrapped[0] <= axis.dim)))
        if stack.ndim - 1 != ndim - len(wrapped):  # as for several quantiles
            raise NotImplementedError("njt.vectorize has no rule for this form of the op")
        return from_stack(stack, _without(axis, wrapped))

    results = _noting_copies(call, mapped(finish, results))
    return as_arange(results, first_of_arange(first)) if name == "unsqueeze" else results


def _beside(stack: Tensor, others: list[Tensor], dim: int, name: str) -> Tensor:
    is_ragged = any(isinstance(x, JaggedTensor) and dim in x._layout.dims for x in others)
    return stack if is_ragged and name != "stack" else with_equal_lengths(stack, others)


def _noting_copies(call: Call, results: Argument) -> Argument:
    if call.name in _VIEWS:
        for result in leaves([results]):
            stack = result.held if type(result) is PerSequence else result
            if getattr(stack, "_copied_view", None) is None:  # which njt keeps in step itself
                note_copy(stack, call.args[0])
    return results


def _is_blank(x: Tensor, name: str) -> bool:
    """Whether a part has the shape (0,). `cat` skips those, and caches start with one."""
    return name in _JOINS and not differs(x) and x.shape == (0,)


def require_no_unnamed_rows(x: Tensor, dims: list[int]) -> None:
    """In a tensor with no batch dim, a dim of B rows may be the batch dim all the same."""
    if current().has_unnamed_rows and isinstance(x, PerSequence) and not is_literally(x.count, 1):
        sizes = x.sizes_for_one()
        if 0 in dims and type(sizes[0]) is not Length and guard_or_false(sizes[0] == x.count):
            raise RuntimeError(
                f"njt cannot tell whether dim 0 is the batch dim. {NAME_THE_ARGUMENTS}"
            )


def _along_the_batch(call: Call, operands: Operands) -> Argument:
    name, x, axis = call.name, call.tensors[0], operands.axis
    assert axis is not None
    if name in ("select", "narrow"):
        raise Declined
    if name == "unbind" and type(x) is JaggedTensor:
        raise RuntimeError(ONE_AT_A_TIME)
    parts: list[Argument] = call.tensors
    if name in _JOINS and all(type(t) is PerSequence and t.axis is not None for t in parts):
        sizes = [(sizes_for_one(t)[axis.dim], t.count) for t in parts]
        if all(all(map(are_surely_equal, each, sizes[0])) for each in sizes):
            stack = torch.cat([stack_of(t) for t in parts], axis.dim + 1)
            return from_stack(stack, Axis(axis.dim, axis.outer * len(parts)))
    has_own_repeats = name == "repeat_interleave" and all(map(is_regular, parts))
    if has_own_repeats and are_rows(parts, operands.count):
        dense = call.with_leaves(as_dense_code_has_it)
        return rows(dense.op(*dense.args, **dense.kwargs), read_numbers(dense.tensors[1]))
    if axis.dim == 0 and (name in _REARRANGE or name == "repeat_interleave"):
        return rearranged(call)
    if name in REDUCTIONS and isinstance(x, PerSequence) and not is_literally(axis.outer, 1):
        return on_the_whole_batch(call, in_order=name in _GIVE_PLACES)
    if name in REDUCTIONS and isinstance(x, PerSequence) and has_length(x.sizes_for_one()):
        return _reduced_with_the_batch(call, x)
    return on_the_whole_batch(call)


def _reduced_with_the_batch(call: Call, x: PerSequence) -> Argument:
    """It may have no dense form, as a time-first batch with heads has none."""
    assert x.axis is not None
    place, dims = dims_argument(call)
    has_places = call.name in _GIVE_PLACES
    if (
        has_places
        or call.kwargs.get("keepdim")
        or not (isinstance(place, str) or len(call.args) == place + 1)
    ):
        return on_the_whole_batch(call)
    shifted = [0, *(wrap_dim(dim, x.ndim) + 1 for dim in leaves([dims]))]
    if not set(x.held._layout.dims) <= set(shifted) or call.name in ("prod", "quantile"):  # type: ignore[attr-defined]
        return on_the_whole_batch(call)
    args = call.args[1:] if isinstance(place, str) else call.args[1:-1]
    options = {key: value for key, value in call.kwargs.items() if key != place}
    return as_totals(call, call.op(x.unwrap(), *args, **options, dim=shifted))


def _over_all_dims(call: Call) -> Argument:
    x, name = call.args[0], call.name
    axis = axis_of(x)
    is_plain = len(call.args) == 1 and not any(call.kwargs.values())
    if name in _OF_EACH_ALONE and is_plain:  # such as the longest length, or `if mask.any()`
        stack = x if type(x) is JaggedTensor else stack_of(x)
        flat = stack.flatten(1) if stack.ndim > 1 else stack.unsqueeze(1)
        result: Argument = from_stack(_OF_EACH_ALONE[name](flat, 1), None)
        current().reads_as_alone |= axis is not None
        if axis is not None and result.dtype is torch.bool and "m" not in name:
            result.over_the_batch = _OF_EACH_ALONE[name]
        return result
    if axis is not None:
        is_simple = name in REDUCTIONS and len(call.tensors) == 1 and not call.kwargs.get("keepdim")
        if is_simple and not name.startswith("arg") and isinstance(x, PerSequence):
            return as_totals(call, call.op(x.unwrap(), *call.args[1:], **call.kwargs))
        return on_the_whole_batch(call)
    if name not in REDUCTIONS or call.kwargs.get("keepdim") or not differs(x):
        raise Declined
    if len(call.args) > DIM_ARGUMENTS[name].position or "median" in name or "quantile" in name:
        raise Declined
    require_no_unnamed_rows(x, list(range(x.ndim)))
    flat = stack_of(x).flatten(1) if x.ndim else stack_of(x).unsqueeze(1)
    results = call.op(flat, *call.args[1:], **call.kwargs | {"dim": 1})
    return mapped(lambda stack: from_stack(stack, None), results)


@rule("__iter__")
def _iterate(call: Call) -> Argument:
    x = call.args[0]
    if x.ndim == 0:
        raise TypeError("iteration over a 0-d tensor")
    if axis_of(x) is None and type(length := sizes_of(stack_of(x))[1]) is Length:
        return iter([current().run(Tensor.__getitem__, (x, at), {}) for at in range(length)])
    return iter(current().run(Tensor.unbind, (x, 0), {}))


@rule("__iter__", with_totals=True)
def _iterate_over_a_total(call: Call) -> Argument:
    return iter(current().run(Tensor.unbind, (call.args[0], 0), {}))
