"""Channels-first batches that are long enough for a window, and entries that use them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opinfo.batches import STORAGES, Batch, longer
from opinfo.entry import WIDE_FLOATS, Generator, Op
from opinfo.operands import B, J, Pairs
from opinfo.sample import call

CHANNELS = (B, 4, J)
ROOMY = longer(STORAGES, 4)
ROOMY_BATCHES = tuple(layout for layout in ROOMY if layout.lengths)
ON_GRIDS: dict[str, Any] = {"layouts": ROOMY_BATCHES[::3], "dtypes": WIDE_FLOATS[:1]}
# On the CPU, float32 images go to njt's own kernels.
ON_IMAGES: dict[str, Any] = {**ON_GRIDS, "dtypes": WIDE_FLOATS[::-1]}


def images(b: Batch, leading: tuple[int, ...] = (2,), times: int = 1) -> Pairs:
    """A batch whose last two dims are ragged, each a multiple of `times`."""
    heights, widths = ([n * times for n in own] for own in (b.lengths, b.other_lengths))
    widths = [n + 3 * times for n in widths]
    rows = b.jagged((B, *leading, J, max(widths)), lengths=tuple(heights))
    return Pairs.of(rows, tuple(widths))


def grids(b: Batch, dims: int) -> Iterator[Any]:
    """Images or volumes, ragged in their first spatial dim, in their last, or in the last two."""
    yield b.jagged((B, 2, J, *[4] * (dims - 1)))
    yield b.jagged((B, 2, *[4] * (dims - 1), J))
    yield images(b, (2, *[4] * (dims - 2)))


def on_grids(dims: int, *args: Any) -> Generator:
    return lambda b: [call(x, *args) for x in grids(b, dims)]


def layer_op(names: str, generate: Generator, **fields: Any) -> Op:
    return Op(names, generate, **{"dtypes": WIDE_FLOATS, "layouts": ROOMY_BATCHES, **fields})
