"""Reads and writes the equations of `einsum`."""

import string
from collections import Counter
from collections.abc import Hashable, Sequence

Label = Hashable

_ELLIPSIS = "..."


def parse_equation(equation: str, ndims: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """A label for each dim of each operand, and of the result.

    A label is a letter, or a negative int for a dim of an ellipsis: those line up from the right.
    """
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = [_subscripts(part) for part in inputs.split(",")]
    if len(subscripts) != len(ndims):
        raise RuntimeError(f"the equation has {len(subscripts)} operands, got {len(ndims)}")
    operands, widest = [], 0
    for own, ndim in zip(subscripts, ndims):
        unnamed = ndim - len(own) + (_ELLIPSIS in own)
        if unnamed < 0 or (unnamed and _ELLIPSIS not in own):
            raise RuntimeError(f"the equation does not fit an operand with {ndim} dims")
        operands.append(_labels(own, unnamed))
        widest = max(widest, unnamed)
    counts = Counter(letter for own in subscripts for letter in own if letter != _ELLIPSIS)
    once = sorted(letter for letter in counts if counts[letter] == 1)
    output = _subscripts(result) if arrow else [_ELLIPSIS, *once]
    if len(set(output)) < len(output) or not set(output) <= {_ELLIPSIS, *counts}:
        raise RuntimeError("each subscript of the output must appear once there, and in an operand")
    return operands, _labels(output, widest)


def write_equation(operands: Sequence[Sequence[Label]], output: Sequence[Label]) -> str:
    """The equation for dims with these labels, which may be of any kind."""
    labels = dict.fromkeys(label for own in operands for label in own)
    if len(labels) > len(string.ascii_letters):
        raise RuntimeError(f"einsum has too few letters for {len(labels)} dims")
    letters = dict(zip(labels, string.ascii_letters))
    *inputs, result = ("".join(letters[label] for label in own) for own in (*operands, output))
    return f"{','.join(inputs)}->{result}"


def _subscripts(text: str) -> list[str]:
    before, ellipsis, after = text.partition(_ELLIPSIS)
    if not all(letter.isascii() and letter.isalpha() for letter in before + after):
        raise RuntimeError(f"expected letters and at most one ellipsis, got {text!r}")
    return [*before, *[ellipsis] * bool(ellipsis), *after]


def _labels(subscripts: list[str], unnamed: int) -> list[Label]:
    return [
        label
        for each in subscripts
        for label in (range(-unnamed, 0) if each == _ELLIPSIS else each)
    ]
