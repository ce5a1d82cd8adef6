"""What the host knows of offsets that a kernel op cannot read.

They have no data, or come through a compiled graph, which hands on the tensor that it was given.
"""

from typing import Protocol

from torch import Tensor

_ATTRIBUTE = "_njt_host_lengths"


class HostLengths(Protocol):
    """The part of `njt.core.structure.ragged.Ragged` that a kernel op may use."""

    @property
    def max_length_bound(self) -> int: ...

    @property
    def is_on_host(self) -> bool: ...

    @property
    def host_lengths(self) -> Tensor: ...

    @property
    def may_have_empty(self) -> bool: ...


def attach_host_lengths(offsets: Tensor, lengths: HostLengths) -> None:
    setattr(offsets, _ATTRIBUTE, lengths)


def host_lengths_of(offsets: Tensor) -> HostLengths | None:
    return getattr(offsets, _ATTRIBUTE, None)
