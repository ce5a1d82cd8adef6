"""Matrix products."""

import contextlib
import string
from typing import Any

import torch

from njt.core.structure.sizes import as_sizes
from njt.vectorize.calls import Call, rule
from njt.vectorize.per_sequence import (
    axis_of,
    broadcastable,
    common_axis,
    count_among,
    differs,
    finished,
    stacked,
)


@rule("matmul linalg_matmul __matmul__ __rmatmul__ bmm mm mv dot")
def _matmul(call: Call) -> Any:
    a, b = call.tensors[:: -1 if call.name == "__rmatmul__" else 1]
    if min(a.ndim, b.ndim) == 1:
        labels = ["...ik" if a.ndim > 1 else "k", "...kj" if b.ndim > 1 else "k"]
        kept = "...i" if a.ndim > 1 else "...j" if b.ndim > 1 else ""
        keeps_dtype = call.name in ("mv", "dot") and a.device.type == "cpu"  # unlike einsum
        with torch.autocast("cpu", enabled=False) if keeps_dtype else contextlib.nullcontext():
            return _contract(labels, kept, [a, b])
    ndim, count = max(a.ndim, b.ndim), count_among(call.found)
    # A batch dim that is summed over is gone from the result.
    outer = [x for x, inner in ((a, a.ndim - 1), (b, b.ndim - 2)) if axis_of(x) != inner]
    axis = common_axis(outer, ndim)
    lined_up = axis if axis is not None and axis < ndim - 2 else None
    left = broadcastable(a, count, ndim, lined_up)
    right = b if b.ndim == 2 and not differs(b) else broadcastable(b, count, ndim, lined_up)
    return finished(torch.matmul(left, right), axis)


@rule("einsum")
def _einsum(call: Call) -> Any:
    inputs, arrow, output = call.args[0].replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in set(inputs) - {",", "."} if inputs.count(letter) == 1)
        output = "..." * ("..." in inputs) + "".join(once)
    return _contract(inputs.split(","), output, as_sizes(call.args[1:]))


def _contract(labels: list[str], output: str, operands: list[Any]) -> Any:
    spare = [letter for letter in string.ascii_letters if letter not in "".join(labels)]
    widths = [x.ndim - len(own) + 3 if "..." in own else 0 for own, x in zip(labels, operands)]
    hidden_dim, unnamed = spare[0], "".join(spare[1 : 1 + max(widths)])
    labels = [own.replace("...", unnamed[len(unnamed) - n :]) for own, n in zip(labels, widths)]
    output, count = output.replace("...", unnamed), count_among(operands)
    letters = {own[axis] for own, x in zip(labels, operands) if (axis := axis_of(x)) is not None}
    if len(letters) > 1:
        raise RuntimeError(
            "the batch dims of the operands have two letters, so sequences would mix"
        )
    letter = letters.pop() if letters else "?"
    for at, (own, x) in enumerate(zip(labels, operands)):
        if differs(x) or letter in own:
            labels[at] = hidden_dim + own
            operands[at] = stacked(x, count, own.index(letter) if letter in own else None)
    result = torch.einsum(f"{','.join(labels)}->{hidden_dim}{output}", *operands)
    return finished(result, output.index(letter) if letter in output else None)
