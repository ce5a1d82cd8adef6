"""The copies in plain PyTorch. Neither reads the device."""

import torch
from torch import Tensor
from torch.types import Number

from njt.kernels.common.dtypes import upcast_to_float32
from njt.kernels.common.indices import segment_ids
from njt.kernels.common.sizes import Size


def copy(values: Tensor, moves: Tensor, rows: Size, fill: Number) -> Tensor:
    filler = values.new_full((values.shape[0], 1, values.shape[2]), fill)
    return torch.cat([values, filler], 1).index_select(1, _sources(moves, rows, values.shape[1]))


def undo(values: Tensor, moves: Tensor, rows: Size) -> Tensor:
    values = upcast_to_float32(values)
    sums = values.new_zeros(values.shape[0], rows + 1, values.shape[2])
    return sums.index_add(1, _sources(moves, values.shape[1], rows), values).narrow(1, 0, rows)


def _sources(moves: Tensor, targets: Size, nowhere: Size) -> Tensor:
    """For each of the `targets` rows its source, or `nowhere` if no move writes it."""
    moves = torch.cat([moves.new_zeros(1, 4), moves])
    source, step, target, count = moves.index_select(0, segment_ids(moves[:, 2], targets)).unbind(1)
    within = torch.arange(targets, device=moves.device) - target
    return torch.where(within < count, source + step * within, nowhere)
