"""Products and distances of vectors."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from njt.core.bridge import wrap
from njt.core.rules import Op, name_of, rule
from njt.core.sizes import known, wrap_dim
from njt.core.tensor import JaggedTensor
from njt.kernels._indices import widest
from njt.ops.contraction import autocast_operand, is_autocast
from njt.ops.operands import broadcast, common_layout
from njt.ops.products import require_contractible

# In the order of the numbers by which aten names them.
_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
# Up to this width, holding every difference costs no more than a matrix product does.
_NARROW_WIDTH = 8


def at_least(x: Tensor, floor: float) -> Tensor:
    """`x.clamp_min(floor)`, but the gradient passes everywhere, as it does in the dense ops."""
    return torch.where(x < floor, x - x.detach() + floor, x)


def _is_feature_dim(dim: int, *operands: Tensor) -> bool:
    layout, ndim = common_layout(operands)
    return wrap_dim(dim, ndim) not in (0, *layout.dims)


def _along_features(op: Op, a: Tensor, b: Tensor, dim: int, **options: Any) -> Tensor:
    dense, layout = broadcast((a, b))
    result = op(*dense, dim=dim, **options)
    return wrap(result, layout.without_dims([wrap_dim(dim, result.ndim + 1)]))


@rule("linalg_vecdot")
def _vecdot(op: Op, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    if _is_feature_dim(dim, x, y):
        return _along_features(op, x, y, dim)
    x, y = autocast_operand(x), autocast_operand(y)
    if x.dtype is not y.dtype or not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise RuntimeError(f"expected one floating or complex dtype, got {x.dtype} and {y.dtype}")
    return (x.conj() * y).sum(dim)


@rule("cosine_similarity")
def _cosine_similarity(op: Op, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    if _is_feature_dim(dim, x1, x2):
        return _along_features(op, x1, x2, dim, eps=eps)
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    a, b = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    a, b = (x / at_least(vector_norm(x, 2, dim, keepdim=True), eps) for x in (a, b))
    return (a * b).sum(dim)


@rule("pairwise_distance")
def _pairwise_distance(
    op: Op, x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@rule("cross linalg_cross")
def _cross(op: Op, x: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None and name_of(op) == "cross":
        raise RuntimeError("give dim: the first dim of size 3 would depend on the lengths")
    dim = -1 if dim is None else dim
    if not _is_feature_dim(dim, x, other):
        raise RuntimeError("dim must be a feature dim of size 3")
    dense, layout = broadcast((x, other))
    return wrap(op(*dense, dim=dim), layout)


@rule("cdist _cdist_forward")
def _cdist(op: Op, x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    mode = compute_mode if isinstance(compute_mode, str) else _COMPUTE_MODES[compute_mode or 0]
    if mode not in _COMPUTE_MODES or p < 0:
        raise ValueError(f"expected p >= 0 and a compute_mode among {', '.join(_COMPUTE_MODES)}")
    layout, ndim = common_layout([x1 if isinstance(x1, JaggedTensor) else x2])
    if min(x1.ndim, x2.ndim) < 2 or ndim < 3:
        raise RuntimeError("expected batches of matrices")
    require_contractible(x1, -1, x2, -1)
    if is_autocast(x1):
        x1, x2 = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (x1, x2))
    if x1.dtype is not x2.dtype or not x1.dtype.is_floating_point:
        raise RuntimeError(f"expected one floating dtype, got {x1.dtype} and {x2.dtype}")
    is_narrow = ndim - 1 not in layout.dims and known(x1.size(-1) <= _NARROW_WIDTH)
    if p == 0:  # a count, but with dense's gradient of zeros
        return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs().ceil().clamp_max(1).sum(-1)
    if p != 2 or mode == _COMPUTE_MODES[2] or (mode == _COMPUTE_MODES[0] and is_narrow):
        return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    # In double precision: the terms cancel for near points, which dense avoids on short inputs.
    a, b = widest(x1), widest(x2)
    squares = a.square().sum(-1).unsqueeze(-1) + b.square().sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    is_zero = squares <= 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(x1.dtype)
