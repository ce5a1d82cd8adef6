"""Pads groups of sequences of similar length, for dense ops that have no packed form."""

from collections.abc import Iterator

import torch
from torch import Tensor

from njt.kernels.common.streams import upload


def length_classes(
    *lengths: Tensor, device: torch.device | None = None, per_doubling: int = 1
) -> Iterator[tuple[Tensor, list[int]]]:
    """Group sequences whose lengths lie between the same powers of two.

    Padding to the longest of a group at most doubles it. Yields each group's sequences and its
    longest length in each of `lengths`, and leaves out sequences that are empty in any of them.

    Args:
        lengths: Best on the CPU.
        device: Where to list the sequences. By default that of the lengths.
        per_doubling: 2 makes twice the groups, whose lengths are within a factor of sqrt(2).
    """
    device = device or lengths[0].device
    table = torch.stack(lengths).cpu()
    powers = 2 ** torch.arange(62, device="cpu")
    keys = torch.zeros_like(table[0])
    for row in table:
        keys = keys * 64 + torch.bucketize(row**per_doubling, powers)
    filled = (table > 0).all(0).nonzero().squeeze(1)
    keys, order = keys[filled].sort(stable=True)
    for members in filled[order].split(keys.unique_consecutive(return_counts=True)[1].tolist()):
        yield upload(members, device), table[:, members].amax(1).tolist()


def class_rows(offsets: Tensor, members: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The packed rows (members, length) of some sequences, and which of them are real."""
    rows = offsets[members, None] + torch.arange(length, device=offsets.device)
    return rows, rows < offsets[members + 1, None]


def take_padded(values: Tensor, rows: Tensor, real: Tensor) -> Tensor:
    """The rows of `values` that `rows` names, with zeros where they are not `real`."""
    taken = values[rows * real]
    return taken.masked_fill_(~real[(..., *[None] * (values.ndim - 1))], 0)


def put_padded(out: Tensor, rows: Tensor, real: Tensor, padded: Tensor) -> None:
    """The inverse of `take_padded`."""
    if out.is_cpu:
        where = real.nonzero(as_tuple=True)
        out[rows[where]] = padded[where]
        return
    # Listing the real slots would wait for the device. So the others repeat the first real one,
    # and where there is none, all write back what row 0 holds.
    padded, real = padded.flatten(0, real.ndim - 1), real.flatten()
    slots = torch.where(real, torch.arange(len(real), device=real.device), real.byte().argmax())
    rows = (rows.flatten() * real)[slots]
    out[rows] = torch.where(real.any(), padded[slots], out[:1])
