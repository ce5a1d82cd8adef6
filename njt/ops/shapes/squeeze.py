"""`squeeze`, `unsqueeze` and `atleast_3d`."""

from typing import Any

from torch import Tensor

from njt.core.autograd.link import buffer_of
from njt.core.rules import Op, rule
from njt.core.structure.layout import Layout
from njt.core.structure.sizes import as_sizes, guard_or_false, wrap_dim, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.core.views.mutation import view_of
from njt.ops.common.dims import BATCH_FIRST


@rule("unsqueeze")
def _unsqueeze(op: Op, x: JaggedTensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, x.ndim + 1)
    if dim == 0:
        raise RuntimeError(BATCH_FIRST)
    return view_of(x, buffer_of(x).unsqueeze(dim), x._layout.moved(lambda old: old + (old >= dim)))


def _has_one_element_each(layout: Layout) -> bool:
    ragged = layout.ragged
    return not ragged.traced and 0 < ragged.total == ragged.count and ragged.has_one_at_most


@rule("squeeze")
def _squeeze(op: Op, x: JaggedTensor, *dims: Any, dim: Any = None) -> Tensor:
    """Without dims this drops feature dims only, so that its result does not depend on the data."""
    layout = x._layout
    if dim is None and not dims:
        chosen = [dim for dim in range(1, x.ndim) if dim not in layout.dims]
    else:
        chosen = wrap_dims(as_sizes(dims) if dim is None else dim, x.ndim)
    if layout.dim in chosen and layout.grid is None and _has_one_element_each(layout):
        rest = [dim - (dim > layout.dim) for dim in chosen if dim != layout.dim]
        return x.select(layout.dim, 0).squeeze(rest)
    for ragged_dim in set(chosen) & set(layout.dims):
        layout.ragged_at(ragged_dim).require(
            lambda lengths: lengths != 1, "a ragged dim cannot be dropped from some sequences only"
        )
    data = buffer_of(x)
    dropped = [
        d for d in chosen if d and d not in layout.dims and guard_or_false(data.shape[d] == 1)
    ]
    result = view_of(x, data.squeeze(dropped), layout.without_dims(dropped))
    return result.select(0, 0) if 0 in chosen and guard_or_false(x.size(0) == 1) else result


@rule("atleast_1d atleast_2d atleast_3d")
def _at_least(op: Op, *tensors: Any) -> Any:
    results = [
        op(tensor) if not isinstance(tensor, JaggedTensor)
        else tensor.unsqueeze(-1) if op(tensor._data.detach()).ndim > tensor.ndim
        else tensor
        for tensor in as_sizes(tensors)
    ]  # fmt: skip
    return results[0] if len(results) == 1 else tuple(results)
