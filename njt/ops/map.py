"""`njt.map`: dense code on one sequence at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from njt.core.errors import public
from njt.ops.common.fallback import batch_results, naming_sequence


@public
def map(fn: Callable[..., Any], *batches: Any, jagged_dim: int | None = None) -> Any:
    """Call `fn` on each sequence, and join the results into a batch. Gradients flow through.

    This is a Python loop. Use it for a function that njt has no rule for.

    Args:
        fn: Takes one sequence of each batch, without the batch dim. It returns a tensor or a tuple
            of tensors.
        batches: Jagged or dense tensors with the same batch size.
        jagged_dim: The ragged dim of the result, or 0 for a dense result. By default, the result
            is ragged in the one or two dims whose sizes vary. If all the inputs have equal
            lengths, njt has to infer it: the result is ragged like an input of the same shape, or
            in a dim of that length that matches no feature dim. Otherwise it is dense.

    Examples:
        >>> x = njt.nested_tensor([[1, 2, 3], [4]])
        >>> njt.map(lambda row: torch.cat([row, row.sum()[None]]), x).tolist()
        [[1, 2, 3, 6], [4, 4]]
    """
    if not batches or not all(isinstance(batch, Tensor) for batch in batches):
        raise TypeError("expected one or more batches")
    counts = {len(batch) for batch in batches}
    if len(counts) > 1:
        raise RuntimeError(f"the batches hold different numbers of sequences: {sorted(counts)}")
    if counts == {0}:
        raise RuntimeError(
            "an empty batch has no sequence to call fn on, so the result's shape is unknown"
        )
    results = []
    for at, parts in enumerate(zip(*batches)):
        with naming_sequence(at):
            results.append(fn(*parts))
    return batch_results(results, batches, jagged_dim)
