"""`cosine_similarity` and `pairwise_distance`."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from njt.core.rules import Op, rule
from njt.kernels.common.dtypes import autocast_to_float32
from njt.ops.common.broadcasting import along_common_feature, is_common_feature
from njt.ops.common.pointwise import floor_with_gradient


@rule("cosine_similarity")
def _cosine_similarity(op: Op, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    if is_common_feature(dim, x1, x2):
        return along_common_feature(op, x1, x2, dim, eps=eps)
    x1, x2 = (autocast_to_float32("cosine_similarity", x) for x in (x1, x2))
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    a, b = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    a, b = (x / floor_with_gradient(vector_norm(x, 2, dim, keepdim=True), eps) for x in (a, b))
    return (a * b).sum(dim)


@rule("pairwise_distance")
def _pairwise_distance(
    op: Op, x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)
