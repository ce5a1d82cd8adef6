"""`view`, `reshape`, `flatten` and `unflatten`.

A shape may keep the ragged size, or scale it (`2 * j`, or -1). One that starts with -1 or `B * j`
and has no other ragged size merges the batch dim away, and gives the dense concatenation.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from njt._torch.dispatch import OpOverloadPacket
from njt._torch.symbolic import is_known_contiguous
from njt.core.autograd.link import as_view, buffer_of, to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, as_sizes, guard_or_false, require, wrap_dim
from njt.core.structure.traced_size import ragged_of
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_dense_view, copied_view
from njt.core.views.flat_tokens import also_grouped, flat_tokens
from njt.core.views.mutation import view_of
from njt.kernels.common.indexing import copy_to_rows_
from njt.ops.common.dtensor import as_rows, require_a_hidden_dtensor, require_whole_sequences
from njt.ops.common.indexing.indices import as_int
from njt.ops.common.layouts import layout_for, structure_of
from njt.ops.common.regrouping import (
    is_channels_last,
    merge_with_ragged_dim,
    merges_as_view,
    require_as_many_elements,
    reshaped_copy,
    split_ragged_dim,
)
from njt.ops.common.sliced_reshapes import reshape_of_a_slice

_NEEDS_A_COPY = "no view has this shape, because the elements would have to move; use reshape"
_BASE_HAS_CHANGED = (
    "this reshape moved elements around two ragged dims, and its base has changed in place "
    "since. Reshape again after the change, or clone() the result before it"
)
_ATEN_VIEW = torch.ops.aten.view


def _is_free(size: Size) -> bool:
    return type(size) is int and size == -1


@rule("view reshape _unsafe_view", takes_ragged_size=True)
def _view_or_reshape(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    args = (*args, *kwargs.values())
    is_usual = len(args) > 2 and type(x) is JaggedTensor and op is not _ATEN_VIEW
    if is_usual and (view := _with_new_features(op, x, args)) is not None:
        return view
    if len(args) == 1 and isinstance(args[0], torch.dtype):
        return _view_as_dtype(x, args[0])
    sizes = [as_int(size) if type(size) is Tensor else size for size in as_sizes(args)]
    if op is _ATEN_VIEW and isinstance(x, JaggedTensor) and _are_the_sizes_in_cpp(x, sizes):
        return torch.ops.aten.alias(x)  # autograd's `x.view_as(x)`
    is_aten = isinstance(op, OpOverloadPacket)
    if is_aten and type(x) is JaggedTensor and (rows := as_rows(x, sizes)) is not None:
        return rows
    return _reshape(x, sizes, may_copy=name_of(op) == "reshape")


def _with_new_features(op: Op, x: JaggedTensor, sizes: tuple) -> Tensor | None:
    """`x.view(B, j, ...)` or `x.view(B, -1, ...)`, if the lengths stay. Else None."""
    layout, (count, length, *features) = x._layout, sizes
    ragged, shape = layout.ragged, x._data.shape
    if layout.dims != (1,) or ragged.traced or layout.sequence_first:
        return None
    if type(count) is not int or count != ragged.count or set(map(type, features)) != {int}:
        return None
    if type(length) is int:
        if length != -1 or min(features) < 1 or prod(features) != prod(shape[2:]):
            return None
    elif not is_ragged_size(length) or ragged_of(length) != (ragged, 1):
        return None
    data = buffer_of(x)
    try:
        data = (data.reshape if name_of(op) == "reshape" else data.view)(1, shape[1], *features)
    except RuntimeError:
        return None  # the general route words the error, or finds a way
    return view_of(x, data, layout)


@rule("view_as reshape_as")
def _like_another(op: Op, x: Tensor, other: Tensor) -> Tensor:
    if other is x and isinstance(x, JaggedTensor):
        require_whole_sequences(x)  # `DTensor.from_local` makes this call
        require_a_hidden_dtensor()
    return _reshape(x, list(other.shape), may_copy=name_of(op) == "reshape_as")


def _are_the_sizes_in_cpp(x: JaggedTensor, sizes: list[Size]) -> bool:
    if len(sizes) != x.ndim or any(map(is_ragged_size, sizes)) or torch.is_grad_enabled():
        return False
    own = [x._layout.ragged.count, *x._data.shape[1:]]
    own[max(x._layout.dims)] = 1
    own[min(x._layout.dims)] = x._layout.total
    return all(mine is theirs or guard_or_false(mine == theirs) for mine, theirs in zip(own, sizes))


def _view_as_dtype(x: JaggedTensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize and x.ndim - 1 in x._layout.dims:
        raise RuntimeError("a dtype of another size changes the last dim, which is ragged")
    return view_of(x, buffer_of(x).view(dtype), x._layout)


def _reshape(x: Tensor, sizes: list[Size], may_copy: bool) -> Tensor:
    if not isinstance(x, JaggedTensor):
        return _split_dense(x, sizes)
    if len(sizes) > 1 and _is_free(sizes[0]) and x._layout.grid is None:
        dim = x._layout.dim  # as in torch.nested, a -1 at both keeps the batch and ragged dims
        if dim < len(sizes) and _is_free(sizes[dim]):
            sizes = [x.size(0), *sizes[1:dim], x.size(dim), *sizes[dim + 1 :]]
    ragged_dims = [dim for dim, size in enumerate(sizes) if is_ragged_size(size)]
    free_dims = [dim for dim, size in enumerate(sizes) if _is_free(size)]
    if len(free_dims) > 1:
        raise RuntimeError("only one size can be -1")
    if ragged_dims == [0] or (free_dims == [0] and not ragged_dims):
        return _merge_batch(x, sizes, may_copy)
    if not sizes or not (ragged_dims or free_dims):
        raise RuntimeError("the shape must keep a ragged dim: give its size, or -1")
    if not _is_free(sizes[0]):
        require(
            sizes[0] == x._layout.ragged.count,
            lambda: "the batch size cannot change; to merge it away, start the shape with -1",
        )
    if len(ragged_dims) > 1 and not _keeps_the_grid(x, sizes, ragged_dims):
        return _to_a_new_grid(x, sizes, may_copy)
    if x._layout.grid is not None and len(ragged_dims + free_dims) > 1 and len(ragged_dims) > 0:
        return _reshape_grid(x, sizes, ragged_dims, may_copy)
    return _reshape_sequences(x, sizes, (ragged_dims or free_dims)[0], may_copy)


def _reshape_sequences(x: JaggedTensor, sizes: list[Size], dim: int, may_copy: bool) -> Tensor:
    """Reshapes each sequence to a shape whose one ragged dim is `dim`."""
    layout, shape = x._layout, x._data.shape
    leading = prod(shape[1 : layout.dim])
    width = leading * prod(shape[layout.dim + 1 :])  # elements per unit of length
    named = ragged_of(sizes[dim]) if is_ragged_size(sizes[dim]) else None
    if named is not None and layout.grid is None:
        layout.ragged.require_same(named[0])
    elif named is not None:
        raise RuntimeError(f"{sizes[dim]} is not a ragged size of this batch")
    sizes = [1, *sizes[1:dim], 1, *sizes[dim + 1 :]]
    factor = 1 if named is None else named[1]
    if any(map(_is_free, sizes)):
        rest = -prod(sizes) * factor
        require(rest != 0 and width % rest == 0, lambda: "no size fits the -1")
        sizes = [width // rest if _is_free(size) else size for size in sizes]
    new_leading, new_width = prod(sizes[:dim]), prod(sizes)
    if named is not None:
        require(new_width * factor == width, lambda: "the shape has a different number of elements")

    same_lengths = layout.grid is None and new_width == width
    if same_lengths and new_leading == leading:
        data = buffer_of(x)
        sizes[dim] = shape[layout.dim]
        moved = layout if dim == layout.dim else Layout(layout.ragged, dim, layout.gaps)
        return view_of(x, data.reshape(sizes) if may_copy else data.view(sizes), moved)

    ragged = layout.ragged if same_lengths else _rescaled(layout.blocks, width, new_width)
    sizes[dim] = ragged.total
    result = Layout(ragged, dim)
    if (_is_one_run(layout) and new_leading == leading) or (new_leading == 1 and _is_in_order(x)):
        data = buffer_of(x) if new_leading == leading else _in_sequence_order(x)
        return view_of(x, data.reshape(sizes) if may_copy else data.view(sizes), result)
    if not may_copy:
        raise RuntimeError(_NEEDS_A_COPY)

    def take(base: JaggedTensor) -> JaggedTensor:
        if new_leading == 1:
            return wrap(_in_sequence_order(base).reshape(sizes), result)
        rows = _in_sequence_order(base).reshape(new_leading * ragged.total, prod(sizes[dim + 1 :]))
        return wrap(rows.index_select(0, _sequence_order(ragged, new_leading)).view(sizes), result)

    if layout.grid is not None and layout.gaps is not None:
        return _of_a_slice(x, take)
    if layout.grid is not None and (_may_be_contiguous(x) or is_channels_last(x)):
        return _frozen_copy(x, take)
    if not _is_a_view_when_dense(x, sizes, dim):
        return take(x)
    return copied_view(
        x, take, lambda base, copy: base.copy_(_in_the_shape_of(base, copy)), is_reshape=True
    )


def _may_be_contiguous(x: JaggedTensor) -> bool:
    """Whether `x`, with a dim between its ragged ones, may have been built from contiguous parts.

    Such a batch is stored as `(B, H, W, C).transpose(2, 3)` is, which no dense reshape views.
    """
    layout = x._layout
    if layout.gaps is not None or layout.dim > layout.minor_dim or _size_between(x) == 1:
        return False
    return is_known_contiguous(x._data, torch.contiguous_format)


def _frozen_copy(x: JaggedTensor, take: Callable[[JaggedTensor], JaggedTensor]) -> JaggedTensor:
    """`take(x)`, where the dense op may give a view or a copy. A change to either side raises."""
    copies = [take(x)]

    def take_once(base: JaggedTensor) -> JaggedTensor:
        if not copies:
            raise RuntimeError(_BASE_HAS_CHANGED)
        return copies.pop()

    return copied_view(x, take_once)


def _of_a_slice(x: JaggedTensor, take: Callable[[JaggedTensor], JaggedTensor]) -> JaggedTensor:
    """A graph does not know each image's strides."""
    return _frozen_copy(x, take) if x._layout.ragged.traced else reshape_of_a_slice(x, take)


