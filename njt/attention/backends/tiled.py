"""Attention in plain PyTorch on any device, a bounded tile of scores at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from njt.attention.call import Call, Results
from njt.attention.facts import Environment, Problem
from njt.kernels.attention import attention, attention_qkvpacked


def objections(problem: Problem, environment: Environment) -> Iterator[str]:
    if problem.pair_mask:
        yield "it has no attn_mask that varies with the query"
    if problem.learns_slopes:
        yield "it gives no gradient for alibi_slopes"


def reads_gaps(call: Call) -> bool:
    return call.key_bias is None  # which has a row for each real key


def run(call: Call) -> Results:
    """njt's own op runs the C++ kernel where there is one, and the tiles elsewhere."""
    if call.qkv is not None:
        return run_with(attention_qkvpacked, call, call.qkv, call.rows.offsets)
    operands = call.q, call.k, call.v, call.rows.offsets
    if call.key_starts is None:
        return run_with(attention, call, *operands, call.columns.offsets)
    return run_with(attention, call, *operands, call.key_starts, k_lengths=call.columns.lengths)


def run_with(kernel: Callable[..., tuple], call: Call, *operands: Any, **more: Any) -> Results:
    scale, left, right, bottom_right, softcap, dropout_p, want_lse, want_max_scores = call.options
    out, lse, max_scores = kernel(
        *operands,
        scale=scale,
        window=(left, right),
        bottom_right=bottom_right,
        softcap=softcap,
        alibi_slopes=call.alibi_slopes,
        key_bias=call.key_bias,
        dropout_p=dropout_p,
        want_lse=want_lse,
        want_max_scores=want_max_scores,
        **more,
    )
    return out, lse if want_lse else None, max_scores if want_max_scores else None
