"""`split`, `chunk`, `tensor_split` and `unbind`."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of
from njt.core.autograd.piece_gradients import source_of_pieces
from njt.core.rules import Op, name_of, rule
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import view_of
from njt.ops.common.dtensor import require_whole_sequences
from njt.ops.common.indexing.indices import as_int
from njt.ops.common.indexing.slices import sequences_in, slice_view, sliced, window
from njt.ops.common.sequences import sequences

Pieces = tuple[Tensor, ...]
_SAME_COUNT = "every sequence must give the same number of pieces"


def _split(
    x: JaggedTensor, dim: int, dense: Callable[[Tensor, int], Any], ragged: Callable[[int], Pieces]
) -> Pieces:
    data, layout, dim = buffer_of(x), x._layout, wrap_dim(dim, x.ndim)
    if dim in layout.dims:
        return ragged(dim)
    if dim:
        return tuple(view_of(x, piece, layout) for piece in dense(data, dim))
    counts = [piece.shape[0] for piece in dense(data.new_empty(layout.ragged.count, 0), 0)]
    pieces = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
    if layout.gaps is not None:
        return _pieces(x, [sliced(data, layout, 0, piece)[1] for piece in pieces])
    # One split, not a slice each: the gradient of each slice would be as large as the batch.
    layouts = [sequences_in(layout, piece) for piece in pieces]
    totals = [part.total for part in layouts]
    require(sum(totals) == layout.total, lambda: "the pieces do not add up")
    parts = data.split_with_sizes(totals, layout.dim)
    return tuple(view_of(x, part, own) for part, own in zip(parts, layouts))


def _pieces(x: JaggedTensor, layouts: list[Layout]) -> Pieces:
    """Views of the whole of `x`'s buffer, each with gaps where the others lie."""
    source = source_of_pieces(buffer_of(x))
    for layout in layouts:
        if layout.gaps is not None and layout.gaps is not x._layout.gaps:
            layout.gaps.is_piece = True
    return tuple(view_of(x, source.view_as(source), layout) for layout in layouts)


def _between(x: JaggedTensor, dim: int, count: int, edge: Callable[[int, Tensor], Any]) -> Pieces:
    """Piece k of a sequence reaches from `edge(k, length)` to `edge(k + 1, length)`."""
    layout, whole = x._layout, x._layout.ragged_at(dim)

    def piece(k: int) -> Layout:
        ragged = whole.map_lengths(lambda lengths: edge(k + 1, lengths) - edge(k, lengths))
        return window(layout, dim, ragged, lambda lengths: edge(k, lengths))

    return _pieces(x, [*map(piece, range(count))])


def _common_count(ragged: Ragged, count_of: Callable[[Tensor], Tensor], guess: Any) -> int:
    """The number of pieces. A graph cannot read it, so it takes `guess()` and checks that."""
    if ragged.traced:
        count = int(guess())
    else:
        count = int(count_of(ragged.host_lengths[0]) if ragged.count else guess())
    ragged.require(lambda lengths: count_of(lengths) == count, f"{_SAME_COUNT}, {count}")
    return count


def _ceil_div(size: Any, divisor: Any) -> Any:
    return (size + divisor - 1) // divisor


def _mean_in_units_of(ragged: Ragged, unit: Size) -> Size:
    return 0 if guard_or_false(ragged.count == 0) else _ceil_div(ragged.total, ragged.count * unit)