def _size_between(x: JaggedTensor) -> Size:
    """The product of the sizes between two ragged dims. 1 if there is only one such dim."""
    dims = x._layout.dims
    return prod(x._data.shape[min(dims) + 1 : max(dims)])


def _is_one_run(layout: Layout) -> bool:
    """Whether each sequence's rows are in order, as are the cells of an image, without gaps."""
    return layout.is_plain or (layout.gaps is None and layout.minor_dim == layout.dim + 1)


def _is_a_view_when_dense(x: JaggedTensor, sizes: list[Size], dim: int) -> bool:
    """Whether the dims that the new shape regroups follow one another in memory."""
    layout, data = x._layout, x._data
    if layout.grid is not None and not _is_one_run(layout):
        return False
    start, end = 1, data.ndim
    while start < min(dim, layout.dim) and guard_or_false(data.shape[start] == sizes[start]):
        start += 1
    shift = len(sizes) - data.ndim
    while end - 1 > max(layout.dim, dim - shift) and guard_or_false(
        data.shape[end - 1] == sizes[end - 1 + shift]
    ):
        end -= 1
    dims = [
        d for d in range(start, end) if d == layout.dim or not guard_or_false(data.shape[d] == 1)
    ]
    gaps = layout.gaps
    if len(dims) > 1 and gaps is not None and (gaps.offsets is None or dims[0] != layout.dim):
        return False
    return all(
        guard_or_false(data.stride(outer) == data.stride(inner) * data.shape[inner])
        for outer, inner in pairwise(dims)
    )


