"""Tensor parallelism: DTensors that hold a batch, and sums over ranks."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from njt._torch.autograd import forward_grad_is_enabled
from njt._torch.distributed import (
    dims_to_be_sharded,
    dtensor_is_calling,
    local_tensor_of,
)
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import CONVERSIONS, Argument, Call
from njt.vectorize.state import ScopeState, current
from njt.vectorize.values.base import ScopedTensor, memory_of
from njt.vectorize.values.per_sequence import PerSequence, per_sequence

_ON_FEATURES = CONVERSIONS | set(
    "linear embedding dropout dtype device ndim dim requires_grad grad_fn is_leaf".split()
)


def is_inside_dtensor() -> bool:
    """Whether one of DTensor's Functions is running, which must see a batch as an ordinary one."""
    return not forward_grad_is_enabled() and dtensor_is_calling()


def for_dtensor(call: Call) -> Argument:
    scoped = [x for x in call.tensors if isinstance(x, ScopedTensor)]
    if not scoped:
        return call.op(*call.args, **call.kwargs)
    if dims_to_be_sharded() is not None:
        raise NotImplementedError(
            f"under njt.vectorize a DTensor takes a jagged batch, not a {scoped[0]._kind} tensor. "
            "Do not shard the layers that take pooled or flattened tokens"
        )
    return current().run(call.op, call.args, call.kwargs)


@functools.cache
def is_a_dtensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _is_a_sharded_batch(x: Argument) -> bool:
    local = local_tensor_of(x) if isinstance(x, Tensor) else x
    return local is not x and isinstance(local, JaggedTensor)


def holds_a_batch(call: Call) -> bool:
    return any(map(_is_a_sharded_batch, call.found))


def on_a_sharded_batch(call: Call) -> Argument:
    """Such a DTensor shows the total for a length, and the scope cannot follow its batch dim."""
    batch = next(filter(_is_a_sharded_batch, call.found))
    others = [x for x in call.tensors if not _is_a_sharded_batch(x)]
    if call.name == "size" and call.argument(1, "dim") in (-1, batch.ndim - 1):
        is_safe = batch.ndim - 1 not in local_tensor_of(batch)._layout.dims  # type: ignore[attr-defined]
    else:
        is_safe = call.name in _ON_FEATURES or (
            call.is_pointwise and all(x.ndim < 2 for x in others)
        )
    if not is_safe or any(isinstance(x, (ScopedTensor, JaggedTensor)) for x in others):
        raise NotImplementedError(
            f"njt.vectorize cannot follow `{call.name}` on a DTensor that holds a jagged batch. "
            "Call to_local() first, or pass use_local_output=True"
        )
    return call.op(*call.args, **call.kwargs)


def is_a_collective(call: Call) -> bool:
    """Goes by the function's module, since `gather` and `scatter` are also ops of tensors."""
    home = getattr(call.op, "__module__", None) or ""
    return home == "torch.distributed.distributed_c10d" or "c10d" in home.partition("_ops.")[2]


def collective(call: Call) -> Argument:
    """Runs a collective once for the batch. The ranks may hold different numbers of sequences."""
    x = call.args[0]
    if not call.is_in_place:
        if any(isinstance(x, ScopedTensor) for x in call.tensors) or call.name != "all_reduce":
            raise NotImplementedError(
                "of the collectives, njt.vectorize runs only all_reduce and broadcast"
            )
        return call.op(*call.args, **call.kwargs)
    with torch.no_grad():
        while isinstance(x, ScopedTensor):
            x = x.unwrap()
    work = call.op(x, *call.args[1:], **call.kwargs)
    if work is not None:
        work.wait()  # if `x` stands for a view, it is about to be written to its base
    return work


def before_an_unseen_collective(scope: ScopeState, x: Tensor) -> None:
    """On torch 2.11 most collectives are no torch functions, so the scope cannot follow them."""
    if isinstance(x, (ScopedTensor, JaggedTensor)):
        raise NotImplementedError(
            f"on torch {torch.__version__}, njt.vectorize runs only all_reduce of the collectives"
        )
    with scope.reopened():
        scope.writes[memory_of(x)] += 1


def on_each_token(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor | None:
    """Gives a layer that reads only the last dim an ordinary tensor. None if `x` has none."""
    if not isinstance(x, ScopedTensor):
        return layer(x)
    if type(x) is not PerSequence or (x.axis is not None and x.axis.dim == x.held.ndim - 2):
        return None
    with x.scope.reopened():
        stack = x.unwrap()
    result = layer(stack)
    with x.scope.reopened():
        return per_sequence(result, x.axis)
