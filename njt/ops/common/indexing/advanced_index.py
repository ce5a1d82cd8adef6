"""Reading and writing the elements that tensors of indices pick, in any dims of a batch."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.core.autograd.link import wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor
from njt.ops.common.broadcasting import align, broadcast
from njt.ops.common.indexing.coordinates import (
    Coordinates,
    coordinates_of,
    flat_index,
    look_up,
    lying_along,
)
from njt.ops.common.indexing.indices import (
    in_range,
    in_sequences,
    on_device,
    require_positions,
    whole_sequences,
)
from njt.ops.common.layouts import for_each_sequence, layout_of, ragged_in

_BATCH_FIRST = "the batch dim must stay first, but these indices would put another dim before it"
JAGGED_INDICES_FIRST = (
    "jagged indices bring the batch dim with them, so they must come first. To look up positions "
    "within each sequence, use gather, or x[torch.arange(len(x))[:, None], positions]"
)


def dims_before_indices(indexed: Collection[int], kept: list[int]) -> int:
    """Where the dims of the indices go in the result: in place if they adjoin, else in front."""
    if not indexed or any(min(indexed) < dim < max(indexed) for dim in kept):
        return 0
    return sum(dim < min(indexed) for dim in kept)


def layout_of_sequences(
    layout: Layout, sequences: Tensor, dims: dict[int, int], times: Size | None = None
) -> Layout:
    """The lengths of these sequences, in the ragged dims that `dims` maps to new ones.

    If each sequence is known to appear as many `times` as the others, no total is read.
    """

    def total(whole: Layout | Ragged) -> Size | None:
        return None if times is None else whole.total * times

    def picked(ragged: Ragged) -> Ragged:
        if sequences.is_cpu and ragged.is_on_host:
            lengths = look_up(ragged.lengths_beside(sequences), sequences)
            return Ragged.from_lengths(lengths, total(ragged)).to(ragged.device)
        lengths = look_up(ragged.lengths, on_device(sequences, ragged.device))
        return Ragged.from_lengths(lengths, total(ragged), ragged.known_bound)

    return layout_of({new: picked(layout.ragged_at(d)) for d, new in dims.items()}, total(layout))


def pick_sequences(
    data: Tensor, layout: Layout, sequences: Tensor, times: Size | None = None
) -> JaggedTensor:
    """A copy of the sequences with these numbers, which are in range and may be on the host."""
    result = layout_of_sequences(layout, sequences, {dim: dim for dim in layout.dims}, times)
    coords = coordinates_of(result)
    coords[0] = look_up(on_device(sequences, data.device), coords[0])
    return wrap(data.index_select(layout.dim, flat_index(layout, coords)), result)


def _row_of_each(layout: Layout, points: dict[int, Size]) -> Tensor | None:
    """The rows of `x[:, 0]` or `x[:, -1]`, if the host knows that each sequence has that one."""
    ragged, point = layout.ragged, points.get(layout.dim)
    if not (layout.is_plain and type(point) is int and ragged.is_on_host):
        return None
    if ragged.min_length <= (point if point >= 0 else -point - 1):
        return None
    return (ragged.starts if point >= 0 else ragged.offsets[1:]) + point


class AdvancedIndex:
    """What `x[key]` picks, for int64 `indices` in some dims, and ints in some ragged ones.

    `layout` is that of the result, or None if it is dense. `rows` broadcasts to its packed values.
    Dense indices may be on the host, which then checks them.
    """

    def __init__(
        self,
        data: Tensor,
        layout: Layout,
        indices: dict[int, Tensor],
        points: dict[int, Size] | None = None,
        from_end: bool = True,
    ) -> None:
        points = points or {}
        kept = [dim for dim in range(data.ndim) if dim not in indices and dim not in points]
        kept_ragged = [dim for dim in layout.dims if dim in kept]
        front = dims_before_indices(indices, kept)
        self.layout: Layout | None = None
        if any(isinstance(index, JaggedTensor) for index in indices.values()):
            if 0 in kept or kept_ragged:
                raise IndexError(JAGGED_INDICES_FIRST)
            packed, self.layout = broadcast(
                [on_device(index, data.device) for index in indices.values()]
            )
            indices = dict(zip(indices, packed))
        width = max((index.ndim for index in indices.values()), default=0)
        self.ndim = ndim = len(kept) + width
        new_dim = {dim: k if k < front else k + width for k, dim in enumerate(kept)}

        self._one_each = None if indices or not from_end else _row_of_each(layout, points)
        if self._one_each is not None:
            coords, self.rows = {}, lying_along(self._one_each, 0, ndim)
        else:
            lead, trail = front + width, [None] * (len(kept) - front)
            coords = {
                dim: index[(*[None] * (lead - index.ndim), ..., *trail)]
                for dim, index in indices.items()
            }
            coords = self._completed(coords, points, data, layout, new_dim, from_end)
            self.rows = flat_index(layout, coords)
        features = [dim for dim in range(1, data.ndim) if dim not in layout.dims]
        self._columns = [coords[dim] for dim in features if dim in indices]
        self._whole = [new_dim[dim] for dim in features if dim in kept]
        # The rows come first, then the other indexed dims, the whole ones, and those of size 1.
        features.sort(key=kept.__contains__)
        self._order = [layout.dim, *features, 0, *layout.dims[1:]]
        self._ones = list(range(1 + len(features), data.ndim))

    def _completed(
        self,
        coords: Coordinates,
        points: dict[int, Size],
        data: Tensor,
        layout: Layout,
        new_dim: dict[int, int],
        from_end: bool,
    ) -> Coordinates:
        """Checked coordinates in the batch dim and each ragged one. `new_dim` has the kept dims."""
        count, where, ndim = layout.ragged.count, layout.ragged.checked_on, self.ndim
        kept_ragged = [dim for dim in layout.dims if dim in new_dim]
        for dim, point in points.items():
            coords[dim] = torch.full([1] * ndim, point, dtype=torch.int64, device=where)
        if 0 in new_dim:
            coords[0] = lying_along(torch.arange(count, device=where), new_dim[0], ndim)
        elif kept_ragged:
            coords[0] = whole_sequences(coords[0], layout.ragged, from_end)
        else:
            coords[0] = in_range(coords[0], count, 0, None, from_end)
        for dim in layout.dims:
            if dim in coords:
                ragged = layout.ragged_at(dim)
                if 0 in new_dim:
                    require_positions(ragged, dim, coords[dim])
                coords[dim] = in_sequences(coords[dim], ragged, dim, coords[0], from_end)
        picked = None if 0 in new_dim else coords[0]
        if not data.is_cpu:
            coords = {dim: on_device(coord, data.device) for dim, coord in coords.items()}
        if kept_ragged:
            if new_dim.get(0, 0) != 0:
                raise IndexError(_BATCH_FIRST)
            dims = {dim: new_dim[dim] for dim in kept_ragged}
            self._keep_ragged_dims(layout, coords, dims, picked)
        return coords

    def _keep_ragged_dims(
        self, layout: Layout, coords: Coordinates, dims: dict[int, int], picked: Tensor | None
    ) -> None:
        """Make the result jagged, and turn coordinates per sequence into those per row of it."""
        if picked is not None:
            if not all(guard_or_false(size == 1) for size in picked.shape[1:]):
                raise IndexError("this index of sequences would give the result two batch dims")
            firsts = (coord.new_empty(coord.shape[0], 0) for coord in coords.values())
            sequences = picked.flatten().expand(torch.broadcast_tensors(*firsts)[0].shape[0])
            result = layout_of_sequences(layout, sequences, dims)
        else:
            raggeds = {new: layout.ragged_at(old) for old, new in dims.items()}
            result = layout_of(raggeds, layout.total)
        own = coordinates_of(result)
        for dim, coord in coords.items():
            if not guard_or_false(coord.shape[0] == 1):
                coords[dim] = coord.index_select(0, own[0]).transpose(0, result.dim)
        for old, new in dims.items():
            coords[old] = lying_along(own[new], result.dim, self.ndim)
        self.layout = result

    def _swap_whole_dims(self, tensor: Tensor) -> Tensor:
        """Swap the dims that indexing leaves last with their stand-ins of size 1."""
        for k, dim in enumerate(self._whole):
            tensor = tensor.transpose(dim, self.ndim + k)
        return tensor

    def read(self, data: Tensor) -> Tensor:
        table = data.permute(self._order).squeeze(self._ones)
        if self._one_each is not None:
            return table.index_select(0, self._one_each)
        found = table[(self.rows, *self._columns)] if self._columns else look_up(table, self.rows)
        found = self._swap_whole_dims(found).squeeze(list(range(self.ndim, found.ndim)))
        found = found.contiguous()
        return found if self.layout is None else wrap(found, self.layout)

    def write(self, data: Tensor, value: Tensor, accumulate: bool = False) -> None:
        value = broadcast_value(value, self.layout, self.ndim)[(..., *[None] * len(self._whole))]
        # In a graph a write through this view changes the strides of `data`, and torch 2.14
        # counts on each pass seeing the same ones.
        target = data.clone() if is_traced(data) else data
        table = target.permute(self._order).squeeze(self._ones)
        table.index_put_((self.rows, *self._columns), self._swap_whole_dims(value), accumulate)
        if target is not data:
            data.copy_(target)


def broadcast_value(value: Any, layout: Layout | None, ndim: int) -> Tensor:
    """A value to assign, as `ndim` dims that broadcast to a target in `layout`, or a dense one."""
    if isinstance(value, JaggedTensor):
        if layout is None:
            raise RuntimeError("the indices pick a dense tensor, so the value cannot be jagged")
        return align(value, layout, ndim)
    while value.ndim > ndim and guard_or_false(value.shape[0] == 1):
        value = value.squeeze(0)
    if value.ndim > ndim:
        raise RuntimeError(f"the value has {value.ndim} dims, but the target has {ndim}")
    value = value[(*[None] * (ndim - value.ndim), ...)]
    if layout is None:
        return value
    # As in x[:, :2] = dense, where every sequence is as long as the value.
    full = [dim for dim in layout.dims if not guard_or_false(value.shape[dim] == 1)]
    if full:
        value = wrap(*ragged_in(for_each_sequence(value, layout.ragged.count), full))
    return align(value, layout, ndim)
