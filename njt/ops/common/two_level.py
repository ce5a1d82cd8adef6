"""Turns the operands and dims of a call on two levels into those of a call on the inner batch."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from njt.core.autograd.link import buffer_of, to_packed, wrap
from njt.core.compile.graph_op import graph_op
from njt.core.rules import Op
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.core.two_level.outer import grouped, repeated, ungrouped
from njt.core.two_level.tensor import TwoLevelTensor
from njt.core.views.copied_views import copied_view
from njt.core.views.mutation import view_of

_COPY_OUT_OF_STEP = (
    "this would be a view in dense PyTorch, but the ragged dim makes it a copy, and its base has "
    "been changed in place since. Take the view again after the change"
)


def first_with_two_levels(operands: Iterable[Any]) -> TwoLevelTensor:
    for operand in operands:
        if isinstance(operand, TwoLevelTensor):
            return operand
    raise TypeError("a batch with two levels cannot be this argument")


def inner_dim(dim: Any, ndim: int) -> Any:
    """One dim of a batch with `ndim`, or several, as its inner batch counts them."""
    if isinstance(dim, (tuple, list)) and len(dim) > 0:
        return [inner_dim(one, ndim) for one in dim]
    if dim is None or isinstance(dim, (tuple, list)) or wrap_dim(dim, ndim) < 2:
        raise RuntimeError(
            f"on two levels this op needs an inner dim, from 2 on, got {dim}. For whole documents, "
            "use x.flatten(1, 2)"
        )
    return wrap_dim(dim, ndim) - 1


def inner_batch(operand: Any, x: TwoLevelTensor) -> JaggedTensor:
    """The inner batch of an operand, which must have the same documents as `x`."""
    if not isinstance(operand, TwoLevelTensor) or operand.ndim != x.ndim:
        raise RuntimeError(f"the operands must all have two levels and {x.ndim} dims")
    if operand._outer is not x._outer:
        ungrouped(operand._outer, x._outer)
    return operand._inner


def aligned(operand: Any, x: TwoLevelTensor) -> Any:
    """`operand`, made to broadcast against the inner batch as it does against `x`."""
    if isinstance(operand, TwoLevelTensor):
        return inner_batch(operand, x)
    if not isinstance(operand, Tensor):
        return operand
    missing = x.ndim - operand.ndim
    if isinstance(operand, JaggedTensor):
        if missing:
            raise RuntimeError("jagged operands need the same number of dims: unsqueeze one")
        return ungrouped(operand, x._outer)
    if missing < 0:
        raise RuntimeError("a dense operand cannot have more dims than the jagged one")
    if missing > 1:
        return operand
    if operand.shape[1 - missing] != 1:
        size = operand.shape[1 - missing]
        raise RuntimeError(f"dim 1 is ragged, so only size 1 broadcasts to it, got {size}")
    if missing:
        return operand
    return operand.squeeze(1) if operand.shape[0] == 1 else repeated(operand.squeeze(1), x._outer)


def call_aligned(op: Op, x: TwoLevelTensor, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    keywords = {key: aligned(value, x) for key, value in kwargs.items()}
    return x._around(op(*[aligned(arg, x) for arg in args], **keywords))


def view_around(x: TwoLevelTensor, view: Any) -> Any:
    """`x._around(view)`. If the inner batch gave a dense copy for a view, writes to it raise."""
    if isinstance(view, (tuple, list)):
        return type(view)([view_around(x, item) for item in view])
    if isinstance(view, JaggedTensor):
        return x._around(view)
    return _read_only_copy(x._inner, view, x._outer)


def _as_read_only_copy(inner: JaggedTensor, rows: Tensor, outer: JaggedTensor) -> JaggedTensor:
    copies = [grouped(rows, outer)]

    def take(_: JaggedTensor) -> JaggedTensor:
        if not copies:
            raise RuntimeError(_COPY_OUT_OF_STEP)
        return copies.pop()

    return copied_view(inner, take)


def _merged(inner: JaggedTensor, outer: JaggedTensor, dims: list[int]) -> JaggedTensor:
    """Each document as one sequence. The ragged dim of `inner` must be among `dims`."""
    layout = inner._layout
    if layout.grid is not None or layout.dim not in dims:
        raise RuntimeError(
            "this op can only run along dim 1 together with the inner ragged dim, because the "
            "sequences of a document do not line up"
        )
    documents = outer._layout.ragged
    host_offsets = None
    if documents.is_on_host and layout.ragged.is_on_host and not inner.is_cpu:
        host_offsets = layout.ragged.host_offsets.index_select(0, documents.host_offsets)
    offsets = layout.ragged.offsets.index_select(0, documents.offsets)
    result = Layout(Ragged(offsets, layout.total, host_offsets=host_offsets), layout.dim)
    if layout.gaps is None:
        return view_of(inner, buffer_of(inner), result)
    return copied_view(
        inner,
        lambda base: wrap(to_packed(base)[0], result),
        lambda base, copy: base.copy_(wrap(buffer_of(copy).clone(), layout.packed)),
    )


merged = graph_op("jagged_merged(Tensor inner, Tensor outer, int[] dims) -> Tensor", _merged)
_read_only_copy = graph_op(
    "jagged_read_only_copy(Tensor inner, Tensor rows, Tensor outer) -> Tensor", _as_read_only_copy
)
