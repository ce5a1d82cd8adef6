"""What a call must give, worked out with dense PyTorch alone.

A reference takes the op and its arguments, in which batches are `Sequences` and dense tensors
with a row per sequence are `Rows`. It returns `Sequences`, dense tensors or Python values,
possibly inside lists and tuples.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .operands import B, J, K, Rows, Sequences, find_nested, map_nested

Call = Callable[..., Any]
Reference = Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]


def _first_batch(args: Any, kwargs: Any) -> Sequences:
    return find_nested(Sequences, (args, kwargs))[0]


def _substitute(args: Any, kwargs: Any, dense: Callable[[Any], Tensor]) -> Any:
    """The arguments with `dense(operand)` for each operand, and numbers for B, J and K."""

    def swap(item: Any) -> Any:
        if isinstance(item, Sequences | Rows):
            return dense(item)
        if item is B or item is J or item is K:
            batch = _first_batch(args, kwargs)
            return dense(batch).size(
                0 if item is B else batch.dim if item is J else batch.minor_dim
            )
        return item

    return map_nested(swap, (args, kwargs))


def on_sequence(op: Call, args: Any, kwargs: Any, i: int) -> Any:
    """The op on sequence `i` alone, as a dense batch of one."""
    args, kwargs = _substitute(args, kwargs, lambda operand: operand.row(i))
    return op(*args, **kwargs)


def as_rectangles(args: Any, kwargs: Any) -> Any:
    """The arguments with every batch padded: enough to ask whether a signature fits."""
    return _substitute(args, kwargs, lambda v: v.tensor if isinstance(v, Rows) else v.padded())


def _merge(results: list[Any], count: int, drop_batch_dim: bool = True) -> Any:
    first = results[0]
    if isinstance(first, list | tuple):
        return [_merge(list(group), count, drop_batch_dim) for group in zip(*results, strict=True)]
    if not isinstance(first, Tensor):
        if first is NotImplemented or any(result != first for result in results):
            raise ValueError(f"the sequences do not give one value: {results}")
        return first
    if drop_batch_dim:
        if any(result.shape[:1] != (1,) for result in results):
            raise ValueError(f"a result of shape {tuple(first.shape)} is not a batch of one")
        results = [result[0] for result in results]
    return Sequences(results[:count], probe=results[0])


def each_sequence(op: Call, args: Any, kwargs: Any) -> Any:
    """The rule itself: `op(x)[i] == op(x[i][None])[0]`."""
    count = len(_first_batch(args, kwargs))
    return _merge([on_sequence(op, args, kwargs, i) for i in range(max(count, 1))], count)


def each_without_batch_dim(op: Call, args: Any, kwargs: Any) -> Any:
    """For ops that flatten a batch of one, but whose results njt keeps apart."""
    count = len(_first_batch(args, kwargs))
    results = [on_sequence(op, args, kwargs, i) for i in range(max(count, 1))]
    return _merge(results, count, drop_batch_dim=False)


def concatenated(op: Call, args: Any, kwargs: Any) -> Any:
    """Each sequence's result, end to end along dim 0: `x[mask]`, `x.flatten(0, 1)`."""
    results = each_without_batch_dim(op, args, kwargs)
    return torch.cat(results.parts or [results.first[:0]])


def real_elements(op: Call, args: Any, kwargs: Any) -> Any:
    """The op on one long sequence made of all of them: full reductions and mean losses."""
    args, kwargs = _substitute(
        args, kwargs, lambda v: v.tensor if isinstance(v, Rows) else v.packed()
    )
    return op(*args, **kwargs)


def real_elements_then_split(op: Call, args: Any, kwargs: Any) -> Any:
    """Statistics over the whole batch, and a result per element: batch norm."""
    batch = _first_batch(args, kwargs)
    assert batch.dim is not None
    packed = real_elements(op, args, kwargs)[0]
    parts = packed.split(batch.lengths, batch.dim - 1) if batch.parts else ()
    return Sequences(list(parts), probe=packed)


def picks_sequences(op: Call, args: Any, kwargs: Any) -> Any:
    """For ops along dim 0: the op on the sequences' numbers says which go where."""
    batches = find_nested(Sequences, (args, kwargs))
    pool = [part for batch in batches for part in batch.parts]
    all_numbers = torch.arange(len(pool), device=batches[0].first.device)
    numbers = dict(zip(map(id, batches), all_numbers.split([len(batch) for batch in batches])))

    def as_numbers(operand: Any) -> Tensor:
        if isinstance(operand, Rows):
            return operand.tensor
        return numbers[id(operand)].view(len(operand), *[1] * operand.first.dim())

    def pick(chosen: Tensor) -> Any:
        if chosen.dim() == batches[0].first.dim():
            return pool[int(chosen)]
        return Sequences([pool[i] for i in chosen.flatten().tolist()], probe=batches[0].first)

    args, kwargs = _substitute(args, kwargs, as_numbers)
    return map_nested(pick, op(*args, **kwargs))


def whole_batch(expected: Call) -> Reference:
    """For calls with no dense twin: `expected` takes the call's own arguments."""

    def reference(op: Call, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_nested(lambda v: v.tensor if isinstance(v, Rows) else v, (args, kwargs))
        return expected(*args, **kwargs)

    return reference
