"""`cat` and `stack`, of jagged and dense parts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged, combined_bound
from njt.core.structure.sizes import Size, guard_or_false, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.common.indices import offsets_of
from njt.kernels.moves import moved, moves_of, suits_moves
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.large import LIGHT_CALL, loop_is_faster
from njt.ops.common.layouts import Batch, for_each_sequence, layout_of, ragged_in, with_lengths


@rule("cat concat concatenate")
def _cat(op: Op | None, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    batches = [tensor for tensor in tensors if isinstance(tensor, JaggedTensor)]
    if not batches:
        raise RuntimeError("out must be dense, as the parts are")
    first = batches[0]
    dim = wrap_dim(dim, first.ndim)
    # As in PyTorch, a part of shape (0,) only counts for the dtype.
    blanks = [
        tensor for tensor in tensors if tensor.ndim == 1 and guard_or_false(tensor.shape[0] == 0)
    ]
    tensors = [tensor for tensor in tensors if not any(tensor is blank for blank in blanks)]
    if any(tensor.ndim != first.ndim for tensor in tensors):
        raise RuntimeError("the parts must have the same number of dims")
    dims = list(dict.fromkeys(d for batch in batches for d in batch._layout.dims))
    if dim:
        count = first._layout.ragged.count
        for batch in batches:
            require(batch.size(0) == count, lambda: "the parts must have the same batch size")
        tensors = [
            t if isinstance(t, JaggedTensor) else for_each_sequence(t, count) for t in tensors
        ]
    parts = [ragged_in(tensor, dims) for tensor in tensors]
    layout = parts[0][1]
    if dim:
        for _, own in parts[1:]:
            for other in set(dims) - {dim}:
                layout.ragged_at(other).require_same(own.ragged_at(other))
    along = dim if dim and dim not in dims else layout.dim
    if dims == [dim] and not blanks and loop_is_faster(first, 0.15, LIGHT_CALL // 4 * len(parts)):
        each = [data.split(own.ragged.length_list(), dim) for data, own in parts]
        joined = torch.cat([piece for pieces in zip(*each) for piece in pieces], dim)
        return wrap(joined, _lengthened(parts, dim, joined.shape[dim]))
    data = torch.cat([*(data for data, _ in parts), *blanks], along)
    if dim in dims:
        return _interleaved(data, parts, dim)
    if dim == 0:
        raggeds = {d: _joined([own.ragged_at(d) for _, own in parts], torch.cat, max) for d in dims}
        layout = layout_of(raggeds, data.shape[layout.dim])
    return wrap(data, layout)


def _joined(
    raggeds: list[Ragged], join: Callable[[list[Tensor]], Tensor], join_bounds: Callable
) -> Ragged:
    """Joins on the host if all parts are there, so that the result needs no read-back either."""
    total = sum(ragged.total for ragged in raggeds)
    if all(ragged.is_on_host for ragged in raggeds):
        lengths = join([ragged.host_lengths for ragged in raggeds])
        return Ragged.from_lengths(lengths, total).to(raggeds[0].device)
    lengths = join([ragged.lengths for ragged in raggeds])
    return Ragged.from_lengths(lengths, total, combined_bound(raggeds, join_bounds))


def _lengthened(parts: list[Batch], dim: int, total: Size) -> Layout:
    raggeds = [layout.ragged_at(dim) for _, layout in parts]
    ragged = _joined(raggeds, lambda lengths: torch.stack(lengths).sum(0), sum)
    return with_lengths(parts[0][1], dim, ragged, total)


def _interleaved(data: Tensor, parts: list[Batch], dim: int) -> Tensor:
    """Reorder `data`, which holds the parts one after another, sequence by sequence."""
    raggeds = [layout.ragged_at(dim) for _, layout in parts]
    result = _lengthened(parts, dim, data.shape[parts[0][1].dim])
    if result.grid is None and suits_moves(data):
        lengths = torch.stack([own.lengths for own in raggeds])
        sources, counts = offsets_of(lengths.flatten())[:-1].view_as(lengths).T, lengths.T
        targets = offsets_of(counts.flatten())[:-1].view_as(counts)
        return wrap(moved(data, dim, moves_of(sources, 1, targets, counts), result.total), result)
    before, destinations = torch.zeros_like(result.ragged_at(dim).lengths), []
    for (_, layout), own in zip(parts, raggeds):
        coords = coordinates_of(layout)
        coords[dim] = coords[dim] + look_up(before, coords[0])
        destinations.append(flat_index(result, coords))
        before = before + own.lengths
    rows = torch.cat(destinations)
    sources = torch.empty_like(rows).scatter(
        0, rows, torch.arange(result.total, device=rows.device)
    )
    return wrap(data.index_select(result.dim, sources), result)


@rule("stack")
def _stack(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dim = wrap_dim(dim, tensors[0].ndim + 1)
    if dim == 0:
        raise RuntimeError("the batch dim must stay first: stack along dim 1, or use cat")
    return _cat(None, [tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule("vstack row_stack hstack column_stack dstack")
def _stack_along_a_fixed_dim(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    name = name_of(op)
    if name == "dstack":
        return _cat(None, [torch.atleast_3d(tensor) for tensor in tensors], 2)
    if name == "column_stack":
        return _cat(None, [t.reshape(-1, 1) if t.ndim < 2 else t for t in tensors], 1)
    if name == "hstack":
        return _cat(None, tensors, 1)
    return _cat(None, [torch.atleast_2d(tensor) for tensor in tensors], 0)
