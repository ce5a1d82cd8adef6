"""`gather` and the scatters, in which every element has an index of its own.

Any of the operands may be dense. Each element gets one flat index, so that PyTorch's own op can
run on the flattened data.
"""

from typing import Any

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt.core.autograd.link import buffer_of, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.checks import require_all
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import guard_or_false, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import mutate_buffer
from njt.ops.common.indexing.coordinates import (
    Coordinates,
    element_coordinates,
    flat_index,
    look_up,
)
from njt.ops.common.indexing.indices import as_positions, in_range, on_device, require_positions
from njt.ops.common.large import LIGHT_CALL, line_up, loop_is_faster, on_each_sequence
from njt.ops.common.layouts import parts_of

_LITTLE = 8


class _Operand:
    """A tensor's packed data, and its layout or None.

    With `in_memory`, the data is its buffer, and it is flattened by its strides with no copy.
    """

    def __init__(self, tensor: Tensor, in_memory: bool = False) -> None:
        self.in_memory = in_memory
        self.layout: Layout | None
        if in_memory and isinstance(tensor, JaggedTensor):
            self.data, self.layout = buffer_of(tensor), tensor._layout
        else:
            self.data, self.layout = parts_of(tensor)
        self.ragged_dims = () if self.layout is None else self.layout.dims
        self.count = tensor.shape[0] if self.layout is None else self.layout.ragged.count

    def is_readable(self, dim: int) -> bool:
        return (
            self.layout is None
            or dim not in self.ragged_dims
            or self.layout.ragged_at(dim).is_readable
        )

    def size(self, dim: int, on_host: bool = False) -> Any:
        """A size, or one for each sequence."""
        if self.layout is not None and dim in self.ragged_dims:
            ragged = self.layout.ragged_at(dim)
            return ragged.host_lengths if on_host else ragged.lengths
        return self.data.shape[dim]

    def shares_lengths(self, other: "_Operand", dim: int) -> bool:
        if not (self.layout and other.layout and dim in {*self.ragged_dims} & {*other.ragged_dims}):
            return False
        mine, theirs = self.layout.ragged_at(dim), other.layout.ragged_at(dim)
        return mine is theirs or (mine.is_on_host and theirs.is_on_host and mine.equals(theirs))

    def flat(self, coords: Coordinates) -> Tensor:
        """The flat index of each element, once the dims that `coords` has are flattened."""
        if self.layout is not None:
            rows = flat_index(self.layout, coords)
            coords = {d: coord for d, coord in coords.items() if d and d not in self.ragged_dims}
            coords[self.layout.dim] = rows
        if self.in_memory:
            return sum(coord * self.data.stride(dim) for dim, coord in coords.items())  # type: ignore[return-value]
        terms: list[Tensor] = []
        stride = 1
        for dim in sorted(coords, reverse=True):
            terms.append(coords[dim] * stride if terms else coords[dim])
            stride = stride * self.data.shape[dim]
        return sum(terms[1:], terms[0])


