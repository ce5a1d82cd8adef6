"""Samples and entries for ops that treat each element alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opinfo.batches import MISMATCH, NONEMPTY, OTHER_ORDERS, WITH_PAIRS, Batch
from opinfo.common.calls import alone
from opinfo.entry import EVERY_DTYPE, Generator, Op
from opinfo.sample import Sample, call


def options(*choices: dict[str, Any]) -> Generator:
    """The defaults on every layout, and each choice of keyword arguments on some."""
    return lambda b: [call(b.jagged(), **kwargs) for kwargs in ({}, *choices * b.thorough)]


def operand_pairs(b: Batch) -> Iterator[tuple[Any, Any]]:
    yield b.jagged(), b.other()
    shapes = b.broadcast_shapes()
    for shape in shapes if b.thorough else shapes[:1]:
        yield b.jagged(), b.dense(shape)
    if b.thorough or b.pairs:
        yield b.dense(shapes[0]), b.jagged()
    if b.pairs:
        yield b.jagged(), b.jagged(b.resized(-1, 1))
    if b.thorough:
        narrow = b.resized(b.features[-1], 1)
        yield b.jagged(narrow), b.other()
        yield b.jagged(narrow), b.dense(shapes[1])
        same = b.jagged()
        yield same, same


def binary(*, scalars: str = "", choices: tuple[dict[str, Any], ...] = ()) -> Generator:
    """`scalars` says where a Python number may stand: "l" for left and "r" for right."""

    def generate(b: Batch) -> Iterator[Sample]:
        for left, right in operand_pairs(b):
            yield call(left, right)
        if b.thorough or b.pairs:
            number = b.values(()).item()
            if "r" in scalars:
                yield call(b.jagged(), number)
            if "l" in scalars:
                yield call(number, b.jagged())
            for kwargs in choices:
                yield call(b.jagged(), b.other(), **kwargs)
        if b.plain:
            yield call(b.jagged(), b.mismatched()).raises(MISMATCH)

    return generate


def pointwise_op(names: str, generate: Generator | None = None, **fields: Any) -> Op:
    layouts = (*WITH_PAIRS, OTHER_ORDERS[-1])
    defaults = {"dtypes": EVERY_DTYPE, "layouts": layouts, "requires_out": True}
    return Op(names, generate or alone, **{**defaults, **fields})


def pointwise_ops(text: str, generate: Generator | None = None, **fields: Any) -> list[Op]:
    """One entry for each comma-separated group of names."""
    return [pointwise_op(names.strip(), generate, **fields) for names in text.split(",")]


def derivative(name: str, operands: Any) -> Op:
    """Autograd calls it when a jagged tensor itself is in the graph, as in a custom Function."""
    return pointwise_op(
        f"{name}_backward",
        lambda b: [call(*operands(b))],
        layouts=NONEMPTY[2:5],
        differentiable=False,
    )
