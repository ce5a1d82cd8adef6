"""New tensors whose shape or value has a length or the batch size in it."""

import torch
from torch import Tensor

from njt.core.structure.sizes import as_sizes
from njt.kernels.common.dtypes import widest_float
from njt.vectorize.call import FACTORIES, Argument, Call, Declined, rule, run
from njt.vectorize.containers import leaves, mapped
from njt.vectorize.rules.pointwise import as_arange
from njt.vectorize.rules.whole_batch import on_the_whole_batch
from njt.vectorize.values.count import batch_value, is_a_total, is_count, value_for_one
from njt.vectorize.values.length import Length, Number, is_literally, read_numbers
from njt.vectorize.values.per_sequence import (
    Axis,
    PerSequence,
    axis_of,
    count_among,
    counting,
    for_njt,
    from_stack,
    has_length,
    per_sequence,
    require_count,
)


def factory_arguments(call: Call) -> tuple[list[Tensor], list[Number], list[Number], dict]:
    """What goes before the shape, the shape, the value of a `full`, and the options."""
    options, rest = dict(call.kwargs), list(call.args)
    before = [rest.pop(0)] if call.name.startswith("new_") else []
    if call.name == "randint":
        before, rest = (rest, []) if "size" in options else (rest[:-1], rest[-1:])
    if "size" in options:
        rest.insert(0, options.pop("size"))
    if "fill_value" in options:
        rest.append(options.pop("fill_value"))
    if call.name.endswith("full"):
        return before, list(rest[0]), rest[1:], options
    return before, as_sizes(rest), [], options


def axis_among(sizes: list[Number]) -> Axis | None:
    """Where a shape has the batch."""
    dims = [dim for dim, size in enumerate(sizes) if is_count(size)]
    if len(dims) > 1:
        raise Declined
    return Axis(dims[0], sizes[dims[0]].outer) if dims else None


@rule(*FACTORIES, "randint")
def _of_a_shape(call: Call) -> Argument:
    before, sizes, fill, options = factory_arguments(call)
    sizes, fill = mapped(as_number, (sizes, fill))
    if any(
        is_a_total(x) or isinstance(x, PerSequence) or has_length(before) for x in before + fill
    ):
        raise Declined
    if not has_length(sizes, fill) and sum(map(is_count, sizes)) > 1:  # such as (B, B)
        return on_the_whole_batch(call)
    axis, count = axis_among(sizes), count_among([sizes, fill])
    if axis is not None:
        require_count(sizes[axis.dim], count)
    before, shape = mapped(batch_value, before), [count, *for_njt(mapped(value_for_one, sizes))]
    if not has_length(fill):
        return from_stack(call.op(*before, shape, *map(batch_value, fill), **options), axis)
    stack = call.op(*before, shape, 0.0 if fill[0].is_float else 0, **options)
    return from_stack(stack.copy_(fill[0].on(stack.device).view(-1, *[1] * len(sizes))), axis)


def as_number(value: Argument) -> Argument:
    """A per-sequence tensor of one element stands for a number, as any such tensor does."""
    if isinstance(value, PerSequence) and all(is_literally(n, 1) for n in value.sizes_for_one()):
        return read_numbers(value.unwrap().detach().flatten())
    return value


@rule("arange")
def _arange(call: Call) -> Argument:
    options = dict(call.kwargs)
    bounds = [*call.args, *(options.pop(key) for key in ("start", "end") if key in options)]
    bounds = [*([0] if len(bounds) == 1 else []), *bounds, options.pop("step", 1)][:3]
    bounds = [x.item() if type(x) is Tensor else as_number(x) for x in bounds]
    if not has_length(bounds):
        return on_the_whole_batch(call)
    if any(map(is_a_total, bounds)):
        raise Declined
    start, end, step = map(batch_value, bounds)
    is_float = any(isinstance(x, float) for x in (start, end, step))
    like = torch.arange(0.0 if is_float else 0, **options)
    if is_float:
        start, length = start * 1.0, ((end - start) / step).__ceil__()
    else:
        length = end - start if is_literally(step, 1) else -((start - end) // step)
    if type(length) is Length and not is_float:
        result = per_sequence(counting(start, length, step, like.device).to(like.dtype))
        return as_arange(result, start if type(start) is int and is_literally(step, 1) else None)
    if type(length) is Length:
        steps = counting(0, length, 1, like.device)
    else:
        steps = torch.arange(length, device=like.device)
    first, each = (x.on(like.device)[:, None] if type(x) is Length else x for x in (start, step))
    steps = steps.to(widest_float(like.device)) if is_float else steps
    return per_sequence((steps * each + first).to(like.dtype))


@rule("tensor as_tensor new_tensor scalar_tensor asarray")
def _of_numbers(call: Call) -> Argument:
    args, options = list(call.args), dict(call.kwargs)
    if call.name == "new_tensor":
        like = args.pop(0)
        options = {"dtype": like.dtype, "device": like.device} | options
    data = args[0] if args else options.pop("data")
    if isinstance(data, Tensor):
        result = run(Tensor.to, data, dtype=options.get("dtype"), device=options.get("device"))
        is_a_copy = call.name not in ("as_tensor", "asarray")
        return run(Tensor.clone, run(Tensor.detach, result)) if is_a_copy else result
    if any(axis_of(x) is not None for x in leaves([data])):
        return on_the_whole_batch(call)
    data = mapped(as_number, data)
    numbers = leaves([data])
    if any(isinstance(x, Tensor) for x in numbers) or len(args) > 1:
        raise Declined
    zeros = mapped(lambda x: (0.0 if x.is_float else 0) if type(x) is Length else x, data)
    make = torch.scalar_tensor if call.name == "scalar_tensor" else torch.tensor
    shared, count = make(zeros, **options), count_among(numbers)
    columns = [
        x.on(shared.device).to(shared.dtype) if type(x) is Length else each.expand(count)
        for x, each in zip(numbers, shared.flatten())
    ]
    return per_sequence(torch.stack(columns, 1).view(count, *shared.shape))
