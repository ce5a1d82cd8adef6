"""Maps each sequence onto a chosen length, for adaptive pooling and interpolation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd import wrap
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require
from njt.core.tensor import JaggedTensor
from njt.kernels.dtypes import upcast_to_widest
from njt.kernels.indices import as_column
from njt.kernels.segments import segment_argreduce, segment_reduce
from njt.ops.common.dims import AlongRaggedDim, rows_to_packed
from njt.ops.common.layouts import structure_of


class Resampling:
    """From the rows of `x` to `size` of them in each sequence: a number, or ragged lengths."""

    def __init__(self, x: JaggedTensor, dim: int, size: Any) -> None:
        along = AlongRaggedDim(x, dim)
        self.rows, self.source, self.dim = along.rows, along.segments, dim
        self.source.require_at_least(1, "resampling needs at least one element")
        self.size = structure_of(size) if is_ragged_size(size) else size
        count = self.source.count
        if isinstance(self.size, Ragged):
            self.target = self.size
            require(self.target.count == count, lambda: f"the size is not one of {count} sequences")
        else:
            require(size >= 0, lambda: f"the size cannot be negative, got {size}")
            self.target = Ragged.uniform(count, size, self.rows.device)

    def per_output(self, per_sequence: Tensor) -> Tensor:
        return per_sequence.index_select(0, self.target.ids)

    def result(self, rows: Tensor) -> Tensor:
        if isinstance(self.size, Ragged):
            return wrap(rows_to_packed(rows, self.dim), Layout(self.target, self.dim))
        batch = rows.view(self.source.count, self.size, *rows.shape[1:])
        return batch.movedim(1, self.dim).contiguous()

    def windows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the adaptive windows, end to end, their offsets and their first positions.

        Windows overlap by a number of rows that depends on the data. So that it need not be read
        back, a spare last window takes up the rest of a bound on it.
        """
        source, target = self.source, self.target
        if type(self.size) is int and self.size == 1:
            return self.rows, source.offsets, torch.zeros_like(source.starts)
        length, count = self.per_output(source.lengths), self.per_output(target.lengths)
        firsts = target.positions * length // count
        ends = ((target.positions + 1) * length + count - 1) // count
        bound = source.total + target.total
        offsets = F.pad(F.pad(ends - firsts, (1, 0)).cumsum(0), (0, 1)).clone()
        offsets[-1:].fill_(bound)
        starts = F.pad(firsts + self.per_output(source.starts), (0, 1))
        taken = Ragged(offsets, bound).rows_from(starts).clamp_max(source.total - 1)
        return self.rows.index_select(0, taken), offsets, firsts

    def means(self) -> Tensor:
        rows, offsets, _ = self.windows()
        return self.result(segment_reduce(rows, offsets, "mean").narrow(0, 0, self.target.total))

    def maxima(self) -> tuple[Tensor, Tensor]:
        rows, offsets, firsts = self.windows()
        found = segment_argreduce(rows, offsets, "amax").narrow(0, 0, self.target.total)
        positions = found + as_column(firsts, rows)
        sources = positions + as_column(self.per_output(self.source.starts), rows)
        return self.result(self.rows.gather(0, sources)), self.result(positions)

    def interpolated(self, mode: str, factor: float | None, align_corners: bool) -> Tensor:
        """The arithmetic follows the dense kernels' step by step, since rounding picks the rows."""
        rows, real = self.rows, torch.promote_types(self.rows.dtype, torch.float32)
        self.target.require_at_least(1, "each result needs at least one element")
        length, count = self.per_output(self.source.lengths), self.per_output(self.target.lengths)
        steps, starts = self.target.positions.to(real), self.per_output(self.source.starts)
        scale = length.to(real) / count if factor is None else steps.new_full((), 1 / factor)
        if align_corners:
            sources = (length - 1).to(real) / (count - 1).clamp_min(1) * steps
        elif mode == "nearest":
            sources = scale * steps
        else:
            # The dense kernel rounds once here, in a fused multiply-add.
            sources = (
                (upcast_to_widest(scale) * upcast_to_widest(steps + 0.5) - 0.5)
                .to(real)
                .clamp_min(0)
            )
        if mode != "linear":
            sources = sources + 0.5 if mode == "nearest-exact" else sources
            nearest = sources.float().long().minimum(length - 1)
            return self.result(rows.index_select(0, starts + nearest))
        sources = sources.where(length != count, steps)
        lower = sources.float().long().minimum(length - 1)
        upper = (lower + (length != count)).minimum(length - 1)
        share = as_column((sources - lower).clamp(0, 1), rows)
        below, above = (rows.index_select(0, starts + at) for at in (lower, upper))
        return self.result((below * (1 - share) + above * share).to(rows.dtype))
