"""Views, and ops that join, split, repeat or pad."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, permutations
from typing import Any

import torch
import torch.nn.functional as F

from ..batches import (
    FEATURES_LAST,
    MISMATCH,
    NONEMPTY,
    STANDARD,
    STORAGES,
    WITH_PAIRS,
    Batch,
    longer,
)
from ..entry import WIDE_FLOATS, ExpectedFailure, Generator, Op
from ..operands import B, J, Sequences
from ..references import concatenated, picks_sequences
from ..sample import Sample, call

WITH_FEATURES = tuple(layout for layout in STANDARD if len(layout.shape) > 2)
MATRICES = tuple(layout for layout in WITH_PAIRS if len(layout.shape) > 2)


def alone(b: Batch) -> list[Sample]:
    return [call(b.jagged())]


def new_shapes(b: Batch) -> Iterator[tuple[Any, ...]]:
    """Shapes that any strides can be viewed as."""
    yield b.shape
    yield (*b.shape, 1)
    yield (B, 1, *b.shape[1:])
    if b.features:
        dim = next(d for d in b.features if b.shape[d] == 6)
        yield (*b.shape[:dim], 2, 3, *b.shape[dim + 1 :])
        if all(b.lengths):
            yield (*b.shape[:dim], -1, 2, *b.shape[dim + 1 :])
    if all(b.lengths) and b.size:
        yield b.resized(b.ragged, -1)


def view(b: Batch) -> Iterator[Sample]:
    for shape in new_shapes(b):
        yield call(b.jagged(), shape)
    if b.plain:
        yield call(b.jagged((B, J, 2, 6)), (B, J, 12))
        yield call(b.jagged(), (-1, 6)).using(concatenated)
        yield call(b.jagged(), (-1,)).using(concatenated)
        yield call(b.jagged(), (B, J, 5)).raises()
        yield call(b.jagged(), (2, -1, 6)).raises()


def reshape(b: Batch) -> Iterator[Sample]:
    yield from view(b)
    if b.ndim == 4 and b.ragged == 1:
        yield call(b.jagged(), (B, J, 12))
    if all(b.lengths) and b.size and not b.plain:
        yield call(b.jagged(), (-1,)).using(concatenated)
        yield call(b.jagged(), (B, -1))


def like_other(b: Batch) -> Iterator[Sample]:
    for shape in new_shapes(b):
        if -1 not in shape:
            yield call(b.jagged(), b.other(shape, grad=False))


def flatten(b: Batch) -> Iterator[Sample]:
    for start, end in combinations(b.inner, 2):
        yield call(b.jagged(), start, end)
    yield call(b.jagged(), -1)
    yield call(b.jagged()).using(concatenated)
    yield call(b.jagged(), 0, b.ragged).using(concatenated)


def unflatten(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call(b.jagged(), dim, (2, -1))
        yield call(b.jagged(), dim - b.ndim, (1, b.shape[dim]))
    if b.plain:
        yield call(b.jagged(), 2, (4, 2)).raises()


def transpose(b: Batch) -> Iterator[Sample]:
    for first, second in combinations(b.inner, 2):
        yield call(b.jagged(), first, second)
        yield call(b.jagged(), second - b.ndim, first)
    yield call(b.jagged(), 1, 1)
    if b.plain:
        yield call(b.jagged(), 0, 2).raises()


def permute(b: Batch) -> Iterator[Sample]:
    for order in permutations(b.inner):
        yield call(b.jagged(), (0, *order))
    if b.plain:
        yield call(b.jagged(), (0, -1, -2))
        yield call(b.jagged(), (1, 0, 2)).raises()


def movedim(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.ragged, -1)
    yield call(b.jagged(), -1, 1)
    if b.ndim == 4:
        yield call(b.jagged(), (1, 2), (3, 1))


def squeeze(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((*b.shape, 1)), -1)
    yield call(b.jagged((B, 1, *b.shape[1:])), 1)
    yield call(b.jagged((B, 1, *b.shape[1:], 1)), (1, -1))
    if b.features:
        yield call(b.jagged(), b.features[0])
    if b.plain:
        ones_gone = call(b.jagged((B, 1, J, 1, 6), lengths=(2, 3, 5)))
        yield ones_gone.gives(lambda x: Sequences([part.squeeze() for part in x.parts]))


def unsqueeze(b: Batch) -> list[Sample]:
    return [call(b.jagged(), dim) for dim in (*b.inner, -1)]


def expand(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((*b.shape, 1)), (*b.shape, 3))
    yield call(b.jagged((B, 1, *b.shape[1:])), (-1, 3, *[-1] * len(b.inner)))
    yield call(b.jagged(), b.shape)
    if b.plain:
        yield call(b.jagged(), (B, J, 7)).raises()


def expand_as(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((*b.shape, 1)), b.other((*b.shape, 3), grad=False))
    for shape in b.broadcast_shapes():
        yield call(b.dense(shape), b.jagged(grad=False))
    if b.plain:
        yield call(b.jagged(), b.mismatched()).raises(MISMATCH)


def broadcast_tensors(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.dense(b.broadcast_shapes()[0]))
    yield call(b.jagged((*b.shape, 1)), b.dense((3,)), b.other((*b.shape, 3)))


def repeat(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), [2 if d == dim else 1 for d in range(b.ndim)])
    yield call(b.jagged(), [2] + [1] * len(b.inner)).using(picks_sequences)


def repeat_interleave(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), 2, dim)
    for dim in b.features:
        yield call(b.jagged(), torch.arange(b.shape[dim]) % 3, dim)
    yield call(b.jagged(), 2, 0).using(picks_sequences)
    yield call(b.jagged(), torch.arange(b.size) % 3, 0).using(picks_sequences)


def cat(b: Batch) -> Iterator[Sample]:
    for dim in b.features:
        yield call([b.jagged(), b.other(b.resized(dim, 3))], dim)
    other = b.other(lengths=b.other_lengths)
    yield call([b.jagged(), other, b.jagged()], b.ragged)
    yield call([b.dense(b.resized(b.ragged, 1)), b.jagged()], b.ragged - b.ndim)
    yield call([b.jagged(), b.dense(b.resized(b.ragged, 2)), other], dim=b.ragged)
    yield call([b.jagged(), b.other(lengths=(2, 0, 3))]).using(picks_sequences)
    if b.thorough:
        yield call([b.jagged()], -1)
        yield call([b.jagged(), b.other(dtype=torch.int32)], b.ragged)
        yield call((b.jagged(dtype=torch.int32), b.other()), b.features[0])
    if b.plain:

        def rows_join(parts: Any, dim: int) -> Sequences:
            return Sequences([*parts[0].parts, *parts[1].unbind()])

        yield call([b.jagged(), b.dense((2, 3, 6))], 0).gives(rows_join)
        yield call([b.jagged(), b.mismatched()], 2).raises(MISMATCH)
        yield call([b.jagged(), b.jagged(lengths=(1, 2))], 1).raises()
        yield call([b.jagged(), b.jagged((B, J, 5))], 1).raises()


def stack(b: Batch) -> Iterator[Sample]:
    for dim in (*b.inner, -1):
        yield call([b.jagged(), b.other()], dim)
    if b.plain:
        yield call([b.jagged(), b.mismatched()], 2).raises(MISMATCH)


def unbind(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged()).gives(lambda x: x.parts)
    for dim in b.features:
        yield call(b.jagged(), dim)


def splitting(sections: Any, of_batch: Any) -> Generator:
    """`sections` and `of_batch` give the op's second argument from the size of the dim."""

    def generate(b: Batch) -> Iterator[Sample]:
        for dim in b.features:
            yield call(b.jagged(), sections(b.shape[dim]), dim)
        if b.size:
            yield call(b.jagged(), of_batch(b.size), 0).using(picks_sequences)

    return generate