def _memory(data: Tensor) -> Tensor:
    """A flat view of all the memory from the first element of `data` to the last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(data.shape, data.stride()))
    return data.as_strided((span,), (1,))


def _touches_little(x: Tensor, index: Tensor) -> bool:
    """Whether a copy of `x` would cost far more than the op. Not in a graph or a transform."""
    if not isinstance(x, JaggedTensor) or x._layout.ragged.traced or functorch_is_active():
        return False
    return 0 < index.numel() * _LITTLE < x.numel()


def _with_layout(data: Tensor, layout: Layout | None) -> Tensor:
    return data if layout is None else wrap(data, layout)


def _require_fit(index: _Operand, other: _Operand, free: list[int], exact: bool = False) -> None:
    """In every dim but the `free` ones, the index may be no larger than the other operand."""
    if index.data.ndim != other.data.ndim:
        raise RuntimeError("the index must have as many dims as the other operands")
    if 0 not in free:
        require(index.count == other.count, lambda: "the operands must have the same batch size")
    for d in range(1, index.data.ndim):
        if d in free or index.shares_lengths(other, d):
            continue
        on_host = not other.data.is_cpu and index.is_readable(d) and other.is_readable(d)
        mine, theirs = index.size(d, on_host), other.size(d, on_host)
        fits = mine == theirs if exact else mine <= theirs
        requirement = f"the index must {'match' if exact else 'not exceed'} an operand in dim {d}"
        if not isinstance(fits, Tensor):
            require(fits, lambda text=requirement: text)  # type: ignore[misc]
            continue
        describe = f"{requirement}, but sequence {{}} has sizes {{}} and {{}}".format
        sequences = torch.arange(index.count, device=fits.device)
        require_all(fits, requirement, describe, sequences, mine, theirs, error=RuntimeError)


def _leading_dims(x: _Operand, index: _Operand, dim: int) -> int:
    """How many dims to flatten. Those left out are whole, and the index is expanded in them."""
    kept = index.data.ndim
    while (
        kept - 1 > max(dim, *x.ragged_dims, *index.ragged_dims, 0)
        and guard_or_false(index.data.stride(kept - 1) == 0)
        and guard_or_false(index.data.shape[kept - 1] == x.data.shape[kept - 1])
        and guard_or_false(index.data.shape[kept - 1] > 0)
    ):
        kept -= 1
    return kept


def _flattened_index(
    x: _Operand, dim: int, index: _Operand, from_end: bool = False, shared: Any = ()
) -> tuple[Tensor, int]:
    """The index into dim 0 of `x.data.flatten(0, last)`, and `last`.

    In the `shared` dims, `x` has one element that serves every position of the index.
    """
    leading = index.data.ndim if x.in_memory else _leading_dims(x, index, dim)
    trailing = index.data.shape[leading:]
    first: Any = (..., *[0] * len(trailing))
    positions = on_device(as_positions(index.data[first]), x.data.device)
    if x.layout is not None and dim in x.ragged_dims:
        counts = None if index.layout is None else index.layout.blocks
        require_positions(x.layout.ragged_at(dim), dim, positions, counts)
    coords, size = element_coordinates(positions, index.layout), x.size(dim)
    size = look_up(size, coords[0]) if isinstance(size, Tensor) else size
    coords[dim] = in_range(positions, size, dim, coords[0], from_end)
    for d in shared:
        if d < leading:
            coords[d] = torch.zeros_like(coords[d])
    flat = x.flat(coords).flatten()
    return flat[(..., *[None] * len(trailing))].expand(-1, *trailing), leading - 1


def _inner_dim(dim: Any, x: Tensor) -> int:
    dim = wrap_dim(dim, x.ndim)
    if dim == 0:
        raise RuntimeError(
            "single elements cannot move between sequences. To pick whole sequences use "
            "index_select, and to look ids up in a table, table[ids]"
        )
    return dim


def _repeated_dims(x: _Operand, dim: int, index: _Operand) -> int:
    """In how many dims after the batch, such as heads, the index is only expanded over `x`."""
    if x.layout is None or index.layout is None or x.in_memory or x.layout.ragged.traced:
        return 0
    last, first_other = 0, min(dim, *x.ragged_dims, *index.ragged_dims)
    for d in range(1, first_other):
        size = index.data.shape[d]
        if size != x.data.shape[d] or size == 0 or (size > 1 and index.data.stride(d)):
            break
        last = d if size > 1 else last
    return last


def _gathered_alike(x: _Operand, dim: int, index: _Operand, last: int, from_end: bool) -> Tensor:
    """One flat index serves all of the dims 1 to `last`."""
    whole, shape, first = x.data, index.data.shape, (slice(0, 1),) * (last + 1)
    x.data, index.data = whole[first], index.data[first]
    is_transformed = functorch_is_active() or forward_ad_is_active()
    # The backward of overlapping rows would cost more than the copy that they save.
    x.in_memory = bool(whole.numel()) and not (whole.requires_grad or is_transformed)
    flat, end = _flattened_index(x, dim, index, from_end)
    if x.in_memory:
        sizes, strides = whole.shape[: last + 1], whole.stride()[: last + 1]
        rows = whole.as_strided((*sizes, len(_memory(x.data))), (*strides, 1))
    else:
        rows = whole.flatten(last + 1, end)
    return rows.gather(last + 1, flat.expand(*shape[: last + 1], *flat.shape)).view(shape)


def _gathered(x: Tensor, dim: int, indices: Tensor, broadcasts: bool) -> Tensor:
    in_memory = _touches_little(x, indices) and not x.is_contiguous()
    source, index = _Operand(x, in_memory), _Operand(indices)
    # A dense operand with one row serves every sequence, as it does in a pointwise op.
    shared = [
        d
        for d in range(x.ndim if broadcasts else 1)
        if d != dim and (source.layout is None or (d and d not in source.ragged_dims))
        if guard_or_false(source.data.shape[d] == 1)
    ]
    _require_fit(index, source, [dim, *shared], exact=broadcasts)
    if not shared and (last := _repeated_dims(source, dim, index)):
        return _with_layout(_gathered_alike(source, dim, index, last, broadcasts), index.layout)
    flat, last = _flattened_index(source, dim, index, broadcasts, shared)
    found = (_memory(source.data) if in_memory else source.data.flatten(0, last)).gather(0, flat)
    return _with_layout(found.view(index.data.shape), index.layout)


@rule("gather")
def _gather(op: Op, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise RuntimeError("the gradient cannot be sparse")
    dim = _inner_dim(dim, x)
    if _loop_is_faster(x, index):
        layout = index._layout.packed  # type: ignore[attr-defined]
        return on_each_sequence(lambda own, at: own.gather(dim, at), layout, x, index)  # type: ignore[arg-type]
    return _gathered(x, dim, index, broadcasts=False)


def _loop_is_faster(x: Tensor, index: Tensor, *others: Tensor) -> bool:
    """The packed route makes a flat index for each element, unless the index is only expanded."""
    if not (loop_is_faster(index, 4, 2 * LIGHT_CALL) and line_up(index, x, *others)):
        return False
    return index.dtype is torch.int64 and 0 not in buffer_of(index).stride()[1:]  # type: ignore[arg-type]


@rule("take_along_dim")
def _take_along_dim(op: Op, x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        raise RuntimeError("give dim")
    dim = _inner_dim(dim, x)
    if indices.ndim == x.ndim:
        fixed = (dim, 0, *indices._layout.dims) if isinstance(indices, JaggedTensor) else (dim,)
        ones = [d for d in range(x.ndim) if d not in fixed and guard_or_false(indices.size(d) == 1)]
        if ones:
            indices = indices.expand([(x if d in ones else indices).size(d) for d in range(x.ndim)])
    return _gathered(x, dim, indices, broadcasts=True)


def _part_under(index: _Operand, src: Tensor) -> Tensor:
    """The elements of `src` that the index covers, packed as the index is."""
    source = _Operand(src)
    _require_fit(index, source, [])
    if source.ragged_dims == index.ragged_dims and all(
        index.shares_lengths(source, dim) for dim in index.ragged_dims
    ):
        return source.data[tuple(slice(size) for size in index.data.shape)]
    flat = source.flat(element_coordinates(index.data, index.layout))
    return look_up(source.data.flatten(), flat.expand(index.data.shape))


@rule("scatter scatter_add scatter_reduce scatter_ scatter_add_ scatter_reduce_")
def _scatter(op: Op, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name, dim = name_of(op), _inner_dim(dim, x)
    src, *args = args or (kwargs.pop("src" if "src" in kwargs else "value"),)  # type: ignore[assignment]
    if not name.endswith("_") and isinstance(src, Tensor) and _loop_is_faster(x, index, src):

        def dense(own: Tensor, at: Tensor, values: Tensor) -> Tensor:
            return op(own, dim, at, values, *args, **kwargs)

        return on_each_sequence(dense, x._layout.packed, x, index, src)  # type: ignore[attr-defined, arg-type]
    in_memory = name.endswith("_") and _touches_little(x, index) and 0 not in x.stride()[1:]
    is_copied = name.endswith("_") and not in_memory  # backward may need x as it was
    target, indices = _Operand(x.clone() if is_copied else x, in_memory), _Operand(index)
    _require_fit(indices, target, [dim])
    flat, last = _flattened_index(target, dim, indices)
    if isinstance(src, Tensor):
        src = _part_under(indices, src).flatten(0, last)
    if in_memory:
        scatter = getattr(Tensor, name)
        if isinstance(src, Tensor):
            src = src.clone()  # it may be a view of x
        return mutate_buffer(x, lambda data: scatter(_memory(data), 0, flat, src, *args, **kwargs))  # type: ignore[arg-type]
    dense = getattr(torch, name.removesuffix("_"))
    data = dense(target.data.flatten(0, last), 0, flat, src, *args, **kwargs)
    result = _with_layout(data.view(target.data.shape), target.layout)
    return x.copy_(result) if name.endswith("_") else result
