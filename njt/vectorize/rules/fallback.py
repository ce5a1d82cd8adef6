"""For a call with no rule: `torch.vmap` if no dim is ragged, and else one sequence at a time."""

import functools
from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.core.structure.sizes import guard_or_false
from njt.core.tensor import JaggedTensor
from njt.ops.common.fallback import allow_loop, batch_results, naming_sequence
from njt.vectorize.calls import Call, leaves, rule
from njt.vectorize.notes import Copy, data_of, noted, shares_memory
from njt.vectorize.numbers import Length, alone, is_count, is_literally
from njt.vectorize.per_sequence import (
    axis_of,
    count_among,
    differs,
    finished,
    has_length,
    sizes_of,
    stacked,
)


@rule("fallback")
def _each_sequence_alone(call: Call) -> Any:
    if call.is_in_place:
        raise NotImplementedError("njt.vectorize has no rule for this change in place")
    count = count_among(call.found)
    operands = [x for x in call.tensors if differs(x)]
    stacks = {id(x): stacked(x, count) for x in operands}
    is_batched = any(axis_of(x) == 0 for x in operands) or any(map(is_count, call.found))
    if (
        operands
        and not has_length(call.found)
        and not any(isinstance(x, JaggedTensor) for x in stacks.values())
    ):

        def on_one(*parts: Tensor) -> Any:
            given = dict(zip(stacks, parts))
            return call.run_on(lambda x: given.get(id(x), alone(x)))

        result, is_view = torch.vmap(on_one, randomness="different")(*stacks.values()), False
    else:
        result, is_view = _loop(call, stacks, count)
    if any(axis_of(x) is not None for x in operands) and any(x.ndim == 1 for x in leaves([result])):
        raise NotImplementedError(
            "this reduces the whole batch, whose batch dim must then be first"
        )

    def axis_in(stack: Tensor) -> int | None:
        return 0 if is_batched and is_literally(sizes_of(stack)[1], 1) else None

    result = finished(result, axis_in)
    for each in leaves([result]) if is_view else ():
        noted(each).copy = Copy(each, call.tensors[0], None)
    return result


def _loop(call: Call, stacks: dict[int, Tensor], count: Any) -> tuple[Any, bool]:
    """The stacked results, and whether the op gives views."""
    sizes = [x for x in map(alone, call.found) if type(x) is Length]
    if any(is_traced(data_of(x)) for x in (*stacks.values(), *(size.values for size in sizes))):
        raise NotImplementedError("this op runs once per sequence, which a graph cannot do")
    allow_loop(call.name)
    if guard_or_false(count == 0):
        raise RuntimeError("this op needs at least one sequence")
    parts: dict[int, Any] = {key: stack.unbind() for key, stack in stacks.items()}
    parts |= {id(size): size.values.tolist() for size in sizes}
    results = []

    def part_of(at: int, x: Any) -> Any:
        return parts[id(alone(x))][at] if id(alone(x)) in parts else alone(x)

    for at in range(count):
        with naming_sequence(at):
            results.append(call.run_on(functools.partial(part_of, at)))
    if not all(isinstance(x, Tensor) for x in leaves(results)):
        raise NotImplementedError("njt.vectorize has no rule for this call")
    is_view = any(
        shares_memory(x, y) for x in leaves(results[:1]) for y in (*stacks.values(), *call.tensors)
    )
    templates = [*stacks.values()]
    templates += [
        torch.empty(count, size.structure().size)
        for size in sizes
        if not size.is_float and (size.values >= 0).all()
    ]
    return batch_results(results, templates), is_view
