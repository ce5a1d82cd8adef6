"""`einsum`."""

from __future__ import annotations

from collections.abc import Iterator

from opinfo.batches import MISMATCH, STORAGES, TWO_RAGGED, Batch
from opinfo.entry import WIDE_FLOATS, Op, Skip
from opinfo.operands import B, J, K
from opinfo.sample import Sample, call


def einsum(b: Batch) -> Iterator[Sample]:
    x, heads = (B, J, 6), (B, J, 2, 6)
    yield call("bld,de->ble", b.jagged(x), b.dense((6, 3)))
    yield call("bld,bde->bel", b.jagged(x), b.dense((B, 6, 3)))
    yield call("bld,ble->bde", b.jagged(x), b.other((B, J, 3)))
    yield call("bld,bd->bl", b.jagged(x), b.dense((B, 6)))
    yield call("bl,bld->bd", b.jagged((B, J)), b.other(x))
    yield call("bqhd,bkhd->bhqk", b.jagged(heads), b.other(heads, lengths=b.other_lengths))
    if b.thorough:
        yield call("bld,bld->bl", b.jagged(x), b.other(x))
        yield call("bld->bdl", b.jagged(x))
        yield call("bld->b", b.jagged(x))
        yield call("...d,ed->...e", b.jagged(heads), b.dense((3, 6)))
        yield call("blhd,hde->blhe", b.jagged(heads), b.dense((2, 6, 3)))
        yield call("bld,de,ble->bl", b.jagged(x), b.dense((6, 3)), b.other((B, J, 3)))
        scores = b.jagged((B, 2, J, K), storage=TWO_RAGGED.storage)
        yield call("bhqk,bkhd->bqhd", scores, b.jagged(heads, lengths=b.other_lengths))
    if b.plain:
        yield call("bld,ble->bde", b.jagged(x), b.mismatched(x)).raises(MISMATCH)
        yield call("bld->ld", b.jagged(x)).raises()


LENGTH_ONE = Skip(
    "dense einsum sums a dim of size 1 with no matrix product, so its dtype depends on the length",
    "(bld,ble->bde|bl,bld->bd).*float32",
    ("autocast",),
)

OPS = [
    Op("einsum", einsum, dtypes=WIDE_FLOATS, layouts=STORAGES, marks=[LENGTH_ONE],
       aten={"einsum": lambda op, equation, *operands: op(equation, operands)}),
]  # fmt: skip
