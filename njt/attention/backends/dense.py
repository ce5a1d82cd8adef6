"""PyTorch's fused CPU kernel, on a batch of equal lengths. Unlike njt's, it uses matrix units."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment
from njt.kernels.attention.ops import Results

LEAST_LENGTH = 128  # on shorter sequences the matrix products are a small part of the time


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if facts.dtype is not torch.bfloat16:
        yield "it is only faster in bfloat16"
    if facts.common_length < LEAST_LENGTH:
        yield f"it needs sequences that are known to have one length, of at least {LEAST_LENGTH}"
    if facts.head_size != facts.value_size:
        yield "it needs keys and values of one size"
    if "flash" not in environment.enabled:
        yield "sdpa_kernel rules it out"
    lacking = {
        "window": facts.windowed,
        "dropout": facts.dropout,
        "lse": facts.lse,
        "sinks": facts.sinks,
    }
    for option in (*facts.unfused, *(name for name, used in lacking.items() if used)):
        yield f"it has no {option}"


def reads_gaps(call: Call) -> bool:
    return False


def run(call: Call) -> Results:
    q, k, v = (t.unflatten(0, (call.queries.count, -1)).transpose(1, 2) for t in call[:3])
    out = F.scaled_dot_product_attention(
        q, k, v, is_causal=call.options.right == 0, scale=call.options.scale, enable_gqa=True
    )
    return out.transpose(1, 2).flatten(0, 1), None, None
