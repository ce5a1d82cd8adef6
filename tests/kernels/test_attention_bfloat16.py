"""The attention kernel that multiplies pairs of bfloat16, against dense attention."""

import math

import pytest
import torch
import torch.nn.functional as F

from njt.kernels import attention as kernels
from njt.kernels.common import native
from tests.kernels.attention_cases import OPTIONS, assert_close, attention, check, dense, offsets_of

pytestmark = pytest.mark.skipif(
    "avx512_bf16" not in native.instruction_sets(), reason="no bfloat16 dot product here"
)


@pytest.fixture(autouse=True)
def _in_pairs():
    torch.manual_seed(0)
    with native.use("avx512_bf16"):
        yield


@pytest.mark.parametrize("name", [name for name in OPTIONS if "long" not in name])
def test_each_option_matches_dense(name):
    check(attention, **OPTIONS[name], dtype=torch.bfloat16)


def with_gradients(function, incoming, *operands):
    leaves = [x.detach().requires_grad_() for x in operands]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, incoming.to(out.dtype))


@pytest.mark.parametrize(("length", "size", "spread"), [(301, 64, 1), (45, 32, 1), (130, 48, 3)])
@pytest.mark.parametrize("causal", [False, True])
def test_it_is_as_accurate_as_the_dense_kernel(length, size, spread, causal):
    incoming, *qkv = (torch.randn(4, length, 4, size) * spread).bfloat16()
    offsets, window = offsets_of([length]), (-1, 0 if causal else -1)

    def ours(*qkv):
        return attention(*qkv, offsets, offsets, window=window)[0]

    def theirs(*qkv):
        heads_first = (x.transpose(0, 1)[None] for x in qkv)
        return F.scaled_dot_product_attention(*heads_first, is_causal=causal)[0].transpose(0, 1)

    exact = with_gradients(theirs, incoming, *(x.double() for x in qkv))
    results = [with_gradients(function, incoming, *qkv) for function in (ours, theirs)]
    for wanted, own, peer in zip(exact, *results):
        assert (own - wanted).norm() <= 1.02 * (peer - wanted).norm()  # 2% is the samples' noise


def test_an_odd_last_row_is_not_paired_with_another_sequence():
    offsets = offsets_of([40, 7, 40])
    incoming, *qkv = operands = torch.randn(4, 87, 2, 9).bfloat16()
    operands[:, :40] = operands[:, 47:] = math.nan
    actual = with_gradients(lambda *qkv: attention(*qkv, offsets, offsets)[0], incoming, *qkv)
    incoming, *qkv = operands[:, 40:47].double()
    expected = with_gradients(lambda *qkv: dense(*qkv, [0, 7], [0, 7])[0], incoming, *qkv)
    for got, wanted in zip(actual, expected):
        assert_close(got[40:47], wanted, torch.bfloat16)


def test_a_window_gives_the_same_bits_on_any_number_of_threads():
    offsets, before, results = offsets_of([901]), torch.get_num_threads(), []
    incoming, *qkv = torch.randn(4, 901, 1, 64).bfloat16()

    def attend(*qkv):
        return attention(*qkv, offsets, offsets, window=(333, 2))[0]

    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(with_gradients(attend, incoming, *qkv))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("page_size", [1, 5])
def test_pairs_of_keys_may_span_pages(page_size):
    q, (k, v) = torch.randn(9, 2, 16).bfloat16(), torch.randn(2, 140, 2, 16).bfloat16()
    table, where = torch.randperm(140 // page_size), (offsets_of([9]), offsets_of([137]))
    pools = (x.unflatten(0, (-1, page_size))[table.argsort()].flatten(0, 1) for x in (k, v))
    out = kernels.attention(q, *pools, *where, page_table=table, page_size=page_size)[0]
    assert_close(out, dense(q.double(), k.double(), v.double(), *where)[0], torch.bfloat16)
