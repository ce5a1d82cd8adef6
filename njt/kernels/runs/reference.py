"""The copies in plain PyTorch. Neither reads the device."""

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.common.dtypes import upcast_to_float32
from njt.kernels.common.sizes import Size


def gather(values: Tensor, runs: Tensor, width: int, clamp: bool) -> Tensor:
    rows, is_filler = _rows(runs, values.shape[0], width, clamp, values.ndim - 1)
    if isinstance(values.shape[0], torch.SymInt) or values.shape[0] == 0:
        # There may be no row to read, so add one.
        values = torch.cat([values, values.new_zeros((1, *values.shape[1:]))])
    return torch.where(is_filler, values.new_zeros(()), values[rows])


def scatter(lines: Tensor, runs: Tensor, total: Size, clamp: bool) -> Tensor:
    rows, is_filler = _rows(runs, total, lines.shape[1], clamp, lines.ndim - 2)
    lines = upcast_to_float32(lines)
    nothing = lines.new_full((), -0.0)  # adding it changes no bit
    out = nothing.expand(total + 1, *lines.shape[2:])
    terms = torch.where(is_filler, nothing, lines).flatten(0, 1)
    return out.index_add(0, rows.flatten(), terms).narrow(0, 0, total)


def _rows(
    runs: Tensor, total: Size, width: int, clamp: bool, features: int
) -> tuple[Tensor, Tensor]:
    """The nearest row to each place in the lines, and the places that hold no row."""
    first, count, shift = (runs[:, at, None] for at in range(3))
    is_readable = runs.is_cpu and not is_traced(runs)
    if is_readable and ((runs < 0) | (count > total - first) | (count > width - shift)).any():
        raise ValueError(f"each run must lie within the {total} rows and a line of {width}")
    within = torch.arange(width, device=runs.device) - shift
    nearest = within.minimum(count - 1).clamp_min(0)
    is_filler = count == 0 if clamp else (count == 0) | (nearest != within)
    return first * (count > 0) + nearest, is_filler[(..., *[None] * features)]
