"""Collectives on jagged batches, over `torch.distributed`."""

import torch
from torch import Tensor

from njt.core.errors import public
from njt.core.tensor import JaggedTensor
from njt.ops.common.collectives import Group, gather_with_counts

__all__ = ["all_gather"]


def all_gather(x: Tensor, group: Group = None) -> JaggedTensor:
    """Join the batches of all ranks along the batch dim, in the order of the ranks.

    Ranks may hold different lengths and different numbers of sequences, or none. No padding is
    sent. If their dtypes or other dims differ, every rank raises.

    A sequence's gradient is the sum of its gradients on all ranks, so every rank must run backward
    through the result.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> njt.distributed.all_gather(njt.nested_tensor([[1, 2], [3]])).tolist()
        [[1, 2], [3]]
        >>> dist.destroy_process_group()
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_explained)(x, group)  # the sizes come from other ranks
    return _explained(x, group)


def _all_gather(x: Tensor, group: Group) -> JaggedTensor:
    return gather_with_counts(x, group)[0]


_all_gather.__name__ = "distributed.all_gather"
_explained = public(_all_gather)
