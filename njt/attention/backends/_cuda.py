"""What the backends on PyTorch's varlen CUDA kernels have in common."""

from collections.abc import Iterator

import torch

from njt.attention.call import Call, Results
from njt.attention.facts import Environment, Problem, trains
from njt.kernels.cuda_attention import cuda_attention, padded_head_sizes

HALF = (torch.float16, torch.bfloat16)


def objections(
    problem: Problem, environment: Environment, oldest: tuple[int, int], newest: tuple[int, int]
) -> Iterator[str]:
    assert environment.capability is not None
    if not oldest <= environment.capability <= newest:
        yield "it runs on sm{}{} to sm{}{}, not sm{}{}".format(
            *oldest, *newest, *environment.capability
        )
    if problem.unfused:
        yield f"it has no {' or '.join(problem.unfused)}"
    if problem.too_many_rows:
        yield "it takes fewer than 2^31 rows"
    if problem.too_many_sequences:
        yield "it takes at most 65,535 sequences"


def head_size(kernel: str, problem: Problem) -> int:
    return max(padded_head_sizes(kernel, problem.dtype, problem.head_size, problem.value_size))


def reads_gaps(kernel: str, call: Call) -> bool:
    """Backward cannot skip gaps, and padding the heads would copy the gaps too."""
    sizes = call.k.shape[2], call.v.shape[2]
    return not trains(call) and padded_head_sizes(kernel, call.k.dtype, *sizes) == sizes


def run(kernel: str, call: Call) -> Results:
    q, k, v, rows, columns, options = call[:6]
    gaps = call.key_starts is not None
    # In a graph the op is given the offsets as they came in, which lead it to the longest length.
    q_offsets, k_offsets = (s.offsets if s.traced else s.offsets32 for s in (rows, columns))
    out, lse = cuda_attention(
        kernel,
        q,
        k,
        v,
        q_offsets,
        k_offsets if call.key_starts is None else call.key_starts,
        rows.max_length_bound,
        columns.max_length_bound,
        k_lengths=columns.lengths if gaps else None,
        scale=max(int(q.shape[2]), 1) ** -0.5 if options.scale is None else options.scale,
        window=(options.left, options.right),
        dropout_p=options.dropout_p,
        unpaired=rows is not columns and (rows.may_have_empty or columns.may_have_empty),
        want_lse=options.want_lse,
    )
    return out, lse, None
