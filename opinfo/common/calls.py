"""Samples that are one plain call on a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opinfo.batches import Batch
from opinfo.entry import Generator
from opinfo.operands import Sequences
from opinfo.sample import Sample, call


def given(*args: Any, **kwargs: Any) -> Generator:
    return lambda b: [call(b.jagged(), *args, **kwargs)]


def alone(b: Batch) -> list[Sample]:
    return [call(b.jagged())]


def giving(expected: Callable[[Sequences], Any]) -> Generator:
    return lambda b: [call(b.jagged()).gives(expected)]


def refused(b: Batch) -> list[Sample]:
    return [call(b.jagged()).raises()]
