"""The checks of attention: each regime and head size, plain and with every option."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from njt.kernels.attention.options import SCORE_OPTION_COUNT, Options
from njt.kernels.common.triton_switch import IS_INTERPRETED
from njt.selftest.compare import Check, offsets_of, reference

REGIMES = ("short", "long", "decode")
HEAD_SIZES = (64,) if IS_INTERPRETED else (64, 128, 256)

_TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 3e-5}
# The lengths of the queries, and other ones for keys.
_LENGTHS = {
    "short": ([3, 0, 17, 1, 70, 0, 0, 9, 33, 2, 0], [5, 4, 0, 40, 21, 0, 1, 9, 80, 2, 3]),
    "long": ([700, 0, 129, 1, 512, 63, 300], [300, 7, 0, 500, 1100, 63, 1]),
    "decode": ([1, 1, 0, 3, 1], [1400, 0, 5, 300, 1]),
}
if IS_INTERPRETED:
    _LENGTHS["long"], _LENGTHS["decode"] = ([60, 0, 330], [140, 7, 250]), ([1, 0, 3], [600, 5, 0])
_EVERY_OPTION = Options(None, 20, 3, True, 3.0, 0.25, True, True)


class _Case(NamedTuple):
    name: str
    heads: tuple[int, int]
    sizes: tuple[int, int]
    options: Options
    is_cross: bool = True
    has_biases: bool = False
    gap: int = 0
    page_size: int = 0


def _cases(regime: str, size: int) -> Iterator[_Case]:
    plain, both = Options(want_lse=True), (size, size)
    if regime == "decode":
        causal = plain._replace(right=0, bottom_right=True)
        yield _Case("cached", (4, 1), both, causal, gap=500)
        if size == 64:
            yield _Case("paged", (4, 2), both, causal, gap=500, page_size=48)
            yield _Case("every option", (6, 2), both, _EVERY_OPTION, has_biases=True, gap=500)
        return
    yield _Case("poisoned", (2, 2), both, plain, is_cross=False)
    yield _Case("causal", (2, 2), both, plain._replace(right=0), is_cross=False)
    yield _Case("every option", (4, 2), (size - 8, size - 24), _EVERY_OPTION, has_biases=True)
    if size == 64:
        yield _Case(
            "odd", (1, 1), (7, 19), plain._replace(scale=-0.3, right=0), gap=9 * (regime == "long")
        )


def _judge(tolerance: float, got: Tensor, expected: Tensor) -> None:
    """By the relative error. One wrong row could hide in that, so the worst element counts too."""
    finite = expected.isfinite()
    torch.testing.assert_close(got.double()[~finite], expected[~finite].double(), equal_nan=True)
    error, expected = (got - expected)[finite].abs(), expected[finite].abs()
    if error.numel():
        overall, worst = float(error.norm() / expected.norm()), float(error.max() / expected.max())
        assert overall < tolerance and worst < 3 * tolerance, (
            f"off by {overall:.1e}, at worst {worst:.1e}"
        )


def _operands(case: _Case, regime: str, dtype: torch.dtype) -> list[Tensor | None]:
    """The tensors of the `attention` op, up to the seed. Gaps hold NaN."""
    q_lengths, k_lengths = _LENGTHS[regime][0], _LENGTHS[regime][case.is_cross]
    q_offsets, k_offsets = offsets_of(q_lengths), offsets_of([n + case.gap for n in k_lengths])
    heads, key_heads = case.heads
    q = torch.randn(sum(q_lengths), heads, case.sizes[0]).to(dtype)
    k, v = (torch.randn(int(k_offsets[-1]), key_heads, size).to(dtype) for size in case.sizes)
    for start, length in zip(k_offsets.tolist(), k_lengths):
        k[start + length :][: case.gap] = v[start + length :][: case.gap] = math.nan
    if case.name == "poisoned":
        v[: k_lengths[0], :, 0] = q[q_offsets[3] : q_offsets[4 % len(q_offsets)]] = math.nan
    slopes = bias = None
    if case.has_biases:
        slopes, bias = torch.rand(len(q_lengths), heads) / 4, torch.randn(len(k), heads)
        bias[bias < -0.5] = -math.inf
    seed = torch.randint(2**62, (1,)) if case.options.dropout_p else None
    return [
        q,
        k,
        v,
        q_offsets,
        k_offsets,
        torch.tensor(k_lengths) if case.gap else None,
        slopes,
        bias,
        seed,
    ]


def _in_pages(keys: Tensor, table: Tensor, size: int) -> Tensor:
    pool, numbers = (
        keys.new_full(((len(table) + 3) * size, *keys.shape[1:]), math.nan),
        torch.arange(len(keys)),
    )
    pool[table[numbers // size] * size + numbers % size] = keys
    return pool


def checks(dtype: torch.dtype, regime: str, size: int) -> Iterator[Check]:
    judge = partial(_judge, _TOLERANCE[dtype])
    for case in _cases(regime, size):
        label = f"attention, {regime} with heads of {size}, {case.name}"
        tensors: list = _operands(case, regime, dtype)
        sinks, table = torch.randn(case.heads[0]) if case.has_biases else None, None
        if case.page_size:
            pages = -(-len(tensors[1]) // case.page_size)
            table = torch.randperm(pages + 3)[:pages]
            tensors[1:3] = (_in_pages(x, table, case.page_size) for x in tensors[1:3])
        args = *tensors, *case.options, sinks, table, case.page_size
        forward = Check(label, "attention", args, judge, any_lengths=case.name == "causal")
        yield forward
        if case.page_size or (regime == "decode" and size > 64):  # its backward is that of "long"
            continue
        out, lse, _ = reference(forward.definition, args)
        incoming = (
            torch.randn(out.shape).to(dtype),
            torch.randn(lse.shape),
            out.to(dtype),
            lse.float(),
        )
        scores = case.options[:SCORE_OPTION_COUNT]
        args = *incoming, *tensors, *scores, case.has_biases
        yield Check(f"{label}, backward", "attention_backward", args, judge, False)
        if case.name == "causal" and size == 64:
            args = *incoming, torch.stack(tensors[:3], 1), tensors[3], *tensors[6:], *scores, False
            yield Check(
                f"{label}, packed backward", "attention_qkvpacked_backward", args, judge, False
            )
