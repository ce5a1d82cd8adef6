"""Broadcasting: brings the operands of an op into one layout, as dense tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from njt._torch.symbolic import assert_on_device
from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.rules import Op
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import guard_or_false, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.segments import segment_broadcast
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index
from njt.ops.common.layouts import with_lengths


def broadcast(operands: Sequence[Any]) -> tuple[list[Any], Layout]:
    """Each operand as the dense op needs it, and the layout of the op's result."""
    first = operands[0]
    if type(first) is JaggedTensor and first._layout.is_plain:
        # The usual case, kept short: other operands are numbers, or batches of the same structure.
        layout, ndim, dense = first._layout, first._data.ndim, [buffer_of(first)]
        for operand in operands[1:]:
            if not isinstance(operand, Tensor):
                dense.append(operand)
            elif not isinstance(operand, JaggedTensor):
                dense.append(_align_dense(operand, layout, ndim))
            elif (
                (other := operand._layout) is layout
                or (other.is_plain and other.ragged is layout.ragged and other.dim == layout.dim)
            ) and operand._data.ndim == ndim:
                dense.append(buffer_of(operand))
            else:
                break
        else:
            return dense, layout
    layouts = [operand._layout for operand in operands if isinstance(operand, JaggedTensor)]
    for target in layouts if len(layouts) > 1 else ():
        operands = [expand_unit_lengths(operand, target) for operand in operands]
    layout, ndim = common_layout(operands)
    return [align(operand, layout, ndim) for operand in operands], layout


def expand_unit_lengths(operand: Any, target: Layout) -> Any:
    """A batch of single elements, such as `x[:, :1]`, repeated to the lengths of `target`.

    Anything else comes back as it is. So does every batch in a graph, whose lengths are unknown.
    """
    if not isinstance(operand, JaggedTensor):
        return operand
    if operand._layout.grid is not None or target.grid is not None:
        return _expand_unit_sides(operand, target)
    if operand._layout.ragged is target.ragged:
        return operand
    own, wanted = operand._layout.ragged, target.ragged
    if (
        own.traced
        or wanted.traced
        or not (
            0 < own.total <= own.count == wanted.count
            and operand._layout.dims == target.dims == (target.dim,)
            and own.number != wanted.number
            and not wanted.has_one_at_most
        )
    ):
        return operand
    if not own.is_readable and wanted.total > wanted.count:  # they differ, so there is no other way
        own.require(lambda lengths: lengths <= 1, "the lengths of the batches differ")
    elif not own.has_one_at_most:
        return operand
    requirement = "the lengths differ: an empty sequence can only broadcast with another empty one"
    if own.is_readable:
        wanted.require(lambda n: (n == 0) | (own.lengths_beside(n) == 1), requirement)
    else:
        assert_on_device(((wanted.lengths == 0) | (own.lengths == 1)).all(), f"njt: {requirement}")
    rows = own.starts.index_select(0, wanted.ids)
    return wrap(to_packed(operand)[0].index_select(target.dim, rows), target.packed)


def _expand_unit_sides(x: JaggedTensor, target: Layout) -> JaggedTensor:
    """The same with two ragged dims, for a single row or column of each image."""
    for dim in set(x._layout.dims) & set(target.dims):
        layout = x._layout
        own, wanted = layout.ragged_at(dim), target.ragged_at(dim)
        if own is wanted or own.traced or wanted.traced:
            continue
        is_single = 0 < own.total == own.count == wanted.count and own.has_one_at_most
        if is_single and not (wanted.total == wanted.count and wanted.has_one_at_most):
            result = with_lengths(layout, dim, wanted)
            coords = coordinates_of(result)
            coords[dim] = coords[dim].new_zeros(())
            x = wrap(buffer_of(x).index_select(layout.dim, flat_index(layout, coords)), result)
    return x


