"""Indices and dtypes that the references and derivatives of the ragged kernels share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from njt._torch import is_traced


def segment_ids(offsets: Tensor, total: int) -> Tensor:
    """The sequence that each of the `total` rows belongs to, as int64. Reads nothing back."""
    starts = offsets.new_zeros(total + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    return starts.cumsum(0).narrow(0, 0, total) - 1


def checked_ids(offsets: Tensor, total: int) -> Tensor:
    check_offsets(offsets, total)
    return segment_ids(offsets, total)


def check_offsets(offsets: Tensor, total: int) -> None:
    """Raise unless offsets rise from 0 to `total`. Only on the CPU, where reading is free."""
    if not offsets.is_cpu or is_traced(offsets):
        return
    if offsets[0] != 0 or offsets[-1] != total or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"offsets must rise from 0 to the {total} packed rows, got {offsets}")


def lengths_of(offsets: Tensor) -> Tensor:
    count = offsets.shape[0] - 1
    return offsets.narrow(0, 1, count) - offsets.narrow(0, 0, count)


def positions_of(offsets: Tensor, ids: Tensor) -> Tensor:
    """Each row's position within its sequence."""
    return torch.arange(ids.shape[0], device=ids.device) - offsets.index_select(0, ids)


def as_column(vector: Tensor, like: Tensor) -> Tensor:
    """`vector` shaped to broadcast along the first dim of `like`."""
    return vector[(..., *[None] * (like.ndim - 1))]


def at_least_single(tensor: Tensor) -> Tensor:
    """`tensor`, in 32-bit floats if it has fewer bits."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor


def widest(tensor: Tensor) -> Tensor:
    """`tensor` in the widest dtype of its kind that its device has."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.long()
    if tensor.device.type == "mps":
        return at_least_single(tensor)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def length_classes(*lengths: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
    """Group sequences whose lengths lie between the same powers of two.

    Padding to the longest of a group at most doubles it. Yields each group's sequences and its
    longest length in each of `lengths`, and leaves out sequences that are empty in any of them.
    """
    device = lengths[0].device
    table = torch.stack(lengths).cpu()
    powers = 2 ** torch.arange(62, device="cpu")
    keys = torch.zeros_like(table[0])
    for row in table:
        keys = keys * 64 + torch.bucketize(row, powers)
    filled = (table > 0).all(0).nonzero().squeeze(1)
    keys, order = keys[filled].sort(stable=True)
    for members in filled[order].split(keys.unique_consecutive(return_counts=True)[1].tolist()):
        yield members.to(device), table[:, members].amax(1).tolist()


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
    where = real.nonzero(as_tuple=True)
    out[rows[where]] = padded[where]
