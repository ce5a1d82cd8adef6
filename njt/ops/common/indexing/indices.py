"""Checks a user's indices."""

import operator
from typing import Any

import torch
from torch import SymInt, Tensor

from njt._torch import dynamo
from njt.core.structure.checks import require_all
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.core.structure.validation import readable
from njt.core.tensor import JaggedTensor
from njt.kernels.common.streams import upload
from njt.ops.common.indexing.coordinates import look_up


def in_range(
    index: Tensor, size: Any, dim: int, sequences: Tensor | None, from_end: bool = True
) -> Tensor:
    """`index`, checked against `size` and counted from the front. `sequences` is for the error."""
    wrapped = torch.where(index < 0, index + size, index) if from_end else index

    def describe(index: int, size: int, sequence: int) -> str:
        if sequences is None:
            return f"index {index} is out of range for a batch of {size} sequences"
        return f"index {index} is out of range for sequence {sequence}: dim {dim} has size {size}"

    requirement = f"an index is out of range for dim {dim}"
    facts = index, size, 0 if sequences is None else sequences
    require_all((wrapped >= 0) & (wrapped < size), requirement, describe, *facts)
    return wrapped


def require_positions(
    ragged: Ragged, dim: int, index: Tensor, counts: Ragged | None = None
) -> None:
    """Raise if an index on a device points into an empty sequence, which the host can tell.

    `counts` has the number of indices for each sequence. Without it, each has some.
    """
    if index.is_cpu or not ragged.is_on_host or ragged.min_length or not index.numel():
        return
    if counts is not None and not counts.is_on_host:
        return
    is_spared = False if counts is None else counts.host_lengths == 0
    requirement = f"dim {dim} needs an element to index"
    ragged.require(lambda lengths: (lengths > 0) | is_spared, requirement, IndexError)


def in_sequences(
    index: Tensor, ragged: Ragged, dim: int, sequences: Tensor, from_end: bool = True
) -> Tensor:
    """`in_range` for positions in these sequences. The host checks them if it has all it needs."""
    if not (index.is_cpu and sequences.is_cpu and ragged.is_readable):
        index, sequences = on_device(index, ragged.device), on_device(sequences, ragged.device)
    lengths = look_up(ragged.lengths_beside(index), sequences)
    return in_range(index, lengths, dim, sequences, from_end)


def whole_sequences(index: Tensor, ragged: Ragged, from_end: bool = True) -> Tensor:
    """`in_range` for the sequences that a result will hold.

    Its size depends on them, so the host has to wait anyway, and may as well check them.
    """
    if not index.is_cpu and ragged.is_readable:
        index = readable(index)
    return in_range(index, ragged.count, 0, None, from_end)


def on_device(index: Tensor, device: torch.device) -> Tensor:
    """`index.to(device)`, without a wait."""
    if index.device == device:
        return index
    if isinstance(index, JaggedTensor):
        return index.to(device)
    return upload(index, device)


def host_or_device(index: Tensor, x: Tensor) -> Tensor:
    """An index into `x`. A dense one on the host stays there, where sizes and errors are free."""
    is_eager_batch = isinstance(x, JaggedTensor) and not x._layout.ragged.traced
    if is_eager_batch and not isinstance(index, JaggedTensor) and index.is_cpu:
        return index
    return on_device(index, x.device)


def as_positions(index: Tensor) -> Tensor:
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"indices must be int64 or int32, got {index.dtype}")
    return index.long()


def as_int(index: Any) -> Size:
    if isinstance(index, Tensor):
        if index.is_floating_point() or index.is_complex():
            raise IndexError(f"an index must be an integer, got {index.dtype}")
        index = index.item()
        if isinstance(index, SymInt):
            dynamo.allow_unused_symbol(index)
    return index if isinstance(index, SymInt) else operator.index(index)
