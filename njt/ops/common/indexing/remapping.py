"""Copies in which each position comes from a position that a function names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, wrap
from njt.core.structure.layout import Layout, Lines
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.kernels.moves import moved, moves_of
from njt.ops.common.dims import on_features
from njt.ops.common.indexing.advanced_index import pick_sequences
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.indexing.lines import (
    for_each_line,
    is_across_lines,
    lines_in_buffer,
    packed_lines,
)
from njt.ops.common.layouts import with_affine_lengths

# From positions in the result and the length of the input, the positions in the input.
Source = Callable[[Tensor, Any], Tensor]
# From the length of the input, the positions in the result between which the source moves evenly.
Breaks = Callable[[Tensor], list[Tensor | int]]


def no_breaks(lengths: Tensor) -> list[Tensor | int]:
    return []


def remapped(
    x: JaggedTensor,
    dim: int,
    source: Source,
    times: Size = 1,
    extra: Size = 0,
    breaks: Breaks | None = None,
) -> JaggedTensor:
    """A copy in which `dim`, of any kind, has the size `times * size + extra`."""
    layout = x._layout
    if dim in layout.dims:
        result = with_affine_lengths(layout, dim, times, extra)
        if (
            breaks is not None
            and layout.is_read_by_moves(x._data)
            and (lines := lines_in_buffer(layout))
        ):
            moves = _moves(layout, result, dim, lines, source, breaks)
            is_image = layout.grid is not None
            return wrap(moved(buffer_of(x), layout.dim, moves, result.total, 0, is_image), result)
        coords = coordinates_of(result)
        coords[dim] = source(coords[dim], look_up(layout.ragged_at(dim).lengths, coords[0]))
        return wrap(buffer_of(x).index_select(layout.dim, flat_index(layout, coords)), result)
    size = x.size(dim)
    on_host = dim == 0 and layout.ragged.is_on_host  # so that it keeps the new lengths too
    positions = torch.arange(size * times + extra, device="cpu" if on_host else x.device)
    positions = source(positions, positions.new_full((), size))
    if dim == 0:
        return pick_sequences(buffer_of(x), layout, positions, times)
    return on_features(x, lambda data: data.index_select(dim, positions))


def _moves(
    layout: Layout, result: Layout, dim: int, lines: Lines, source: Source, breaks: Breaks
) -> Tensor:
    old, new, targets = layout.ragged_at(dim), result.ragged_at(dim), packed_lines(result)
    if is_across_lines(layout, dim):
        positions = source(new.positions, look_up(old.lengths, new.ids))
        starts = look_up(lines.starts, look_up(old.starts, new.ids) + positions)
        return moves_of(starts, lines.step, targets.starts, targets.lengths)
    lengths, ends = old.lengths.clamp_min(1), new.lengths
    inside = [
        torch.as_tensor(at, device=ends.device).clamp_min(0).minimum(ends) for at in breaks(lengths)
    ]
    bounds = torch.stack([torch.zeros_like(ends), *inside, ends], 1)
    begins, lengths = bounds[:, :-1], lengths.unsqueeze(1)
    firsts = source(begins, lengths)
    steps = source(begins + 1, lengths) - firsts
    moves = moves_of(firsts * lines.step, steps * lines.step, begins, bounds.diff())
    moves = for_each_line(layout, moves.view(*begins.shape, 4))
    moves[..., 0] += lines.starts.unsqueeze(1)
    moves[..., 2] += targets.starts.unsqueeze(1)
    return moves.view(-1, 4)
