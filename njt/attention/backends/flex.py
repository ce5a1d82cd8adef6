"""PyTorch's FlexAttention, for what its other fused kernels lack: a soft cap, or lse."""

from collections.abc import Iterator

import torch
from torch import Tensor

from njt.attention.backends.own import tiled
from njt.attention.call import Call
from njt.attention.facts import TRANSFORMS, CallFacts, Environment
from njt.kernels.attention.ops import Results
from njt.kernels.attention.sinks import absorb


def unsupported_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if not environment.has_flex:
        yield "it needs Triton, and a GPU of sm80 or later"
    if facts.dtype is torch.float64:
        yield "it does not take torch.float64"
    if max(facts.head_size, facts.value_size) > 256:
        yield "it takes heads of at most 256"
    if facts.dropout:
        yield "it has no dropout"
    if facts.traced or environment.is_capturing or TRANSFORMS in facts.unfused:
        yield "njt runs it only in plain eager mode"
    yield from tiled.unsupported_reasons(facts, environment)


def reads_gaps(call: Call) -> bool:
    return False


def run(call: Call) -> Results:
    from njt.attention.flex import blocks  # slow to import

    q, k, v, queries, keys, options, slopes, key_bias = call[:8]
    if not blocks.has_work(q, v, queries, keys):
        return tiled.run(call)
    # Numbers that a closure holds would each compile a kernel of their own; tensors do not.
    cap = q.new_full((), options.softcap, dtype=torch.float32) if options.softcap else None
    left, right = (
        queries.lengths.new_full((), side if 0 <= side < 2**40 else 2**40)
        for side in (options.left, options.right)
    )
    shift = (keys.lengths - queries.lengths) * options.bottom_right
    starts = keys.offsets
    slopes = None if slopes is None else slopes.float().expand(queries.count, -1).contiguous()
    bias = None if key_bias is None else key_bias.float().expand(-1, q.shape[1]).contiguous()

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if cap is not None:
            score = (score / cap).tanh() * cap
        if slopes is not None:
            score = score - slopes[b, h] * (j - i - shift[b]).abs()
        return score if bias is None else score + bias[starts[b] + j, h]

    def in_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        distance = j - i - shift[b]
        return (distance >= -left) & (distance <= right)

    mask_mod = in_window if options.left >= 0 or options.right >= 0 else None
    wanted = options.want_lse or call.sinks is not None, options.want_max_scores
    scale = options.scale_for(q.shape[2])
    out, lse, max_scores = blocks.attend(
        q, k, v, queries, keys, score_mod, mask_mod, scale, *wanted
    )
    if call.sinks is not None:
        assert lse is not None
        out, lse = absorb(out, lse, call.sinks)
    return out, lse if options.want_lse else None, max_scores
