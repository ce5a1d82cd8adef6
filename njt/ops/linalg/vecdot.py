"""`vecdot` and `cross`."""

from torch import Tensor

from njt.core.autograd.link import wrap
from njt.core.rules import Op, name_of, rule
from njt.kernels.common.dtypes import autocast_operand
from njt.ops.common.broadcasting import along_common_feature, broadcast, is_common_feature


@rule("linalg_vecdot")
def _vecdot(op: Op, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    if is_common_feature(dim, x, y):
        return along_common_feature(op, x, y, dim)
    x, y = autocast_operand(x), autocast_operand(y)
    if x.dtype is not y.dtype or not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise RuntimeError(f"expected one floating or complex dtype, got {x.dtype} and {y.dtype}")
    return (x.conj() * y).sum(dim, dtype=x.dtype)


@rule("cross linalg_cross")
def _cross(op: Op, x: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None and name_of(op) == "cross":
        raise RuntimeError("give dim: the first dim of size 3 would depend on the lengths")
    dim = -1 if dim is None else dim
    if not is_common_feature(dim, x, other):
        raise RuntimeError("dim must be a feature dim of size 3")
    dense, layout = broadcast((x, other))
    return wrap(op(*dense, dim=dim), layout)
