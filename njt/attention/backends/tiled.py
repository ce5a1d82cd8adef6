"""Attention in plain PyTorch on any device, a bounded tile of scores at a time."""

from collections.abc import Iterator
from typing import Any

from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment, trains
from njt.kernels.attention import attention, attention_qkvpacked
from njt.kernels.attention.ops import Results


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if facts.pair_mask:
        yield "it has no attn_mask that varies with the query"
    if facts.learns_slopes:
        yield "it gives no gradient for alibi_slopes"


def reads_gaps(call: Call) -> bool:
    if call.page_table is not None:
        return not trains(call)
    return call.key_bias is None  # which has a row for each real key


def run(call: Call) -> Results:
    """njt's own op runs its C++ or Triton kernel where there is one, and the tiles elsewhere."""
    extras: dict[str, Any] = {
        "alibi_slopes": call.alibi_slopes,
        "key_bias": call.key_bias,
        "sinks": call.sinks,
    }
    if call.qkv is not None:
        return attention_qkvpacked(call.qkv, call.queries.offsets, call.options, **extras)
    k_offsets, k_lengths = call.keys.offsets, None
    if call.key_starts is not None:
        k_offsets, k_lengths = call.key_starts, call.keys.lengths
    operands = call.q, call.k, call.v, call.queries.offsets, k_offsets
    extras |= {"page_table": call.page_table, "page_size": call.page_size}
    return attention(*operands, call.options, k_lengths=k_lengths, **extras)
