"""`unique` and `unique_consecutive`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opinfo.batches import STANDARD, Batch
from opinfo.common.dims import reduction_op
from opinfo.entry import Op
from opinfo.operands import Sequences
from opinfo.references import real_elements
from opinfo.sample import Sample, call


def runs(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The inverse and the counts of a batch of one have no batch dim."""
    (x,) = args
    results = [op(x.row(i), **kwargs) for i in range(max(len(x), 1))]
    results = [[own[0]] if torch.is_tensor(own) else [own[0][0], *own[1:]] for own in results]
    batches = [Sequences(list(parts[: len(x)]), probe=parts[0]) for parts in zip(*results)]
    return batches if len(batches) > 1 else batches[0]


def along_the_ragged_dim(b: Batch) -> Iterator[Sample]:
    def repeating() -> Any:
        return b.jagged(
            edit=lambda values: (b.values(values.shape, torch.float32) > 1.6).to(values)
        )

    both = {"return_inverse": True, "return_counts": True}
    yield call(repeating(), dim=b.ragged, **both).using(runs).jagged()
    yield call(b.jagged(), dim=b.ragged - b.ndim).using(runs).jagged()
    if b.plain:
        yield call(repeating(), dim=1, return_counts=True).using(runs).jagged()
        yield call(b.jagged(), dim=2).raises("ragged dim")


def whole(b: Batch) -> list[Sample]:
    return [call(b.jagged(), return_counts=True).using(real_elements)]


def entry(name: str, title: str, note: str) -> Op:
    function, dtypes = getattr(torch, name), (torch.int64, torch.float32, torch.bool)
    return Op(name, along_the_ragged_dim, title=title, call=function, dtypes=dtypes,
              differentiable=False, note=note)  # fmt: skip


OPS = [
    reduction_op("unique", whole, dtypes=[torch.int64], layouts=STANDARD, differentiable=False),
    entry(
        "unique",
        "unique along the ragged dim",
        "the inverse and the counts are jagged too. NaN raises",
    ),
    entry(
        "unique_consecutive", "unique_consecutive", "along the ragged dim, which `dim` must name"
    ),
]
