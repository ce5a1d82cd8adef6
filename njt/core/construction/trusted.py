"""Batches from parts that njt has made or checked itself."""

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active
from njt._torch.symbolic import is_traced
from njt.core.autograd.link import wrap
from njt.core.structure.grid import Grid
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import Size
from njt.core.tensor import JaggedTensor


def packed_layout(raggeds: list[Ragged], dims: list[int], total: Size) -> Layout:
    if len(dims) == 1:
        return Layout(raggeds[0], dims[0])
    return Layout.of_grid(Grid(raggeds[0], raggeds[1], total), *dims)


def from_values(values: Tensor, layout: Layout) -> JaggedTensor:
    """A view of `values`, which lack the batch dim, in a trusted layout."""
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace would bake in the lengths; use torch.export")
    if torch.is_grad_enabled():
        return wrap(values.unsqueeze(0), layout)
    # Detaching would drop a tangent, which no_grad leaves alone.
    x = wrap((values if forward_ad_is_active() else values.detach()).unsqueeze(0), layout)
    x._is_untracked_view = x._data.requires_grad
    return x


def from_rows(rows: Tensor, ragged: Ragged, dim: int = 1) -> JaggedTensor:
    """A batch ragged in `dim`, from `(total, ...)` rows such as kernels give."""
    return wrap((rows if dim == 1 else rows.movedim(0, dim - 1)).unsqueeze(0), Layout(ragged, dim))


def join(tensors: list[Tensor], dims: list[int]) -> tuple[Tensor, Layout]:
    """The values and the layout of a batch of `tensors` that is ragged in `dims`, which rise."""
    major = dims[0]
    if len(dims) == 1:
        values = torch.cat(tensors, major - 1)
    else:
        blocks = [t.movedim(dims[1] - 1, major).flatten(major - 1, major) for t in tensors]
        values = torch.cat(blocks, major - 1).unsqueeze(dims[1] - 1)
    raggeds = []
    for dim in dims:
        lengths = [tensor.shape[dim - 1] for tensor in tensors]
        if is_traced(values):
            vector = torch.stack([values.new_full((), n, dtype=torch.int64) for n in lengths])
        else:
            vector = torch.tensor(lengths, device="cpu")
        raggeds.append(Ragged.from_lengths(vector, sum(lengths)).to(values.device))
    return values, packed_layout(raggeds, dims, values.shape[major - 1])
