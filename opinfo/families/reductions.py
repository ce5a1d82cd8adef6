"""Reductions over feature dims, the ragged dim, or all the real elements."""

from __future__ import annotations

from collections.abc import Iterator

import torch

import njt
from opinfo.batches import NONEMPTY, Batch
from opinfo.common.dims import reduction, reduction_op
from opinfo.common.edits import with_nans, with_ties, with_zeros
from opinfo.common.pointwise import binary, pointwise_op
from opinfo.common.queries import query_op
from opinfo.entry import FLOATS, INEXACT, REALS, WIDE_FLOATS, Generator, Op, Skip
from opinfo.operands import Sequences
from opinfo.references import real_elements
from opinfo.sample import Sample, call

EXTREME = reduction(identity=False, edits=(with_nans, with_ties), exact=True)
WITH_INDEX = reduction(several=False, identity=False, edits=(with_nans, with_ties), exact=True)
INDEX = reduction(
    several=False, identity=False, edits=(with_nans, with_ties), exact=True, flat_index=True
)
SPREAD = reduction({"correction": 0}, {"unbiased": False}, {"correction": 0.5})
ROUNDED_PARTS = Skip(
    "over dims that lie apart, the CPU's dense kernel rounds each partial sum to bfloat16",
    r"bfloat16.*dim=\(1, 3\)",
    ("autocast",),
)
ROUNDED_MEAN = Skip(
    "in half precision the dense gradient divides the rounding error of the mean by the deviation",
    "float16",
    ("backward",),
)
TRUTH = reduction(edits=(with_zeros,))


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
            one_row = part.new_ones([1 if d == dim else n for d, n in enumerate(part.shape)])
            return torch.full_like(getattr(torch, how)(one_row, dim), empty)

        return Sequences([one(part) for part in x.parts], probe=one(x.first))

    for how in ("sum", "mean", "prod", "amax", "amin"):
        yield call(b.jagged(), how, empty=-7.0).gives(expected)
    yield b.needs(1, call(b.jagged(), "amax").gives(expected))
    if b.plain:
        yield call(b.jagged(), "mode of transport").raises("mode of transport")


OPS = [
    reduction_op("sum", reduction({"dtype": torch.float64}, exact=True)),
    reduction_op("nansum", reduction(), dtypes=REALS, marks=[ROUNDED_PARTS]),
    reduction_op("mean", reduction({"dtype": torch.float64}), dtypes=INEXACT),
    reduction_op("nanmean", reduction(), dtypes=FLOATS),
    reduction_op("prod", without_long(reduction(several=False, edits=(with_nans, with_zeros))),
                 dtypes=(*WIDE_FLOATS, torch.int64, torch.int32, torch.bool)),
    reduction_op("amax", EXTREME, dtypes=REALS),
    reduction_op("amin", EXTREME, dtypes=REALS),
    reduction_op("aminmax", WITH_INDEX, dtypes=REALS, differentiable=False),
    reduction_op("max", WITH_INDEX, dtypes=REALS),
    reduction_op("min", WITH_INDEX, dtypes=REALS),
    reduction_op("argmax", INDEX, dtypes=REALS, differentiable=False),
    reduction_op("argmin", INDEX, dtypes=REALS, differentiable=False),
    *(reduction_op(name, SPREAD, dtypes=INEXACT) for name in ("var", "var_mean")),
    *(reduction_op(name, SPREAD, dtypes=INEXACT, marks=[ROUNDED_MEAN])
      for name in ("std", "std_mean")),
    reduction_op("logsumexp special_logsumexp", reduction(full=False), dtypes=REALS),
    reduction_op("any", TRUTH, dtypes=(torch.bool, torch.uint8, torch.float32),
                 differentiable=False),
    reduction_op("all", TRUTH, dtypes=(torch.bool, torch.uint8, torch.float32),
                 differentiable=False),
    reduction_op("count_nonzero", reduction(keepdim=False, edits=(with_zeros,)),
                 differentiable=False),
    reduction_op("hash_tensor", reduction(identity=False, edits=(), exact=True), dtypes=REALS,
                 layouts=NONEMPTY, differentiable=False),
    Op("", reduce_with_default, title="njt.reduce", call=njt.reduce, dtypes=WIDE_FLOATS,
       note="reduces the ragged dim, with a value for empty sequences"),
    pointwise_op("max", binary(), title="the larger of two tensors", note="`torch.max(x, y)`"),
    pointwise_op("min", binary(), title="the smaller of two tensors", note="`torch.min(x, y)`"),
    *(query_op(name, lambda b: [call(b.mask()).using(real_elements)])
      for name in ("_is_all_true", "_is_any_true")),
]  # fmt: skip
