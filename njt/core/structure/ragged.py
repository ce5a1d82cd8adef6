"""The lengths of a batch, and everything that derives from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor

from njt._torch import dynamo
from njt._torch.functorch import outside_transforms
from njt._torch.symbolic import assert_on_device, is_traced
from njt.core.structure import nested_int
from njt.core.structure.checks import first_failure
from njt.core.structure.derived import derived, derived_on_host, make_cacheable
from njt.core.structure.sizes import Size, guard_or_false, read_size, require
from njt.core.structure.traced_size import TracedSize, register_symbol
from njt.kernels.common.host_lengths import attach_host_lengths
from njt.kernels.common.indices import segment_ids
from njt.kernels.common.streams import is_capturing, stream_cache, upload

_numbers = itertools.count(1)
_HOST = torch.device("cpu")


class _Identity:
    """Shared by structures that are known to be equal, so that each pair is compared once."""

    __slots__ = ("merged_into", "number")

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.merged_into: _Identity | None = None

    def root(self) -> _Identity:
        identity = self
        while identity.merged_into is not None:
            identity = identity.merged_into
        return identity


class Ragged:
    """How `total` packed rows divide into `count` sequences. Immutable, and shared by tensors.

    `offsets` is int64 and rises from 0 to `total`. It is trusted, and nobody else may change it:
    offsets from users go through njt.core.structure.validation first.

    Off the CPU the host keeps a copy, `host_offsets`, so that checks and new sizes never wait for
    the device. Without one the offsets are read back when first needed, unless the caller has
    vouched for `max_length_bound`: then they are never read for a check, which runs on the device.
    """

    # Made in a captured graph, from offsets that each replay may change. Nothing of it is cached.
    is_replayed = False
    least = 0  # no length is below it, by the way that they were made
    outer: Ragged | None = None  # of the batch whose heads these sequences are

    def __init__(
        self,
        offsets: Tensor,
        total: Size,
        *,
        host_offsets: Tensor | Callable[[], Tensor] | None = None,
        max_length_bound: int | None = None,
        from_outside: bool = False,
    ) -> None:
        self.traced = is_traced(offsets)
        self.from_outside = from_outside  # of a graph's input, or of the gradient of its result
        self.offsets = make_cacheable(offsets)
        self.device = offsets.device
        self.count: Size = offsets.shape[0] - 1
        self.total = total
        self._identity = _Identity()
        self._host_offsets = self.offsets if offsets.is_cpu else host_offsets
        self._max_length_bound = max_length_bound
        if self.traced:
            if max_length_bound is not None:
                attach_host_lengths(self.offsets, self)  # for counting FLOPs
            self._symbol = dynamo.symbolic_nested_int(self.offsets)
            register_symbol(self._symbol, self)
        elif not offsets.is_cpu:
            self.is_replayed = host_offsets is None and is_capturing(self.device)
            self._tell_kernels(self.offsets)

    def _tell_kernels(self, offsets: Tensor) -> None:
        if offsets.is_meta:
            attach_host_lengths(offsets, self)
        elif self._host_offsets is not None or self._max_length_bound is not None:
            attach_host_lengths(offsets, HostCopy(self._host_offsets, self._max_length_bound))

    @classmethod
    def from_lengths(
        cls, lengths: Tensor, total: Size | None = None, bound: int | None = None
    ) -> Ragged:
        """Builds a structure from trusted lengths, none above `bound`.

        It reads them unless `total` is given.
        """
        if total is None:
            return cls.from_offsets(_summed(lengths))
        return cls(_summed(lengths), total, max_length_bound=bound)

    @classmethod
    def from_offsets(cls, offsets: Tensor) -> Ragged:
        """Builds a structure from trusted offsets, and reads them for their total."""
        if offsets.is_cpu or offsets.is_meta or is_traced(offsets):
            return cls(offsets, read_size(offsets[-1]))
        with outside_transforms():
            host = make_cacheable(offsets).cpu()  # all of them cost the same wait as the last
            return cls(offsets, int(host[-1]), host_offsets=host)

    @classmethod
    def uniform(cls, count: Size, length: Size, device: torch.device) -> Ragged:
        """The structure of a dense batch."""

        def offsets_on(where: torch.device | str = "cpu") -> Tensor:
            return torch.arange(count + 1, device=where) * length

        bound = length if isinstance(length, int) else None
        return cls(
            offsets_on(device), count * length, host_offsets=offsets_on, max_length_bound=bound
        )

    def map_lengths(
        self, change: Callable[[Tensor], Tensor], total: Size | None = None, *, grows: bool = True
    ) -> Ragged:
        """The lengths `change(lengths)`, worked out on the host if that spares a read-back.

        Unless it `grows`, no new length exceeds the longest old one, so a bound on that is kept.
        """
        if self.is_on_host or (total is None and self.can_be_read):
            return Ragged.from_lengths(change(self.host_lengths), total).to(self.device)
        bound = None if grows else self._max_length_bound
        return Ragged.from_lengths(change(self.lengths), total, bound)

    def scaled(self, times: Size, divisor: Size = 1) -> Ragged:
        """The lengths `length * times / divisor`, which must be whole. Reads no size."""
        if guard_or_false(times == divisor):
            return self

        def scale(size: Any) -> Any:
            return size * times if guard_or_false(divisor == 1) else size * times // divisor

        host = (lambda: scale(self.host_offsets)) if self.is_on_host else None
        bound = None if self._max_length_bound is None else scale(self._max_length_bound)
        bound = bound if isinstance(bound, int) else None
        return Ragged(
            scale(self.offsets), scale(self.total), host_offsets=host, max_length_bound=bound
        )

    def affine(self, times: Size, extra: Size = 0) -> Ragged:
        """The lengths `times * length + extra`. Reads no size."""
        if guard_or_false(times == 1) and guard_or_false(extra == 0):
            return self
        total = self.total * times + self.count * extra
        if self.is_on_host or self._max_length_bound is None:
            result = self.map_lengths(lambda lengths: lengths * times + extra, total)
        else:
            bound = self._max_length_bound * times + extra
            bound = max(bound, 0) if isinstance(bound, int) else None
            result = Ragged.from_lengths(self.lengths * times + extra, total, bound)
        if type(times) is type(extra) is int and times >= 0:
            result.least = max(self.least * times + extra, 0)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {"offsets": self.offsets.detach(), "total": self.total}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled shape holds a structure.

        Only these two fields count, so the others may change.
        """
        Ragged.__init__(self, state["offsets"], state["total"])

    # Indices. Callers must not change them.

    @derived
    def lengths(self) -> Tensor:
        lengths = self.offsets.narrow(0, 1, self.count) - self.starts
        if not (lengths.is_cpu or self.traced or lengths.is_meta):
            self._tell_kernels(lengths)  # they take these for keys with gaps
        return lengths

    @derived
    def starts(self) -> Tensor:
        return self.offsets.narrow(0, 0, self.count)

    @derived
    def ids(self) -> Tensor:
        """The sequence of each packed row."""
        return segment_ids(self.offsets, self.total)

    @derived
    def row_numbers(self) -> Tensor:
        """`arange(total)`."""
        return torch.arange(self.total, device=self.offsets.device)

    @derived
    def positions(self) -> Tensor:
        """The position of each packed row within its sequence."""
        rows = torch.arange(self.total, device=self.offsets.device)
        return rows - self.offsets.index_select(0, self.ids)

    @derived
    def offsets32(self) -> Tensor:
        require(self.total < 2**31, lambda: f"{self.total} rows do not fit 32-bit offsets")
        offsets = self.offsets.int()
        if not self.traced and not offsets.is_cpu:
            self._tell_kernels(offsets)
        return offsets

    def rows_from(self, starts: Tensor, step: int = 1) -> Tensor:
        """For each packed row, `starts[its sequence] + step * its position`."""
        return starts.index_select(0, self.ids).add(self.positions, alpha=step)

    def lengths_beside(self, tensor: Tensor) -> Tensor:
        """The lengths where `tensor` is: on the host, or on this structure's device."""
        return self.host_lengths if tensor.is_cpu and not self.offsets.is_cpu else self.lengths

    # Python values. Off the CPU they cost one read-back between them.

    @derived_on_host
    def host_offsets(self) -> Tensor:
        """The offsets on the CPU, or in a graph wherever they are."""
        if self.traced:
            return self.offsets
        if callable(self._host_offsets):
            self._host_offsets = self._host_offsets()
        elif self._host_offsets is None:
            if self.offsets.is_meta:
                raise RuntimeError("these lengths were made on the meta device, which has no data")
            if self.is_replayed:
                return self.offsets.cpu()
            self._host_offsets = self.offsets.cpu()
            self._tell_kernels(self.offsets)
        return self._host_offsets

    @derived_on_host
    def host_lengths(self) -> Tensor:
        return self.lengths if self.traced else self.host_offsets.diff()

    @derived_on_host
    def max_length(self) -> Size:
        if not self.traced:
            return int(self.host_lengths.max()) if self.count else 0
        return read_size(F.pad(self.lengths, (0, 1)).max())

    @derived_on_host
    def min_length(self) -> Size:
        """The shortest length; for an empty batch, more than any length."""
        return read_size(F.pad(self.host_lengths, (0, 1), value=2**62).min())

    @property
    def max_length_bound(self) -> Size:
        """At least the longest length. A graph, or a caller who gave one, pays no read-back."""
        if self._max_length_bound is not None:
            return self._max_length_bound
        return self.max_length if self.is_readable else self.total

    @property
    def known_bound(self) -> int | None:
        """At least the longest length, if the host knows that without a read-back."""
        return self.max_length if self.is_on_host else self._max_length_bound

    @property
    def has_one_at_most(self) -> bool:
        """Whether no length exceeds 1. Reads only if it must, and is False where it cannot."""
        if self.traced or self.total > self.count:
            return False
        if self._max_length_bound is not None and self._max_length_bound <= 1:
            return True
        return self.can_be_read and self.max_length <= 1

    @property
    def may_have_empty(self) -> bool:
        """False if every sequence is known, without a read-back, to have an element."""
        return not self.is_on_host or self.min_length == 0

    @property
    def is_on_host(self) -> bool:
        """Whether Python can read the lengths without waiting for a device or a graph."""
        return not self.traced and self._host_offsets is not None

    @property
    def is_readable(self) -> bool:
        """Whether a check may read the lengths: they are on the host, or worth one read-back."""
        if self.traced or self._host_offsets is not None:
            return not self.traced
        return self._max_length_bound is None and self.can_be_read

    @property
    def can_be_read(self) -> bool:
        """Whether an op that cannot do without the lengths can get them, if need be by waiting."""
        if self.traced or self._host_offsets is not None:
            return not self.traced
        return not (self.offsets.is_meta or is_capturing(self.device))

    @property
    def checked_on(self) -> torch.device:
        """Where to make what is checked against the lengths: the host, if a check may read them."""
        return _HOST if self.is_readable else self.device

    def length_list(self) -> list[Size]:
        if not self.traced:
            with outside_transforms():
                return self.host_lengths.tolist()
        return [read_size(length) for length in self.lengths.unbind()]

    @property
    def size(self) -> SymInt:
        """What `shape` shows for this dim."""
        if self.traced:
            return TracedSize(self._symbol, self)
        return nested_int.eager_size(self)

    @property
    def number(self) -> int:
        return self._identity.root().number

    # Checks

    def require(
        self,
        holds: Callable[[Tensor], Tensor],
        requirement: str,
        error: type[Exception] = RuntimeError,
    ) -> None:
        """Raise, naming the first sequence at fault, unless `holds(lengths)` is true everywhere."""
        if not self.is_readable:
            assert_on_device(holds(self.lengths).all(), f"njt: {requirement}")
            return
        with outside_transforms():
            if (at := first_failure(holds(self.host_lengths), requirement)) is not None:
                length = int(self.host_lengths[at[0]])
                raise error(f"{requirement}, but sequence {at[0]} has length {length}")

    def require_at_least(
        self, length: Size, requirement: str, error: type[Exception] = RuntimeError
    ) -> None:
        if not self.is_readable or self.min_length < length:
            self.require(lambda lengths: lengths >= length, requirement, error)

    def equals(self, other: Ragged) -> bool:
        """Whether the lengths are equal. Not for traced structures."""
        mine, theirs = self._identity.root(), other._identity.root()
        if mine is theirs:
            return True
        if self.count != other.count or self.total != other.total:
            return False
        with outside_transforms():  # Dynamo compares sizes while its fake mode is active
            if not torch.equal(self.host_offsets, other.host_offsets):
                return False
        if self.is_replayed or other.is_replayed:
            return True
        if mine.number < theirs.number:
            theirs.merged_into = mine
        else:
            mine.merged_into = theirs
        return True

    def multiples_are_equal(self, factor: int, other: Ragged, other_factor: int) -> bool:
        """Whether `factor` times these lengths are `other_factor` times the other's."""
        if self.count != other.count or self.total * factor != other.total * other_factor:
            return False
        with outside_transforms():
            return torch.equal(self.host_offsets * factor, other.host_offsets * other_factor)

    def require_same(self, other: Ragged) -> None:
        """Raise unless the lengths are equal."""
        if self is other or self._identity.root() is other._identity.root():
            return
        require(
            self.count == other.count,
            lambda: f"the batches hold {self.count} and {other.count} sequences",
        )
        if not (self.is_readable and other.is_readable):
            message = "the lengths of the batches differ"
            require(self.total == other.total, lambda: message)
            assert_on_device((self.offsets == other.offsets).all(), f"njt: {message}")
        elif not self.equals(other):
            at = int((self.host_lengths != other.host_lengths).nonzero()[0])
            raise RuntimeError(
                f"the lengths differ: sequence {at} has length {int(self.host_lengths[at])} in "
                f"one batch and {int(other.host_lengths[at])} in the other"
            )

    def to(self, device: torch.device) -> Ragged:
        """The same lengths on another device."""
        if device == self.device:
            return self
        if self.traced:
            offsets = self.offsets.to(device)
            dynamo.bind_nested_int(offsets, self._symbol)
            return Ragged(offsets, self.total)
        if self.is_replayed:
            offsets = self.offsets.to(device)
            return Ragged(offsets, self.total, max_length_bound=self._max_length_bound)
        cache = stream_cache(self, device)
        if "moved" not in cache:
            with outside_transforms():
                host = self.host_offsets if self.is_on_host else None
                offsets = upload(self.offsets if host is None else host, device)
            cache["moved"] = Ragged(
                offsets, self.total, host_offsets=host, max_length_bound=self._max_length_bound
            )
            cache["moved"]._identity = self._identity
        return cache["moved"]


