"""`unique` and `unique_consecutive`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.construction.trusted import from_rows
from njt.core.rules import Op, rule
from njt.core.structure.checks import require_all
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import require, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.scans import segment_argsort
from njt.ops.common.dims import AlongRaggedDim
from njt.ops.common.indexing.coordinates import look_up
from njt.ops.common.indexing.selection import selected_rows


@rule("Tensor.unique torch.unique")
def _unique(
    op: Op,
    x: JaggedTensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    if dim is None:  # of all the real elements together
        data, layout = to_packed(x)
        results = torch.unique(data, sorted, return_inverse, return_counts)
        return (results[0], wrap(results[1], layout), *results[2:]) if return_inverse else results
    along, keys = _tokens(x, dim)
    if keys.is_floating_point():
        requirement = "unique along a dim gives NaN no defined place"
        describe = f"{requirement}, and sequence {{}} has one".format
        has_none = ~keys.isnan().any(1)
        require_all(has_none, requirement, describe, along.segments.ids, error=RuntimeError)
    order = _lexicographic_order(keys, along.segments)
    return _runs(along, keys, order, return_inverse, return_counts)


@rule("Tensor.unique_consecutive torch.unique_consecutive")
def _unique_consecutive(
    op: Op,
    x: JaggedTensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    if dim is None:
        raise RuntimeError("give the ragged dim, or a run could span two sequences")
    return _runs(*_tokens(x, dim), None, return_inverse, return_counts)


def _tokens(x: JaggedTensor, dim: int) -> tuple[AlongRaggedDim, Tensor]:
    """`x` along its ragged `dim`, and each of its rows flattened."""
    if x._layout.dims != (wrap_dim(dim, x.ndim),):
        raise RuntimeError("dim must be the ragged dim, and the only one")
    if x.dtype.is_complex:
        raise NotImplementedError(f"not defined for {x.dtype}")
    along = AlongRaggedDim(x, x._layout.dim)
    width = math.prod(along.rows.shape[1:])
    require(width > 0, lambda: "no other dim may have size 0")
    return along, along.rows.detach().reshape(along.segments.total, width)


def _differs_from_previous(keys: Tensor) -> Tensor:
    previous = (torch.arange(keys.shape[0], device=keys.device) - 1).clamp_min(0)
    return keys != keys.index_select(0, previous)


def _lexicographic_order(keys: Tensor, segments: Ragged) -> Tensor:
    """The packed rows, sorted within each sequence by the first column, then the second, and so on.

    Each round replaces pairs of columns by one that sorts as the pair does.
    """
    starts = look_up(segments.starts, segments.ids).unsqueeze(1)
    while True:
        order = segment_argsort(keys, segments.offsets) + starts
        if keys.shape[1] == 1:
            return order.squeeze(1)
        ranks = _differs_from_previous(keys.gather(0, order)).cumsum(0)
        ranks = F.pad(torch.zeros_like(ranks).scatter(0, order, ranks), (0, keys.shape[1] % 2))
        keys = ranks[:, 0::2] * segments.total + ranks[:, 1::2]


def _runs(
    along: AlongRaggedDim, keys: Tensor, order: Tensor | None, with_inverse: bool, with_counts: bool
) -> Any:
    """One row for each run of equal keys, with the rows taken in `order` if there is one."""
    segments = along.segments
    keys = keys if order is None else keys.index_select(0, order)
    begins = _differs_from_previous(keys).any(1) | (segments.positions == 0)
    firsts, runs = selected_rows(begins, segments)
    rows = along.rows.index_select(0, firsts if order is None else look_up(order, firsts))
    results = [from_rows(rows, runs, along.dim)]
    if with_inverse:
        inverse = F.pad(begins.long(), (1, 0)).cumsum(0).narrow(0, 1, segments.total)
        inverse = inverse - 1 - look_up(runs.starts, segments.ids)
        inverse = inverse if order is None else torch.zeros_like(order).scatter(0, order, inverse)
        results.append(from_rows(inverse, segments))
    if with_counts:
        ends = torch.cat([firsts, firsts.new_full((1,), segments.total)]).narrow(0, 1, runs.total)
        results.append(from_rows(ends - firsts, runs))
    return tuple(results) if len(results) > 1 else results[0]