def common_layout(operands: Iterable[Any]) -> tuple[Layout, int]:
    """The gapless layout, and the number of dims, that the jagged operands broadcast to."""
    first, *others = (operand for operand in operands if isinstance(operand, JaggedTensor))
    layout = first._layout.packed
    for other in (operand._layout for operand in others):
        dims = sorted({*layout.dims, *other.dims})
        if len(dims) > 2:
            raise RuntimeError("the result would have more than two ragged dims")
        if layout.grid is None and other.grid is not None:
            layout = other.packed
        elif len(dims) > len(layout.dims):
            major, minor = (layout, other) if layout.dim < other.dim else (other, layout)
            layout = Layout.of_grid(Grid.of(major.ragged, minor.ragged), major.dim, minor.dim)
    return layout, first.ndim


def align(operand: Any, layout: Layout, ndim: int) -> Any:
    """`operand`, made to broadcast against the packed values of an `ndim`-dim batch in `layout`."""
    if isinstance(operand, JaggedTensor):
        return _align_jagged(operand, layout, ndim)
    return _align_dense(operand, layout, ndim) if isinstance(operand, Tensor) else operand


def _align_jagged(x: JaggedTensor, layout: Layout, ndim: int) -> Tensor:
    if x.ndim != ndim:
        raise RuntimeError(
            "jagged operands need the same number of dims, or their batch dims would not line "
            "up: unsqueeze the smaller one"
        )
    data, own = to_packed(x)
    for dim in own.dims:
        if dim not in layout.dims:
            raise RuntimeError(f"dim {dim} is ragged in an operand but not in the result")
        layout.ragged_at(dim).require_same(own.ragged_at(dim))
    if layout.grid is None or own.grid is not None:
        return own.with_major(layout.dim, data)[0]
    # One of two ragged dims: repeat along the other.
    if own.dim == layout.dim:
        _require_one(data, layout.minor_dim, layout.minor_dim)
        return spread_rows(data, own.dim, layout.grid.lines.offsets, layout.total)
    _require_one(data, layout.dim, layout.dim)
    return data.index_select(own.dim, layout.grid.minor_rows).transpose(own.dim, layout.dim)


def _align_dense(dense: Tensor, layout: Layout, ndim: int) -> Tensor:
    missing = ndim - dense.ndim
    if missing < 0:
        raise RuntimeError("a dense operand cannot have more dims than the jagged one")
    for dim in layout.dims:
        if dim >= missing:
            _require_one(dense, dim - missing, dim)
    if missing or guard_or_false(dense.shape[0] == 1):
        return dense
    count = layout.ragged.count
    require(
        dense.shape[0] == count,
        lambda: f"dim 0 of a dense operand must have size 1 or {count}, got {dense.shape[0]}",
    )
    return spread_rows(
        dense.transpose(0, layout.dim), layout.dim, layout.blocks.offsets, layout.total
    )


def spread_rows(dense: Tensor, dim: int, offsets: Tensor, total: Any) -> Tensor:
    """Repeat each slice of `dense` along `dim` as often as its segment is long."""
    return segment_broadcast(dense.movedim(dim, 0), offsets, total).movedim(0, dim)


def _require_one(operand: Tensor, own_dim: int, ragged_dim: int) -> None:
    size = operand.shape[own_dim]
    if type(size) is not int or size != 1:
        require(
            size == 1,
            lambda: f"dim {ragged_dim} is ragged, so only size 1 broadcasts to it, got {size}",
        )


def is_common_feature(dim: int, *operands: Tensor) -> bool:
    layout, ndim = common_layout(operands)
    return wrap_dim(dim, ndim) not in (0, *layout.dims)


def along_common_feature(op: Op, a: Tensor, b: Tensor, dim: int, **options: Any) -> Tensor:
    dense, layout = broadcast((a, b))
    result = op(*dense, dim=dim, **options)
    return wrap(result, layout.without_dims([wrap_dim(dim, result.ndim + 1)]))