def along_ragged(b: Batch) -> Iterator[Sample]:
    """Every sequence here is long enough to give as many pieces as the others."""
    x = b.jagged(lengths=tuple(5 + n % 4 for n in b.lengths))
    yield call(torch.chunk, x, 2, b.ragged).jagged()
    yield call(torch.tensor_split, x, 3, b.ragged).jagged()
    yield call(torch.tensor_split, x, [1, 4], b.ragged).jagged()
    yield call(torch.split, x, 4, b.ragged).jagged()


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


def triangle(b: Batch) -> list[Sample]:
    return [call(b.jagged()), call(b.jagged(), 1), call(b.jagged(), diagonal=-1)]


def to_padded(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), 1).gives(lambda x, value: x.padded(value))
    size = [b.size, *b.sequence_shape(9)]

    def widened(x: Sequences, value: int, size: list[int]) -> torch.Tensor:
        widths = (0, 0) * (b.ndim - 1 - b.ragged) + (0, 9 - max(b.lengths))
        return F.pad(x.padded(value), widths, value=value)

    yield call(b.jagged(), 0, size).gives(widened)


def uneven_sizes(size: int) -> list[int]:
    return [1, 0, size - 1]


FIXED_SHAPE = ExpectedFailure("a jagged tensor cannot change its shape in place", r"^\S+_ ")

