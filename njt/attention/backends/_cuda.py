"""What the backends on PyTorch's varlen CUDA kernels have in common."""

from collections.abc import Iterator

import torch

from njt.attention.call import Call
from njt.attention.facts import CallFacts, Environment, trains
from njt.kernels.attention import cuda_attention
from njt.kernels.attention.cuda_adapters import Launch
from njt.kernels.attention.cuda_launch import has_aligned_layout, padded_head_sizes
from njt.kernels.attention.ops import Results

HALF = (torch.float16, torch.bfloat16)


def unsupported_reasons(
    facts: CallFacts, environment: Environment, oldest: tuple[int, int], newest: tuple[int, int]
) -> Iterator[str]:
    assert environment.capability is not None
    if not oldest <= environment.capability <= newest:
        yield "it runs on sm{}{} to sm{}{}, not sm{}{}".format(
            *oldest, *newest, *environment.capability
        )
    if facts.unfused:
        yield f"it has no {' or '.join(facts.unfused)}"
    if facts.too_many_rows:
        yield "it takes fewer than 2^30 rows"
    if facts.too_many_sequences:
        yield "it takes at most 65,535 sequences"


def head_size(kernel: str, facts: CallFacts) -> int:
    return max(padded_head_sizes(kernel, facts.dtype, facts.head_size, facts.value_size))


def reads_gaps(kernel: str, call: Call) -> bool:
    """Whether the kernel reads keys with gaps in place.

    Backward cannot skip gaps, and padding or aligning the heads would copy the gaps too.
    """
    sizes = call.k.shape[2], call.v.shape[2]
    if call.page_table is not None and kernel != "flash":
        return False
    if trains(call) or padded_head_sizes(kernel, call.k.dtype, *sizes) != sizes:
        return False
    return has_aligned_layout(call.k) and has_aligned_layout(call.v)


def run(kernel: str, call: Call) -> Results:
    queries, keys = call.queries, call.keys
    # In a graph the op is given the offsets as they came in, which lead it to the longest length.
    q_offsets, k_offsets = (s.offsets if s.traced else s.offsets32 for s in (queries, keys))
    launch = Launch(
        kernel,
        q_offsets,
        k_offsets if call.key_starts is None else call.key_starts,
        None if call.key_starts is None else keys.lengths,
        queries.max_length_bound,
        keys.max_length_bound,
        unpaired=queries is not keys and (queries.may_have_empty or keys.may_have_empty),
        options=call.options,
        page_table=call.page_table,
        page_size=call.page_size,
    )
    return cuda_attention(call.q, call.k, call.v, launch, call.sinks)
