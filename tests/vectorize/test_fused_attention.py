"""Attention reaches a fused kernel where it can, and is right wherever it cannot."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from njt.core.structure.grid import Grid
from tests.support.alone import assert_as_alone

LENGTHS = (5, 1, 9, 3)


def batch(lengths=LENGTHS, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(n, 24, dtype=dtype, requires_grad=True) for n in lengths]


def heads(x):
    B, T, _ = x.shape
    return x.view(B, T, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def no_pairs():
    return mock.patch.object(Grid, "__init__", side_effect=AssertionError("quadratic memory"))


@pytest.mark.parametrize(
    "seen",
    [
        lambda ones: ones.view(ones.shape[0], -1)[:, None, None, :].bool(),
        lambda ones: ~(ones == 0).unsqueeze(1).unsqueeze(2),
        lambda ones: (1.0 - ones.to(torch.float64))[:, None, None] * -1e9 == 0,
    ],
)
def test_a_padding_mask_of_ones_keeps_a_causal_mask_lazy(seen):
    def attention(x):
        mask = causal(x) & seen(torch.ones(x.shape[:2], dtype=torch.int64))
        return F.scaled_dot_product_attention(*heads(x), mask)

    with no_pairs():
        assert_as_alone(attention, batch())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mask_that_changes_through_its_base_is_no_longer_constant(mode):
    def attention(x):
        ones = torch.ones(x.shape[:2], dtype=torch.bool)
        view = ones[:, None, None, :]
        ones[:, 1::2] = False
        return F.scaled_dot_product_attention(*heads(x), causal(x) & view)

    with mode():
        assert_as_alone(attention, [x.detach() for x in batch()])