OPS = [
    Op("view", view, aten={"_unsafe_view": lambda op, *args: op(*args)}),
    Op("view", lambda b: [call(b.jagged(), torch.int64)], title="view as a dtype",
       dtypes=WIDE_FLOATS[:1], differentiable=False),
    Op("reshape", reshape),
    Op("view_as", like_other),
    Op("reshape_as", like_other),
    Op("flatten", flatten),
    Op("ravel", lambda b: [call(b.jagged()).using(concatenated)]),
    Op("unflatten", unflatten, layouts=WITH_FEATURES),
    Op("transpose swapaxes swapdims", transpose, layouts=WITH_PAIRS, marks=[FIXED_SHAPE]),
    Op("mT", alone, layouts=MATRICES),
    Op("mH adjoint", alone, layouts=WITH_FEATURES, dtypes=(torch.complex128, torch.float32)),
    Op("permute", permute),
    Op("movedim moveaxis", movedim),
    Op("squeeze", squeeze, marks=[FIXED_SHAPE]),
    Op("unsqueeze", unsqueeze, marks=[FIXED_SHAPE]),
    Op("atleast_1d atleast_2d atleast_3d", alone),
    Op("_conj _neg_view", alone, dtypes=(torch.complex128,)),
    Op("expand broadcast_to", expand),
    Op("expand_as", expand_as),
    Op("broadcast_tensors", broadcast_tensors, aten={"broadcast_tensors": lambda op, *xs: op(xs)}),
    Op("contiguous", alone, layouts=WITH_PAIRS),
    Op("clone", alone, layouts=WITH_PAIRS),
    Op("alias", alone),
    Op("detach", alone, layouts=WITH_PAIRS, differentiable=False),
    Op("view_as_real", alone, dtypes=(torch.complex128,)),
    Op("view_as_complex", lambda b: [call(b.jagged((B, J, 3, 2)))], dtypes=WIDE_FLOATS,
       layouts=[layout for layout in STORAGES if not layout.storage.transposed]),
    Op("repeat tile", repeat),
    Op("repeat_interleave", repeat_interleave),
    Op("cat concat concatenate", cat),
    Op("stack", stack),
    Op("vstack row_stack", lambda b: [call([b.jagged(), b.other()]).using(picks_sequences)]),
    Op("hstack column_stack", lambda b: [call([b.jagged(), b.other()])]),
    Op("dstack", lambda b: [call([b.jagged(), b.other()])]),
    Op("vsplit", lambda b: [call(b.jagged(), [1, 3]).using(picks_sequences)]),
    Op("hsplit", lambda b: [call(b.jagged(), [1, 3]).jagged()]),
    Op("dsplit", lambda b: [call(b.jagged((B, J, 6)), 3)], layouts=STORAGES),
    Op("unbind", unbind, layouts=WITH_PAIRS),
    Op("chunk unsafe_chunk", splitting(lambda size: 4, lambda size: 3)),
    Op("split unsafe_split", splitting(lambda size: 4, lambda size: 3)),
    Op("split_with_sizes unsafe_split_with_sizes split", splitting(uneven_sizes, uneven_sizes)),
    Op("tensor_split", splitting(lambda size: 4, lambda size: [1, 3])),
    Op("", along_ragged, title="splitting the ragged dim", call=lambda f, *args: f(*args),
       layouts=NONEMPTY, note="every sequence must give the same number of pieces"),
    Op("pad constant_pad_nd", pad),
    Op("pad", pad_modes, title="pad by reflection, replication or wrapping", dtypes=WIDE_FLOATS,
       layouts=[layout for layout in longer(STORAGES, 2) if layout.lengths]),
    Op("tril", triangle, layouts=MATRICES),
    Op("triu", triangle, layouts=MATRICES),
    Op("diag_embed", alone, layouts=FEATURES_LAST),
    Op("diagonal", lambda b: [call(b.jagged((B, J, 3, 4)), 1, -2, -1)], layouts=STORAGES),
    Op("linalg_diagonal", lambda b: [call(b.jagged((B, J, 3, 4)))], layouts=STORAGES),
    Op("to_padded_tensor", to_padded, call=lambda x, *args: x.to_padded_tensor(*args),
       layouts=[layout for layout in STANDARD if layout.lengths]),
]  # fmt: skip
