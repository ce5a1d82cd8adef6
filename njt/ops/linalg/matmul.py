"""`matmul`, `bmm` and `tensordot`. Each labels its operands' dims for `contract`."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.sizes import require, wrap_dims
from njt.core.tensor import JaggedTensor
from njt.kernels.common.dtypes import (
    autocast_operand,
    autocast_takes_whole,
    autocast_to_widest,
    without_autocast,
)
from njt.kernels.products import dense
from njt.ops.common.contraction import Term, contract, require_contractible
from njt.ops.common.equations import Label


@rule("matmul linalg_matmul __matmul__")
def _matmul(op: Op | None, a: Tensor, other: Tensor) -> Tensor:
    if not isinstance(other, Tensor):
        return NotImplemented
    by_one_matrix = not isinstance(other, JaggedTensor) and 0 < other.ndim <= 2
    if by_one_matrix and isinstance(a, JaggedTensor) and a._data.ndim - 1 not in a._layout.dims:
        data, layout = to_packed(a)
        return wrap(dense.matmul(data, other), layout)
    if a.ndim == 0 or other.ndim == 0:
        raise RuntimeError("both operands need at least one dim")
    require_contractible(a, -1, other, -min(other.ndim, 2))
    ndim = max(a.ndim, other.ndim)
    if any(isinstance(x, JaggedTensor) and x.ndim < max(ndim, 3) for x in (a, other)):
        raise RuntimeError(
            "the batch dim must come before the matrices, and first in the result: unsqueeze the "
            "jagged operand"
        )
    left: list[Label] = [*range(ndim - a.ndim, ndim - 2), "m", "k"][-a.ndim :]
    right: list[Label] = [*range(ndim - other.ndim, ndim - 2), "k", "n"][: other.ndim]
    output = [*range(ndim - 2), *(label for label in "mn" if label in left + right)]
    return contract([Term(a, left), Term(other, right)], output)


@rule("__rmatmul__")
def _reflected_matmul(op: Op, b: Tensor, a: Tensor) -> Tensor:
    return _matmul(None, a, b) if isinstance(a, Tensor) else NotImplemented


@rule("bmm")
def _bmm(op: Op | None, a: Tensor, mat2: Tensor) -> Tensor:
    if a.ndim != 3 or mat2.ndim != 3:
        raise RuntimeError("both operands must have three dims")
    left, right = a.size(0), mat2.size(0)
    require(left == right, lambda: f"the batch sizes {left} and {right} differ")
    if isinstance(a, JaggedTensor) or isinstance(mat2, JaggedTensor):
        return _matmul(None, a, mat2)
    return torch.bmm(a, mat2)


@rule("baddbmm")
def _baddbmm(
    op: Op | None, x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product, x = _bmm(None, batch1, batch2), autocast_operand(x)
    if x.dtype is not product.dtype:
        raise RuntimeError(f"expected one dtype, got {x.dtype} and {product.dtype}")
    x = x.expand_as(product)
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        beta, alpha = int(beta), int(alpha)  # as in dense, or the result would be a float
    if beta == 0:  # as in dense, a NaN is then ignored
        x = x.masked_fill(torch.ones((), dtype=torch.bool, device=x.device), 0)
    return torch.add(x if beta == 1 else x * beta, product, alpha=alpha)


@rule("baddbmm_")
def _baddbmm_in_place(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(_baddbmm(None, x, *args, **kwargs))


@rule("tensordot")
def _tensordot(op: Op, a: Tensor, b: Tensor, dims: Any = 2, dims_other: Any = None) -> Tensor:
    if isinstance(b, JaggedTensor):
        raise RuntimeError("the second operand must be dense, since the batch dim must stay first")
    if isinstance(dims, Tensor):
        dims = dims.tolist() if dims.numel() > 1 else int(dims)
    if dims_other is not None:
        dims = dims, dims_other
    elif isinstance(dims, int):
        if dims < 0:
            raise RuntimeError(f"expected dims >= 0, got {dims}")
        dims = list(range(-dims, 0)), list(range(dims))
    ours, theirs = wrap_dims(dims[0], a.ndim), wrap_dims(dims[1], b.ndim)
    if len(ours) != len(theirs):
        raise RuntimeError("both lists must name as many dims")
    right: list[Label] = list(range(a.ndim, a.ndim + b.ndim))
    for a_dim, b_dim in zip(ours, theirs):
        right[b_dim] = a_dim
    left: list[Label] = list(range(a.ndim))
    output = [label for label in left + right if label not in ours]
    if not autocast_takes_whole("tensordot", a):
        return contract([Term(a, left), Term(b, right)], output)
    a, b = autocast_to_widest([a, b])
    with without_autocast(a.device.type):
        return contract([Term(a, left), Term(b, right)], output)


@rule("inner")
def _inner(op: Op, a: Tensor, other: Tensor) -> Tensor:
    if a.ndim == 0 or other.ndim == 0:
        return a * other
    require_contractible(a, -1, other, -1)
    return _tensordot(op, a, other, ([-1], [-1]))
