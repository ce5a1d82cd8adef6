"""Windows that slide along the ragged dim, for convolution and pooling.

The sequences are set apart by just enough filler that no window of one reaches the next. One dense
call then serves them all, and the windows that belong to no sequence are dropped.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.kernels.indexing import copy_to_rows_


def per_dim(option: Any, count: int) -> list[Any]:
    """An option that is given once, or once for each of `count` dims."""
    values = list(option) if isinstance(option, Sequence) else [option]
    if len(values) not in (1, count):
        raise RuntimeError(f"expected one value or {count}, got {values}")
    return values * (count // len(values))


def placed(data: Tensor, dim: int, rows: Tensor, size: Size, fill: Any) -> Tensor:
    """A tensor of `size` along `dim` that has `data` at `rows`, and `fill` elsewhere."""
    shape = list(data.shape)
    shape[dim] = size
    return copy_to_rows_(data.new_full(shape, fill), dim, rows, data)


class Window(NamedTuple):
    """`span` includes the dilation. `before` and `after` are the padding of each sequence."""

    span: int
    stride: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        """How far past the end of a sequence its last window may go."""
        return self.after + (self.stride - 1) * self.ceil_mode

    def outputs(self, source: Ragged) -> Ragged:
        """How many windows each sequence has. As in dense, each must have one."""
        extra = self.before + self.reach - self.span
        shortest = max(1, -extra)
        source.require_at_least(shortest, f"the kernel needs a length of at least {shortest}")
        if self.stride == 1:
            return source.affine(1, extra + 1)

        def counts(lengths: Tensor) -> Tensor:
            last = (lengths + extra) // self.stride
            if self.ceil_mode:  # a window cannot start in the padding after the sequence
                return last + (last * self.stride < lengths + self.before)
            return last + 1

        return source.map_lengths(counts)

    def set_apart(
        self, data: Tensor, dim: int, source: Ragged, target: Ragged, fill: Any
    ) -> tuple[Tensor, Tensor]:
        """`data` with filler along `dim`, and which unpadded windows on that are wanted."""
        gap, stride = max(self.before, self.reach), self.stride
        steps = (source.lengths + (gap + stride - 1)) // stride
        firsts = steps.cumsum(0) - steps
        # A bound, so that nothing is read back. It leaves an empty batch room for two windows.
        size = source.total + source.count * (gap + stride - 1) + gap + self.span + stride
        rows = source.rows_from(firsts * stride + self.before)
        return placed(data, dim, rows, size, fill), target.rows_from(firsts)
