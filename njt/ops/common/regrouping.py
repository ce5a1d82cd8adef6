"""Reshapes around two ragged dims, which are copies.

When one of the two is split or merged, a position in the whole dim is
`(outer * length + position) * inners + inner`.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import gcd, prod

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, guard_or_false, require
from njt.core.tensor import JaggedTensor
from njt.kernels.common.indexing import copy_to_rows_
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.layouts import with_affine_lengths, with_lengths


def _rows(whole: Layout, parts: Layout, dim: int, outers: Size, inners: Size) -> Tensor:
    """For each cell of `parts`, its `(outers, inners)` rows in `whole`. Both number dims alike."""
    coords = {d: coord[:, None, None] for d, coord in coordinates_of(parts).items()}
    outer, inner = (torch.arange(n, device=coords[0].device) for n in (outers, inners))
    lengths = look_up(parts.ragged_at(dim).lengths, coords[0])
    coords[dim] = (outer.unsqueeze(1) * lengths + coords[dim]) * inners + inner
    return flat_index(whole, coords).flatten()


def split_ragged_dim(
    x: JaggedTensor, dim: int, before: Sequence[Size], after: Sequence[Size]
) -> JaggedTensor:
    """`x.unflatten(dim, (*before, -1, *after))`."""
    layout, outers, inners = x._layout, prod(before), prod(after)
    factor, whole = outers * inners, layout.ragged_at(dim)
    whole.require(
        lambda lengths: lengths % factor == 0, f"dim {dim} must be a multiple of {factor}"
    )
    parts = with_lengths(layout, dim, whole.scaled(1, factor), layout.total // factor)
    data = buffer_of(x).index_select(layout.dim, _rows(layout, parts, dim, outers, inners))
    data = data.unflatten(layout.dim, (parts.total, factor)).movedim(layout.dim + 1, -1)
    added = len(before) + len(after)
    places = [dim + at for at in range(added + 1) if at != len(before)]
    data = data.view(*data.shape[:-1], *before, *after).movedim(list(range(-added, 0)), places)
    return wrap(data, parts.moved(lambda d: d + (len(before) if d == dim else added * (d > dim))))


def merge_with_ragged_dim(x: JaggedTensor, start: int, end: int) -> JaggedTensor:
    """`x.flatten(start, end)`, where exactly one of those dims is ragged."""
    data, layout = to_packed(x)
    (dim,) = (d for d in layout.dims if start <= d <= end)
    outers, inners = prod(data.shape[start:dim]), prod(data.shape[dim + 1 : end + 1])
    places = [d for d in range(start, end + 1) if d != dim]
    parts = layout.without_dims(places)
    whole = with_affine_lengths(parts, start, outers * inners, 0)
    data = data.movedim(places, [parts.dim + 1 + at for at in range(len(places))])
    data = data.flatten(parts.dim, parts.dim + len(places))
    rows = _rows(whole, parts, start, outers, inners)
    return wrap(copy_to_rows_(torch.empty_like(data), parts.dim, rows, data), whole)


def merges_as_view(x: JaggedTensor, start: int, end: int) -> bool:
    """Whether the dims that `merge_with_ragged_dim` joins would follow one another in memory."""
    layout, data = x._layout, x._data
    dims = [
        d
        for d in range(start, end + 1)
        if d in layout.dims or not guard_or_false(data.shape[d] == 1)
    ]

    def follows(outer: int, inner: int) -> bool:
        if layout.gaps is not None or outer == layout.dim or inner == layout.minor_dim:
            return False
        stride = data.stride(layout.dim if outer == layout.minor_dim else outer)
        return guard_or_false(stride == data.stride(inner) * data.shape[inner])

    return all(follows(*pair) for pair in pairwise(dims))


def reshaped_copy(x: JaggedTensor, layout: Layout, shape: Sequence[Size]) -> JaggedTensor:
    """Each sequence's elements, in their order, as packed values of `shape` in `layout`."""
    data, own = to_packed(x)
    source, target = _parts(data.shape, own), _parts(shape, layout)
    # What both shapes have in front, and at the end, needs no index.
    before, after = (_common_factor(source[at], target[at]) for at in (0, 2))
    taken, wanted = (
        _places(each, parts[0] // before, parts[1], parts[2] // after)
        for each, parts in ((own, source), (layout, target))
    )
    rows = torch.arange(taken.shape[0], device=taken.device)
    rows = torch.empty_like(rows).index_copy_(0, taken, rows).index_select(0, wanted)
    cells = data.transpose(own.dim, min(own.dims)).reshape(before, taken.shape[0], after)
    moved = list(shape)
    moved[layout.dim], moved[min(layout.dims)] = moved[min(layout.dims)], moved[layout.dim]
    result = cells.index_select(1, rows).view(moved).transpose(layout.dim, min(layout.dims))
    return wrap(result, layout)


def require_as_many_elements(own: Layout, width: Size, other: Layout, other_width: Size) -> None:
    """`width` is the number of elements in one row or cell."""
    require(own.ragged.count == other.ragged.count, lambda: "the batch size cannot change")
    own.blocks.require(
        lambda lengths: lengths * width == other.blocks.lengths_beside(lengths) * other_width,
        "the shape must keep the number of elements in each sequence",
    )


def _parts(shape: Sequence[Size], layout: Layout) -> tuple[Size, Size, Size]:
    """The products of the sizes before, between and after the ragged dims."""
    first, last = min(layout.dims), max(layout.dims)
    return prod(shape[1:first]), prod(shape[first + 1 : last]), prod(shape[last + 1 :])


def _common_factor(a: Size, b: Size) -> Size:
    if type(a) is type(b) is int:
        return gcd(a, b) or 1
    return a if guard_or_false(a == b) else 1


def _places(layout: Layout, before: Size, between: Size, after: Size) -> Tensor:
    """Where each of `(before, cells, between, after)` lies when the sequences follow each other."""
    coords = {dim: coord[:, None, None] for dim, coord in coordinates_of(layout).items()}
    outer, middle, inner = (
        torch.arange(n, device=coords[0].device) for n in (before, between, after)
    )
    first, last = min(layout.dims), max(layout.dims)
    lengths = look_up(layout.ragged_at(first).lengths, coords[0])
    places = outer[:, None, None, None] * lengths + coords[first]
    if layout.grid is not None:
        lengths = look_up(layout.ragged_at(last).lengths, coords[0])
        places = (places * between + middle[:, None]) * lengths + coords[last]
    starts = look_up(layout.blocks.offsets, coords[0]) * (before * between)
    return ((starts + places) * after + inner).flatten()


def is_channels_last(x: JaggedTensor) -> bool:
    """So are the results of njt's kernels for images, where the dense ones are contiguous."""
    data, layout = x._data, x._layout
    is_inner = guard_or_false(data.shape[1] > 1) and guard_or_false(data.stride(1) == 1)
    return layout.dims == (2, 3) and is_inner
