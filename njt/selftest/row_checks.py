"""The checks of the reductions, softmax, scans, copies and products."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from njt.kernels.common.triton_switch import IS_INTERPRETED
from njt.kernels.segments import reference
from njt.selftest.compare import Check, offsets_of

_TOLERANCE = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 2e-5,
    torch.float64: 1e-12,
}

# Each has empty sequences at both ends, and lengths on both sides of where one is cut into pieces.
if IS_INTERPRETED:
    _BATCHES = {"short": ([0, 3, 1, 0, 17, 300, 2, 0], 3)}
else:
    _EDGES = [2**power + step for power in range(10) for step in (-1, 0, 1)]
    _SHORT = [0, *_EDGES, *[5, 0, 19, 2, 40] * 30, 4100, 0]
    # By the widths, these take every tile shape.
    _BATCHES = {
        "narrow": (_SHORT, 1),
        "slim": (_SHORT, 12),
        "medium": (_SHORT, 48),
        "wide": (_SHORT, 272),
        "tall": ([0, 1, 1023, 2047, 2048, 0, 5001, 0], 80),
    }


def _draw(dtype: torch.dtype, *shape: int) -> Tensor:
    """Random values, with a gap after each row."""
    shape = *shape[:-1], shape[-1] + 16
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)[..., :-16]
    return torch.randint(*(0, 2) if dtype is torch.bool else (-(2**31), 2**31), shape).to(dtype)[
        ..., :-16
    ]


def _spoiled(values: Tensor) -> Tensor:
    """`values` with a few elements that must not reach another sequence or column."""
    if values.is_floating_point():
        for special in torch.nan, torch.inf, -torch.inf:
            at = [torch.randint(max(size // 3, 1), ()) for size in values.shape]
            values[tuple(at)] = special
    return values


def _within(dtype: torch.dtype, *, terms: float = 0, spare: int = 1) -> Callable[..., None]:
    """A sum may cancel, so it may be off by the rounding of about `terms` numbers of size 1."""

    def judge(got: Tensor, expected: Tensor) -> None:
        rtol = atol = 0.0
        if got.is_floating_point():
            summed_in = torch.promote_types(dtype, torch.float32)
            rtol = _TOLERANCE[dtype] * (spare if dtype is summed_in else 1)
            atol = terms * _TOLERANCE[summed_in] + torch.finfo(dtype).tiny
        torch.testing.assert_close(
            got, expected.to(got.dtype), rtol=rtol, atol=atol, equal_nan=True
        )

    return judge


def _near_one(values: Tensor) -> Tensor:
    return 1 + values / 64 if values.is_floating_point() else values | 1


def _reduce(dtype: torch.dtype, offsets: Tensor, x: Tensor, y: Tensor) -> Iterator[tuple]:
    floating = dtype.is_floating_point
    for how in ("sum", "amax", "amin", "mean")[: 3 + floating]:
        yield "segment_reduce", (x, offsets, how), _within(dtype, terms=100)
    yield "segment_reduce", (_near_one(y), offsets, "prod"), _within(dtype, spare=10)
    tied = x.round() if floating else x % 3
    for how in "amax", "amin":
        yield "segment_argreduce", (tied, offsets, how), _within(dtype)
    if floating:
        best, grad = (
            reference.reduce(tied, offsets, "amax"),
            _draw(dtype, len(offsets) - 1, x.shape[1]),
        )
        yield "segment_extremum_backward", (grad, tied, best, offsets), _within(dtype), False


def _softmax(dtype: torch.dtype, offsets: Tensor, x: Tensor, y: Tensor) -> Iterator[tuple]:
    for log in False, True:
        result = reference.softmax(y.double(), offsets, log).to(dtype)
        yield "segment_softmax", (x, offsets, log), _within(dtype, terms=log)
        yield (
            "segment_softmax_backward",
            (x, result, offsets, log),
            _within(dtype, terms=100),
            False,
        )


def _scan(dtype: torch.dtype, offsets: Tensor, x: Tensor, y: Tensor) -> Iterator[tuple]:
    for reverse in False, True:
        yield "segment_scan", (x, offsets, "sum", reverse), _within(dtype, terms=100)
    yield "segment_scan", (_near_one(y), offsets, "prod", False), _within(dtype, spare=10)
    if dtype.is_floating_point:
        yield "segment_scan", (x, offsets, "logsumexp", False), _within(dtype, terms=100)
    yield (
        "segment_recurrence",
        (_near_one(y), x, offsets, True),
        _within(dtype, terms=100, spare=10),
    )


def _copy(dtype: torch.dtype, offsets: Tensor, x: Tensor, y: Tensor) -> Iterator[tuple]:
    (total, width), count, exactly = x.shape, len(offsets) - 1, _within(dtype)
    yield "segment_broadcast", (_draw(dtype, count, width), offsets, total), exactly
    yield "to_padded", (x, offsets, 9, 1), exactly
    yield "from_padded", (_draw(dtype, count, 9, width), offsets, total), exactly


def _product(dtype: torch.dtype, offsets: Tensor, x: Tensor, y: Tensor) -> Iterator[tuple]:
    (total, k), count, near = x.shape, len(offsets) - 1, _within(dtype, terms=100)
    n = k + 16
    x, y = _spoiled(_draw(dtype, total, 2, k)), _draw(dtype, total, 2, n)
    yield "segment_matmul", (x, _draw(dtype, count, 2, k, n), offsets), near
    yield "segment_matmul", (x, _draw(dtype, count, 2, n, k).mT, offsets), near
    yield "segment_contract", (x, y, offsets), near
    others = offsets_of((offsets.diff().flip(0) * 7 % 150).tolist())
    inner, cells = int(others[-1]), int(offsets.diff() @ others.diff())
    p, z = _draw(dtype, 2, cells), _spoiled(_draw(dtype, inner, 2, k))
    yield "pair_product", (x, z, offsets, others, cells), near
    yield "pair_apply", (p, z, offsets, others, total, False), near
    yield "pair_apply", (p, y, offsets, others, inner, True), near


_FAMILIES = {
    "reduce": _reduce,
    "softmax": _softmax,
    "scan": _scan,
    "copy": _copy,
    "product": _product,
}


def checks(family: str, dtype: torch.dtype) -> Iterator[Check]:
    for name, (lengths, width) in _BATCHES.items():
        if family == "product" and name in ("narrow", "medium"):
            continue
        x, y = _spoiled(_draw(dtype, sum(lengths), width)), _draw(dtype, sum(lengths), width)
        for op, args, *rest in _FAMILIES[family](dtype, offsets_of(lengths), x, y):
            options = [argument for argument in args if isinstance(argument, (str, bool))]
            yield Check(f"{op} {options or ''} on {name} rows", op, args, *rest)
