"""Changes that put awkward values into a random batch, for `Batch.jagged(edit=...)`."""

from __future__ import annotations

import torch


def with_nans(values: torch.Tensor) -> torch.Tensor:
    if values.is_floating_point():
        values.view(-1)[::17] = torch.nan
    return values


def with_zeros(values: torch.Tensor) -> torch.Tensor:
    values.view(-1)[::5] = 0
    return values


def with_ties(values: torch.Tensor) -> torch.Tensor:
    return values.round() if values.is_floating_point() else values


def with_large(values: torch.Tensor) -> torch.Tensor:
    return values * 300