class HostCopy:
    """What kernel ops are told of a structure.

    The structure itself would make a reference cycle.
    """

    def __init__(self, offsets: Tensor | Callable[[], Tensor] | None, bound: int | None) -> None:
        self._offsets, self._bound = offsets, bound
        self.is_on_host = offsets is not None

    @functools.cached_property
    def host_lengths(self) -> Tensor:
        offsets: Any = self._offsets
        with outside_transforms():
            return (offsets() if callable(offsets) else offsets).diff()

    @functools.cached_property
    def max_length_bound(self) -> int:
        if self._bound is not None:
            return self._bound
        with outside_transforms():
            return int(self.host_lengths.max()) if len(self.host_lengths) else 0

    @functools.cached_property
    def may_have_empty(self) -> bool:
        with outside_transforms():
            return not self.is_on_host or not self.host_lengths.all()


def combined_bound(raggeds: Iterable[Ragged], combine: Callable[[Any], int]) -> int | None:
    """`combine` of a bound on the lengths of each, if the host knows them all."""
    bounds = [ragged.known_bound for ragged in raggeds]
    return None if None in bounds else combine(bounds)


def _summed(lengths: Tensor) -> Tensor:
    # Padded first: tracing a cumsum guards that it has two elements, which bars a batch of one.
    return F.pad(lengths, (1, 0)).cumsum(0)