def _in_the_shape_of(x: JaggedTensor, reshaped: JaggedTensor) -> JaggedTensor:
    """The inverse of a reshape of `x`, whose ragged dims, if two, follow one another."""
    layout, shape = x._layout.packed, list(x._data.shape)
    shape[layout.dim] = layout.total
    leading, data = prod(shape[: layout.dim]), _in_sequence_order(reshaped)
    rows = data.reshape(leading * layout.total, prod(shape[layout.dim + 1 :]))
    return wrap(rows.index_select(0, _sequence_order(layout.blocks, leading)).view(shape), layout)


def _rescaled(ragged: Ragged, width: Size, new_width: Size) -> Ragged:
    """The lengths after elements regroup from `width` to `new_width` per unit of length."""
    require(new_width > 0, lambda: "no size fits the -1 beside a size of 0")
    _require_divisible(ragged, width, new_width)
    return ragged.scaled(width, new_width)


def _require_divisible(ragged: Ragged, width: Size, divisor: Size) -> None:
    if not guard_or_false(width % divisor == 0):
        shown = divisor if isinstance(divisor, int) else "the other sizes"
        ragged.require(
            lambda lengths: lengths * width % divisor == 0,
            f"the number of elements in each sequence must be a multiple of {shown}",
        )


def _sequence_order(ragged: Ragged, leading: Size) -> Tensor:
    """Where each row of `(leading, total)` data stands when the sequences follow one another."""
    lengths = ragged.lengths.index_select(0, ragged.ids)
    steps = torch.arange(leading, device=lengths.device).unsqueeze(1)
    return (ragged.rows_from(ragged.offsets * leading) + steps * lengths).flatten()


