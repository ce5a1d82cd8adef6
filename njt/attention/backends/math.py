"""Attention from differentiable ops on all the real scores at once. It has every option."""

from collections.abc import Iterator

from njt.attention.backends.tiled import run_with
from njt.attention.call import Call, Results
from njt.attention.facts import Environment, Problem
from njt.kernels.attention import differentiable_attention


def objections(problem: Problem, environment: Environment) -> Iterator[str]:
    yield from ()


def reads_gaps(call: Call) -> bool:
    return False


def run(call: Call) -> Results:
    operands = call.q, call.k, call.v, call.rows.offsets, call.columns.offsets
    return run_with(differentiable_attention, call, *operands, pair_bias=call.pair_bias)
