"""`njt.map`: dense code on one sequence at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from njt.core.errors import public
from njt.ops.common.fallback import batch_results, naming_sequence


@public
def map(fn: Callable[..., Any], *batches: Any, jagged_dim: int | None = None) -> Any:
    """Call `fn` on each sequence, without the batch dim, and batch the results.

    `batches` are jagged or dense tensors of one batch size. `fn` returns a tensor or a tuple of
    tensors, and gradients flow through. A result is ragged in the dims, at most two, whose size
    varies. If all the lengths are equal, it is ragged as an input of the same shape is, or else
    where it has that length and no feature dim of an input does. Otherwise it is dense.
    `jagged_dim` names the ragged dim whatever the sizes are, and 0 asks for a dense result.
    """
    if not batches or not all(isinstance(batch, Tensor) for batch in batches):
        raise TypeError("expected one or more batches")
    counts = {len(batch) for batch in batches}
    if len(counts) > 1:
        raise RuntimeError(f"the batches hold different numbers of sequences: {sorted(counts)}")
    if counts == {0}:
        raise RuntimeError("an empty batch gives fn nothing to show the result's shape on")
    results = []
    for at, parts in enumerate(zip(*batches)):
        with naming_sequence(at):
            results.append(fn(*parts))
    return batch_results(results, batches, jagged_dim)
