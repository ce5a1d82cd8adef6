"""`njt.linear_scan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import njt
from opinfo.batches import EVERY_ORDER, MISMATCH, Batch
from opinfo.common.edits import with_nans, with_zeros
from opinfo.entry import COMPLEX, Op, Skip
from opinfo.operands import B, J
from opinfo.references import each_sequence
from opinfo.sample import Sample, call


def step_by_step(a: Any, b: Tensor, dim: int = 1, reverse: bool = False) -> Tensor:
    dtype = torch.result_type(a, b)
    wide = torch.promote_types(dtype, torch.float64) if b.is_floating_point() else dtype
    a = a.to(wide) if isinstance(a, Tensor) else torch.tensor(a, dtype=wide, device=b.device)
    a, b = (t.flip(dim) if reverse else t for t in torch.broadcast_tensors(a, b.to(wide)))
    states = [b.narrow(dim, 0, min(1, b.size(dim))) + a.narrow(dim, 0, 0).sum()]
    for t in range(1, b.size(dim)):
        states.append(a.narrow(dim, t, 1) * states[-1] + b.narrow(dim, t, 1))
    result = torch.cat(states, dim).to(dtype)
    return result.flip(dim) if reverse else result


def scan(*args: Any, **kwargs: Any) -> Sample:
    return call(*args, **kwargs).using(lambda _, *rest: each_sequence(step_by_step, *rest))


def recurrences(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield scan(b.jagged(), b.other(), dim, reverse=dim % 2 == 0)
    yield scan(0.9 if b.dtype.is_floating_point else 2, b.jagged(), b.ragged, reverse=True)
    if b.thorough:
        for shape in b.broadcast_shapes()[:3]:
            yield scan(b.dense(shape), b.jagged(), b.ragged - b.ndim)
        yield scan(b.other(b.resized(b.features[0], 1)), b.jagged(), b.ragged)
        yield scan(b.jagged(), b.dense(b.broadcast_shapes()[0]), b.ragged)
        yield scan(b.jagged(edit=with_zeros), b.jagged(), b.ragged).labelled("zeros")
        yield scan(b.jagged(), b.jagged(edit=with_nans), b.ragged).labelled("nans")
    if b.plain:
        a, terms = (b.jagged((B, J, 19), low=-1, high=1, lengths=(1, 50, 9)) for _ in range(2))
        yield scan(a, terms).labelled("long")
        yield scan(0.5, b.jagged(), 0).raises("batch dim")
        yield scan(b.jagged(), b.mismatched()).raises(MISMATCH)


UNUSED_NAN = Skip(
    "a loop has no 0 times NaN for the last state, which no gradient uses",
    "nans",
    modes=("double_backward",),
)

OPS = [
    Op("", recurrences, title="njt.linear_scan", call=njt.linear_scan, layouts=EVERY_ORDER,
       dtypes=(torch.float64, torch.float32, torch.bfloat16, torch.int64, COMPLEX[0]),
       marks=[UNUSED_NAN]),
]  # fmt: skip
