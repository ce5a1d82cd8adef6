"""`Tensor.unfold`."""

import torch
from torch import Tensor

from njt.core.autograd.link import buffer_of, wrap
from njt.core.rules import Op, rule
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import Size, guard_or_false, require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_view
from njt.core.views.mutation import view_of
from njt.kernels.moves import moved, moves_of
from njt.ops.common.dims import is_feature
from njt.ops.common.indexing.coordinates import coordinates_of, flat_index
from njt.ops.common.indexing.lines import lines_in_buffer
from njt.ops.common.layouts import with_affine_lengths, with_lengths


@rule("Tensor.unfold aten.unfold")
def _unfold(op: Op, x: JaggedTensor, dimension: int, size: Size, step: Size) -> Tensor:
    """Along a ragged dim the windows are a copy: the gradient of a view would be far larger."""
    dim, layout = wrap_dim(dimension, x.ndim), x._layout
    if dim == 0:
        raise RuntimeError("a window cannot span sequences: they do not line up")
    if is_feature(x, dim):
        return view_of(x, buffer_of(x).unfold(dim, size, step), layout)
    require(size >= 0, lambda: "size must not be negative")
    require(step > 0, lambda: "step must be positive")
    whole = layout.ragged_at(dim)
    whole.require_at_least(size, "each sequence must hold a window")
    result: Layout = (
        with_affine_lengths(layout, dim, 1, 1 - size)
        if guard_or_false(step == 1)
        else with_lengths(layout, dim, whole.map_lengths(lambda n: (n - size) // step + 1))
    )
    return copied_view(x, lambda base: _windows(base, dim, size, step, result))


def _windows(x: JaggedTensor, dim: int, size: Size, step: Size, result: Layout) -> JaggedTensor:
    layout = x._layout
    if (
        layout.grid is None
        and layout.is_read_by_moves(x._data)
        and (lines := lines_in_buffer(layout))
    ):
        sources = result.ragged.rows_from(lines.starts, step * lines.step)
        moves = moves_of(sources, lines.step, result.ragged.row_numbers * size, size)
        windows = moved(buffer_of(x), dim, moves, result.total * size)
    else:
        coords = {d: coord.unsqueeze(1) for d, coord in coordinates_of(result).items()}
        coords[dim] = coords[dim] * step + torch.arange(size, device=x.device)
        windows = buffer_of(x).index_select(layout.dim, flat_index(layout, coords).flatten())
    windows = windows.unflatten(layout.dim, (result.total, size))
    return wrap(windows.movedim(layout.dim + 1, -1), result)
