"""`F.pad`, which extends or crops each sequence at its own ends."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import MISMATCH, STORAGES, Batch, longer
from opinfo.entry import WIDE_FLOATS, Op
from opinfo.operands import B, J
from opinfo.sample import Sample, call


def pad(b: Batch) -> Iterator[Sample]:
    def widths(dim: int, before: int, after: int) -> tuple[int, ...]:
        return (0, 0) * (b.ndim - 1 - dim) + (before, after)

    for dim in b.inner:
        yield call(b.jagged(), widths(dim, 2, 1))
    yield call(b.jagged(), (1, 2) * len(b.inner), value=1)
    yield b.needs(1, call(b.jagged(), widths(b.ragged, -1, 2)))


def pad_modes(b: Batch) -> Iterator[Sample]:
    for mode in ("reflect", "replicate", "circular"):
        yield call(b.jagged((B, 3, J)), (2, 1), mode=mode)
        yield call(b.jagged((B, J, 6)), (1, 2), mode=mode)
    if b.plain:
        short = b.jagged((B, 3, J), lengths=(4, 2, 5))
        yield call(short, (2, 1), mode="reflect").raises(MISMATCH)


OPS = [
    Op("pad constant_pad_nd", pad),
    Op("pad", pad_modes, title="pad by reflection, replication or wrapping", dtypes=WIDE_FLOATS,
       layouts=[layout for layout in longer(STORAGES, 2) if layout.lengths]),
]  # fmt: skip
