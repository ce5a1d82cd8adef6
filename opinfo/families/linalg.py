"""Linear algebra and Fourier transforms: packed on feature dims, per sequence on the ragged one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..batches import NONEMPTY_STORAGES, Batch, longer
from ..entry import WIDE_FLOATS, Generator, Op
from ..operands import B, J
from ..sample import Sample, call

SQUARES = (B, J, 3, 3)


def positive_definite(values: torch.Tensor) -> torch.Tensor:
    return values @ values.mT + torch.eye(3, dtype=values.dtype)


def a_matrix_per_token(*args: Any) -> Generator:
    return lambda b: [call(b.jagged(SQUARES, edit=positive_definite), *args)]


def ragged_matrices(b: Batch) -> Iterator[Sample]:
    for op in (torch.linalg.svdvals, torch.linalg.pinv):
        yield call(op, b.jagged((B, J, 3))).jagged()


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


def integrals(b: Batch) -> Iterator[Sample]:
    for dim in b.inner:
        yield call(b.jagged(), dim=dim)
        yield call(b.jagged(), b.other(), dim=dim)
    yield call(b.jagged((B, J, 3)), dx=0.25)
    yield call(b.jagged((B, 3, J)), b.dense((3,)), dim=1)


def matrix_norm(b: Batch) -> Iterator[Sample]:
    yield call(b.jagged(SQUARES))
    yield call(b.jagged(SQUARES), 1, keepdim=True)
    yield call(b.jagged((B, J, 3)))


def apply(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def op(names: str, generate: Generator | None = None, **fields: Any) -> Op:
    defaults = {"dtypes": WIDE_FLOATS[:1], "layouts": NONEMPTY_STORAGES}
    return Op(names, generate or a_matrix_per_token(), **{**defaults, **fields})


SLOW: dict[str, Any] = {
    "call": apply,
    "per_sequence": True,
    "layouts": longer(NONEMPTY_STORAGES, 3),
    "note": "runs once per sequence, with a warning",
}

OPS = [
    *map(op, ["linalg_inv inverse", "linalg_det det", "logdet", "linalg_slogdet slogdet"]),
    *map(op, ["linalg_pinv pinverse", "linalg_matrix_exp matrix_exp", "linalg_cholesky"]),
    *map(op, ["linalg_svd", "linalg_svdvals", "linalg_qr", "linalg_eigh", "linalg_eigvalsh"]),
    op("linalg_matrix_power matrix_power", a_matrix_per_token(3)),
    op("linalg_matrix_rank", differentiable=False),
    op("linalg_matrix_norm", matrix_norm),
    *(op(f"fft_{name}", fourier) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")),
    *(
        op(f"fft_{name}{count}", fourier_of_planes)
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for count in "2n"
    ),
    *(op(f"fft_{name}", shifts) for name in ("fftshift", "ifftshift")),
    *(op(names, integrals) for names in ("trapezoid trapz", "cumulative_trapezoid")),
    op("", ragged_matrices, title="linear algebra on ragged matrices", **SLOW),
    op("", ragged_signals, title="Fourier transforms along the ragged dim", **SLOW),
]
