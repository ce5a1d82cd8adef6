"""`Tensor.unfold`."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import Batch
from opinfo.entry import Op
from opinfo.sample import Sample, call


def unfold(b: Batch) -> Iterator[Sample]:
    roomy = tuple(n + 3 for n in b.lengths)
    yield call(b.jagged(lengths=roomy), b.ragged, 3, 1)
    yield call(b.jagged(lengths=roomy), b.ragged - b.ndim, 2, 3)
    yield b.needs(2, call(b.jagged(), b.ragged, 2, 1))
    for dim in b.features:
        yield call(b.jagged(), dim, 2, 2)


OPS = [
    Op("unfold", unfold, title="unfold", call=lambda x, *args: x.unfold(*args),
       aten={"unfold": lambda op, *args: op(*args)}),
]  # fmt: skip
