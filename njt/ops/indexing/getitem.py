"""`x[key]` and `x[key] = value`, and the ops that spell them otherwise.

Ints, slices and None give a view, with one exception: an int in the only ragged dim picks rows that
no stride describes, so `x[:, 0]` is a dense copy. `x[:, 0] += 1` still works, being an assignment.
"""

import functools
from numbers import Integral
from typing import Any

import torch
from torch import SymInt, Tensor

from njt._torch.dispatch import dispatch_mode_count
from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, require
from njt.core.structure.validation import readable
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_dense_view
from njt.core.views.flat_tokens import flat_tokens
from njt.core.views.mutation import mutate, mutate_buffer, view_of
from njt.ops.common.broadcasting import broadcast
from njt.ops.common.indexing.advanced_index import (
    JAGGED_INDICES_FIRST,
    AdvancedIndex,
    broadcast_value,
    dims_before_indices,
    pick_sequences,
)
from njt.ops.common.indexing.coordinates import lying_along, nonzero, nonzero_coordinates
from njt.ops.common.indexing.indices import (
    as_int,
    as_positions,
    host_or_device,
    in_range,
    whole_sequences,
)
from njt.ops.common.indexing.keys import ALL, is_mask, items_of, without_ellipsis
from njt.ops.common.indexing.slices import line_at, sliced
from njt.ops.common.sequences import sequence_at, sequence_of

# Keys


def _is_int(item: Any) -> bool:
    return isinstance(item, (int, SymInt))


def _item(item: Any, x: Tensor) -> Any:
    """None, an ellipsis, a slice, an int, a mask, or a tensor of int64 with at least one dim."""
    if item is None or item is ... or isinstance(item, (slice, SymInt)) or type(item) is int:
        return item
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    if not isinstance(item, Tensor):
        try:
            item = torch.as_tensor(item, device="cpu")
        except (TypeError, RuntimeError):
            raise IndexError(f"a {type(item).__name__} is not an index") from None
        item = (
            item.long() if item.is_floating_point() and guard_or_false(item.numel() == 0) else item
        )
    if not is_mask(item):
        return host_or_device(as_positions(item), x) if item.ndim else as_int(item)
    if item.ndim == 0:
        raise IndexError("True and False are not indices of a batch; to add a dim, use None")
    return host_or_device(item.bool(), x)


def _items(key: Any, x: Tensor) -> list[Any]:
    """The items of a key, with slices in the place of an ellipsis."""
    return without_ellipsis([_item(item, x) for item in items_of(key)], x.ndim)


def _one_sequence(items: list[Any]) -> tuple[Size, tuple[Any, ...]] | None:
    """If the key has an int in the batch dim: that, and the key into the sequence."""
    for at, item in enumerate(items):
        if item is not None:
            return (item, (*items[:at], *items[at + 1 :])) if _is_int(item) else None
    return None


class _Target:
    """A batch after the parts of a key that give a view, and the parts that remain."""

    def __init__(self, data: Tensor, layout: Layout, items: list[Any]) -> None:
        self.indices: dict[int, Tensor] = {}
        self.points: dict[int, Size] = {}
        dim = 0
        for item in items:
            if item is None:
                if dim == 0:
                    raise IndexError("the batch dim must stay first")
                data = data.unsqueeze(dim)
                layout = layout.moved(lambda old, new=dim: old + (old >= new))  # type: ignore[misc]
            elif isinstance(item, slice):
                data, layout = sliced(data, layout, dim, item)
            elif is_mask(item):
                self.indices.update(enumerate(_mask_coordinates(item, data, layout, dim), dim))
                dim += item.ndim - 1
            elif isinstance(item, Tensor):
                self.indices[dim] = item
            elif dim in layout.dims:
                self.points[dim] = item
            else:
                data, layout = data.select(dim, item), layout.without_dims([dim])
                continue
            dim += 1
        self.data, self.layout = data, layout

    def advanced_index(self) -> AdvancedIndex:
        return AdvancedIndex(self.data, self.layout, self.indices, self.points)


def _check_mask(mask: Tensor, data: Tensor, layout: Layout, first: int) -> None:
    own = mask._layout if isinstance(mask, JaggedTensor) else None
    if own is not None and first != 0:
        raise IndexError("a jagged mask has the batch dim, so it must come first")
    for dim in range(first, first + mask.ndim):
        if own is not None and dim in own.dims:
            if dim not in layout.dims:
                raise IndexError(f"dim {dim} is ragged in the mask but not in the batch")
            layout.ragged_at(dim).require_same(own.ragged_at(dim))
            continue
        size = mask.size(dim - first)
        if dim in layout.dims:
            requirement = f"a mask must be as long as each sequence in dim {dim}"
            layout.ragged_at(dim).require(lambda n, size=size: n == size, requirement, IndexError)  # type: ignore[misc]
            continue
        wanted = data.shape[dim] if dim else layout.ragged.count
        if guard_or_false(size != wanted):
            raise IndexError(f"the mask has size {size} where dim {dim} has size {wanted}")
        require(size == wanted, lambda: "the mask has another shape")


