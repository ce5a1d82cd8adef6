"""`torch.vmap` over a length."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from tests.support.alone import LENGTH_SETS, assert_as_alone, is_served

TABLE = torch.randn(12, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)


def mask_of(function, x):
    """As transformers builds it."""
    for at in 3, 2, 1, 0:
        function = torch.vmap(function, tuple(0 if dim == at else None for dim in range(4)))
    batch, length = x.shape[:2]
    with TransformGetItemToIndex():
        return function(*map(torch.arange, (batch, 1, length, length)))


def in_blocks(x):
    blocks = (x[..., 0] > 0).cumsum(1)
    return lambda b, h, q, k: (
        q.new_zeros((), dtype=torch.bool) | (k <= q) | (blocks[b, q] == blocks[b, k]).to(x.device)
    )


@pytest.mark.parametrize(
    "function_for",
    [
        in_blocks,
        lambda x: lambda b, h, q, k: q >= 0,
        lambda x: lambda b, h, q, k: (q - k).abs() < 3,
        lambda x: lambda b, h, q, k: (k <= q) | (k == x.shape[1] - 1),
        lambda x: lambda b, h, q, k: (k == q) | (x[b, k, 0] > 0),
        lambda x: lambda b, h, q, k: torch.where(k < 2, True, k // 2 == q // 2),
    ],
)
def test_a_mask_is_built_from_a_function_of_positions(function_for):
    def attend(x):
        heads = x[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, mask_of(function_for(x), x))

    for lengths in LENGTH_SETS:
        sequences = [torch.randn(n, 4, requires_grad=True) for n in lengths]
        assert_as_alone(attend, sequences, sequences)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x + torch.vmap(lambda row, t: row * t.double())(TABLE[at], at),
        lambda x, at: x + torch.vmap(lambda row: row[1:2] * row.shape[0], 1)(TABLE[at].T),
        lambda x, at: torch.vmap(lambda t: (t >= at).float())(at) @ x,
    ],
)
def test_a_function_of_each_position_may_have_dims(function):
    for lengths in LENGTH_SETS:
        sequences = [torch.randn(n, 4, requires_grad=True) for n in lengths]
        assert_as_alone(lambda x: function(x, torch.arange(x.shape[1])), sequences, [TABLE])


@pytest.mark.parametrize(
    "function",
    [
        lambda t: TABLE,
        lambda t: torch.ones(()),
        lambda t: t.sum(),
        lambda t: t.clone().add_(1),
        lambda t: torch.func.grad(torch.sin)(t.float()),
    ],
)
def test_what_broadcasting_does_not_serve_is_right_or_refused(function):
    def scaled(x):
        return x * torch.vmap(function)(torch.arange(x.shape[1])).sum()

    is_served(scaled, [torch.randn(n, 4) for n in LENGTH_SETS[0]])
