"""Attention from differentiable ops on all the real scores at once. It has every option."""

from collections.abc import Iterator

from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment
from njt.kernels.attention import differentiable_attention
from njt.kernels.attention.ops import Results


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    yield from ()


def reads_gaps(call: Call) -> bool:
    return False


def run(call: Call) -> Results:
    operands = call.q, call.k, call.v, call.queries.offsets, call.keys.offsets
    return differentiable_attention(
        *operands,
        call.options,
        alibi_slopes=call.alibi_slopes,
        key_bias=call.key_bias,
        pair_bias=call.pair_bias,
        sinks=call.sinks,
    )