def _mask_coordinates(mask: Tensor, data: Tensor, layout: Layout, first: int) -> list[Tensor]:
    _check_mask(mask, data, layout, first)
    if isinstance(mask, JaggedTensor):
        return nonzero_coordinates(mask)
    if first == 0 and mask.ndim == 1 and layout.ragged.is_on_host:
        mask = readable(mask)  # one wait then gives the new lengths too
    return list(nonzero(mask).unbind(1))


def _covers_ragged_dims(items: list[Any], layout: Layout) -> bool:
    """Whether the key is one mask, jagged in every dim that the batch is."""
    return (
        len(items) == 1
        and isinstance(items[0], JaggedTensor)
        and is_mask(items[0])
        and len(items[0]._layout.dims) == len(layout.dims)
    )


# A dense tensor, indexed by jagged indices


def _packed_key(table: Tensor, items: list[Any]) -> tuple[tuple[Any, ...], Layout, int]:
    """The key that picks the packed result, and the layout and number of dims of that."""
    if not any(isinstance(item, JaggedTensor) for item in items):
        raise RuntimeError("a dense tensor cannot hold a jagged value")
    if any(map(is_mask, items)):
        raise IndexError("a mask cannot index a dense tensor if it, or another index, is jagged")
    staying = [item for item in items if not _is_int(item)]
    indexed = [at for at, item in enumerate(staying) if isinstance(item, Tensor)]
    if dims_before_indices(indexed, [at for at in range(len(staying)) if at not in indexed]):
        raise IndexError(JAGGED_INDICES_FIRST)
    dense, layout = broadcast([staying[at] for at in indexed])
    width = max(index.ndim for index in dense)
    sequences = lying_along(layout.blocks.ids, layout.dim, width)
    key, dim = [], 0
    for item in items:
        if isinstance(item, Tensor):
            index, size = dense.pop(0), table.shape[dim]
            item = in_range(index[(*[None] * (width - index.ndim), ...)], size, dim, sequences)
        key.append(item)
        dim += item is not None
    return tuple(key), layout, width + len(staying) - len(indexed) + table.ndim - dim


# Reading


_BOUNDS = {int, type(None)}
_SMALL_BATCH = 2048  # rows and sequences


def _sliced_once(x: JaggedTensor, first: Any, piece: slice) -> Tensor | None:
    """`x[..., a:b]` and `x[:, a:b]`, which models take at every layer, without parsing a key."""
    layout, start, stop = x._layout, piece.start, piece.stop
    if piece.step is not None or type(start) not in _BOUNDS or type(stop) not in _BOUNDS:
        return None
    if layout.ragged.traced or layout.sequence_first:
        return None
    if first is ...:
        dim = x._data.ndim - 1
    elif type(first) is slice and first.start is first.stop is first.step is None:
        dim = 1
    else:
        return None
    if dim not in layout.dims:
        return view_of(x, buffer_of(x)[first, piece], layout)
    if dispatch_mode_count():  # selective checkpointing needs the same ops in both of its runs
        return None
    key = dim, start, stop
    for planned, window in layout.recent_slices:
        if planned == key:
            return view_of(x, buffer_of(x), window)
    window = sliced(x._data, layout, dim, piece)[1]
    if _is_worth_keeping(window, layout):
        layout.recent_slices = ((key, window), *layout.recent_slices[:1])
    return view_of(x, buffer_of(x), window)


def _is_worth_keeping(window: Layout, layout: Layout) -> bool:
    """A slice holds several indices a row, and only in a small batch does planning outweigh an op.

    A slice keeps no slices, which would chain. Off the CPU, the indices belong to one stream.
    """
    if window is layout or window.ragged.traced or layout.gaps is not None:
        return False
    return window.ragged.offsets.is_cpu and layout.total + layout.ragged.count <= _SMALL_BATCH


@rule("__getitem__")
def _get(op: Op | None, x: Tensor, key: Any) -> Tensor:
    is_pair = type(key) is tuple and len(key) == 2 and type(key[1]) is slice
    if is_pair and type(x) is JaggedTensor and (view := _sliced_once(x, *key)) is not None:
        return view
    items = _items(key, x)
    if not isinstance(x, JaggedTensor):
        key, layout, _ = _packed_key(x, items)
        return wrap(x[key], layout)
    layout = x._layout
    if (one := _one_sequence(items)) is not None:
        sequence = sequence_of(x, one[0])
        return sequence[one[1]] if one[1] else sequence
    if layout.dims == (1,) and _covers_ragged_dims(items, layout):
        data, layout = to_packed(x)
        _check_mask(items[0], data, layout, 0)
        rows, *columns = nonzero(to_packed(items[0])[0].squeeze(0)).unbind(1)
        data = data.squeeze(0)
        picked = data[(rows, *columns)] if columns else data.index_select(0, rows)
        return flat_tokens(
            picked, functools.partial(_picked, layout.ragged, rows), layout.ragged.count
        )
    target = _Target(buffer_of(x), layout, items)
    data, layout, indices, points = target.data, target.layout, target.indices, target.points
    if not indices and not points:
        return view_of(x, data, layout)
    if not indices and len(points) < len(layout.dims):
        return view_of(x, *line_at(data, layout, *points.popitem()))
    if not points and list(indices) == [0] and indices[0].ndim == 1:
        return pick_sequences(data, layout, whole_sequences(indices[0], layout.ragged))
    if indices:
        return target.advanced_index().read(data)

    def take(base: JaggedTensor) -> Tensor:
        own = _Target(buffer_of(base), base._layout, items)
        return own.advanced_index().read(own.data)

    return copied_dense_view(x, take, lambda base, value: _put(base, tuple(items), value))


