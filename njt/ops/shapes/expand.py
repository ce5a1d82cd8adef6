"""`expand` and `broadcast_tensors`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import as_view, buffer_of, wrap
from njt.core.rules import Op, rule
from njt.core.structure.layout import Layout
from njt.core.structure.nested_int import is_ragged_size
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import as_sizes, guard_or_false, require
from njt.core.tensor import JaggedTensor
from njt.core.views.copied_views import copied_view
from njt.core.views.mutation import view_of
from njt.ops.common.broadcasting import align, broadcast, expand_unit_lengths
from njt.ops.common.dims import BATCH_FIRST
from njt.ops.common.dtensor import refuse_a_batched_product
from njt.ops.common.layouts import layout_for, structure_of


@rule("expand broadcast_to", takes_ragged_size=True)
def _expand(op: Op, x: Tensor, *args: Any, size: Any = None, implicit: bool = False) -> Tensor:
    sizes = as_sizes(args) if size is None else list(size)
    if isinstance(x, JaggedTensor):
        if len(sizes) != x.ndim:
            raise RuntimeError(f"expected {x.ndim} sizes, since {BATCH_FIRST}")
        own = x._layout
        kept = [dim for dim in (0, *own.dims) if type(sizes[dim]) is int and sizes[dim] == -1]
        for dim in own.dims:
            if dim not in kept and not is_ragged_size(sizes[dim]):
                refuse_a_batched_product()
                raise RuntimeError(f"dim {dim} is ragged, so it cannot expand to {sizes[dim]}")
        if not any(is_ragged_size(n) for dim, n in enumerate(sizes) if dim not in own.dims):
            return _expand_features(x, sizes, kept)
        sizes = [x.size(dim) if dim in kept else n for dim, n in enumerate(sizes)]
    elif type(sizes[0]) is int and sizes[0] == -1 and x.ndim == len(sizes):
        sizes[0] = x.shape[0]
    layout, shape = layout_for(sizes)
    layout = layout.to(x.device)

    def take(_: JaggedTensor | None = None) -> JaggedTensor:
        return wrap(align(x, layout, len(sizes)).expand(shape), layout)

    if isinstance(x, JaggedTensor):
        return _repeating(x, take)
    if x.ndim < len(sizes) or guard_or_false(x.shape[0] == 1):  # one row serves all, in place
        return as_view(take())
    return _repeating(wrap(x[None, None], Layout(Ragged.uniform(1, 1, x.device), 1)), take)


def _repeating(base: JaggedTensor, take: Callable[[JaggedTensor], JaggedTensor]) -> JaggedTensor:
    """A copy that follows its base and refuses a write, as the dense view does."""
    result = copied_view(base, take)
    result._copied_view.is_expanded = True
    return result


def _expand_features(x: JaggedTensor, sizes: list[Any], kept: list[int]) -> Tensor:
    layout = x._layout
    if 0 not in kept:
        require(sizes[0] == layout.ragged.count, lambda: "the batch size cannot change")
    for dim in layout.dims:
        if dim not in kept:
            wanted = structure_of(sizes[dim])
            take = functools.partial(expand_unit_lengths, target=Layout(wanted, dim))
            if take(x) is not x:
                x = _repeating(x, take)
            x._layout.ragged_at(dim).require_same(wanted)
    shape = [-1 if dim == 0 or dim in layout.dims else n for dim, n in enumerate(sizes)]
    return view_of(x, buffer_of(x).expand(shape), x._layout)


@rule("expand_as")
def _expand_as(op: Op, x: Tensor, other: Tensor) -> Tensor:
    return _expand(op, x, other.shape)


@rule("broadcast_tensors")
def _broadcast_tensors(op: Op, *tensors: Any) -> tuple[Tensor, ...]:
    operands = as_sizes(tensors)
    dense, layout = broadcast(operands)
    expanded = torch.broadcast_tensors(*dense)
    sizes = list(wrap(expanded[0].detach(), layout).shape)
    return tuple(_expand(op, operand, sizes) for operand in operands)
