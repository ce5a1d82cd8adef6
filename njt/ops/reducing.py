"""The one mechanism behind every reduction. It sorts a call by the dims that it reduces."""

from collections.abc import Callable
from math import prod
from typing import Any

from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.ragged import Ragged
from njt.core.sizes import known, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.ops.along import Along, to_rows

# Takes the joined data and the dims, and keeps them with size 1.
DenseReduction = Callable[[Tensor, list[int]], Any]
# Takes (total, ...) rows and their segments, and gives (count, ...).
SegmentReduction = Callable[[Tensor, Ragged], Any]


def chosen_dims(x: JaggedTensor, dim: Any) -> list[int]:
    """The dims that a `dim` argument names. None and an empty list name them all."""
    if dim is None or (isinstance(dim, (list, tuple)) and not dim):
        return list(range(x.ndim))
    return sorted(wrap_dims(dim, x.ndim))


def reduce_dims(
    x: JaggedTensor,
    dim: Any,
    keepdim: bool,
    dense: DenseReduction,
    per_segment: SegmentReduction,
    needs_elements: bool = False,
) -> Any:
    """Reduce `x`, by `dense` unless the lengths matter. Either function may return a tuple."""
    layout, dims = x._layout, chosen_dims(x, dim)
    ragged_dims = [dim for dim in layout.dims if dim in dims]
    if dims[0] == 0 and len(ragged_dims) < len(layout.dims):
        raise RuntimeError(
            "the batch dim can only be reduced together with the ragged dim, because the "
            "sequences do not line up"
        )
    if dims[0] == 0:
        return _each(dense(unpack(x)[0], dims), lambda out: out if keepdim else out.squeeze(dims))
    if not ragged_dims:
        data, layout = unpack(x)
        if keepdim:
            return _each(dense(data, dims), lambda out: wrap(out, layout))
        return _each(
            dense(data, dims), lambda out: wrap(out.squeeze(dims), layout.without_dims(dims))
        )

    if needs_elements:
        _require_elements(x, ragged_dims)
    if len(ragged_dims) == 2:
        data, layout = unpack(x)
        rows, segments = to_rows(data, layout.dim), layout.blocks
        place = lambda results: results.unsqueeze(layout.dim)  # noqa: E731
    else:
        along = Along(x, ragged_dims[0])
        layout, rows, segments, place = along.layout, along.rows, along.segments, along.each_segment
    if len(dims) == 1 and layout.grid is None and not keepdim:
        return per_segment(rows, segments)
    features = [dim - (dim > layout.dim) for dim in dims if dim not in layout.dims]

    def finish(results: Tensor) -> Tensor:
        for feature in features:
            results = results.unsqueeze(feature)
        return place(results) if keepdim else place(results).squeeze(dims)

    return _each(per_segment(*_fold(rows, segments, features)), finish)


def _each(results: Any, finish: Callable[[Tensor], Tensor]) -> Any:
    return finish(results) if isinstance(results, Tensor) else tuple(map(finish, results))


def _require_elements(x: JaggedTensor, ragged_dims: list[int]) -> None:
    layout = x._layout
    requirement = "this reduction needs at least one element (njt.reduce can supply a value)"
    for dim in ragged_dims:
        layout.ragged_at(dim).require_at_least(1, requirement, IndexError)


def _fold(rows: Tensor, segments: Ragged, features: list[int]) -> tuple[Tensor, Ragged]:
    """Make some feature dims of `rows` part of each segment."""
    if not features:
        return rows, segments
    factor = prod(rows.shape[feature] for feature in features)
    folded = rows.movedim(features, list(range(1, len(features) + 1))).flatten(0, len(features))
    if known(factor == 1):
        return folded, segments
    return folded, Ragged(segments.offsets * factor, segments.total * factor)


def as_column(per_segment: Tensor, like: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the first dim of `like`."""
    return per_segment.view(per_segment.shape[0], *[1] * (like.ndim - 1))
