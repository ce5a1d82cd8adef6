"""The filters of `interpolate`, along one ragged dim.

The arithmetic follows the dense kernels' step by step, since rounding picks the positions.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from njt.kernels.common.dtypes import upcast_to_widest
from njt.kernels.common.indices import as_column
from njt.kernels.segments import segment_reduce
from njt.ops.common.windows.resampling import Resampling, per_row


class Interpolation:
    """`factor` is the user's scale factor, where that takes the place of the ratio of the sizes."""

    def __init__(self, resampling: Resampling, factor: float | None, align_corners: bool) -> None:
        source, target = resampling.source, resampling.target
        target.require_at_least(1, "each result needs at least one element")
        self.resampling, self.factor, self.align_corners = resampling, factor, align_corners
        self.length, self.count = (resampling.per_output(r.lengths) for r in (source, target))
        self.real = torch.promote_types(resampling.rows.dtype, torch.float32)
        self.steps = target.positions.to(self.real)

    def _scale(self, real: torch.dtype) -> Tensor:
        if self.align_corners:
            return (self.length - 1).to(real) / (self.count - 1).clamp_min(1) * (self.count > 1)
        if self.factor is None:
            return self.length.to(real) / self.count
        return self.steps.new_full((), 1 / self.factor, dtype=real)

    def _centres(self) -> Tensor:
        scale = self._scale(self.real)
        if self.align_corners:
            return scale * self.steps
        # The dense kernel rounds once here, in a fused multiply-add.
        return (upcast_to_widest(scale) * upcast_to_widest(self.steps + 0.5) - 0.5).to(self.real)

    def nearest(self, exact: bool, is_small: Tensor | None = None) -> Tensor:
        """`is_small` marks the sequences that the CPU's kernel for small images would take."""
        length, steps = self.length, self.steps
        sources = self._centres().clamp_min(0) + 0.5 if exact else self._scale(self.real) * steps
        sources = sources.float()
        if is_small is not None:
            scale, steps = self._scale(torch.float32), steps.float()
            if exact:
                own = (upcast_to_widest(scale) * (upcast_to_widest(steps) + 0.5)).float()
            else:
                scale = scale.where(self.count != length, 1).where(self.count != 2 * length, 0.5)
                own = scale * steps
            sources = own.where(self.resampling.per_output(is_small), sources)
        return self.resampling.blend([sources.long().minimum(length - 1)])

    def _split(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        lower = sources.float().floor().long().minimum(self.length - 1)
        return lower, (sources - lower).clamp(0, 1)

    def linear(self) -> Tensor:
        changes = self.length != self.count
        lower, share = self._split(self._centres().clamp_min(0).where(changes, self.steps))
        upper = (lower + changes).minimum(self.length - 1)
        return self.resampling.blend([lower, upper], [1 - share, share])

    def cubic(self) -> Tensor:
        lower, share = self._split(self._centres())
        positions = [(lower + at).minimum(self.length - 1).clamp_min(0) for at in range(-1, 3)]
        weights = [keys_cubic((share - at).abs(), -0.75) for at in range(-1, 3)]
        return self.resampling.blend(positions, weights)

    def antialiased(self, mode: str) -> Tensor:
        """When the size shrinks, the filter widens by as much."""
        resampling, (taps, shape) = self.resampling, _FILTERS[mode]
        changes, own = self.length != self.count, resampling.target.positions
        scale = self._scale(self.real).where(changes, 1)
        centres, stretch = scale * (self.steps + 0.5), scale.clamp_min(1)
        firsts = (centres - stretch * (taps / 2) + 0.5).long().clamp_min(0).where(changes, own)
        ends = (centres + stretch * (taps / 2) + 0.5).long().minimum(self.length)
        counts = (ends - firsts).clamp_min(0).where(changes, 1)
        cells, inputs = resampling.cells.total, resampling.layout.total * (1 + self.align_corners)
        rows, windows = resampling.windows(firsts, counts, taps * inputs + (taps + 2) * cells)

        shift, shrink = (
            per_row(resampling.per_cell(t), windows) for t in (firsts - centres + 0.5, 1 / stretch)
        )
        weights = shape(((windows.positions + shift) * shrink).abs())
        sums, totals = (
            segment_reduce(terms, windows.offsets, "sum").narrow(0, 0, cells)
            for terms in (rows * as_column(weights, rows), weights)
        )
        return resampling.result(sums / as_column(totals.where(totals != 0, 1), sums))


def keys_cubic(distance: Tensor, sharpness: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return torch.where(distance < 1, near, far.where(distance < 2, 0))


# How many taps each has when it is not widened, and its weight at a distance.
_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (2, lambda distance: (1 - distance).clamp_min(0)),
    "bicubic": (4, lambda distance: keys_cubic(distance, -0.5)),
    "lanczos": (
        6,
        lambda distance: (distance.sinc() * (distance / 3).sinc()).where(distance < 3, 0),
    ),
}
