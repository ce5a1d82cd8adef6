"""Picking documents and their sequences, and indexing within those."""

from typing import Any

import torch
from torch import SymInt, Tensor

from njt.core.autograd.link import buffer_of
from njt.core.compile.graph_op import graph_op
from njt.core.rules import Op
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.two_level.outer import numbered, outer_like, ungrouped
from njt.core.two_level.tensor import TwoLevelTensor, two_level_rule
from njt.core.views.mutation import view_of
from njt.ops.common.indexing.advanced_index import layout_of_sequences
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.indexing.keys import ALL, dims_taken, items_of, without_ellipsis
from njt.ops.common.indexing.slices import slice_view, through_rows
from njt.ops.common.two_level import inner_dim, view_around


def _is_int(item: Any) -> bool:
    if isinstance(item, (Tensor, TwoLevelTensor)):
        return item.ndim == 0 and item.dtype not in (torch.bool, torch.uint8)
    if isinstance(item, (int, SymInt)):
        return not isinstance(item, bool)
    return getattr(item, "ndim", None) == 0 and item.dtype.kind in "iu"  # NumPy's


def _is_basic(item: Any) -> bool:
    return item is None or isinstance(item, slice) or _is_int(item)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and not item.step


def _split_key(key: Any, ndim: int) -> tuple[list[Any], list[Any]]:
    """The items for dims 0 and 1, and those for the inner dims."""
    items = items_of(key)
    if any(isinstance(item, TwoLevelTensor) for item in items):
        raise IndexError("an index with two levels must be a mask, and the whole key")
    items = without_ellipsis(items, ndim, complete=True)
    count = 1 if dims_taken(items[0]) == 2 else 2
    head, tail = items[:count], items[count:]
    if any(item is None for item in head) or sum([dims_taken(item) for item in head]) != 2:
        raise IndexError("on two levels, dims 0 and 1 must stay first, and apart from later ones")
    if not all(_is_basic(item) for item in tail) and not _is_int(head[0]):
        indices = [item for item in tail if not _is_basic(item)]
        if len(indices) > 1 or isinstance(indices[0], JaggedTensor) or not _are_slices(head):
            raise IndexError("on two levels, an inner dim takes one dense index, after slices")
    return head, tail


def _are_slices(items: list[Any]) -> bool:
    return all(isinstance(item, slice) for item in items)


def _view_of_sequences(inner: JaggedTensor, numbers: Tensor) -> JaggedTensor:
    """The sequences with these `numbers`, which rise."""
    layout = inner._layout
    if not layout.ragged.traced and len(numbers):
        first, last = numbers[[0, -1]].tolist()
        if last - first + 1 == len(numbers):
            return slice_view(inner, 0, slice(first, last + 1))
    result = layout_of_sequences(layout, numbers, {dim: dim for dim in layout.dims})
    coords = coordinates_of(result)
    coords[0] = look_up(numbers, coords[0])
    return view_of(inner, buffer_of(inner), through_rows(result, flat_index(layout, coords)))


_sequences_at = graph_op(
    "jagged_sequences_at(Tensor inner, Tensor numbers) -> Tensor", _view_of_sequences
)


def _picked(x: TwoLevelTensor, head: list[Any]) -> Any:
    """`x[head]`: two levels, or an ordinary batch if only one is left. Ints and slices view."""
    if all(_is_whole(item) for item in head):
        return x
    numbers = numbered(x._outer)[tuple(head)]
    if numbers.ndim != (2 if isinstance(numbers, JaggedTensor) else 1):
        raise IndexError("on two levels, an index of dim 0 or 1 must give one dim of the result")
    outer = outer_like(numbers) if isinstance(numbers, JaggedTensor) else None
    numbers = numbers if outer is None else ungrouped(numbers, outer)
    if all(_is_basic(item) for item in head):
        inner = _sequences_at(x._inner, numbers)
    else:
        inner = x._inner.index_select(0, numbers)
    return inner if outer is None else TwoLevelTensor(outer, inner)


def _mask_of(x: TwoLevelTensor, mask: TwoLevelTensor) -> JaggedTensor:
    if mask.dtype is not torch.bool:
        raise IndexError("an index with two levels must be a mask, or index a dense table")
    ungrouped(mask._outer, x._outer)
    return mask._inner


@two_level_rule("__getitem__")
def _get(op: Op, x: Any, key: Any) -> Any:
    if not isinstance(x, TwoLevelTensor):
        ids, *others = key if isinstance(key, tuple) else (key,)
        if isinstance(x, JaggedTensor) or not all(_is_basic(i) or i is ... for i in others):
            raise IndexError("ids with two levels must be the first and only index of a table")
        return ids._around(x[(ids._inner, *others)])
    if isinstance(key, TwoLevelTensor):
        return x._inner[_mask_of(x, key)]
    head, tail = _split_key(key, x.ndim)
    if _is_int(head[0]):
        return _picked(x, head[:1])[(head[1], *tail)]
    picked = _picked(x, head)
    if not isinstance(picked, TwoLevelTensor):
        return picked[(ALL, *tail)]
    result = picked._inner[(ALL, *tail)]
    if all(_is_basic(item) for item in (*head, *tail)):
        return view_around(picked, result)
    return picked._around(result)


@two_level_rule("__setitem__")
def _set(op: Op, x: Any, key: Any, value: Any) -> None:
    if not isinstance(x, TwoLevelTensor):
        raise RuntimeError(
            "the index or value has two levels, so the tensor must have two levels too"
        )
    if isinstance(key, TwoLevelTensor):
        x._inner[_mask_of(x, key)] = value
        return
    head, tail = _split_key(key, x.ndim)
    if not all(_is_basic(item) for item in head):
        raise IndexError("on two levels, an assignment takes only ints and slices in dims 0 and 1")
    if _is_int(head[0]):
        _picked(x, head[:1])[(head[1], *tail)] = value
        return
    picked = _picked(x, head)
    if not isinstance(picked, TwoLevelTensor):
        picked[(ALL, *tail)] = value
    elif isinstance(value, (Tensor, TwoLevelTensor)) and value.ndim:
        if not all(_is_basic(item) for item in tail):
            raise IndexError("on two levels, a tensor can be assigned only at ints and slices")
        target = picked._inner[(ALL, *tail)]
        if isinstance(target, JaggedTensor):
            picked._around(target).copy_(value)
        else:  # a copy, which brings the value into the form that the inner batch takes
            rows = picked._around(target.detach().clone()).copy_(value)
            picked._inner[(ALL, *tail)] = ungrouped(rows, picked._outer)
    else:
        picked._inner[(ALL, *tail)] = value


@two_level_rule("index_select")
def _index_select(op: Op, x: Any, dim: int, index: Any) -> Any:
    if isinstance(index, (JaggedTensor, TwoLevelTensor)):
        raise IndexError("index must be a dense vector")
    if wrap_dim(dim, x.ndim):
        return x._around(op(x._inner, inner_dim(dim, x.ndim), index))
    numbers = op(numbered(x._outer), 0, index)
    outer = outer_like(numbers)
    return TwoLevelTensor(outer, op(x._inner, 0, ungrouped(numbers, outer)))
