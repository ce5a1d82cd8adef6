"""The rows that a mask keeps, and the lengths that they leave."""

import torch
from torch import Tensor

from njt.core.structure.ragged import Ragged
from njt.core.structure.validation import readable
from njt.kernels.common.indices import lengths_of, offsets_of


def selected_rows(mask: Tensor, ragged: Ragged) -> tuple[Tensor, Ragged]:
    """For a mask over the packed rows. A device is read once, and the host keeps the lengths."""
    ranks = offsets_of(mask.long())
    kept = Ragged.from_lengths(readable(lengths_of(ranks.index_select(0, ragged.offsets))))
    # The rows that are dropped all go to a spare place. Unlike `nonzero`, this waits for nothing.
    places = ranks.narrow(0, 0, ragged.total).where(mask, ranks[-1])
    rows = torch.arange(ragged.total, device=mask.device)
    rows = rows.new_zeros(kept.total + 1).scatter(0, places, rows)
    return rows.narrow(0, 0, kept.total), kept.to(mask.device)
