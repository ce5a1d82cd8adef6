"""njt's Triton kernels. They share their op, and so their options, with the tiled reference."""

from collections.abc import Iterator

from njt.attention.backends import tiled
from njt.attention.facts import CallFacts, Environment
from njt.kernels.attention.regimes import MOST_HEAD_SIZE
from njt.kernels.common import triton_switch

reads_gaps = tiled.reads_gaps
run = tiled.run


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if facts.dtype not in triton_switch.DTYPES["attention"]:
        yield f"it takes float32, float16 and bfloat16, not {facts.dtype}"
    elif triton_switch.group_name("attention", facts.dtype) not in environment.triton.passed:
        yield f"it is off. {triton_switch.ADVICE}"
    if (size := max(facts.head_size, facts.value_size)) > MOST_HEAD_SIZE:
        yield f"it takes heads of at most {MOST_HEAD_SIZE}, not {size}"
    if facts.too_many_rows:
        yield "it takes fewer than 2^30 rows"
    yield from tiled.unsupported_reasons(facts, environment)