def _is_in_order(x: JaggedTensor) -> bool:
    """Whether `_in_sequence_order` moves nothing."""
    layout = x._layout
    in_order = layout.gaps is None and layout.dim == min(layout.dims) and _size_between(x) == 1
    return in_order and prod(x._data.shape[1 : layout.dim]) == 1


def _in_sequence_order(x: JaggedTensor) -> Tensor:
    """A dense tensor whose row-major order is that of each sequence, one after the other."""
    data, layout = to_packed(x)
    data, layout = layout.with_major(min(layout.dims), data)
    blocks, leading, between = layout.blocks, prod(data.shape[1 : layout.dim]), _size_between(x)
    width = prod(data.shape[max(layout.dims) + 1 :])
    if layout.grid is not None and between != 1:
        # Each line of a grid is stored as (minor, between), and is wanted as (between, minor).
        cells = data.reshape(leading, layout.total, between, width).transpose(1, 2).flatten(1, 2)
        order = _sequence_order(layout.grid.lines, between)
        data = copy_to_rows_(cells.new_empty(cells.shape), 1, order, cells)
        blocks = blocks.scaled(between)
    if leading == 1:
        return data
    rows = data.reshape(leading * blocks.total, width)
    return copy_to_rows_(torch.empty_like(rows), 0, _sequence_order(blocks, leading), rows)


