"""New tensors: `zeros`, `zeros_like`, `new_zeros` and their kin."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opinfo.batches import STANDARD, Batch
from opinfo.common.calls import given
from opinfo.common.random import constant_op, one_of, random_op, varied_within
from opinfo.entry import EACH_KIND, Generator, Op
from opinfo.operands import B, J
from opinfo.references import real_elements
from opinfo.sample import Sample, call


def like(*args: Any) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(), *args)
        if b.thorough:
            yield call(b.jagged(), *args, dtype=torch.float32)
            yield call(b.jagged(), *args, memory_format=torch.contiguous_format)

    return generate


def new(*args: Any) -> Generator:
    def generate(b: Batch) -> Iterator[Sample]:
        yield call(b.jagged(), b.shape, *args)
        yield call(b.jagged(), (B, J, 3), *args, dtype=torch.int32)
        yield call(b.jagged(), (B, 3), *args)
        yield call(b.jagged(), (2, 3), *args).using(real_elements)

    return generate


def from_shape(name: str, *args: Any, **fields: Any) -> Op:
    """A factory such as `torch.zeros`, given a batch's shape."""

    def make(x: Any) -> Any:
        before, after = (args, ()) if name == "randint" else ((), args)
        return getattr(torch, name)(*before, x.shape, *after, device=x.device)

    fields = {"title": f"torch.{name}(x.shape)", "dtypes": EACH_KIND[:1], **fields}
    return constant_op("", given(), call=make, extra={name: make}, **fields)


def anything(values: torch.Tensor) -> bool:
    return True


OPS = [
    constant_op("zeros_like", like()),
    constant_op("ones_like", like()),
    constant_op("full_like", like(3)),
    constant_op("empty_like", like(), holds=anything),
    constant_op("new_zeros", new(), layouts=STANDARD),
    constant_op("new_ones", new(), layouts=STANDARD),
    constant_op("new_full", new(3), layouts=STANDARD),
    constant_op("new_empty", new(), layouts=STANDARD, holds=anything),
    from_shape("zeros"),
    from_shape("ones"),
    from_shape("full", 2.5),
    from_shape("empty", holds=anything),
    from_shape("rand", holds=varied_within(0, 1)),
    from_shape("randn", holds=varied_within(-7, 7)),
    from_shape("randint", 2, 5, holds=one_of(2, 3, 4)),
    constant_op("new_tensor new", lambda b: [call(b.jagged(), [1, 2]).using(real_elements)],
                layouts=STANDARD),
    random_op("rand_like", like(), varied_within(0, 1)),
    random_op("randn_like", like(), varied_within(-7, 7)),
    random_op("randint_like", like(2, 5), one_of(2, 3, 4)),
]  # fmt: skip
