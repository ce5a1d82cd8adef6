"""The inverse of `flatten(0, 1)` on a batch, which makes a sequence of each row of dim 1."""

import torch

from njt.core.autograd.link import to_packed, wrap
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size, guard_or_false
from njt.core.tensor import JaggedTensor


def unfolded(x: JaggedTensor, each: Size) -> JaggedTensor:
    """A copy of `(B * each, ...)` as `(B, each, ...)`. Each run must have equal lengths."""
    data, layout = to_packed(x)
    count, dim = layout.ragged.count // each, layout.dim

    def of_runs(ragged: Ragged) -> Ragged:
        if ragged.outer is not None and guard_or_false(ragged.outer.count == count):
            return ragged.outer
        ragged.require(
            lambda n: n == n[::each].repeat_interleave(each),
            "the rows of one sequence must have one length",
        )
        return ragged.map_lengths(lambda n: n[::each], ragged.total // each, grows=False)

    if layout.grid is None:
        old, new = layout.ragged, of_runs(layout.ragged)
        result = Layout(new, dim + 1)
    else:
        grid = Grid.of(of_runs(layout.grid.major), of_runs(layout.grid.minor))
        old, new = layout.grid.cells, grid.cells
        result = Layout.of_grid(grid, dim + 1, layout.minor_dim + 1)
    runs = new.ids * each + torch.arange(each, device=data.device).unsqueeze(1)
    rows = (old.offsets[runs] + new.positions).flatten()
    return wrap(data.index_select(dim, rows).unflatten(dim, runs.shape).movedim(dim, 1), result)
