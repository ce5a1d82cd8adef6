"""Ops that keep the elements where a mask is true."""

from typing import Any

import torch
from torch import Tensor

from njt.core.bridge import unpack, wrap
from njt.core.layout import Layout
from njt.core.ragged import Ragged
from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.ops.places import coordinates, look_up, true_places


def places_where(mask: JaggedTensor) -> list[Tensor]:
    """`mask.nonzero(as_tuple=True)`: sequence by sequence, and row-major within each."""
    data, layout = unpack(mask)
    columns = list(true_places(data).unbind(1))
    rows = columns[layout.dim]
    for dim, places in coordinates(layout).items():
        columns[dim] = look_up(places, rows)
    if layout.dims not in ((1,), (1, 2)):
        for dim in reversed(range(1 if layout.grid is None else max(layout.dims) + 1)):
            order = columns[dim].argsort(stable=True)
            columns = [look_up(column, order) for column in columns]
    return columns


@rule("nonzero argwhere")
def _nonzero(op: Op, x: JaggedTensor, as_tuple: bool = False) -> Any:
    columns = places_where(x.detach())  # type: ignore[arg-type]
    return tuple(columns) if as_tuple else torch.stack(columns, 1)


def _require_boolean(mask: Tensor) -> None:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"mask must be boolean, got {mask.dtype}")


def _counts(mask: Tensor) -> Tensor:
    return mask.sum(list(range(1, mask.ndim)))


@rule("masked_select")
def _masked_select(op: Op, x: Tensor, mask: Tensor) -> Tensor:
    """Keeps the sequences apart, as `torch.nested` does. `x[mask]` joins them."""
    _require_boolean(mask)
    x, mask = torch.broadcast_tensors(x, mask)
    values = x[mask]
    ragged = Ragged.from_lengths(_counts(mask), values.shape[0])
    return wrap(values.unsqueeze(0), Layout(ragged, 1))
