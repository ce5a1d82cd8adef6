"""Indices between packed values and a padded group of sequences. Each is made when first used."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from njt._torch.functorch import outside_transforms
from njt.kernels.common.indices import offsets_of
from njt.kernels.common.streams import upload

_T = TypeVar("_T")
_Owner = TypeVar("_Owner")


class kept(Generic[_Owner, _T]):
    """A cached property whose tensors may outlive the caller's inference mode or dispatch mode."""

    def __init__(self, compute: Callable[[_Owner], _T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: _Owner, kind: type | None = None) -> _T:
        with outside_transforms():
            value = vars(owner)[self.compute.__name__] = self.compute(owner)
        return value


class Slots:
    """The slots of a padded tensor. Padding repeats its own sequence, so no other's NaN is read.

    Attributes:
        shape: The number of members, then the padded sizes.
        real_count: How many slots are not padding.
        is_everything: Whether the real slots are all the packed elements, in their order.
    """

    shape: tuple[int, ...]
    real_count: int
    is_everything: bool

    @kept
    def sources(self) -> Tensor:
        """For each slot, the packed element that it holds. It is flat."""
        return self._sources().flatten()

    @kept
    def is_padding(self) -> Tensor:
        return self._is_padding()

    def _sources(self) -> Tensor:
        raise NotImplementedError

    def _is_padding(self) -> Tensor:
        raise NotImplementedError

    @property
    def has_padding(self) -> bool:
        return self.real_count < torch.Size(self.shape).numel()

    @kept
    def real(self) -> Tensor:
        """The numbers of the real slots. `nonzero` would wait for the device."""
        counts = (~self.is_padding).flatten().cumsum(0)
        ranks = torch.arange(1, self.real_count + 1, device=counts.device)
        return torch.searchsorted(counts, ranks)

    @kept
    def targets(self) -> Tensor:
        """The packed element of each real slot."""
        return self.sources.index_select(0, self.real)

    def take(self, packed: Tensor, dim: int = 0) -> Tensor:
        """`packed` with `shape` in the place of `dim`."""
        return packed.index_select(dim, self.sources).unflatten(dim, self.shape)

    def take_with_zeros(self, packed: Tensor, dim: int = 0) -> Tensor:
        padded = self.take(packed, dim)
        if not self.has_padding:
            return padded
        return padded.masked_fill_(self.is_padding[(..., *[None] * (packed.ndim - dim - 1))], 0)

    def real_part(self, padded: Tensor, dim: int = 0) -> Tensor:
        """The inverse of `take`, if this `is_everything`. Else it belongs at the `targets`."""
        return padded.flatten(dim, dim + len(self.shape) - 1).index_select(dim, self.real)


class RowSlots(Slots):
    """(members, positions): one span of positions in each of some sequences."""

    def __init__(self, lengths: Tensor, members: Tensor, span: range, device: torch.device) -> None:
        """`lengths`, which are those of the whole batch, and `members` are on the CPU."""
        offsets, own = offsets_of(lengths), lengths[members]
        self.span, self.shape = span, (len(members), len(span))
        self.real_count = int((own - span.start).clamp(0, len(span)).sum())
        self.is_everything = self.real_count == int(offsets[-1])
        self.has_every_sequence = len(members) == len(lengths)
        table = upload(torch.stack([members, offsets[members], own]), device)
        self.members, self.starts, self.lengths = table[0], table[1, :, None], table[2, :, None]

    @kept
    def positions(self) -> Tensor:
        """(1, positions)"""
        return torch.arange(self.span.start, self.span.stop, device=self.starts.device)[None]

    @kept
    def held_positions(self) -> Tensor:
        return self.positions % self.lengths

    @kept
    def real_places(self) -> tuple[Tensor, Tensor]:
        """`real`, as an index into each of the two dims."""
        return self.real // self.shape[1], self.real % self.shape[1]

    def _sources(self) -> Tensor:
        return self.starts + self.held_positions

    def _is_padding(self) -> Tensor:
        return self.positions >= self.lengths


class CellSlots(Slots):
    """(members, rows, columns), of cells that are packed as a row-major block per sequence."""

    def __init__(
        self, heights: Tensor, widths: Tensor, members: Tensor, rows: RowSlots, columns: RowSlots
    ) -> None:
        """The spans must cover each member. The first three arguments are on the CPU."""
        offsets = offsets_of(heights * widths)
        self.rows, self.columns, self.shape = rows, columns, (*rows.shape, columns.shape[1])
        self.real_count = int(offsets.diff()[members].sum())
        self.is_everything = self.real_count == int(offsets[-1])
        self._host_starts = offsets[members, None]

    def _sources(self) -> Tensor:
        starts = upload(self._host_starts, self.rows.starts.device)
        lines = starts + self.rows.held_positions * self.columns.lengths
        return lines[:, :, None] + self.columns.held_positions[:, None]

    def _is_padding(self) -> Tensor:
        return self.rows.is_padding[:, :, None] | self.columns.is_padding[:, None]


class Packer:
    """Collects a packed result from the real slots of its groups. What none covers is zero."""

    def __init__(self, like: Tensor, shape: tuple[int, ...], dim: int = 0) -> None:
        self._like, self._shape, self._dim = like, shape, dim
        self._packed: Tensor | None = None

    def put(self, slots: Slots, part: Tensor) -> None:
        """`part` has the real `slots` alone, which no other group has."""
        if slots.is_everything:
            self._packed = part
        else:
            self._packed = self.result().index_copy_(self._dim, slots.targets, part)

    def result(self) -> Tensor:
        return self._like.new_zeros(self._shape) if self._packed is None else self._packed
