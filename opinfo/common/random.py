"""Entries whose results do not depend on the input's values, and checks of random ones."""

from __future__ import annotations

from typing import Any

from opinfo.batches import WITH_PAIRS
from opinfo.entry import WIDE_FLOATS, Generator, Op


def within(low: float, high: float) -> Any:
    return lambda values: bool(((values >= low) & (values <= high)).all())


def varied_within(low: float, high: float) -> Any:
    return lambda values: within(low, high)(values) and (len(values) < 40 or values.var() > 0)


def one_of(*allowed: float) -> Any:
    return lambda values: set(values.tolist()) <= set(allowed)


def constant_op(names: str, generate: Generator, **fields: Any) -> Op:
    return Op(names, generate, differentiable=False, **{"layouts": WITH_PAIRS, **fields})


def random_op(names: str, generate: Generator, holds: Any, **fields: Any) -> Op:
    return constant_op(names, generate, holds=holds, **{"dtypes": WIDE_FLOATS, **fields})
