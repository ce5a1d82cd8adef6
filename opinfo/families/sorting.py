"""Sorting, and the statistics that come from a sorted order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import FEATURES_LAST, NONEMPTY, STANDARD, Batch
from opinfo.common.dims import along, reduction, reduction_op
from opinfo.common.edits import with_nans, with_ties
from opinfo.entry import REALS, WIDE_FLOATS, Generator, Op
from opinfo.references import real_elements
from opinfo.sample import Sample, call

# Which index a tie gives is not defined for these ops, so their values must be distinct.
DISTINCT: dict[str, Any] = {"dtypes": (*WIDE_FLOATS, torch.int64), "domain": (-(10**9), 10**9)}
MEDIAN = reduction(several=False, identity=False, edits=(), exact=True)
SORT = along({"descending": True, "stable": True}, edits=(with_nans,))
STABLE = along({"descending": True}, edits=(with_ties,))


def kthvalue(b: Batch) -> Iterator[Sample]:
    yield b.needs(1, call(b.jagged(), 1, b.ragged))
    yield b.needs(2, call(b.jagged(), 2, b.ragged, True))
    for dim in b.features:
        yield call(b.jagged(), 2, dim)


def quantile(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), 0.3, dim)
    if b.ndim == 3:
        yield call(b.jagged(), 0.3).using(real_elements)


def whole(*args: Any, **kwargs: Any) -> Generator:
    return lambda b: [call(b.jagged(), *args, **kwargs).using(real_elements)]


def topk(b: Batch) -> Iterator[Sample]:
    yield b.needs(1, call(b.jagged(), 1, b.ragged))
    yield b.needs(2, call(b.jagged(), 2, b.ragged))
    roomy = b.jagged(lengths=tuple(n + 3 for n in b.lengths))
    yield call(roomy, 3, dim=b.ragged, largest=b.plain)
    for dim in b.features:
        yield call(b.jagged(), 2, dim)


def searchsorted(b: Batch) -> Iterator[Sample]:
    yield call(b.values((5,)).sort().values, b.jagged())


OPS = [
    Op("sort", SORT, **DISTINCT),
    Op("sort", STABLE, title="stable sort", dtypes=REALS,
       call=lambda x, **kwargs: torch.sort(x, stable=True, **kwargs)),
    Op("argsort", SORT, differentiable=False, **DISTINCT),
    Op("topk", topk, **DISTINCT),
    Op("searchsorted", searchsorted, dtypes=WIDE_FLOATS, differentiable=False),
    reduction_op("median", MEDIAN, **DISTINCT),
    reduction_op("nanmedian", reduction(several=False, identity=False, exact=True), **DISTINCT),
    reduction_op("kthvalue", kthvalue, layouts=STANDARD, **DISTINCT),
    reduction_op("mode", lambda b: [call(b.jagged(), -1)], layouts=FEATURES_LAST, **DISTINCT),
    reduction_op("quantile", quantile, dtypes=WIDE_FLOATS, layouts=NONEMPTY),
    reduction_op("nanquantile", quantile, dtypes=WIDE_FLOATS, layouts=NONEMPTY),
    reduction_op("histc", whole(4, -2, 2), dtypes=WIDE_FLOATS, layouts=STANDARD,
                 differentiable=False),
]  # fmt: skip
