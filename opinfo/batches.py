"""The layouts that sample generators run over, and the maker of their tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from .operands import B, Dense, J, K, Pairs, Ragged, Shape, Storage
from .sample import Sample

UNEVEN = (3, 1, 7, 2)
PROBE_LENGTH = 5


@dataclass(frozen=True)
class Layout:
    name: str
    shape: Shape
    storage: Storage = Storage()  # noqa: RUF009 (it is frozen)
    lengths: tuple[int, ...] = UNEVEN


PACKED = Layout("packed", (B, J, 6))
FLAT = Layout("flat", (B, J))
TRANSPOSED = Layout("transposed", (B, 2, J, 6), Storage(transposed=True))
RAGGED_LAST = Layout("ragged last", (B, 6, J))
GAPPED = Layout("gapped", (B, J, 6), Storage(gaps=True))
GAPPED_TRANSPOSED = Layout("gapped transposed", (B, 6, J), Storage(transposed=True, gaps=True))
MARGINS = Layout("margins", (B, J, 2, 6), Storage(margins=True))
# As many sequences as features and as tokens in each: nothing may be told by its size.
SQUARE_LEAF = Layout("square leaf", (B, J, 6), Storage(leaf=True), (6,) * 6)
ONE_SEQUENCE = Layout("one sequence", (B, J, 6), Storage(transposed=True), (4,))
SOME_EMPTY = Layout("some empty", (B, J, 6), lengths=(2, 0, 0, 4, 0))
ALL_EMPTY = Layout("all empty", (B, J, 6), Storage(gaps=True), (0, 0))
NO_SEQUENCES = Layout("no sequences", (B, J, 6), lengths=())
TWO_RAGGED = Layout("two ragged", (B, 2, J, K))
# J is the major dim in each, so these hold both orders of the cells too.
OTHER_ORDERS = tuple(
    Layout(f"two ragged as {order}", (B, *order)) for order in permutations((6, J, K))
)[1:]
SKEWED_LENGTHS = (*(6, 5) * 18, 560, *(5, 6) * 18)

NONEMPTY = (
    PACKED, FLAT, TRANSPOSED, RAGGED_LAST, GAPPED, GAPPED_TRANSPOSED, MARGINS, SQUARE_LEAF,
    ONE_SEQUENCE,
)  # fmt: skip
EMPTY = (SOME_EMPTY, ALL_EMPTY, NO_SEQUENCES)
STANDARD = NONEMPTY + EMPTY
WITH_PAIRS = (*STANDARD, TWO_RAGGED)
EVERY_ORDER = (*WITH_PAIRS, *OTHER_ORDERS)
WITH_FEATURES = tuple(layout for layout in STANDARD if len(layout.shape) > 2)
MATRICES = tuple(layout for layout in EVERY_ORDER if len(layout.shape) > 2)
# For generators that choose their own shapes.
NONEMPTY_STORAGES = (PACKED, TRANSPOSED, GAPPED, GAPPED_TRANSPOSED, MARGINS, SQUARE_LEAF)
STORAGES = NONEMPTY_STORAGES + EMPTY
# For ops that act on a regular last dim.
FEATURES_LAST = tuple(layout for layout in STANDARD if layout.shape[-1] is not J)


def longer(layouts: tuple[Layout, ...], by: int) -> tuple[Layout, ...]:
    """The layouts that have no empty sequence, with `by` more elements in each sequence."""
    return tuple(
        replace(layout, lengths=tuple(n + by for n in layout.lengths))
        for layout in layouts
        if all(layout.lengths)
    )


def random_tensor(shape: Any, dtype: torch.dtype, low: Any = None, high: Any = None) -> Tensor:
    """Uniform in [low, high). Integers stay small by default, so that nothing overflows."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.6
    if dtype.is_floating_point or dtype.is_complex:
        low, high = -2 if low is None else low, 2 if high is None else high
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.empty(shape, dtype=wide).uniform_(low, high).to(dtype)
    low = -int(-low // 1) if low is not None else -4 if dtype.is_signed else 0
    high = 5 if high is None else int(high)
    return torch.randint(low, max(high, low + 1), shape, dtype=dtype)


class Batch:
    """Makes the operands of one layout and dtype. Each call draws new values."""

    def __init__(self, layout: Layout, dtype: torch.dtype, domain: tuple[Any, Any]) -> None:
        self.layout, self.dtype, self.domain = layout, dtype, domain
        self.shape, self.lengths = layout.shape, layout.lengths
        self.size, self.ndim = len(layout.lengths), len(layout.shape)
        self.ragged = layout.shape.index(J)
        self.pairs = K in layout.shape
        self.inner = list(range(1, self.ndim))
        self.features = [d for d in self.inner if isinstance(self.shape[d], int)]
        # Samples that do not depend on the layout are made for these only.
        self.plain = layout.name == PACKED.name
        self.thorough = layout.name in (PACKED.name, GAPPED_TRANSPOSED.name)

    @property
    def other_lengths(self) -> tuple[int, ...]:
        """Different lengths for as many sequences, empty only where this batch's are."""
        return tuple(n and (n + 2 * i) % 5 + 1 for i, n in enumerate(self.lengths))

    def resized(self, dim: int, size: Any) -> Shape:
        dim %= self.ndim
        return (*self.shape[:dim], size, *self.shape[dim + 1 :])

    def values(self, shape: Any, dtype: Any = None, low: Any = None, high: Any = None) -> Tensor:
        low, high = self.domain if low is None and high is None and not dtype else (low, high)
        return random_tensor(shape, dtype or self.dtype, low, high)

    def jagged(
        self,
        shape: Shape | None = None,
        dtype: torch.dtype | None = None,
        low: Any = None,
        high: Any = None,
        *,
        lengths: tuple[int, ...] | None = None,
        storage: Storage | None = None,
        grad: bool = True,
        edit: Callable[[Tensor], Tensor] | None = None,
    ) -> Any:
        """A batch. `edit` changes the values, which it sees without the batch dim."""
        shape = shape or self.shape
        order = None
        if K in shape and shape[-2:] != (J, K):
            built = sorted(range(len(shape)), key=lambda d: {J: 1, K: 2}.get(shape[d], 0))
            order = tuple(map(built.index, range(len(shape))))
            shape = tuple(shape[d] for d in built)
        lengths = self.lengths if lengths is None else lengths
        sizes = {J: sum(lengths) if lengths else PROBE_LENGTH, K: max(self.other_lengths or [0])}
        rows = self.values([sizes.get(n, n) for n in shape[1:]], dtype, low, high)
        rows = edit(rows) if edit else rows
        batch = Ragged(rows, lengths, shape.index(J), storage or self.layout.storage, grad)
        if K not in shape:
            return batch
        return Pairs.of(batch, self.other_lengths, order)

    def other(self, *args: Any, **kwargs: Any) -> Any:
        """A batch whose buffer is laid out differently from that of `jagged()`."""
        mine = self.layout.storage
        storage = Storage(transposed=mine.margins, gaps=not (mine.gaps or self.pairs))
        return self.jagged(*args, storage=storage, **kwargs)

    def mask(self, shape: Shape | None = None) -> Any:
        return self.other(shape, torch.bool)

    def ids(self, count: int, shape: Shape | None = None, **kwargs: Any) -> Any:
        return self.jagged(shape, torch.int64, 0, count, **kwargs)

    def each(
        self,
        make: Callable[[int], Tensor],
        dim: int | None = None,
        lengths: tuple[int, ...] | None = None,
    ) -> Ragged:
        """A batch whose sequences are `make(length)`, for values that depend on the length."""
        dim = dim or self.ragged
        parts = [make(n) for n in (self.lengths if lengths is None else lengths) or [PROBE_LENGTH]]
        made = tuple(part.size(dim - 1) for part in parts[: self.size])
        return Ragged(torch.cat(parts, dim - 1), made, dim, self.layout.storage)

    def rows(self, make: Callable[[int], Tensor]) -> Dense:
        """A dense tensor whose rows are `make(length)`."""
        data = torch.stack([make(n) for n in self.lengths or [PROBE_LENGTH]])
        return Dense(data, 0, empty_batch=not self.size)

    def dense(
        self, shape: Shape, dtype: Any = None, low: Any = None, high: Any = None, grad: bool = True
    ) -> Dense:
        """A plain tensor. If `shape` holds B, each sequence has its own row."""
        data = self.values([max(self.size, 1) if n is B else n for n in shape], dtype, low, high)
        if B not in shape:
            return Dense(data, None, grad)
        return Dense(data, shape.index(B), grad, empty_batch=not self.size)

    def sequence_shape(self, length: int, shape: Shape | None = None) -> list[int]:
        return [length if n is J else n for n in (shape or self.shape)[1:]]

    def broadcast_shapes(self) -> list[Shape]:
        """Every kind of dense shape that broadcasts against this batch."""
        ones = tuple(n if n is B or isinstance(n, int) else 1 for n in self.shape)
        shapes = [ones, ones[-1:], (), (1, *ones[1:]), (B, *[1] * len(self.inner)), ones[1:]]
        return list(dict.fromkeys(shapes))

    def needs(self, length: int, sample: Sample) -> Sample:
        """The sample, as an error that names the sequence if one is shorter than `length`."""
        short = [i for i, n in enumerate(self.lengths) if n < length]
        return sample.raises(names_sequence(short[0])) if short else sample

    def mismatched(self, *args: Any, **kwargs: Any) -> Ragged:
        """A batch with as many elements in all, whose lengths first differ at sequence 1."""
        first, second, third, *rest = self.lengths
        return self.jagged(*args, lengths=(first, second + 1, third - 1, *rest), **kwargs)


def names_sequence(index: int) -> str:
    return rf"[Ss]equence {index}\b"


MISMATCH = names_sequence(1)
