"""Groups sequences to pad them on a device, where each group costs launches."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A launch takes the host 10 microseconds, in which an H100 moves 30 MB. With its views and its
# Python, a group costs as much as 24 launches. It moves each padded byte about four times.
_BYTES_WORTH_A_GROUP = 24 * 30_000_000 // 4
# However small the batch, a split that saves this multiple of its real bytes is made.
_MOST_WASTE = 2


class Footprint(NamedTuple):
    """The bytes that an op pads for each row or column of a sequence, and for each cell."""

    line: int
    cell: int

    @classmethod
    def about(cls, line: int, cell: int = 0) -> "Footprint":
        """Rounded up to powers of two, so that similar ops share a plan."""
        return cls(*(1 << (size - 1).bit_length() if size else 0 for size in (max(line, 1), cell)))

    def of(self, heights: Tensor, widths: Tensor) -> Tensor:
        return (heights + widths) * self.line + heights * widths * self.cell


def launch_classes(heights: Tensor, widths: Tensor, footprint: Footprint) -> Iterator[Tensor]:
    """Groups of the sequences that have both rows and columns, each in the order of the batch.

    It splits a group in two for as long as the padding that this saves pays for the launches.

    Args:
        heights, widths: On the CPU.
    """
    sizes = torch.stack([heights, widths]).double()
    filled = (heights * widths).nonzero().squeeze(1)
    real = float(footprint.of(*sizes[:, filled]).sum())
    worth, waiting = min(_BYTES_WORTH_A_GROUP, _MOST_WASTE * real), [filled] * bool(len(filled))
    while waiting:
        members = waiting.pop()
        own = sizes[:, members]
        if len(members) * footprint.of(*own.amax(1)) - footprint.of(*own).sum() > worth:
            splits = (_best_split(own, side, footprint) for side in own)
            saved, parts = max(splits, key=lambda split: split[0])
            if saved > worth:
                waiting += [members[part.sort().values] for part in parts]
                continue
        yield members


def _best_split(sizes: Tensor, side: Tensor, footprint: Footprint) -> tuple[float, list[Tensor]]:
    """The bytes that are saved by the best cut along one `side`, and the two parts."""
    order = side.argsort(stable=True)
    counts = torch.arange(1, len(order) + 1, device="cpu")
    below, above = (
        footprint.of(*sizes[:, way].cummax(1).values) * counts for way in (order, order.flip(0))
    )
    least, at = (below[:-1] + above[:-1].flip(0)).min(0)
    return float(below[-1] - least), list(order.tensor_split([int(at) + 1]))
