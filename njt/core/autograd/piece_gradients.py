"""The gradients of the many pieces of a split, at a cost that follows their own rows.

Each piece is a view of the whole buffer, with gaps, so each one's gradient is as large as the
buffer. Here it only lists its rows. Autograd adds the lists up, and they are written out once.
"""

from typing import Any

import torch
from torch import Tensor

from njt._torch.autograd import bare_apply
from njt._torch.dispatch import disabled_torch_function, make_wrapper_subclass
from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt._torch.symbolic import is_traced
from njt._torch.tensors import tree_map
from njt.core.structure.layout import Layout

aten = torch.ops.aten


def source_of_pieces(buffer: Tensor) -> Tensor:
    """An alias of `buffer` to take the pieces from, beyond which gradients are plain tensors."""
    if not _is_plainly_tracked(buffer):
        return buffer
    alias = buffer.view_as(buffer)
    alias.register_hook(materialized)
    return alias


def pack_piece(buffer: Tensor, layout: Layout) -> Tensor:
    """`layout.pack(buffer)`."""
    return _pack(buffer, layout) if _is_plainly_tracked(buffer) else layout.pack(buffer)


def materialized(gradient: Any) -> Any:
    if type(gradient) is not _ListedRows:
        return gradient
    if gradient.kind == "written":
        return gradient.operands[0]
    dense = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    pending = [(gradient, dense)]
    while pending:
        term, target = pending.pop()
        if type(term) is not _ListedRows:
            target.add_(term)
        elif term.kind == "rows":
            target.index_add_(*term.operands)
        elif term.kind == "transpose":
            pending.append((term.operands[0], target.transpose(*term.operands[1:])))
        else:
            pending += [(operand, target) for operand in term.operands]
    gradient.kind, gradient.operands = "written", (dense,)  # so that a change in place lasts
    return dense


def _is_plainly_tracked(buffer: Tensor) -> bool:
    is_transformed = is_traced(buffer) or functorch_is_active() or forward_ad_is_active()
    return buffer.requires_grad and torch.is_grad_enabled() and not is_transformed


class _ListedRows(Tensor):
    """Some "rows" among zeros, or the "sum" or "transpose" of such. Other ops make it "written"."""

    kind: str
    operands: tuple
    __torch_function__ = disabled_torch_function

    @staticmethod
    def of(shape: Any, like: Tensor, kind: str, *operands: Any) -> Tensor:
        listed = make_wrapper_subclass(_ListedRows, shape, dtype=like.dtype, device=like.device)
        listed.kind, listed.operands = kind, operands
        return listed

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        first = args[0]
        if op is aten.add.Tensor and not kwargs and first.shape == args[1].shape:
            return cls.of(first.shape, first, "sum", *args)
        if op is aten.view.default and first.shape == tuple(args[1]):
            return cls.of(first.shape, first, "sum", first)
        if op is aten.transpose.int:
            shape = list(first.shape)
            shape[args[1]], shape[args[2]] = shape[args[2]], shape[args[1]]
            return cls.of(shape, first, "transpose", *args)
        return op(*tree_map(materialized, args), **tree_map(materialized, kwargs or {}))


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.shape = layout, buffer.shape
        return layout.pack(buffer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout
        if torch.is_grad_enabled() or type(gradient) is not Tensor or functorch_is_active():
            return layout.spread(gradient, ctx.shape[layout.dim]), None
        operands = layout.dim, layout.gaps.rows, gradient
        return _ListedRows.of(ctx.shape, gradient, "rows", *operands), None


_pack = bare_apply(_Pack)
