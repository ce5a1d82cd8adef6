"""Lines: the runs of a batch along its innermost ragged dim. With one ragged dim, its sequences.

An op that moves whole stretches of lines needs an index for each line, not for each element.
"""

import torch
from torch import Tensor

from njt.core.structure.layout import Layout, Lines
from njt.core.structure.ragged import Ragged


def packed_lines(layout: Layout) -> Ragged:
    return layout.ragged if layout.grid is None else layout.grid.lines


def lines_in_buffer(layout: Layout) -> Lines | None:
    """None if the gaps are not known by lines."""
    own, gaps = packed_lines(layout), layout.gaps
    if gaps is None:
        return Lines(own, own.starts, 1)
    return gaps.lines if gaps.lines is not None and gaps.lines.ragged is own else None


def is_across_lines(layout: Layout, dim: int) -> bool:
    return layout.grid is not None and dim == layout.dim


def for_each_line(layout: Layout, of_sequences: Tensor) -> Tensor:
    if layout.grid is None:
        return of_sequences
    return torch.index_select(of_sequences, 0, layout.ragged.ids)
