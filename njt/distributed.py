"""Collectives on jagged batches, over `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from njt.core.autograd.link import to_packed
from njt.core.construction.trusted import from_rows
from njt.core.errors import public
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.streams import upload

__all__ = ["all_gather"]

_FORM_BYTES = 256
_NOT_A_BATCH = "something other than a jagged tensor with its batch dim first and one ragged dim"


def all_gather(x: Tensor, group: Any = None) -> JaggedTensor:
    """The batches of all ranks, joined along the batch dim in the order of the ranks.

    Ranks may hold different lengths and numbers of sequences, or none. A sequence's gradient is the
    sum of its gradients on all ranks, so every rank must run backward through the result. If the
    batches do not fit together, every rank raises.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_explained)(x, group)  # the sizes come from other ranks
    return _explained(x, group)


def _all_gather(x: Any, group: Any) -> JaggedTensor:
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the group")
    counts, totals, wanted = _agree(x, group)
    data, layout = to_packed(x)
    rows = data.squeeze(0).movedim(layout.dim - 1, 0)
    if any(wanted) and not rows.requires_grad:
        rows = rows.detach().requires_grad_()  # the others will wait for this rank in backward
    # Read before the rows are sent, while the device's queue is still empty from `_agree`.
    ragged = Ragged.from_lengths(_gather(layout.ragged.lengths, counts, group))
    return from_rows(_Gather.apply(rows, totals, group), ragged, layout.dim)


_all_gather.__name__ = "distributed.all_gather"
_explained = public(_all_gather)


def _agree(x: Any, group: Any) -> list[list[int]]:
    """Each rank's count, total and need of a gradient. No rank may raise alone: others hang."""
    form, sizes = _NOT_A_BATCH, [0, 0, 0]
    if isinstance(x, JaggedTensor) and x._layout.grid is None and not x._layout.sequence_first:
        layout = x._layout
        shape = ["j" if dim == layout.dim else str(x.size(dim)) for dim in range(1, x.ndim)]
        form = f"{x.dtype} of shape (B, {', '.join(shape)})"
        needs_grad = x.requires_grad and torch.is_grad_enabled()
        sizes = [int(layout.ragged.count), int(layout.total), int(needs_grad)]
    header = [*sizes, *form.encode().ljust(_FORM_BYTES)[:_FORM_BYTES]]
    mine = torch.tensor(header)
    if isinstance(x, Tensor):
        mine = upload(mine, x.device)
    headers = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(headers, mine, group)
    table = torch.stack(headers).cpu()
    forms = [bytes(row).decode().rstrip() for row in table[:, len(sizes) :].tolist()]
    if _NOT_A_BATCH in forms:
        raise TypeError(f"rank {forms.index(_NOT_A_BATCH)} gave {_NOT_A_BATCH}")
    for rank, other in enumerate(forms):
        if other != forms[0]:
            raise ValueError(f"rank 0 holds {forms[0]}, but rank {rank} holds {other}")
    return table[:, : len(sizes)].T.tolist()


def _gather(rows: Tensor, totals: list[int], group: Any) -> Tensor:
    """One broadcast from each rank: gloo's all_gather would need all padded to the largest."""
    joined = rows.new_empty((sum(totals), *rows.shape[1:]))
    parts = joined.split(totals)
    parts[dist.get_rank(group)].copy_(rows)
    pending: list[Any] = [
        dist.broadcast(part.view(-1).view(torch.uint8), group=group, async_op=True, group_src=rank)
        for rank, part in enumerate(parts)
        if part.numel()
    ]
    for work in pending:
        work.wait()
    return joined


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, totals: list[int], group: Any) -> Tensor:
        ctx.totals, ctx.group = totals, group
        return _gather(rows, totals, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SumOwnRows.apply(gradient, ctx.totals, ctx.group), None, None


class _SumOwnRows(torch.autograd.Function):
    """The adjoint of `_Gather`."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, totals: list[int], group: Any) -> Tensor:
        ctx.totals, ctx.group = totals, group
        summed = joined.clone(memory_format=torch.contiguous_format)
        if summed.numel():
            dist.all_reduce(summed, group=group)
        return summed.split(totals)[dist.get_rank(group)].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, ctx.totals, ctx.group), None, None
