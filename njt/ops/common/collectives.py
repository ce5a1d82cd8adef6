"""What collectives on batches share: gathering any lengths, and checking for equal ones."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from njt.core.autograd.link import to_packed
from njt.core.construction.trusted import from_rows
from njt.core.structure.checks import first_failure
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.kernels.common.streams import upload

Group: TypeAlias = "dist.ProcessGroup | None"

_FORM_BYTES = 256
_NOT_A_BATCH = "something other than a jagged tensor with its batch dim first and one ragged dim"
_SAME_LENGTHS = "all ranks must hold sequences of the same lengths"
_ODD_FACTORS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def require_same_on_all_ranks(layout: Layout, largest: Callable[[Tensor], Tensor]) -> None:
    """Raises on every rank unless all have these lengths. `largest` is an all-reduce by maximum.

    The answer is never cached: a rank that skipped the exchange would be out of step.
    """
    mixed = torch.cat([layout.ragged_at(dim).lengths * 64 + dim for dim in sorted(layout.dims)])
    for factor in _ODD_FACTORS:
        mixed = (mixed + torch.arange(1, len(mixed) + 1, device=mixed.device) * 8191) * factor
        mixed = mixed ^ (mixed >> 29)
    own = torch.stack([mixed.sum(), ~mixed.sum()])  # the second gives the minimum
    if first_failure(largest(own.clone()) == own, _SAME_LENGTHS) is not None:
        raise RuntimeError(
            f"{_SAME_LENGTHS}, and they differ. Give every rank of this group the same batch, or "
            "join different ones with njt.distributed.all_gather"
        )


def require_same_in_group(layout: Layout, group: Group) -> None:
    def largest(x: Tensor) -> Tensor:
        dist.all_reduce(x, dist.ReduceOp.MAX, group)
        return x

    require_same_on_all_ranks(layout, largest)


def gather_with_counts(x: Any, group: Group) -> tuple[JaggedTensor, list[int]]:
    """The batches of all ranks as one, and how many sequences each rank gave."""
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the group")
    counts, totals, wanted = _agree(x, group)
    data, layout = to_packed(x)
    rows = data.squeeze(0).movedim(layout.dim - 1, 0)
    if any(wanted) and not rows.requires_grad:
        rows = rows.detach().requires_grad_()  # the others will wait for this rank in backward
    # Read before the rows are sent, while the device's queue is still empty from `_agree`.
    ragged = Ragged.from_lengths(_gather(layout.ragged.lengths, counts, group))
    return from_rows(_Gather.apply(rows, totals, group), ragged, layout.dim), counts


def _agree(x: Any, group: Group) -> list[list[int]]:
    """Each rank's count, total and need of a gradient.

    If one rank raised alone, the rest would hang.
    """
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


def _gather(rows: Tensor, totals: list[int], group: Group) -> Tensor:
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
    def forward(ctx: Any, rows: Tensor, totals: list[int], group: Group) -> Tensor:
        ctx.totals, ctx.group = totals, group
        return _gather(rows, totals, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SumOwnRows.apply(gradient, ctx.totals, ctx.group), None, None


class _SumOwnRows(torch.autograd.Function):
    """The adjoint of `_Gather`."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, totals: list[int], group: Group) -> Tensor:
        ctx.totals, ctx.group = totals, group
        summed = joined.clone(memory_format=torch.contiguous_format)
        if summed.numel():
            dist.all_reduce(summed, group=group)
        return summed.split(totals)[dist.get_rank(group)].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, ctx.totals, ctx.group), None, None
