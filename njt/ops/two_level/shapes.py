"""Reshapes that keep the documents or merge a level away, and joining and parting batches."""

from typing import Any

import torch

from njt.core.rules import Op
from njt.core.structure.ragged import Ragged
from njt.core.structure.sizes import as_sizes, wrap_dim
from njt.core.two_level.tensor import TwoLevelTensor, two_level_rule
from njt.core.views.flat_tokens import FlatTokens, also_grouped
from njt.ops.common.two_level import (
    first_with_two_levels,
    inner_batch,
    inner_dim,
    merged,
    view_around,
)


@two_level_rule("flatten")
def _flatten(op: Op, x: TwoLevelTensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = wrap_dim(start_dim, x.ndim), wrap_dim(end_dim, x.ndim)
    if start > end:
        raise RuntimeError("start_dim cannot come after end_dim")
    if start == end:
        return x
    if start > 1:
        return view_around(x, op(x._inner, start - 1, end - 1))
    result = op(merged(x._inner, x._outer, [1]) if start else x._inner, start, end - 1)
    if not torch.compiler.is_dynamo_compiling() and isinstance(result, FlatTokens):
        inner, outer = x._inner._layout.blocks, x._outer._layout.ragged
        also_grouped(result, lambda: Ragged.from_offsets(inner.offsets[outer.offsets]), outer.count)
    return result


@two_level_rule("view reshape")
def _reshape(op: Op, x: TwoLevelTensor, *given: Any, shape: Any = None, size: Any = None) -> Any:
    sizes = as_sizes(given or [size if shape is None else shape])
    inferred = [at for at, one in enumerate(sizes) if isinstance(one, int) and one == -1]
    if len(inferred) > 1:
        raise RuntimeError("only one size can be inferred")
    if len(sizes) < 2 or not all(at in inferred or sizes[at] == x.size(at) for at in (0, 1)):
        raise RuntimeError(
            "on two levels the new shape must start with x.shape[:2]. To merge a level away, use "
            "flatten(0, 1) or flatten(1, 2)"
        )
    return view_around(x, op(x._inner, [x._inner.size(0), *sizes[2:]]))


@two_level_rule("permute")
def _permute(op: Op, x: TwoLevelTensor, *given: Any, dims: Any = None) -> Any:
    order = [wrap_dim(dim, x.ndim) for dim in as_sizes(given or [dims])]
    if order[:2] != [0, 1]:
        raise RuntimeError("on two levels, dims 0 and 1 must stay in place")
    return x._around(op(x._inner, [0, *inner_dim(order[2:], x.ndim)]))


@two_level_rule("unbind")
def _unbind(op: Op, x: TwoLevelTensor, dim: int = 0) -> Any:
    if wrap_dim(dim, x.ndim):
        return view_around(x, op(x._inner, inner_dim(dim, x.ndim)))
    return x._inner.split(x.lengths(1).tolist()) if len(x) else ()


@two_level_rule("cat concat concatenate")
def _cat(op: Op, tensors: Any, dim: int = 0) -> Any:
    x = first_with_two_levels(tensors)
    if wrap_dim(dim, x.ndim):
        return x._around(op([inner_batch(one, x) for one in tensors], inner_dim(dim, x.ndim)))
    if not all(isinstance(one, TwoLevelTensor) for one in tensors):
        raise RuntimeError("the operands must all have two levels")
    outer = torch.cat([one._outer for one in tensors])
    return TwoLevelTensor(outer, op([one._inner for one in tensors]))  # type: ignore[arg-type]


@two_level_rule("stack")
def _stack(op: Op, tensors: Any, dim: int = 0) -> Any:
    x = first_with_two_levels(tensors)
    return x._around(op([inner_batch(one, x) for one in tensors], inner_dim(dim, x.ndim + 1)))
