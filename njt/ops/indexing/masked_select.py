"""`nonzero`, `masked_select` and `masked_scatter`."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, name_of, rule
from njt.core.structure.checks import require_all
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import read_size, require
from njt.core.structure.validation import readable
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import mutate
from njt.ops.common.indexing.coordinates import look_up, nonzero_coordinates
from njt.ops.common.large import line_up, loop_is_faster, on_each_sequence


@rule("nonzero argwhere")
def _nonzero(op: Op, x: JaggedTensor, as_tuple: bool = False) -> Any:
    columns = nonzero_coordinates(x.detach())  # type: ignore[arg-type]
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
    ragged = Ragged.from_lengths(readable(_counts(mask)), values.shape[0]).to(values.device)
    return wrap(values.unsqueeze(0), Layout(ragged, 1))


@rule("masked_scatter masked_scatter_")
def _masked_scatter(op: Op, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A dense source is used up across the batch, as in `x[mask] = ...`. A jagged one is not."""
    _require_boolean(mask)
    if source.dtype is not x.dtype:
        raise RuntimeError(f"source must have the dtype {x.dtype}, got {source.dtype}")
    if not name_of(op).endswith("_"):
        x, mask = torch.broadcast_tensors(x, mask)
        if loop_is_faster(x, 10) and line_up(x, mask, source):
            return on_each_sequence(op, x._layout.packed, x, mask, source)  # type: ignore[attr-defined, arg-type]
        x = x.clone()
    if not isinstance(x, JaggedTensor):
        raise RuntimeError("a dense tensor cannot take a jagged mask or source")
    mask = mask[(*[None] * (x.ndim - mask.ndim), ...)].expand_as(x)
    counts = _counts(mask)
    if isinstance(source, JaggedTensor):
        data, layout = to_packed(source.flatten(1))  # type: ignore[arg-type]
        available, wanted = layout.ragged, Ragged.from_lengths(counts)
        require(available.count == wanted.count, lambda: "source must have the same batch size")
        requirement = "source must have an element for each true in the mask"
        describe = f"{requirement}, but sequence {{}} has {{}} for {{}}".format
        counts = wanted.host_lengths if available.is_readable else counts
        lengths = available.lengths_beside(counts)
        facts = torch.arange(wanted.count, device=counts.device), lengths, counts
        require_all(counts <= lengths, requirement, describe, *facts, error=RuntimeError)
        values = look_up(data.squeeze(0), wanted.rows_from(available.offsets))
    else:
        is_in_order = x._layout.dims == (1,)
        if counts.is_cpu or not is_in_order:  # a device's own kernel checks this without a wait
            needed = read_size(counts.sum())
            require(
                needed <= source.numel(), lambda: "source has fewer elements than the mask needs"
            )
        if is_in_order:
            return mutate(x, lambda data: data.masked_scatter_(to_packed(mask)[0], source))  # type: ignore[arg-type]
        values = source.flatten().narrow(0, 0, needed)
    coords = nonzero_coordinates(mask)  # type: ignore[arg-type]
    require(coords[0].shape[0] == values.shape[0], lambda: "the mask has changed")
    x[tuple(coords)] = values
    return x
