"""The three backends that run njt's own op, and so have the same options.

The op picks its kernel: C++ for `native`, Triton for `triton`, and for `tiled` plain PyTorch on any
device, a bounded tile of scores at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from njt.attention.call import Call
from njt.attention.facts import TRANSFORMS, CallFacts, Environment, trains
from njt.kernels.attention import attention, attention_qkvpacked, pair_attention
from njt.kernels.attention.ops import Results, needs_grad
from njt.kernels.attention.regimes import MOST_HEAD_SIZE
from njt.kernels.common import triton_switch

_NOT_WITH_PAIRS = "alibi_slopes", "max_scores", TRANSFORMS


@dataclass
class _OwnBackend:
    kernel_reasons: Callable[[CallFacts, Environment], Iterable[str]]
    needs_adjacent_features: bool = False  # or it copies the operand, gaps and all
    takes_pair_masks: bool = False

    def unsupported_reasons(self, facts: CallFacts, environment: Environment) -> Iterator[str]:
        yield from self.kernel_reasons(facts, environment)
        if facts.pair_mask and not self.takes_pair_masks:
            yield "it has no attn_mask that varies with the query"
        elif facts.pair_mask:
            lacking = [name for name in facts.unfused if name in _NOT_WITH_PAIRS]
            if lacking := [*lacking, *["lse"] * facts.lse, *["sinks"] * facts.sinks]:
                yield f"with a mask for each pair it has no {' or '.join(lacking)}"
        if facts.learns_slopes:
            yield "it gives no gradient for alibi_slopes"

    def reads_gaps(self, call: Call) -> bool:
        if self.needs_adjacent_features and (call.k.stride(2) != 1 or call.v.stride(2) != 1):
            return False
        # Backward has no pages, and makes gradients of the buffers' size even if none is wanted.
        if trains(call) and (call.page_table is not None or not needs_grad(call.k, call.v)):
            return False
        return call.key_bias is None and call.pair_bias is None  # which hold only the real keys

    def run(self, call: Call) -> Results:
        if (bias := call.with_one_bias().pair_bias) is not None:
            offsets = call.queries.offsets, call.keys.offsets
            return pair_attention(call.q, call.k, call.v, bias, *offsets, call.options), None, None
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


def _native_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if not environment.native:
        yield "njt's C++ kernels are not loaded"


def _triton_reasons(facts: CallFacts, environment: Environment) -> Iterator[str]:
    if facts.dtype not in triton_switch.DTYPES["attention"]:
        yield f"it takes float32, float16 and bfloat16, not {facts.dtype}"
    elif triton_switch.group_name("attention", facts.dtype) not in environment.triton.passed:
        yield f"it is off. {triton_switch.ADVICE}"
    if (size := max(facts.head_size, facts.value_size)) > MOST_HEAD_SIZE:
        yield f"it takes heads of at most {MOST_HEAD_SIZE}, not {size}"
    if facts.too_many_rows:
        yield "it takes fewer than 2^30 rows"


native = _OwnBackend(_native_reasons, takes_pair_masks=True)
triton = _OwnBackend(_triton_reasons, needs_adjacent_features=True)
tiled = _OwnBackend(lambda facts, environment: ())
