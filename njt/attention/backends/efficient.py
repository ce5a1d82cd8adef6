"""PyTorch's varlen memory-efficient attention."""

from collections.abc import Iterator

import torch

from njt.attention.backends import _cuda
from njt.attention.call import Call, Results
from njt.attention.facts import Environment, Problem


def objections(problem: Problem, environment: Environment) -> Iterator[str]:
    yield from _cuda.objections(problem, environment, (5, 0), (12, 1))
    assert environment.capability is not None
    if problem.dtype not in (*_cuda.HALF, torch.float32):
        yield f"it takes float32, float16 and bfloat16, not {problem.dtype}"
    if problem.dtype is torch.bfloat16 and environment.capability < (8, 0):
        yield "it takes bfloat16 only from sm80"
    if _cuda.head_size("efficient", problem) > 65536:
        yield "it takes heads of at most 65,536"
    if problem.dropout:
        yield "on packed sequences its backward may drop other weights than its forward"
    if not problem.fits_top_left:
        yield "its bottom-right mask is wrong where there are more queries than keys"
    if problem.windowed and not (problem.causal and problem.same_lengths):
        yield "it has windows only for causal attention over equal lengths"


def reads_gaps(call: Call) -> bool:
    # Shared heads are copied for each query head, and that would copy the gaps too.
    return call.q.shape[1] == call.k.shape[1] and _cuda.reads_gaps("efficient", call)


def run(call: Call) -> Results:
    return _cuda.run("efficient", call)
