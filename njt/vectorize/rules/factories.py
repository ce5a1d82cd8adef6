"""New tensors whose shape or value has a length in it."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import as_sizes
from njt.vectorize.calls import DECLINED, Call, leaves, mapped, rule
from njt.vectorize.numbers import Length, alone, is_count, is_literally, whole
from njt.vectorize.per_sequence import (
    PerSequence,
    count_among,
    finished,
    for_njt,
    has_length,
    hidden,
    is_own,
)
from njt.vectorize.rules.pointwise import as_ramp

OF_A_SHAPE = "zeros ones empty rand randn full new_zeros new_ones new_empty new_full"


def factory_arguments(call: Call) -> tuple[list[Tensor], list[Any], list[Any], dict[str, Any]]:
    """The tensor whose dtype a `new_*` takes, the shape, the value of a `full`, and the options."""
    options, like = dict(call.kwargs), []
    rest = list(call.args)
    if call.name.startswith("new_"):
        x = rest.pop(0)
        like = [torch.empty(0, dtype=x.dtype, device=x.device)]
    if "size" in options:
        rest.insert(0, options.pop("size"))
    if "fill_value" in options:
        rest.append(options.pop("fill_value"))
    if call.name.endswith("full"):
        return like, list(rest[0]), rest[1:], options
    return like, as_sizes(rest), [], options


@rule(OF_A_SHAPE)
def _of_a_shape(call: Call) -> Any:
    like, sizes, fill, options = factory_arguments(call)
    sizes = [as_number(size) for size in sizes]
    value = as_number(fill[0]) if fill else None
    if not has_length(sizes, value):
        return thread.scope.run(call.op, (*like, sizes, *fill), options)
    axis = next((dim for dim, size in enumerate(sizes) if is_count(size)), None)
    shape = [count_among([sizes, value]), *for_njt([alone(size) for size in sizes])]
    if type(value) is not Length:
        return finished(call.op(*like, shape, *map(whole, fill), **options), axis)
    stack = call.op(*like, shape, 0.0 if value.is_float else 0, **options)
    return finished(stack.copy_(value.on(stack.device).view(-1, *[1] * len(sizes))), axis)


def as_number(value: Any) -> Any:
    """A per-sequence tensor of one element stands for a number, as any such tensor does."""
    if isinstance(value, PerSequence) and all(
        is_literally(size, 1) for size in value.alone_sizes()
    ):
        values = value.stack().detach().flatten()
        return Length(values.double() if values.is_floating_point() else values.long())
    return value


def ramp(start: Any, length: Length, step: Any, device: torch.device) -> Tensor:
    """For each sequence `start + step * arange(length)`, as a `(B, j)` batch."""
    ragged = length.structure(device)
    steps = ragged.positions
    if type(step) is Length:
        steps = steps * step.on(device).index_select(0, ragged.ids)
    elif not is_literally(step, 1):
        steps = steps * step
    start = start.on(device).index_select(0, ragged.ids) if type(start) is Length else start
    return wrap((steps + start).unsqueeze(0), Layout(ragged, 1))


@rule("arange")
def _arange(call: Call) -> Any:
    options = dict(call.kwargs)
    bounds = [*call.args, *(options.pop(key) for key in ("start", "end") if key in options)]
    bounds = [whole(as_number(bound)) for bound in bounds]
    start, end, step = (*([0] if len(bounds) == 1 else []), *bounds, options.pop("step", 1))[:3]
    start, end, step = (x.item() if type(x) is Tensor else x for x in (start, end, step))
    is_float = any(isinstance(x, float) for x in (start, end, step))
    like = torch.arange(0.0 if is_float else 0, **options)
    if is_float:
        start, steps = start * 1.0, (end - start) / step
        length = steps.__ceil__()
    else:
        length = end - start if is_literally(step, 1) else -((start - end) // step)
    if type(length) is not Length:
        column = [x.on(like.device)[:, None] if type(x) is Length else x for x in (start, step)]
        counting = torch.arange(
            length, device=like.device, dtype=torch.float64 if is_float else None
        )
        return hidden((column[0] + column[1] * counting).to(like.dtype))
    if is_float:
        counting = ramp(0, length, 1, like.device).double()
        column = [x.on(like.device)[:, None] if type(x) is Length else x for x in (start, step)]
        return hidden((counting * column[1] + column[0]).to(like.dtype))
    result = hidden(ramp(start, length, step, like.device).to(like.dtype))
    return as_ramp(result, start) if type(start) is int and is_literally(step, 1) else result


@rule("tensor as_tensor new_tensor scalar_tensor asarray")
def _of_numbers(call: Call) -> Any:
    args, options = list(call.args), dict(call.kwargs)
    if call.name == "new_tensor":
        like = args.pop(0)
        options = {"dtype": like.dtype, "device": like.device} | options
    data = args[0]
    if isinstance(data, PerSequence):
        stack = data.stack().to(dtype=options.get("dtype"), device=options.get("device"))
        is_shared = call.name in ("as_tensor", "asarray")
        return (
            data
            if is_shared and stack is data.held
            else finished(stack if is_shared else stack.detach().clone(), data.axis)
        )
    data = mapped(lambda x: whole(as_number(x)), data)
    numbers = leaves([data])
    if not has_length(numbers):
        return thread.scope.run(torch.tensor, (data,), options)
    if any(isinstance(x, Tensor) for x in numbers) or len(args) > 1:
        return DECLINED
    zeros = mapped(lambda x: (0.0 if x.is_float else 0) if type(x) is Length else x, data)
    shared = (torch.scalar_tensor if call.name == "scalar_tensor" else torch.tensor)(
        zeros, **options
    )
    count = count_among(numbers)
    columns = [
        x.on(shared.device).to(shared.dtype) if is_own(x) else each.expand(count)
        for x, each in zip(numbers, shared.flatten())
    ]
    return hidden(torch.stack(columns, 1).view(count, *shared.shape))
