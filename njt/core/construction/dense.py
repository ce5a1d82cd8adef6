"""A batch from one dense tensor: its packed values, or its padded rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.core.autograd.link import as_view, buffer_of, wrap
from njt.core.compile.graph_op import graph_op
from njt.core.construction.arguments import check_dense, padded_dim, ragged_dims
from njt.core.construction.trusted import from_rows, from_values, packed_layout
from njt.core.structure import validation
from njt.core.structure.layout import Gaps, Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false, read_size, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_view
from njt.core.views.dense_views import DenseView, as_plain
from njt.core.views.mutation import register_view
from njt.kernels import padding
from njt.kernels.common.streams import upload


def _view_of_dense(dense: Tensor, dims: Sequence[int] = (1,)) -> JaggedTensor:
    check_dense("the batch", dense)
    padded_dim(1 if dense.ndim > 1 else 0, dense)
    dims = ragged_dims(dims, dense.ndim)
    where = dense.device if is_traced(dense) else torch.device("cpu")
    raggeds = [Ragged.uniform(dense.shape[0], dense.shape[d], where).to(dense.device) for d in dims]
    start, end = dims[0] - 1, dims[0] + len(dims) - 1
    values = dense.movedim([0, *dims], list(range(start, end + 1))).flatten(start, end)
    layout = packed_layout(raggeds, dims, values.shape[start])
    return as_view(from_values(values if len(dims) == 1 else values.unsqueeze(dims[1] - 1), layout))


def _view_of_values(
    values: Tensor, offsets: Any, lengths: Any, dim: int, least: int | None, most: int | None
) -> JaggedTensor:
    check_dense("values", values)
    if values.ndim == 0 or wrap_dim(dim, values.ndim + 1) == 0:
        raise ValueError(f"jagged_dim must be from 1 to values.ndim, {values.ndim}, got {dim}")
    dim = wrap_dim(dim, values.ndim + 1)
    rows = values.shape[dim - 1]
    ragged, gaps = validation.structure(offsets, lengths, rows, values.device, least, most)
    if not isinstance(values, DenseView):
        return as_view(from_values(values, Layout(ragged, dim, gaps)))
    x = from_values(as_plain(values), Layout(ragged, dim, gaps))
    if values._copy is not None:
        register_view(values._copy, x)
    return x


def _checked_windows(
    start: Tensor, length: Tensor, count: Size, room: Size | Tensor, noun: str
) -> tuple[Tensor, Tensor]:
    """The first position and the length of each row's window. A row has `room` elements."""
    start, length = (
        _one_per_sequence(name, indices.expand(count) if indices.ndim == 0 else indices, count)
        for name, indices in (("start", start), ("length", length))
    )
    if isinstance(room, Tensor):
        start, length = start.to(room.device), length.to(room.device)
    else:
        length = length.to(start.device)
        validation.check_lengths(length, room, "the rows")
    first = torch.where(start < 0, start + room, start)
    validation.require_each(
        (first >= 0) & (length >= 0) & (first <= room - length),
        f"each window must lie within its {noun}",
        lambda at: (
            f"{noun} {at} of {int(room[at]) if isinstance(room, Tensor) else room} has start "
            f"{int(start[at])} and length {int(length[at])}"
        ),
    )
    return first, length


def _windows_of_jagged(x: JaggedTensor, dim: int, start: Tensor, length: Tensor) -> Any:
    layout, dim = x._layout, wrap_dim(dim, x.ndim)
    if dim not in layout.dims or layout.sequence_first:
        raise ValueError("dim must be a ragged dim; for any other, use torch.narrow")
    whole = layout.ragged_at(dim)
    window = _checked_windows(start, length, whole.count, whole.host_lengths, "sequence")
    # A ragged size stands for one number in each sequence, and bounds a slice as such.
    return x.narrow(dim, *(Ragged.from_lengths(numbers).to(x.device).size for numbers in window))


def _windows(dense: Tensor, dim: int, start: Tensor, length: Tensor) -> JaggedTensor:
    if isinstance(dense, JaggedTensor):
        return _windows_of_jagged(dense, dim, start, length)
    check_dense("tensor", dense)
    dim = padded_dim(dim, dense)
    count, room = dense.shape[0], dense.shape[dim]
    first, length = _checked_windows(start, length, count, room, "row")
    ragged, rows = Ragged.from_lengths(length).to(dense.device), dense.movedim(dim, 1)

    def windows(values: Tensor, step: Size) -> JaggedTensor:
        """`step` rows of `values` lie between the starts of two rows of the batch."""
        offsets = torch.arange(count + 1, device=first.device) * step + F.pad(first, (0, 1))
        gaps = Gaps(ragged, offsets=offsets.clamp(max=values.shape[0]))
        return as_view(from_values(values.movedim(0, dim - 1), Layout(ragged, dim, gaps)))

    def take(base: Tensor) -> JaggedTensor:
        return windows(base.movedim(dim, 1).flatten(0, 1), room)

    def put(base: Tensor, copy: JaggedTensor) -> None:
        base.movedim(dim, 1).copy_(
            buffer_of(copy)[0].movedim(dim - 1, 0).unflatten(0, (count, room))
        )

    outer, inner, *strides = rows.stride()
    if (
        guard_or_false(outer == inner * room)
        or guard_or_false(count <= 1)
        or guard_or_false(room <= 1)
        or guard_or_false(rows.numel() == 0)
    ):
        return take(dense)
    if (
        not (is_traced(dense) or dense.requires_grad)
        and inner
        and outer % inner == 0
        and outer > inner * room
    ):
        # A true view. Its gaps overlap the other heads, which autograd could not follow.
        step = outer // inner
        return windows(
            rows.as_strided([(count - 1) * step + room, *rows.shape[2:]], [inner, *strides]), step
        )
    if dense.is_inference():
        raise RuntimeError(
            "in inference mode, no view can follow a tensor with these strides: call contiguous()"
        )
    return copied_view(dense, take, put)


