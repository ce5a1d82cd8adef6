"""Ops that work along one dim and keep it: softmax, scans, sorting and shifts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..batches import FEATURES_LAST, WITH_PAIRS, Batch
from ..entry import EVERY_DTYPE, FLOATS, REALS, WIDE_FLOATS, Generator, Op, Skip
from ..operands import B, J
from ..references import picks_sequences
from ..sample import Sample, call
from .reductions import DISTINCT, with_nans, with_ties, with_zeros


def with_masked(values: torch.Tensor) -> torch.Tensor:
    values.view(-1)[::3] = -torch.inf
    return values


def with_large(values: torch.Tensor) -> torch.Tensor:
    return values * 300


def with_infinity_first(values: torch.Tensor) -> torch.Tensor:
    """It must not leak into later sequences, as it would from one scan over the buffer."""
    if values.is_floating_point():
        values.view(-1)[0] = torch.inf
    return values


def with_huge_first(values: torch.Tensor) -> torch.Tensor:
    """Later sequences must keep their precision."""
    if values.dtype in WIDE_FLOATS:
        values.view(-1)[0] = 1e18
    return values


def along(
    *choices: dict[str, Any], edits: tuple[Callable[..., Any], ...] = (), long: bool = True
) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        for dim in b.inner:
            yield call(b.jagged(), dim=dim)
        if b.thorough:
            yield call(b.jagged(), dim=b.ragged - b.ndim)
            for kwargs in choices:
                dtype = torch.float32 if "dtype" in kwargs else None
                yield call(b.jagged(dtype=dtype), dim=b.ragged, **kwargs)
                yield call(b.jagged(), dim=b.features[0], **kwargs)
            for edit in edits:
                yield call(b.jagged(edit=edit), dim=b.ragged).labelled(edit.__name__)
        if b.plain:
            if long:
                yield call(b.jagged((B, J, 19), lengths=(1, 150, 40)), dim=1).labelled("long")
            yield call(b.jagged(), dim=0).raises()

    return generate


def topk(b: Batch) -> Iterator[Sample]:
    yield b.needs(1, call(b.jagged(), 1, b.ragged))
    yield b.needs(2, call(b.jagged(), 2, b.ragged))
    roomy = b.jagged(lengths=tuple(n + 3 for n in b.lengths))
    yield call(roomy, 3, dim=b.ragged, largest=b.plain)
    for dim in b.features:
        yield call(b.jagged(), 2, dim)


def flip(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), (dim,))
    yield call(b.jagged(), [d - b.ndim for d in b.inner])
    yield call(b.jagged(), (0,)).using(picks_sequences)


def roll(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), 1, dim)
    yield call(b.jagged(), -9, b.ragged)
    yield call(b.jagged(), [2] * len(b.inner), b.inner)
    yield call(b.jagged(), 1, 0).using(picks_sequences)


def diff(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), dim=dim)
    yield call(b.jagged(), 2, b.ragged).jagged()
    if b.thorough:
        edge = b.resized(b.ragged, 1)
        yield call(b.jagged(), dim=b.ragged, prepend=b.dense(edge))
        yield call(b.jagged(), dim=b.ragged, append=b.other(lengths=b.other_lengths))


def unfold(b: Batch) -> Iterator[Sample]:
    roomy = tuple(n + 3 for n in b.lengths)
    yield call(b.jagged(lengths=roomy), b.ragged, 3, 1)
    yield call(b.jagged(lengths=roomy), b.ragged - b.ndim, 2, 3)
    yield b.needs(2, call(b.jagged(), b.ragged, 2, 1))
    for dim in b.features:
        yield call(b.jagged(), dim, 2, 2)


def searchsorted(b: Batch) -> Iterator[Sample]:
    yield call(b.values((5,)).sort().values, b.jagged())


def with_aten(name: str) -> dict[str, Callable[..., Any]]:
    return {name: lambda op, x, dim: op(x, dim, False)}


SOFTMAX = along({"dtype": torch.float64}, edits=(with_masked, with_large, with_nans))
SCANS = (with_nans, with_infinity_first, with_huge_first)
SORT = along({"descending": True, "stable": True}, edits=(with_nans,))
STABLE = along({"descending": True}, edits=(with_ties,))
LOST_TO_ROUNDING = Skip(
    "the dense gradient is lost to rounding after a huge value",
    "huge",
    modes=("backward", "double_backward", "compile", "inductor"),
)
PAIRS: dict[str, Any] = {"layouts": WITH_PAIRS}

OPS = [
    Op("softmax special_softmax", SOFTMAX, aten=with_aten("_softmax"), dtypes=FLOATS, **PAIRS),
    Op("log_softmax special_log_softmax", SOFTMAX, aten=with_aten("_log_softmax"), dtypes=FLOATS,
       **PAIRS),
    Op("softmin", along(), dtypes=WIDE_FLOATS),
    Op("cumsum", along({"dtype": torch.float64}, edits=SCANS), dtypes=EVERY_DTYPE, **PAIRS),
    Op("cumprod", along(edits=(with_zeros, with_nans), long=False),
       dtypes=(*WIDE_FLOATS, torch.int64)),
    Op("cummax", along(edits=(with_nans, with_ties)), dtypes=REALS),
    Op("cummin", along(edits=(with_nans, with_ties)), dtypes=REALS),
    Op("logcumsumexp", along(edits=(with_large, with_huge_first)), dtypes=WIDE_FLOATS,
       marks=[LOST_TO_ROUNDING]),
    Op("sort", SORT, **DISTINCT),
    Op("sort", STABLE, title="stable sort", dtypes=REALS,
       call=lambda x, **kwargs: torch.sort(x, stable=True, **kwargs)),
    Op("argsort", SORT, differentiable=False, **DISTINCT),
    Op("topk", topk, **DISTINCT),
    Op("flip", flip),
    Op("fliplr", lambda b: [call(b.jagged())]),
    Op("flipud __reversed__", lambda b: [call(b.jagged()).using(picks_sequences)]),
    Op("roll", roll),
    Op("diff", diff),
    Op("normalize", along({"p": 1}, {"eps": 10.0}), dtypes=FLOATS),
    Op("unfold", unfold, title="unfold", call=lambda x, *args: x.unfold(*args),
       aten={"unfold": lambda op, *args: op(*args)}),
    Op("glu", lambda b: [call(b.jagged())], dtypes=FLOATS, layouts=FEATURES_LAST),
    Op("searchsorted", searchsorted, dtypes=WIDE_FLOATS, differentiable=False),
]  # fmt: skip
