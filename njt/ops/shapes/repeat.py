"""`repeat`, `tile` and `repeat_interleave`."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.checks import require_all
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import as_sizes, guard_or_false, read_size, require, wrap_dim
from njt.core.structure.validation import readable
from njt.core.tensor import JaggedTensor
from njt.ops.common.dims import is_feature, on_features
from njt.ops.common.indexing.advanced_index import pick_sequences
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.indexing.indices import as_int, host_or_device, on_device
from njt.ops.common.indexing.remapping import remapped
from njt.ops.common.layouts import with_lengths

# Repeating


@rule("repeat tile")
def _repeat(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    times = as_sizes([*args, *kwargs.values()])
    if name_of(op) == "tile":
        times = [1] * (x.ndim - len(times)) + times
    if len(times) != x.ndim:
        raise RuntimeError(f"expected {x.ndim} counts, since the batch dim must stay first")
    for count in times:
        require(count >= 0, lambda: "a count is negative")
    moved = [d for d in range(x.ndim) if not is_feature(x, d) and not guard_or_false(times[d] == 1)]
    counts = [count if is_feature(x, dim) else 1 for dim, count in enumerate(times)]
    if not moved or not all(guard_or_false(count == 1) for count in counts):
        x = on_features(x, lambda data: data.repeat(counts))
    for dim in moved:
        x = remapped(x, dim, torch.remainder, times[dim])
    return x


@rule("repeat_interleave")
def _repeat_interleave(
    op: Op, x: Tensor, repeats: Any = None, dim: Any = None, output_size: Any = None
) -> Tensor:
    if not isinstance(x, JaggedTensor) or repeats is None:
        raise RuntimeError("jagged counts can only repeat the positions of a jagged tensor")
    if dim is None:
        counts = repeats.flatten() if isinstance(repeats, JaggedTensor) else repeats
        return x.flatten().repeat_interleave(counts, output_size=output_size)
    dim, layout = wrap_dim(dim, x.ndim), x._layout
    if isinstance(repeats, JaggedTensor) and dim not in layout.dims:
        raise RuntimeError("jagged counts can only repeat positions of a ragged dim")
    if is_feature(x, dim):
        return on_features(
            x, lambda data: data.repeat_interleave(repeats, dim, output_size=output_size)
        )
    if dim and output_size is not None:
        raise RuntimeError(
            "output_size cannot be given for a ragged dim, since each sequence has its own"
        )
    if not isinstance(repeats, JaggedTensor) and isinstance(repeats, Tensor):
        if repeats.ndim > 1:
            raise RuntimeError("dense counts must be a vector")
        repeats = (
            as_int(repeats) if guard_or_false(repeats.numel() == 1) else host_or_device(repeats, x)
        )
    if not isinstance(repeats, Tensor):
        require(repeats >= 0, lambda: "repeats must not be negative")
        if output_size is not None:
            require(output_size == repeats * x.size(0), lambda: "output_size is wrong")
        return remapped(x, dim, lambda position, _: position // repeats, repeats)
    if dim:
        return _repeat_positions(x, repeats, dim)
    require(repeats.shape[0] == x.size(0), lambda: "expected one count for each sequence")
    repeats = readable(repeats)  # the size of the result depends on them
    _require_counts(repeats, torch.arange(x.size(0), device=repeats.device))
    total = read_size(repeats.sum()) if output_size is None else output_size
    sequences = torch.repeat_interleave(repeats.long(), output_size=total)
    return pick_sequences(buffer_of(x), layout, sequences)


def _require_counts(counts: Tensor, sequences: Tensor) -> None:
    if counts.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"repeats must be int64 or int32, got {counts.dtype}")
    requirement = "repeats must not be negative"
    describe = f"{requirement}, but sequence {{}} has {{}}".format
    require_all(counts >= 0, requirement, describe, sequences, counts, error=RuntimeError)


def _repeat_positions(x: JaggedTensor, repeats: Tensor, dim: int) -> Tensor:
    """`repeats` has a count for each position: it is `(B, j)`, or as long as every sequence."""
    layout, whole = x._layout, x._layout.ragged_at(dim)
    if not isinstance(repeats, JaggedTensor):
        size = repeats.shape[0]
        whole.require(lambda lengths: lengths == size, "expected one count for each position")
        counts = look_up(on_device(repeats, x.device), whole.positions)
    elif repeats.ndim != 2:
        raise RuntimeError("jagged counts must have the shape (B, j)")
    else:
        whole.require_same(repeats._layout.ragged)
        counts = to_packed(repeats)[0].squeeze(0)
    _require_counts(counts, whole.ids)
    offsets = look_up(torch.nn.functional.pad(counts.cumsum(0), (1, 0)), whole.offsets)
    ragged = Ragged.from_offsets(offsets)
    sources = whole.positions.repeat_interleave(counts, output_size=ragged.total)
    result = with_lengths(layout, dim, ragged)
    coords = coordinates_of(result)
    coords[dim] = look_up(sources, look_up(offsets, coords[0]) + coords[dim])
    return wrap(buffer_of(x).index_select(layout.dim, flat_index(layout, coords)), result)
