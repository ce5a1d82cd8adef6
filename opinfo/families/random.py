"""Random draws. `rand_like` and its kin are factories."""

from __future__ import annotations

import torch

from opinfo.batches import NONEMPTY, Batch
from opinfo.common.calls import given
from opinfo.common.random import one_of, random_op, varied_within, within
from opinfo.entry import WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def certain_draws(b: Batch) -> list[Sample]:
    weights = b.each(lambda n: (torch.arange(n) == n // 2).to(b.dtype), 1)
    return [call(weights, 1), call(weights, 3, replacement=True)]


OPS = [
    Op("constant_", given(2.0), call=torch.nn.init.constant_, mutates=True, differentiable=False),
    random_op("uniform_", given(3, 4), varied_within(3, 4)),
    random_op("normal_", given(100, 1), varied_within(93, 107)),
    random_op("exponential_", given(), varied_within(0, 50), domain=(-2, -1)),
    random_op("log_normal_", given(), varied_within(0, torch.inf), domain=(-2, -1)),
    random_op("geometric_", given(0.5), varied_within(1, 100), domain=(-2, -1)),
    random_op("cauchy_", given(), varied_within(-torch.inf, torch.inf)),
    random_op("random_", given(2, 5), one_of(2, 3, 4)),
    random_op("bernoulli", lambda b: [*given()(b), *given(0.5)(b)], one_of(0, 1), domain=(0, 1)),
    random_op("poisson", given(), within(0, 100), domain=(1, 4)),
    random_op("binomial", lambda b: [call(b.jagged(low=3, high=3), b.other(low=0, high=1))],
              one_of(0, 1, 2, 3)),
    random_op("_standard_gamma", given(), varied_within(0, 100), domain=(1, 4)),
    random_op("_sample_dirichlet", lambda b: [call(b.jagged((B, J, 3)))], varied_within(0, 1),
              domain=(1, 4)),
    Op("_dirichlet_grad", lambda b: [call(b.jagged(), b.other(), b.other(low=2, high=3))],
       domain=(0.1, 0.9), dtypes=WIDE_FLOATS, differentiable=False),
    Op("multinomial", certain_draws, dtypes=WIDE_FLOATS, layouts=NONEMPTY, differentiable=False,
       note="draws positions of each sequence from `(B, j)` weights"),
    random_op("normal", given(1.0), varied_within(90, 110), domain=(99, 101), title="normal",
              call=torch.normal, aten={"normal": lambda op, *args: op(*args)}),
]  # fmt: skip
