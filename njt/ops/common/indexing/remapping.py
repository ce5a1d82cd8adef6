"""Copies in which each position comes from a position that a function names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, wrap
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor
from njt.ops.common.dims import on_features
from njt.ops.common.indexing.advanced_index import pick_sequences
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index, look_up
from njt.ops.common.layouts import with_affine_lengths

# From positions in the result and the length of the input, the positions in the input.
Source = Callable[[Tensor, Any], Tensor]


def remapped(
    x: JaggedTensor, dim: int, source: Source, times: Size = 1, extra: Size = 0
) -> JaggedTensor:
    """A copy in which `dim`, of any kind, has the size `times * size + extra`."""
    layout = x._layout
    if dim in layout.dims:
        result = with_affine_lengths(layout, dim, times, extra)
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
