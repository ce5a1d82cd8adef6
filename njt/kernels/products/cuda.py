"""Products on a GPU: a dense one for each of a few classes of length, planned once for a batch."""

import functools
from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from njt.kernels.common.batch_cache import MOST_KEPT, once_for_batch
from njt.kernels.common.dtypes import without_autocast
from njt.kernels.common.host_lengths import read_lengths
from njt.kernels.common.launch_classes import Footprint, launch_classes
from njt.kernels.common.slots import CellSlots, Packer, RowSlots, Slots
from njt.kernels.common.streams import is_capturing
from njt.kernels.define import TensorSpec
from njt.kernels.products import grouped


def _kernel(product: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    @functools.wraps(product)
    def kernel(spec: TensorSpec, first: Tensor, *rest: object) -> Tensor | None:
        if is_capturing(first.device):  # a graph would keep the plan for every replay
            return None
        with torch.no_grad(), without_autocast(first.device.type):
            return product(tuple(spec[0]), first, *rest).contiguous().detach()

    return kernel


@_kernel
def matmul(shape: tuple[int, ...], x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    if (product := grouped.matmul(x, w, offsets)) is not None:
        return product
    out = Packer(x, shape)
    for rows in _row_classes(offsets, x, shape[2]):
        own = w if rows.has_every_sequence else w.index_select(0, rows.members)
        members, positions = rows.real_places
        out.put(rows, (_matrices(x, rows) @ own)[members, :, positions])
    return out.result()


@_kernel
def contract(shape: tuple[int, ...], a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    if (product := grouped.contract(a, b, offsets)) is not None:
        return product
    out = None
    for rows in _row_classes(offsets, a, shape[3]):
        padding = rows.is_padding[:, None, :, None]
        left, right = (_matrices(x, rows).masked_fill_(padding, 0) for x in (a, b))
        if rows.has_every_sequence:
            return left.mT @ right
        out = a.new_zeros(shape) if out is None else out
        out.index_copy_(0, rows.members, left.mT @ right)
    return a.new_zeros(shape) if out is None else out


@_kernel
def pair_product(
    shape: tuple[int, ...], a: Tensor, b: Tensor, rows: Tensor, columns: Tensor, count: int
) -> Tensor:
    out = Packer(a, shape, dim=1)
    for cells in _cell_classes(rows, columns, count, a):
        left, right = (
            cells.rows.take(a.transpose(0, 1), 1),
            cells.columns.take(b.transpose(0, 1), 1),
        )
        out.put(cells, cells.real_part(left @ right.mT, 1))
    return out.result()


@_kernel
def pair_apply(
    shape: tuple[int, ...],
    p: Tensor,
    x: Tensor,
    rows: Tensor,
    columns: Tensor,
    out_rows: int,
    transpose: bool,
) -> Tensor:
    out = Packer(x, shape)
    for cells in _cell_classes(rows, columns, p.shape[1], x):
        weights, kept, summed = cells.take_with_zeros(p, 1), cells.rows, cells.columns
        if transpose:
            weights, kept, summed = weights.mT, summed, kept
        padded = weights @ summed.take_with_zeros(x.transpose(0, 1), 1)
        out.put(kept, kept.real_part(padded.movedim(0, 2)))
    return out.result()


def _matrices(values: Tensor, rows: RowSlots) -> Tensor:
    """(T, G, K) -> (members, G, positions, K), in the order that a batched product reads."""
    (count, length), (_, groups, size) = rows.shape, values.shape
    index = rows.sources.view(count, 1, length, 1).expand(-1, groups, -1, size)
    return values.transpose(0, 1).expand(count, -1, -1, -1).gather(2, index)


def _row_classes(offsets: Tensor, x: Tensor, other_size: int) -> list[RowSlots]:
    footprint = Footprint.about(x.shape[1] * (x.shape[2] + other_size) * x.itemsize // 2)

    def plan() -> list[RowSlots]:
        lengths = read_lengths(offsets)
        return [_whole(lengths, group, x) for group in launch_classes(lengths, lengths, footprint)]

    return once_for_batch([offsets], ("rows", footprint), plan, _is_small)


def _cell_classes(rows: Tensor, columns: Tensor, count: int, x: Tensor) -> list[CellSlots]:
    footprint = Footprint.about(prod(x.shape[1:]) * x.itemsize, x.shape[1] * x.itemsize)

    def plan() -> list[CellSlots]:
        heights, widths, classes = read_lengths(rows), read_lengths(columns), []
        for members in launch_classes(heights, widths, footprint):
            down = _whole(heights, members, x)
            across = down if heights is widths else _whole(widths, members, x)
            classes.append(CellSlots(heights, widths, members, down, across))
        return classes

    classes = once_for_batch([rows, columns], ("cells", footprint), plan, _is_small)
    if (described := sum(cells.real_count for cells in classes)) != count:
        raise ValueError(f"the offsets describe {described} cells, not {count}")
    return classes


def _whole(lengths: Tensor, members: Tensor, like: Tensor) -> RowSlots:
    return RowSlots(lengths, members, range(int(lengths[members].max())), like.device)


def _is_small(classes: Sequence[Slots]) -> bool:
    return sum(prod(slots.shape) for slots in classes) <= MOST_KEPT
