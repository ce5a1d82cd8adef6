"""PyTorch's dense fused attention on a few classes of length, for any accelerator."""

from collections.abc import Iterator

import torch

from njt.attention.backends.own import tiled
from njt.attention.call import Call
from njt.attention.facts import TRANSFORMS, CallFacts, Environment
from njt.kernels.attention import padded_attention
from njt.kernels.attention.ops import Results


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if facts.dtype is torch.float64:
        yield "no fused dense kernel takes torch.float64"
    lacking = [name for name in ("softcap", "max_scores", TRANSFORMS) if name in facts.unfused]
    if lacking := [*lacking, *["lse"] * facts.lse]:
        yield f"it has no {' or '.join(lacking)}"
    if environment.is_capturing:
        yield "it reads the lengths on the host, so a CUDA graph could not replay it with new ones"
    yield from tiled.unsupported_reasons(facts._replace(pair_mask=False), environment)


def reads_gaps(call: Call) -> bool:
    return False


def run(call: Call) -> Results:
    operands = call.q, call.k, call.v, call.queries.offsets, call.keys.offsets, call.options
    call = call.with_one_bias()
    out = padded_attention(
        *operands,
        alibi_slopes=call.alibi_slopes,
        key_bias=call.key_bias,
        pair_bias=call.pair_bias,
        sinks=call.sinks,
    )
    return out, None, None