def _picked(ragged: Ragged, rows: Tensor) -> Ragged:
    return Ragged.from_offsets(torch.searchsorted(rows.contiguous(), ragged.offsets))


def _as_key(indices: Any) -> tuple[Any, ...]:
    return tuple(ALL if index is None else index for index in indices)


@rule("aten.index aten._unsafe_index")
def _index(op: Op, x: Tensor, indices: Any) -> Tensor:
    result = _get(None, x, _as_key(indices))
    is_view = all(index is None or index.ndim == 0 for index in indices)
    return result.clone() if is_view else result


@rule("take")
def _take(op: Op, table: Tensor, index: Tensor) -> Tensor:
    if isinstance(table, JaggedTensor):
        raise RuntimeError("flat positions are ambiguous in a batch: index x.flatten(1) instead")
    return table.flatten()[as_positions(index)]


@rule("__contains__")
def _contains(op: Op, x: Tensor, element: Any) -> bool:
    if not isinstance(element, (Tensor, int, float, complex, SymInt)):
        raise RuntimeError(f"expected a tensor or a number, got {type(element).__name__}")
    return bool(torch.eq(x, element).any())  # type: ignore[arg-type]


# Writing


def _put_dense(dense: Tensor, items: Any, value: Tensor, accumulate: bool) -> None:
    if isinstance(value, JaggedTensor) or any(isinstance(item, JaggedTensor) for item in items):
        items, layout, ndim = _packed_key(dense, items)
        value = broadcast_value(value, layout, ndim)
    if not accumulate:
        dense[tuple(items)] = value
        return
    # Only index_put accumulates, so the key has nothing but tensors, ints and whole slices.
    view, indices, dim = dense, [], 0
    for item in items:
        if _is_int(item):
            view = view.select(dim, item)
        else:
            indices.append(item if isinstance(item, Tensor) else None)
            dim += item.ndim if is_mask(item) else 1
    if any(index is not None for index in indices):
        torch.ops.aten.index_put_(view, indices, value, True)
    else:
        view.add_(value)


def _put_jagged(
    data: Tensor, layout: Layout, items: list[Any], value: Tensor, accumulate: bool
) -> None:
    if (one := _one_sequence(items)) is not None:
        _put_dense(sequence_at(data, layout, one[0]), one[1], value, accumulate)
        return
    target = _Target(data, layout, items)
    if target.indices or target.points:
        target.advanced_index().write(target.data, value, accumulate)
        return
    data, layout = target.data, target.layout
    value = broadcast_value(value, layout.packed, data.ndim)
    if layout.gaps is not None:
        indices = [*[None] * layout.dim, layout.gaps.rows]
        torch.ops.aten.index_put_(data, indices, value, accumulate)
    elif accumulate:
        data.add_(value)
    else:
        data.copy_(value)


def _put(x: Tensor, key: Any, value: Tensor, accumulate: bool = False) -> Tensor:
    """`x[key] = value`, or `+=` with every repeat of an index counted."""
    items = _items(key, x)
    if not isinstance(x, JaggedTensor):
        _put_dense(x, items, value, accumulate)
        return x
    layout = x._layout
    if value.ndim == 0 and not accumulate and _covers_ragged_dims(items, layout):
        # A fill needs no count of the mask, which a graph or a device would have to read.
        _check_mask(items[0], x._data, layout, 0)
        return x.masked_fill_(items[0][(..., *[None] * (x.ndim - items[0].ndim))], value)
    if layout.ragged.traced and layout.grid is not None:
        # There one sequence of a batch with gaps is a copy.
        return mutate(x, lambda data: _put_jagged(data, layout.packed, items, value, accumulate))
    return mutate_buffer(x, lambda data: _put_jagged(data, layout, items, value, accumulate))


def _as_value(value: Any, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(x.device, x.dtype)
    if not isinstance(value, (int, float, complex, SymInt, torch.SymFloat, torch.SymBool)):
        raise TypeError(f"expected a tensor or a number to assign, got {type(value).__name__}")
    return torch.full((), value, dtype=x.dtype, device=x.device)  # type: ignore[arg-type]


@rule("__setitem__")
def _set(op: Op, x: Tensor, key: Any, value: Any) -> None:
    _put(x, key, _as_value(value, x))


@rule("index_put index_put_ aten._index_put_impl_ aten._unsafe_index_put")
def _index_put(
    op: Op, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    if values.dtype is not x.dtype:
        raise RuntimeError(f"values must have the dtype {x.dtype}, got {values.dtype}")
    target = x if name_of(op).endswith("_") else x.clone()
    return _put(target, _as_key(indices), values.to(x.device), accumulate)
