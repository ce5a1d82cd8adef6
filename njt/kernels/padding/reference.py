"""The copies in plain PyTorch. Neither reads the device."""

import torch
from torch import Tensor

from njt.kernels.common.checks import check_offsets
from njt.kernels.common.indices import as_column, checked_ids, positions_of


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: complex) -> Tensor:
    total = values.shape[0]
    check_offsets(offsets, total)
    rows = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    rows = torch.where(rows < offsets[1:, None], rows, total)
    return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[rows]


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    ids, length = checked_ids(offsets, total), padded.shape[1]
    positions = positions_of(offsets, ids)
    if isinstance(length, torch.SymInt) or length == 0:
        # There may be no row to read, so add one.
        padded = torch.cat([padded, padded.new_zeros((padded.shape[0], 1, *padded.shape[2:]))], 1)
        return padded[ids, positions.clamp(max=length)]
    rows = padded[ids, positions.clamp(max=length - 1)]
    return torch.where(as_column(positions < length, rows), rows, rows.new_zeros(()))
