"""Fused attention with a bias for each pair, against float64 dense attention on each sequence."""

import math

import pytest
import torch

from njt.kernels.attention import Options, pair_attention
from njt.kernels.common import native
from tests.kernels.attention_cases import KERNELS, assert_close, dense, offsets_of
from tests.kernels.test_segment_tracing import Recorder

LENGTHS = (5, 0, 70, 1, 19, 2), (5, 3, 141, 37, 0, 2)
CASES = {
    "plain": {},
    "one bias for all heads": {"bias_heads": 1},
    "grouped heads": {"heads": (6, 2)},
    "causal": {"window": (-1, 0)},
    "window": {"window": (9, 3), "bottom_right": True},
    "softcap": {"softcap": 1.5},
    "keys in parts": {"lengths": ((21,), (531,))},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "a wider bias": {"dtype": torch.bfloat16, "bias_dtype": torch.float32},
    "no cells": {"lengths": ((0, 4), (3, 0))},
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def operands(lengths=LENGTHS, heads=(2, 2), bias_heads=None, dtype=torch.float32, bias_dtype=None):
    """q, k, v and the bias, which hides some keys, and then the offsets."""
    q = torch.randn(sum(lengths[0]), heads[0], 20).to(dtype)
    k, v = torch.randn(2, sum(lengths[1]), heads[1], 20).to(dtype)
    bias = torch.randn(bias_heads or heads[0], sum(a * b for a, b in zip(*lengths)))
    bias = bias.masked_fill(bias > 0.3, -math.inf).to(bias_dtype or dtype)
    return [x.requires_grad_() for x in (q, k, v, bias)], [offsets_of(each) for each in lengths]


def check(leaves, offsets, window=(-1, -1), **options):
    exact = [x.detach().double().requires_grad_() for x in leaves]
    expected = dense(*exact[:3], *offsets, pair_bias=exact[3], window=window, **options)[0]
    out = pair_attention(*leaves, *offsets, Options(None, *window, **options))
    incoming = torch.randn_like(out)
    assert_close(out, expected, out.dtype)
    wanted = torch.autograd.grad(expected, exact, incoming.double())
    for got, want in zip(torch.autograd.grad(out, leaves, incoming), wanted):
        assert_close(got, want, out.dtype)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_dense(kernel, name):
    case = dict(CASES[name])
    options = {key: case.pop(key) for key in ("window", "bottom_right", "softcap") if key in case}
    with native.use(kernel):
        check(*operands(**case), **options)


@pytest.mark.parametrize("kernel", KERNELS[-2:])
def test_a_huge_finite_mask_on_all_keys_gives_equal_weights(kernel):
    leaves, offsets = operands(((9, 2), (20, 3)))
    with torch.no_grad():
        leaves[3][:, 20:60] = leaves[3][:, -3:] = torch.finfo(torch.float32).min
    with native.use(kernel):
        check(leaves, offsets)


def test_gradients_have_derivatives_and_keep_the_dropout():
    leaves, offsets = operands(((3, 0, 2), (2, 1, 4)), (1, 1), dtype=torch.float64)
    leaves = [x.detach()[..., :3].requires_grad_() for x in leaves[:3]] + leaves[3:]

    def attend(*leaves):
        torch.manual_seed(1)
        return pair_attention(*leaves, *offsets, Options(dropout_p=0.3))

    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)
    fused, with_a_graph = (
        torch.autograd.grad(attend(*leaves).sum(), leaves, create_graph=flag)
        for flag in (False, True)
    )
    torch.testing.assert_close(with_a_graph, fused)


@pytest.mark.skipif(not native.instruction_sets(), reason="the C++ kernels are not built")
@pytest.mark.parametrize("change", [-1, 1])
def test_a_bias_of_another_size_is_refused(change):
    leaves, offsets = operands(((3, 2), (4, 5)))
    with pytest.raises(ValueError, match="describe 22 cells"):
        pair_attention(*leaves[:3], torch.zeros(2, 22 + change), *offsets, Options())


def test_both_ops_pass_opcheck():
    leaves, offsets = operands(((3, 2), (4, 5)))
    with Recorder() as recorder:
        pair_attention(*leaves, *offsets, Options()).sum().backward()
    assert len(recorder.calls) == 2
    for op, args in recorder.calls.items():
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
