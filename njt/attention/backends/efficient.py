"""PyTorch's varlen memory-efficient attention."""

from collections.abc import Iterator

import torch

from njt.attention.backends import _cuda
from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment
from njt.kernels.attention.ops import Results


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    yield from _cuda.unsupported_reasons(facts, environment, (5, 0), (12, 1))
    assert environment.capability is not None
    if facts.dtype not in (*_cuda.HALF, torch.float32):
        yield f"it takes float32, float16 and bfloat16, not {facts.dtype}"
    if facts.dtype is torch.bfloat16 and environment.capability < (8, 0):
        yield "it takes bfloat16 only from sm80"
    if _cuda.head_size("efficient", facts) > 65536:
        yield "it takes heads of at most 65,536"
    if facts.dropout:
        yield "on packed sequences its backward may drop other weights than its forward"
    if not facts.positive_scale:
        yield "it is not known to handle a scale of 0 or less"
    if facts.skewed and "math" in environment.enabled:
        yield "its backward allocates as if every sequence were padded, which here is far too much"
    if not facts.fits_top_left:
        yield "its bottom-right mask is wrong where there are more queries than keys"
    if facts.windowed and not (facts.causal and facts.same_lengths):
        yield "it has windows only for causal attention over equal lengths"


def reads_gaps(call: Call) -> bool:
    # Shared heads are copied for each query head, and that would copy the gaps too.
    return call.q.shape[1] == call.k.shape[1] and _cuda.reads_gaps("efficient", call)


def run(call: Call) -> Results:
    return _cuda.run("efficient", call)
