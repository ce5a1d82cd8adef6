"""`torch.fft`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opinfo.batches import Batch
from opinfo.common.linalg import PER_SEQUENCE, linalg_op
from opinfo.operands import B, J
from opinfo.sample import Sample, call

TRANSFORMS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


def ragged_signals(b: Batch) -> Iterator[Sample]:
    for op in (torch.fft.fft, torch.fft.rfft):
        yield call(op, b.jagged((B, J, 3)), dim=1)
    yield call(torch.fft.fft, b.jagged((B, 3, J)), n=4)
    yield call(torch.fft.fft2, b.jagged((B, J, 3)))


def fourier(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((B, J, 6)))
    yield call(b.jagged((B, 6, J)), 4, 1, "ortho")
    if b.plain:
        yield call(b.jagged(), dim=0).raises()


def fourier_of_planes(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged((B, J, 4, 6)), dim=(2, 3))
    yield call(b.jagged((B, J, 4, 6)), (3, 4), norm="ortho")
    if b.plain:
        yield call(b.jagged(), dim=(0, 2)).raises("batch dim")


def shifts(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(), b.ragged)
    yield call(b.jagged(), dim=b.inner)
    yield call(b.jagged()).raises("batch dim")


OPS = [
    *(linalg_op(f"fft_{name}", fourier) for name in TRANSFORMS),
    *(linalg_op(f"fft_{name}{n}", fourier_of_planes) for name in TRANSFORMS for n in "2n"),
    *(linalg_op(f"fft_{name}", shifts) for name in ("fftshift", "ifftshift")),
    linalg_op("", ragged_signals, title="Fourier transforms along the ragged dim", **PER_SEQUENCE),
]
