"""`njt.linear_scan`: a first-order recurrence along each sequence."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.compile.graph_op import graph_op
from njt.core.errors import public
from njt.core.structure.sizes import wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels.scans import segment_recurrence
from njt.ops.common.broadcasting import broadcast
from njt.ops.common.dims import AlongRaggedDim
from njt.ops.common.reduction import is_inexact


@public
def linear_scan(a: Tensor | float, b: Tensor, dim: int = 1, *, reverse: bool = False) -> Tensor:
    """Compute the recurrence `h[t] = a[t] * h[t - 1] + b[t]` along `dim` of each sequence.

    The first state is `h[0] = b[0]`. The state has double precision if the device supports it.

    Args:
        a: A number, or a tensor that broadcasts with `b`.
        b: The inputs. Both `a` and `b` may be dense or jagged.
        reverse: Start at the end of each sequence, with `h[t] = a[t] * h[t + 1] + b[t]`.

    Examples:
        >>> rewards = njt.nested_tensor([[0.0, 0.0, 1.0], [2.0]])
        >>> njt.linear_scan(0.5, rewards, reverse=True).tolist()  # discounted returns
        [[0.25, 0.5, 1.0], [2.0]]
    """
    if not isinstance(b, Tensor) or not isinstance(a, (Tensor, int, float, complex)):
        raise TypeError("a must be a tensor or a number, and b a tensor")
    if isinstance(a, Tensor):
        return _scan(a, 0, b, dim, reverse)
    return _scan(None, a, b, dim, reverse)


def _run_recurrence(a: Tensor | None, number: Any, b: Tensor, dim: int, reverse: bool) -> Tensor:
    dtype = torch.result_type(number if a is None else a, b)
    if dtype is torch.bool:
        raise TypeError("a and b cannot both be boolean")
    # In 16 bits, a discount such as 0.999 would be 1.
    wide = torch.promote_types(dtype, torch.float32) if is_inexact(dtype) else dtype
    if a is None:
        a = torch.full((), number, dtype=wide, device=b.device)
    a = a.to(b.device) if a.ndim == 0 else a
    a, b = a.to(wide), b.to(wide)

    def dense(factors: Tensor, terms: Tensor, dim: int) -> Tensor:
        factors, terms = factors.movedim(dim, 0), terms.movedim(dim, 0)
        offsets = torch.arange(2, device=terms.device) * terms.shape[0]
        return segment_recurrence(factors, terms, offsets, reverse).movedim(0, dim)

    if not isinstance(a, JaggedTensor) and not isinstance(b, JaggedTensor):
        a, b = torch.broadcast_tensors(a, b)
        return dense(a, b, wrap_dim(dim, b.ndim)).to(dtype, copy=True)
    operands, layout = broadcast((a, b))
    factors, terms = torch.broadcast_tensors(*operands)
    dim = wrap_dim(dim, terms.ndim)
    if dim == 0:
        raise RuntimeError("this op cannot run along the batch dim: the sequences do not line up")
    if dim not in layout.dims:
        return wrap(dense(factors, terms, dim), layout).to(dtype)
    left, right = (AlongRaggedDim(wrap(t.view_as(t), layout), dim) for t in (factors, terms))
    rows = segment_recurrence(left.rows, right.rows, right.segments.offsets, reverse)
    return right.each_row(rows.to(dtype))


_scan = graph_op(
    "jagged_linear_scan(Tensor? a, Scalar number, Tensor b, int dim, bool reverse) -> Tensor",
    _run_recurrence,
)
