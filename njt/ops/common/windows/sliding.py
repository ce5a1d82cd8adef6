"""Windows that slide along the ragged dim, for convolution and pooling.

The sequences are set apart by just enough filler that no window of one reaches the next. One dense
call then serves them all, and the windows that belong to no sequence are dropped. Where the filler
would outweigh the sequences, each class of similar lengths gets a dense call of its own instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.kernels.common.indexing import copy_to_rows_
from njt.kernels.common.indices import offsets_of
from njt.kernels.common.length_classes import class_rows, length_classes
from njt.kernels.moves import moved, moves_of, suits_moves

# Filler rows that are not worth more calls.
FREE_FILLER = 4096


def per_dim(option: Any, count: int) -> list[Any]:
    """An option that is given once, or once for each of `count` dims."""
    values = list(option) if isinstance(option, Sequence) else [option]
    if len(values) not in (1, count):
        raise RuntimeError(f"expected one value or {count}, got {values}")
    return values * (count // len(values))


def placed(data: Tensor, dim: int, source: Ragged, starts: Tensor, size: Size, fill: Any) -> Tensor:
    """A tensor of `size` along `dim` that has the sequences from `starts` on, between `fill`."""
    if suits_moves(data):
        return moved(data, dim, moves_of(source.starts, 1, starts, source.lengths), size, fill)
    shape = list(data.shape)
    shape[dim] = size
    return copy_to_rows_(data.new_full(shape, fill), dim, source.rows_from(starts), data)


def picked(data: Tensor, dim: int, target: Ragged, starts: Tensor) -> Tensor:
    """The inverse of `placed`."""
    if suits_moves(data):
        return moved(data, dim, moves_of(starts, 1, target.starts, target.lengths), target.total)
    return data.index_select(dim, target.rows_from(starts))


def is_mostly_filler(source: Ragged, target: Ragged, gap: int) -> bool:
    """Whether `gap` rows after each sequence would be too many. A graph cannot tell."""
    return source.is_on_host and source.count * gap > source.total + target.total + FREE_FILLER


def by_length_class(
    data: Tensor,
    dim: int,
    source: Ragged,
    target: Ragged,
    fill: Any,
    dense: Callable[[Tensor], Tensor],
) -> Tensor:
    """`dense` on batches that are padded with `fill` along `dim`, as packed values.

    Of each sequence's result, the positions that `target` counts are kept. None is empty.
    """
    spare = [1 if d == dim else size for d, size in enumerate(data.shape)]
    rows = torch.cat([data, data.new_full(spare, fill)], dim)
    classes = [
        (members, *class_rows(source.offsets, members, length))
        for members, (length,) in length_classes(source.host_lengths, device=data.device)
    ]
    # One gather and one split: the gradient of each class's own gather would be as large as all.
    index = torch.cat([own.where(real, source.total).flatten() for _, own, real in classes])
    batches = rows.index_select(dim, index).split([own.numel() for _, own, _ in classes], dim)
    results, starts, done = [], torch.empty_like(source.lengths), 0
    for batch, (members, own, _) in zip(batches, classes):
        result = dense(batch.unflatten(dim, own.shape).transpose(0, dim).squeeze(dim))
        results.append(result.unsqueeze(dim).transpose(0, dim).flatten(dim, dim + 1))
        starts[members] = done + result.shape[dim] * torch.arange(len(members), device=data.device)
        done += results[-1].shape[dim]
    return picked(torch.cat(results, dim), dim, target, starts)


class Window(NamedTuple):
    """`span` includes the dilation. `before` and `after` are the padding of each sequence."""

    span: int
    stride: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        """How far past the end of a sequence its last window may go."""
        return self.after + (self.stride - 1) * self.ceil_mode

    @property
    def slack(self) -> int:
        """How far the last window may start beyond the length."""
        return self.before + self.reach - self.span

    def require_room(self, source: Ragged) -> None:
        """As in dense, each sequence must have a window."""
        shortest = max(1, -self.slack)
        source.require_at_least(shortest, f"the kernel needs a length of at least {shortest}")

    def outputs(self, source: Ragged) -> Ragged:
        """How many windows each sequence has."""
        self.require_room(source)
        extra = self.slack
        if self.stride == 1:
            return source.affine(1, extra + 1)

        def counts(lengths: Tensor) -> Tensor:
            last = (lengths + extra) // self.stride
            if self.ceil_mode:  # a window cannot start in the padding after the sequence
                return last + (last * self.stride < lengths + self.before)
            return last + 1

        return source.map_lengths(counts)

    def is_too_wide(self, source: Ragged, target: Ragged) -> bool:
        """Whether `set_apart` would be mostly filler."""
        return is_mostly_filler(source, target, max(self.before, self.reach) + self.stride - 1)

    def set_apart(self, data: Tensor, dim: int, source: Ragged, fill: Any) -> tuple[Tensor, Tensor]:
        """`data` with filler along `dim`, and each sequence's first unpadded window on that."""
        gap, stride = max(self.before, self.reach), self.stride
        steps = (source.lengths + (gap + stride - 1)) // stride
        firsts = offsets_of(steps)[:-1]
        # A bound, so that nothing is read back. It leaves an empty batch room for two windows.
        size = source.total + source.count * (gap + stride - 1) + gap + self.span + stride
        size = (size // stride + 1) * stride  # or torch 2.11 guards on the remainder
        return placed(data, dim, source, firsts * stride + self.before, size, fill), firsts