def _merge_batch(x: JaggedTensor, sizes: list[Size], may_copy: bool) -> Tensor:
    layout, shape = x._layout, x._data.shape
    width = prod(size for dim, size in enumerate(shape) if dim != layout.dim)
    first, *rest = sizes
    named = ragged_of(first) if is_ragged_size(first) else None
    if named is not None:
        layout.ragged.require_same(named[0])
        count = layout.ragged.count
        if count == 0 or named[1] % count:
            raise RuntimeError(
                "a shape must start with the batch size, or with a multiple of B * j"
            )
        first = layout.total * (named[1] // count)
    elif guard_or_false(prod(rest) == width):
        first = layout.total
    else:
        require(prod(rest) > 0, lambda: "no size fits the -1 beside a size of 0")
        _require_divisible(layout.blocks, width, prod(rest))
        first = layout.total * width // prod(rest)
    if not may_copy and not _is_in_order(x):
        raise RuntimeError(_NEEDS_A_COPY)
    return _tokens_of(x, [first, *rest], may_copy)


def _tokens_of(x: JaggedTensor, sizes: list[Size], may_copy: bool) -> Tensor:
    """The sequences one after the other, as a dense tensor."""
    layout, shape = x._layout, x._data.shape
    width = prod(size for dim, size in enumerate(shape) if dim != layout.dim)

    def take(base: JaggedTensor) -> Tensor:
        data = _in_sequence_order(base)
        return data.reshape(sizes) if may_copy else data.view(sizes)

    def put(base: JaggedTensor, value: Tensor) -> None:
        packed = layout.packed
        flat = Layout(packed.blocks.scaled(width), 1)
        base.copy_(_in_the_shape_of(base, wrap(value.reshape(1, -1), flat)))

    is_a_copy = not _is_in_order(x) and _is_a_view_when_dense(x, [1, *sizes], 1)
    dense = copied_dense_view(x, take, put) if is_a_copy else take(x)
    if x._copied_view is not None:
        dense = x._copied_view.with_dense_views(dense, x)
    blocks, row = layout.blocks, prod(sizes[1:])
    tokens = flat_tokens(
        dense, lambda: blocks.scaled(width, row) if row else blocks, layout.ragged.count
    )
    outer = layout.ragged.outer
    return tokens if outer is None else also_grouped(tokens, lambda: outer, outer.count)


def _keeps_the_grid(x: JaggedTensor, sizes: list[Size], dims: list[int]) -> bool:
    """Whether only feature dims regroup. Lengths that cannot be read are checked later."""
    layout, shape = x._layout, x._data.shape
    if layout.grid is None or len(dims) != 2:
        return False
    for old, new in zip(sorted(layout.dims), dims):
        own, named = layout.ragged_at(old), structure_of(sizes[new])
        if own.is_readable and named.is_readable and not own.equals(named):
            return False
    for before, after in zip(_around(shape, sorted(layout.dims)), _around(sizes, dims)):
        if not any(map(_is_free, after)) and guard_or_false(prod(before) != prod(after)):
            return False
    return True


def _around(sizes: Sequence[Size], dims: list[int]) -> list[Sequence[Size]]:
    """The sizes before, between and after the ragged dims."""
    return [sizes[1 : dims[0]], sizes[dims[0] + 1 : dims[-1]], sizes[dims[-1] + 1 :]]


def _to_a_new_grid(x: JaggedTensor, sizes: list[Size], may_copy: bool) -> Tensor:
    """Such as tokens that become an image again, or an image that is cut into patches."""
    own, own_shape = x._layout, list(x._data.shape)
    own_shape[own.dim] = own.total
    layout, shape = layout_for([own.ragged.count, *sizes[1:]])
    layout = layout.to(x.device)
    if any(map(_is_free, shape)):
        rest = prod(size for size in shape if not _is_free(size))
        require(rest > 0, lambda: "no size fits the -1 beside a size of 0")
        shape = [prod(own_shape) // rest if _is_free(size) else size for size in shape]
    (before, between, after), (own_before, own_between, own_after) = (
        map(prod, _around(each, sorted(dims)))
        for each, dims in ((shape, layout.dims), (own_shape, own.dims))
    )
    require_as_many_elements(
        own, own_before * own_between * own_after, layout, before * between * after
    )
    if _is_one_run(own) and _is_one_run(layout) and guard_or_false(before == own_before):
        data = buffer_of(x)
        return view_of(x, data.reshape(shape) if may_copy else data.view(shape), layout)

    def take(base: JaggedTensor) -> JaggedTensor:
        return reshaped_copy(base, layout, shape)

    # With a dim between the ragged ones, the strides do not tell which later results are views.
    is_contiguous = _is_one_run(own) and is_known_contiguous(x._data, torch.contiguous_format)
    if not guard_or_false(between == 1) or (may_copy and not is_contiguous):
        return _frozen_copy(x, take)
    return copied_view(
        x,
        take,
        lambda base, copy: base.copy_(reshaped_copy(copy, own.packed, own_shape)),
        is_reshape=True,
    )


def _reshape_grid(x: JaggedTensor, sizes: list[Size], dims: list[int], may_copy: bool) -> Tensor:
    """Regroup the feature dims before, between and after two ragged dims."""
    layout, data = x._layout, buffer_of(x)
    if len(dims) != 2:
        raise RuntimeError("give both ragged sizes, or one -1 to merge them")
    place = dict(zip(sorted(layout.dims), dims))
    sizes = [1, *sizes[1:]]
    for old, new in place.items():
        layout.ragged_at(old).require_same(structure_of(sizes[new]))
        sizes[new] = data.shape[old]
    result = data.reshape(sizes) if may_copy else data.view(sizes)
    for old, new in place.items():
        before, after = (
            prod(size for dim, size in enumerate(shape[:end]) if dim not in ragged)
            for shape, end, ragged in ((data.shape, old, place), (result.shape, new, dims))
        )
        require(before == after, lambda: "elements cannot move across one of two ragged dims")
    return view_of(x, result, layout.moved(place.__getitem__))


def _split_dense(dense: Tensor, sizes: Any) -> Tensor:
    """The inverse of merging the batch dim away: `(total, ...)` to `(B, j, ...)`."""
    if len(sizes) < 2 or not is_ragged_size(sizes[1]) or any(map(is_ragged_size, sizes[2:])):
        raise RuntimeError("a dense tensor can only take a shape of the form (B, j, ...)")
    ragged = structure_of(sizes[1]).to(dense.device)
    if not _is_free(sizes[0]):
        require(sizes[0] == ragged.count, lambda: f"the batch size must be {ragged.count}")
    rest = list(sizes[2:])
    if dense.ndim and guard_or_false(dense.shape[0] == ragged.total) and any(map(_is_free, rest)):
        rest = list(dense.new_empty(dense.shape[1:], device="meta").view(rest).shape)
    return as_view(wrap(dense.reshape(1, ragged.total, *rest), Layout(ragged, 1)))


@rule("flatten ravel")
def _flatten(op: Op, x: JaggedTensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    layout, shape = x._layout, x._data.shape
    start, end = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if start > end:
        raise RuntimeError("start_dim cannot come after end_dim")
    if start == end:
        return x
    merged = [dim for dim in layout.dims if start <= dim <= end]
    if start > 0 and not merged:
        moved = layout.moved(lambda dim: dim - (end - start) * (dim > end))
        return view_of(x, buffer_of(x).flatten(start, end), moved)
    if len(merged) < len(layout.dims):
        if start == 0:
            return _flatten_into_batch(x, end)
        return _merge_one_of_two(x, start, merged[0], end)
    if start > 0:
        return _reshape(x, [layout.ragged.count, *shape[1:start], -1, *shape[end + 1 :]], True)
    rows = layout.total * prod(n for dim, n in enumerate(shape[: end + 1]) if dim != layout.dim)
    return _tokens_of(x, [rows, *shape[end + 1 :]], True)


def _flatten_into_batch(x: JaggedTensor, end: int) -> Tensor:
    """`(B, H, j, D)` to `(B * H, j, D)`: each head becomes a sequence."""
    if x._layout.grid is not None or x._layout.dim <= end:
        raise RuntimeError(
            "with two ragged dims, either both or neither must merge into the batch dim"
        )
    x = x.flatten(1, end)  # type: ignore[assignment]
    layout, shape = x._layout, x._data.shape
    parts, dim = shape[1], layout.dim
    ragged = layout.ragged.map_lengths(
        lambda lengths: lengths.repeat_interleave(parts), parts * layout.total, grows=False
    )
    if ragged is not layout.ragged:
        ragged.outer = layout.ragged.outer or layout.ragged
    features = [size for d, size in enumerate(shape) if d > 1 and d != dim]

    def take(base: JaggedTensor) -> JaggedTensor:
        rows = _in_sequence_order(base.movedim(dim, 2))  # type: ignore[arg-type]
        data = rows.reshape(1, ragged.total, *features).movedim(1, dim - 1)
        return wrap(data, Layout(ragged, dim - 1))

    def put(base: JaggedTensor, copy: JaggedTensor) -> None:
        target: Any = base.movedim(dim, 2)
        target.copy_(_in_the_shape_of(target, copy.movedim(dim - 1, 1)))  # type: ignore[arg-type]

    if guard_or_false(parts == 1) and layout.gaps is None:
        return view_of(x, buffer_of(x).squeeze(1), Layout(layout.ragged, dim - 1))
    is_outermost = guard_or_false(x._data.stride(1) >= x._data.stride(dim))
    return copied_view(x, take, put) if is_outermost or guard_or_false(parts == 1) else take(x)


@rule("unflatten")
def _unflatten(op: Op, x: JaggedTensor, dim: int, sizes: Any) -> Tensor:
    layout = x._layout
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError("the batch dim cannot be split into several")
    if dim in layout.dims:
        if layout.grid is not None:
            return _split_one_of_two(x, dim, list(sizes))
        shape = x._data.shape
        if any(map(_is_free, sizes)) and guard_or_false(
            prod(shape[:dim]) * prod(shape[dim + 1 :]) == 0
        ):
            return _split_without_elements(x, dim, list(sizes))
        sizes = [layout.ragged.count, *shape[1:dim], *sizes, *shape[dim + 1 :]]
        return _reshape(x, sizes, may_copy=True)
    moved = (
        layout
        if max(layout.dims) < dim
        else layout.moved(lambda d: d + (len(sizes) - 1) * (d > dim))
    )
    return view_of(x, buffer_of(x).unflatten(dim, sizes), moved)


def _split_without_elements(x: JaggedTensor, dim: int, sizes: list[Size]) -> Tensor:
    """A reshape infers its -1 from the number of elements, which here says nothing."""
    (data, layout), shape = to_packed(x), x._data.shape
    lengths = wrap(data.new_empty(1, layout.total), Layout(layout.ragged, 1))
    split = _unflatten(Tensor.unflatten, lengths, 1, sizes)
    assert isinstance(split, JaggedTensor)
    data = data.reshape(*shape[:dim], *split._data.shape[1:], *shape[dim + 1 :])
    return wrap(data, Layout(split._layout.ragged, dim + split._layout.dim - 1))


def _split_one_of_two(x: JaggedTensor, dim: int, sizes: list[Size]) -> Tensor:
    free = [at for at, size in enumerate(sizes) if _is_free(size)]
    if len(free) != 1 or any(type(size) is not int or size == 0 or size < -1 for size in sizes):
        raise RuntimeError(
            "to split one of two ragged dims, the sizes must be one -1 and positive ints"
        )
    if len(sizes) == 1:
        return view_of(x, buffer_of(x).view_as(x._data), x._layout)
    return copied_view(
        x,
        lambda base: split_ragged_dim(base, dim, sizes[: free[0]], sizes[free[0] + 1 :]),
        lambda base, copy: base.copy_(merge_with_ragged_dim(copy, dim, dim + len(sizes) - 1)),
        is_reshape=True,
    )


def _merge_one_of_two(x: JaggedTensor, start: int, dim: int, end: int) -> Tensor:
    before, after = x._data.shape[start:dim], x._data.shape[dim + 1 : end + 1]
    if x._layout.gaps is not None:
        # The stride from one channel to the next spans the batch here, so it tells nothing.
        is_across_channels = dim == x._layout.dim and prod(before) > 1
        kept_in_step = _frozen_copy if is_across_channels else _of_a_slice
        return kept_in_step(x, lambda base: merge_with_ragged_dim(base, start, end))
    if not merges_as_view(x, start, end):
        return merge_with_ragged_dim(x, start, end)
    return copied_view(
        x,
        lambda base: merge_with_ragged_dim(base, start, end),
        lambda base, copy: base.copy_(split_ragged_dim(copy, start, before, after)),
        is_reshape=True,
    )
