"""Reductions over feature dims, the ragged dim, or all the real elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

import njt

from ..batches import FEATURES_LAST, NONEMPTY, STANDARD, WITH_PAIRS, Batch
from ..entry import EVERY_DTYPE, FLOATS, REALS, WIDE_FLOATS, Generator, Op
from ..operands import B, J, Sequences
from ..references import real_elements
from ..sample import Sample, call

# Which index a tie gives is not defined for these ops, so their values must be distinct.
DISTINCT: dict[str, Any] = {"dtypes": (*WIDE_FLOATS, torch.int64), "domain": (-(10**9), 10**9)}


def with_nans(values: torch.Tensor) -> torch.Tensor:
    if values.is_floating_point():
        values.view(-1)[::17] = torch.nan
    return values


def with_zeros(values: torch.Tensor) -> torch.Tensor:
    values.view(-1)[::5] = 0
    return values


def with_ties(values: torch.Tensor) -> torch.Tensor:
    return values.round() if values.is_floating_point() else values


def reduction(
    *choices: dict[str, Any],
    several: bool = True,
    full: bool = True,
    identity: bool = True,
    keepdim: bool = True,
    edits: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = (with_nans,),
    exact: bool = False,
    flat_index: bool = False,
) -> Generator:
    """Samples over each dim.

    several: `dim` may be a tuple. full: it may be left out. identity: an empty sequence has a
    result. exact: large integers must not be rounded. flat_index: without `dim`, the result
    indexes the flattened batch.
    """
    keep = {"keepdim": True} if keepdim else {}

    def generate(b: Batch) -> Iterator[Sample]:
        def over(dim: Any, x: Any = None, **kwargs: Any) -> Sample:
            sample = call(x or b.jagged(), dim=dim, **kwargs)
            dims = [d % b.ndim for d in (dim if isinstance(dim, tuple) else [dim])]
            if 0 in dims:
                return sample.using(real_elements)
            return b.needs(1, sample) if b.ragged in dims and not identity else sample

        has_result = identity or any(b.lengths)
        for dim in b.inner:
            yield over(dim)
        if keepdim:
            yield over(b.ragged - b.ndim, **keep)
        if full and has_result and not b.pairs and not (flat_index and b.ragged > 1):
            yield call(b.jagged()).using(real_elements)
        if several and b.ndim > 2:
            yield over((b.ragged, b.features[-1]))
            yield over(tuple(b.inner[-2:]), **keep)
        if several and has_result and not b.pairs:
            yield over((0, b.ragged))
            if b.thorough:
                yield over((b.ragged, 0), **keep)
                yield over(tuple(range(b.ndim)), **choices[0] if choices else {})
        if b.thorough:
            yield over(b.features[-1] - b.ndim, **keep)
            for kwargs in choices:
                narrow = b.jagged(dtype=torch.float32) if "dtype" in kwargs else None
                yield over(b.ragged, narrow, **kwargs)
                yield over(b.features[0], **kwargs)
            for edit in edits:
                yield over(b.ragged, b.jagged(edit=edit)).labelled(edit.__name__)
            if exact:
                huge = b.jagged(dtype=torch.int64, low=2**59, high=2**59 + 10**6)
                yield over(b.ragged, huge).labelled("beyond 2**53")
        if b.plain:
            long = b.jagged((B, J, 2), lengths=(1, 300, 40))
            yield call(long, dim=1).labelled("long")
            yield call(b.jagged(), dim=0).raises()
            yield call(b.jagged(), dim=3).raises()
            if several:
                yield call(b.jagged(), dim=(0, 2)).raises()

    return generate


def without_long(generate: Generator) -> Generator:
    """Leave out the long sample, whose product underflows."""
    return lambda b: (sample for sample in generate(b) if sample.label != "long")


def reduce_with_default(b: Batch) -> Iterator[Sample]:
    def expected(x: Sequences, how: str, empty: float | None = None) -> Sequences:
        assert x.dim is not None
        dim = x.dim - 1

        def one(part: torch.Tensor) -> torch.Tensor:
            if part.size(dim) or empty is None:
                return getattr(torch, how)(part, dim)
            return torch.full_like(part.sum(dim), empty)

        return Sequences([one(part) for part in x.parts], probe=one(x.first))

    for how in ("sum", "mean", "prod", "amax", "amin"):
        yield call(b.jagged(), how, empty=-7.0).gives(expected)
    yield b.needs(1, call(b.jagged(), "amax").gives(expected))
    if b.plain:
        yield call(b.jagged(), "mode of transport").raises("mode of transport")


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


def op(names: str, generate: Generator, **fields: Any) -> Op:
    return Op(names, generate, **{"dtypes": EVERY_DTYPE, "layouts": WITH_PAIRS, **fields})


EXTREME = reduction(identity=False, edits=(with_nans, with_ties), exact=True)
WITH_INDEX = reduction(several=False, identity=False, edits=(with_nans, with_ties), exact=True)
INDEX = reduction(
    several=False, identity=False, edits=(with_nans, with_ties), exact=True, flat_index=True
)
SPREAD = reduction({"correction": 0}, {"unbiased": False}, {"correction": 0.5})
MEDIAN = reduction(several=False, identity=False, edits=(), exact=True)
TRUTH = reduction(edits=(with_zeros,))
ORDERS = (1, 3, 0, torch.inf, -torch.inf)
COUNTING: dict[str, Any] = {"dtypes": [torch.int64], "layouts": STANDARD, "differentiable": False}
INEXACT = (*FLOATS, torch.complex128)

OPS = [
    op("sum", reduction({"dtype": torch.float64}, exact=True)),
    op("nansum", reduction(), dtypes=REALS),
    op("mean", reduction({"dtype": torch.float64}), dtypes=INEXACT),
    op("nanmean", reduction(), dtypes=FLOATS),
    op(
        "prod",
        without_long(reduction(several=False, edits=(with_nans, with_zeros))),
        dtypes=(*WIDE_FLOATS, torch.int64, torch.int32, torch.bool),
    ),
    op("amax", EXTREME, dtypes=REALS),
    op("amin", EXTREME, dtypes=REALS),
    op("aminmax", WITH_INDEX, dtypes=REALS, differentiable=False),
    op("max", WITH_INDEX, dtypes=REALS),
    op("min", WITH_INDEX, dtypes=REALS),
    op("argmax", INDEX, dtypes=REALS, differentiable=False),
    op("argmin", INDEX, dtypes=REALS, differentiable=False),
    *(op(name, SPREAD, dtypes=INEXACT) for name in ("var", "std", "var_mean", "std_mean")),
    op("norm", reduction(*({"p": p} for p in ORDERS)), dtypes=INEXACT),
    op("linalg_vector_norm", reduction(*({"ord": p} for p in ORDERS)), dtypes=INEXACT),
    op("linalg_norm", reduction({"ord": 1}, {"ord": torch.inf}, several=False), dtypes=INEXACT),
    op(
        "dist",
        lambda b: [call(b.jagged(), b.other(), p).using(real_elements) for p in (1, 2)],
        dtypes=WIDE_FLOATS,
        layouts=STANDARD,
    ),
    op("logsumexp special_logsumexp", reduction(full=False), dtypes=REALS),
    op("median", MEDIAN, **DISTINCT),
    op("nanmedian", reduction(several=False, identity=False, exact=True), **DISTINCT),
    op("kthvalue", kthvalue, layouts=STANDARD, **DISTINCT),
    op("mode", lambda b: [call(b.jagged(), -1)], layouts=FEATURES_LAST, **DISTINCT),
    op("quantile", quantile, dtypes=WIDE_FLOATS, layouts=NONEMPTY),
    op("nanquantile", quantile, dtypes=WIDE_FLOATS, layouts=NONEMPTY),
    op("unique", whole(return_counts=True), **COUNTING),
    op("histc", whole(4, -2, 2), **{**COUNTING, "dtypes": WIDE_FLOATS}),
    op("any", TRUTH, dtypes=(torch.bool, torch.uint8, torch.float32), differentiable=False),
    op("all", TRUTH, dtypes=(torch.bool, torch.uint8, torch.float32), differentiable=False),
    op("count_nonzero", reduction(keepdim=False, edits=(with_zeros,)), differentiable=False),
    op(
        "hash_tensor",
        reduction(identity=False, edits=(), exact=True),
        dtypes=REALS,
        layouts=NONEMPTY,
        differentiable=False,
    ),
    Op(
        "",
        reduce_with_default,
        title="njt.reduce",
        call=njt.reduce,
        dtypes=WIDE_FLOATS,
        note="reduces the ragged dim, with a value for empty sequences",
    ),
]
