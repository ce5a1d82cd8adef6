"""`einsum`."""

from collections import Counter
from typing import Any

from torch import Tensor

from njt.core.rules import Op, rule
from njt.core.structure.sizes import as_sizes
from njt.kernels.common.dtypes import autocast_operand
from njt.ops.common.contraction import Label, Term, contract


@rule("einsum")
def _einsum(op: Op, equation: str, *args: Any, path: Any = None) -> Tensor:
    operands = as_sizes(args)
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = [_labels(part) for part in inputs.split(",")]
    if len(subscripts) != len(operands):
        raise RuntimeError(f"the equation has {len(subscripts)} operands, got {len(operands)}")
    terms, widest = [], 0
    for labels, operand in zip(subscripts, operands):
        hidden = operand.ndim - len(labels) + (... in labels)
        if hidden < 0 or (hidden and ... not in labels):
            raise RuntimeError(f"the equation does not fit an operand with {operand.ndim} dims")
        # Autocast takes einsum as a whole on a GPU, and only its matrix products on the CPU.
        operand = operand if operand.device.type == "cpu" else autocast_operand(operand)
        terms.append(Term(operand, _with_hidden(labels, hidden)))
        widest = max(widest, hidden)
    counts = Counter(label for labels in subscripts for label in labels if label is not ...)
    output = _labels(result) if arrow else [..., *sorted(s for s in counts if counts[s] == 1)]
    if len(set(output)) < len(output) or not set(output) <= {..., *counts}:
        raise RuntimeError("each subscript of the output must appear once there, and in an operand")
    return contract(terms, _with_hidden(output, widest))


def _labels(subscripts: str) -> list[Any]:
    before, ellipsis, after = subscripts.partition("...")
    if not all(letter.isascii() and letter.isalpha() for letter in before + after):
        raise RuntimeError(f"expected letters and at most one ellipsis, got {subscripts!r}")
    return [*before, *[...] * bool(ellipsis), *after]


def _with_hidden(labels: list[Any], count: int) -> list[Label]:
    """`labels` with `count` dims for the ellipsis, numbered from the right as they broadcast."""
    return [each for label in labels for each in (range(-count, 0) if label is ... else [label])]
