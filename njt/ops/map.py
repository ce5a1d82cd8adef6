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
    varies or always equals an input's length; if there are none, it is dense. That is a guess
    when all the lengths are equal: `jagged_dim` settles it, and 0 asks for a dense result.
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
