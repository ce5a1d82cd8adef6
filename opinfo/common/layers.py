"""Channels-first batches that are long enough for a window, and entries that use them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opinfo.batches import STORAGES, Batch, longer
from opinfo.entry import WIDE_FLOATS, Generator, Op
from opinfo.operands import B, J
from opinfo.sample import call

CHANNELS = (B, 4, J)
ROOMY = longer(STORAGES, 4)
ROOMY_BATCHES = tuple(layout for layout in ROOMY if layout.lengths)
ON_GRIDS: dict[str, Any] = {"layouts": ROOMY_BATCHES[::3], "dtypes": WIDE_FLOATS[:1]}


def grids(b: Batch, dims: int) -> Iterator[Any]:
    """Images or volumes, ragged in their first or in their last spatial dim."""
    yield b.jagged((B, 2, J, *[4] * (dims - 1)))
    yield b.jagged((B, 2, *[4] * (dims - 1), J))


def on_grids(dims: int, *args: Any) -> Generator:
    return lambda b: [call(x, *args) for x in grids(b, dims)]


def layer_op(names: str, generate: Generator, **fields: Any) -> Op:
    return Op(names, generate, **{"dtypes": WIDE_FLOATS, "layouts": ROOMY_BATCHES, **fields})