def _one_per_sequence(name: str, indices: Any, count: Size) -> Tensor:
    indices = validation.as_indices(name, indices)
    if guard_or_false(indices.shape[0] != count):
        raise ValueError(f"{name} must hold {count} values, one per sequence, got {len(indices)}")
    return validation.readable(indices)


def _copy_by_lengths(padded: Tensor, lengths: Any, dim: int) -> JaggedTensor:
    dim = padded_dim(dim, padded)
    lengths = _one_per_sequence("lengths", lengths, padded.shape[0])
    validation.check_lengths(lengths, padded.shape[dim], "the padded dim")
    ragged = Ragged.from_lengths(lengths).to(padded.device)
    rows = padding.from_padded(padded.movedim(dim, 1), ragged.offsets, ragged.total)
    return from_rows(rows, ragged, dim)


def _checked_mask(mask: Tensor, padded: Tensor, dims: Sequence[int]) -> Tensor:
    if mask.is_floating_point():
        raise TypeError(f"mask must be boolean or integer, got {mask.dtype}")
    expected = tuple(padded.shape[dim] for dim in (0, *dims))
    if mask.shape != expected:
        raise ValueError(f"mask must have shape {list(expected)}, got {list(mask.shape)}")
    return validation.readable(mask != 0)


def _counted(mask: Tensor, device: torch.device) -> Ragged:
    lengths = mask.sum(1)
    return Ragged.from_lengths(lengths, read_size(lengths.sum())).to(device)


def _real_places(mask: Tensor, total: Size, device: torch.device) -> Tensor:
    if mask.is_cpu and not is_traced(mask):
        return upload(mask.flatten().nonzero().flatten(), device)
    # The rank of each real element finds it with no second size that depends on data.
    ranks = torch.arange(total, device=mask.device)
    return upload(torch.searchsorted(mask.flatten().cumsum(0), ranks, right=True), device)


def _copy_by_mask(padded: Tensor, mask: Tensor, dim: int) -> JaggedTensor:
    dim = padded_dim(dim, padded)
    mask = _checked_mask(mask, padded, [dim])
    ragged = _counted(mask, padded.device)
    places = _real_places(mask, ragged.total, padded.device)
    return from_rows(padded.movedim(dim, 1).flatten(0, 1).index_select(0, places), ragged, dim)


def _copy_by_rectangles(padded: Tensor, mask: Tensor, dims: Sequence[int]) -> JaggedTensor:
    dims = ragged_dims(dims, padded.ndim)
    mask = _checked_mask(mask, padded, dims)
    rows, columns, cells = mask.any(2), mask.any(1), mask.sum((1, 2))
    validation.require_each(
        cells == rows.sum(1) * columns.sum(1),
        "each mask must be a rectangle of ones among zeros",
        lambda at: f"that of sequence {at} is not",
    )
    raggeds = [_counted(side, padded.device) for side in (rows, columns)]
    total, start = read_size(cells.sum()), dims[0] - 1
    slots = padded.movedim([0, *dims], [start, start + 1, start + 2]).flatten(start, start + 2)
    values = slots.index_select(start, _real_places(mask, total, padded.device))
    return wrap(values.unsqueeze(dims[1] - 1).unsqueeze(0), packed_layout(raggeds, dims, total))


from_dense = graph_op("jagged_from_dense(Tensor dense) -> Tensor", _view_of_dense)
from_dense_along = graph_op(
    "jagged_from_dense_along(Tensor dense, int[] dims) -> Tensor", _view_of_dense
)
from_jagged = graph_op(
    "jagged_from_values(Tensor values, Tensor? offsets, Tensor? lengths, int dim, SymInt? least, "
    "SymInt? most) -> Tensor",
    _view_of_values,
)
from_windows = graph_op(
    "jagged_from_windows(Tensor dense, int dim, Tensor start, Tensor length) -> Tensor",
    _windows,
)
from_lengths = graph_op(
    "jagged_from_lengths(Tensor padded, Tensor lengths, int dim) -> Tensor", _copy_by_lengths
)
from_mask = graph_op(
    "jagged_from_mask(Tensor padded, Tensor mask, int dim) -> Tensor", _copy_by_mask
)
from_rectangles = graph_op(
    "jagged_from_rectangles(Tensor padded, Tensor mask, int[] dims) -> Tensor", _copy_by_rectangles
)
