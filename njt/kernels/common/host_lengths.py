"""What the host knows of offsets that a kernel op cannot read without waiting, or at all.

It travels as an attribute of the offsets. A compiled graph hands on the tensor that it was given.
"""

from typing import Protocol

from torch import Tensor

from njt.kernels.common.streams import is_capturing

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


def attached_to(offsets: Tensor) -> HostLengths | None:
    return getattr(offsets, _ATTRIBUTE, None)


def host_lengths_of(offsets: Tensor) -> HostLengths | None:
    """The host's copy of the lengths.

    None during a capture, since a replay may have other offsets.
    """
    known = attached_to(offsets)
    return None if known is None or is_capturing(offsets.device) else known


def read_lengths(offsets: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The lengths on the CPU. They are read back only if the host has no copy.

    Sequences with gaps between them have `lengths` of their own.
    """
    source = offsets if lengths is None else lengths
    known = None if source.is_cpu else host_lengths_of(source)
    if known is not None and known.is_on_host:
        return known.host_lengths
    return offsets.cpu().diff() if lengths is None else lengths.cpu()