@rule("chunk unsafe_chunk")
def _chunk(op: Op, x: JaggedTensor, chunks: int, dim: int = 0) -> Pieces:
    require(chunks > 0, lambda: f"chunks must be positive, got {chunks}")
    if wrap_dim(dim, x.ndim) in (0, *x._layout.dims):
        require_whole_sequences(x)

    def count_of(lengths: Tensor) -> Tensor:
        counts = _ceil_div(lengths, _ceil_div(lengths, chunks).clamp_min(1))
        return torch.where(lengths == 0, chunks, counts)

    def ragged(dim: int) -> Pieces:
        count = _common_count(x._layout.ragged_at(dim), count_of, lambda: chunks)
        return _between(x, dim, count, lambda k, n: (k * _ceil_div(n, chunks)).minimum(n))

    return _split(x, dim, lambda data, dim: data.chunk(chunks, dim), ragged)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split_by_size(op: Op, x: JaggedTensor, *args: Any, dim: int = 0, **sizes: Any) -> Pieces:
    size, dim, *_ = *args, *sizes.values(), dim

    def ragged(dim: int) -> Pieces:
        whole = x._layout.ragged_at(dim)
        if isinstance(size, (list, tuple)):
            whole.require(lambda n: n == sum(size), "the sizes must add up to each length")
            if (
                whole.traced or x._layout.grid is not None
            ):  # a graph cannot return views of one copy
                return tuple(x.narrow(dim, end - n, n) for n, end in zip(size, accumulate(size)))
            return x.narrow(dim, 0, sum(size)).split(size, dim)
        require(size > 0, lambda: f"the size must be positive, got {size}")
        count = _common_count(
            whole,
            lambda lengths: _ceil_div(lengths, size).clamp_min(1),
            lambda: max(int(_mean_in_units_of(whole, size)), 1),
        )
        return _between(x, dim, count, lambda k, lengths: lengths.clamp_max(k * size))

    return _split(x, dim, lambda data, dim: data.split(size, dim), ragged)


@rule("tensor_split")
def _tensor_split(op: Op | None, x: JaggedTensor, *args: Any, dim: int = 0, **cuts: Any) -> Pieces:
    cut, dim, *_ = *args, *cuts.values(), dim
    if isinstance(cut, Tensor):
        cut = [as_int(at) for at in cut.unbind()] if cut.ndim else as_int(cut)
    if isinstance(cut, (list, tuple)):
        dim = wrap_dim(dim, x.ndim)
        slices = [slice(*ends) for ends in pairwise([None, *cut, None])]
        if dim in x._layout.dims or (dim == 0 and x._layout.gaps is not None):
            return _pieces(x, [sliced(x._data, x._layout, dim, piece)[1] for piece in slices])
        return tuple(slice_view(x, dim, piece) for piece in slices)
    require(cut > 0, lambda: f"the number of sections must be positive, got {cut}")

    def ragged(dim: int) -> Pieces:
        return _between(x, dim, cut, lambda k, n: n // cut * k + (n % cut).clamp_max(k))

    return _split(x, dim, lambda data, dim: data.tensor_split(cut, dim), ragged)


@rule("vsplit hsplit dsplit")
def _split_evenly(op: Op, x: JaggedTensor, *args: Any, **cuts: Any) -> Pieces:
    (cut,) = *args, *cuts.values()
    dim, layout = wrap_dim("vhd".index(name_of(op)[0]), x.ndim), x._layout
    if not isinstance(cut, (list, tuple)) and guard_or_false(cut > 0):
        requirement = f"the size of dim {dim} must be a multiple of {cut}"
        if dim in layout.dims:
            layout.ragged_at(dim).require(lambda lengths: lengths % cut == 0, requirement)
        else:
            require(x.size(dim) % cut == 0, lambda: requirement)
    return _tensor_split(None, x, cut, dim)


@rule("unbind")
def _unbind(op: Op, x: JaggedTensor, dim: int = 0) -> Pieces:
    layout, dim = x._layout, wrap_dim(dim, x.ndim)
    if dim == 0:
        return tuple(sequences(x))
    if dim in layout.dims:
        whole = layout.ragged_at(dim)
        count = _common_count(whole, lambda lengths: lengths, lambda: _mean_in_units_of(whole, 1))
        return x.narrow(dim, 0, count).unbind(dim)
    without = layout.without_dims([dim])
    return tuple(view_of(x, piece, without) for piece in buffer_of(x).unbind(dim))
