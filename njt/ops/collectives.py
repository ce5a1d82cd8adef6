"""Collectives. Those that combine elements first check that all ranks have the same lengths."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from njt._torch.callers import accelerate_is_gathering
from njt._torch.distributed import largest_of_all_ranks, wait
from njt.core.autograd.link import to_packed, wrap
from njt.core.rules import Op, rule
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.ops.common.collectives import (
    Group,
    gather_with_counts,
    require_same_in_group,
    require_same_on_all_ranks,
)
from njt.ops.common.dtensor import require_whole_sequences

_USE_ALL_GATHER = "To join batches of any lengths, use njt.distributed.all_gather"


def _dist_rule(*names: str) -> Callable[[Op], Op]:
    """Registers a rule for those of the functions that this build of PyTorch has."""
    return rule(*(f"dist.{name}" for name in names if hasattr(dist, name)))


def _in_standard_order(x: JaggedTensor) -> tuple[Tensor, Layout]:
    """The packed values, whose memory is in the same order on every rank."""
    data, layout = to_packed(x)
    data, layout = layout.with_major(min(layout.dims), data)
    return data.contiguous(), layout


@_dist_rule("all_reduce", "broadcast")
def _in_place(called: Op, x: JaggedTensor, /, *, group: Group, **options: object) -> object:
    if dist.get_rank(group) < 0:
        return called(torch.empty(0), group=group, **options)  # which only warns
    require_same_in_group(x._layout, group)
    with torch.no_grad():
        data, layout = _in_standard_order(x)
        work = called(data, group=group, **options)
        if work is not None:
            work.wait()
        x.detach().copy_(wrap(data.view_as(data), layout))
    return work


@_dist_rule("all_gather")
def _all_gather(
    op: Op, results: list[Tensor], x: JaggedTensor, *, group: Group, async_op: bool
) -> None:
    if async_op:
        raise NotImplementedError(f"async_op is not supported. {_USE_ALL_GATHER}")
    joined, counts = gather_with_counts(x.detach(), group)
    parts = joined.split(counts)
    if accelerate_is_gathering():  # its buffers have the lengths of this rank
        results[:] = parts
        return
    for result, part in zip(results, parts, strict=True):
        if not isinstance(result, JaggedTensor) or result.shape != part.shape:
            raise RuntimeError(f"each buffer must have the lengths of its rank. {_USE_ALL_GATHER}")
        result.detach().copy_(part)


class _Gathered(Tensor):
    """The flat buffer of accelerate's `gather`, which then only asks for a view of it."""

    batch: JaggedTensor

    def view(self, *sizes: object) -> JaggedTensor:
        return self.batch


@_dist_rule("all_gather_single", "all_gather_into_tensor")
def _all_gather_single(
    op: Op, result: Tensor, x: JaggedTensor, *, group: Group, async_op: bool
) -> None:
    if not accelerate_is_gathering():
        raise NotImplementedError(f"one buffer cannot take a batch. {_USE_ALL_GATHER}")
    vars(result)["batch"] = gather_with_counts(x.detach(), group)[0]
    result.__class__ = _Gathered


def _checked(x: JaggedTensor, group: object) -> tuple[Tensor, Layout]:
    require_whole_sequences(x)
    require_same_on_all_ranks(x._layout, functools.partial(largest_of_all_ranks, group=group))
    return _in_standard_order(x)


@rule("_c10d_functional.all_reduce")
def _functional_all_reduce(
    op: Op, x: JaggedTensor, reduction: str, group: object, **options: object
) -> Tensor:
    data, layout = _checked(x, group)
    return wrap(wait(op(data, reduction, group, **options)), layout)


@rule("_c10d_functional.all_gather_into_tensor")
def _functional_all_gather(
    op: Op, x: JaggedTensor, ranks: int, group: object, **options: object
) -> Tensor:
    data, layout = _checked(x, group)
    return torch.cat(
        [wrap(part, layout) for part in wait(op(data, ranks, group, **options)).split(1)]
    )


@rule("_c10d_functional.reduce_scatter_tensor")
def _functional_reduce_scatter(
    op: Op, x: JaggedTensor, reduction: str, ranks: int, group: object, **options: object
) -> Tensor:
    parts = x.chunk(ranks)
    first, layout = _checked(parts[0], group)  # type: ignore[arg-type]
    for part in parts[1:]:
        layout.require_same(part._layout)  # type: ignore[attr-defined]
    data = torch.cat([first, *(_in_standard_order(part)[0] for part in parts[1:])])  # type: ignore[arg-type]
    return wrap(wait(op(data, reduction, ranks, group, **options)), layout)


@rule("_c10d_functional.wait_tensor _c10d_functional._wrap_tensor_autograd")
def _already_waited_for(op: Op, x: JaggedTensor) -> Tensor:
    return x
