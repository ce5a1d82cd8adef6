"""Every backend of the attention kernel against float64 dense attention on each sequence."""

import math
import random

import pytest
import torch

from njt.kernels.common import native
from tests.kernels.attention_cases import (
    KERNELS,
    LAYOUTS,
    OPTIONS,
    TOLERANCE,
    assert_close,
    attention,
    attention_qkvpacked,
    check,
    dense,
    differentiable_attention,
    dropout_factors,
    offsets_of,
)


@pytest.fixture(params=[*KERNELS, "differentiable"])
def attend(request):
    torch.manual_seed(0)
    if request.param == "differentiable":
        yield differentiable_attention
    else:
        with native.use(request.param):
            yield attention


@pytest.fixture(params=KERNELS)
def kernel(request):
    torch.manual_seed(0)
    with native.use(request.param):
        yield


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_matches_dense(attend, name):
    check(attend, **OPTIONS[name])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("size", [1, 16, 33, 64, 256])
def test_each_dtype_and_head_size_matches_dense(attend, dtype, size):
    check(attend, (67, 3, 1, 18), sizes=(size, size), dtype=dtype, window=(-1, 0))


def random_case(seed):
    rng = random.Random(seed)
    count, kv_heads = rng.randint(1, 5), rng.randint(1, 3)

    def lengths():
        return [rng.randint(0, rng.choice([1, 4, 20, 70, 200])) for _ in range(count)]

    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.35 else otherwise

    size = rng.choice([3, 16, 24, 32, 65])
    return {
        "q_lengths": lengths(),
        "k_lengths": sometimes(None, lengths()),
        "heads": (kv_heads * rng.choice([1, 1, 2, 5]), kv_heads),
        "sizes": (size, sometimes(rng.randint(1, 70), size)),
        "dtype": rng.choice([torch.float32, *TOLERANCE]),
        "layout": sometimes(rng.choice(list(LAYOUTS)), "contiguous"),
        "gaps": sometimes(True, False),
        "slopes": sometimes(rng.choice(["per head", "per sequence"])),
        "bias": sometimes(rng.choice(["per head", "shared"])),
        "window": (sometimes(rng.randint(0, 90), -1), rng.choice([-1, 0, rng.randint(1, 40)])),
        "bottom_right": sometimes(True, False),
        "softcap": sometimes(2.0, 0.0),
        "dropout_p": sometimes(0.25, 0.0),
    }


@pytest.mark.parametrize("seed", range(40))
def test_random_combinations_match_dense(attend, seed):
    check(attend, **random_case(seed))


def test_packed_operands_match_dense(kernel):
    offsets, options = offsets_of([37, 0, 2, 90]), {"window": (20, 0), "softcap": 3.0}
    qkv = torch.randn(129, 3, 2, 24, requires_grad=True)
    bias = torch.randn(129, 2, requires_grad=True)
    exact = [x.detach().double().requires_grad_() for x in (qkv, bias)]
    out = attention_qkvpacked(qkv, offsets, key_bias=bias, **options)[0]
    expected = dense(*exact[0].unbind(1), offsets, offsets, key_bias=exact[1], **options)[0]
    incoming = torch.randn_like(out)
    assert_close(out, expected, torch.float32)
    grads = torch.autograd.grad(out, (qkv, bias), incoming)
    for got, want in zip(grads, torch.autograd.grad(expected, exact, incoming.double())):
        assert_close(got, want, torch.float32)


# Backward hands the gradient of q from one part of the keys to the next.
IN_PARTS = {
    "window": {"q_lengths": (700,), "window": (70, 9)},
    "blind first rows": {"q_lengths": (800,), "k_lengths": (390,), "bottom_right": True},
    "blind last rows": {"q_lengths": (800,), "k_lengths": (390,), "window": (5, 5)},
    "unseen last keys": {"q_lengths": (70,), "k_lengths": (600,)},
    "unseen first keys": {
        "q_lengths": (9,),
        "k_lengths": (600,),
        "window": (30, 0),
        "bottom_right": True,
    },
    "no queries": {"q_lengths": (0, 6), "k_lengths": (400, 6)},
    "grouped heads": {"q_lengths": (300,), "heads": (3, 1), "bias": "per head", "dropout_p": 0.2},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", IN_PARTS)
def test_sequences_cut_into_parts_match_dense(kernel, name, dtype):
    wide = {"heads": (1, 1), "sizes": (4, 260), "window": (-1, 0)}  # Wide heads make short parts.
    check(attention, **wide | IN_PARTS[name], dtype=dtype)


@pytest.mark.parametrize(
    "case",
    [
        {"q_lengths": (0, 0)},
        {"q_lengths": (0, 0), "k_lengths": (3, 9)},
        {"q_lengths": (3, 9), "k_lengths": (0, 0), "bias": "shared"},
        {"sizes": (0, 5)},
        {"sizes": (5, 0)},
        {"heads": (0, 2)},
    ],
    ids=["no rows", "no queries", "no keys", "no features", "no values", "no heads"],
)
def test_empty_sizes_match_dense(attend, case):
    check(attend, **case)


def test_batch_of_no_sequences(attend):
    q, offsets = torch.zeros(0, 2, 8, requires_grad=True), torch.tensor([0])
    out, lse, _ = attend(q, q, q, offsets, offsets, want_lse=True)
    assert (out.shape, lse.shape) == (q.shape, (0, 2))
    assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape


def test_statistics_not_asked_for_are_none(attend):
    q, offsets = torch.randn(7, 2, 8, requires_grad=True), offsets_of([7])
    _, lse, max_scores = attend(q, q, q, offsets, offsets)
    assert lse is max_scores is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("heads", [(1, 1), (2, 1), (5, 5)], ids=str)
def test_few_queries_keep_their_own_windows(attend, heads, dtype):
    check(attend, (4, 3, 2, 1), (9, 2, 5, 3), heads=heads, dtype=dtype, window=(1, 0))


def test_many_heads_decode_together(attend):
    check(attend, (1, 2, 1), (40, 9, 3), heads=(70, 70), sizes=(8, 8), bias="per head")


def test_broadcast_operands_match_dense(attend):
    offsets = offsets_of([20, 2])
    q, k = torch.randn(22, 3, 1).expand(-1, -1, 8), torch.randn(22, 1, 8).expand(-1, 3, -1)
    v = torch.randn(22, 3, 5, requires_grad=True)
    exact = v.detach().double().requires_grad_()
    out, expected = (
        attend(q, k, v, offsets, offsets)[0],
        dense(q.double(), k.double(), exact, offsets, offsets)[0],
    )
    assert_close(out, expected, torch.float32)
    grads = torch.autograd.grad([out.sum(), expected.sum()], [v, exact])
    assert_close(*grads, torch.float32)


@pytest.mark.parametrize("magnitude", [1e3, 1e15])
def test_huge_scores_stay_finite(attend, magnitude):
    offsets = offsets_of([150, 2])
    q, k, v = torch.randn(3, 152, 2, 8).unbind()
    q = q * magnitude
    actual = attend(q, k, v, offsets, offsets, scale=magnitude, want_lse=True)
    expected = dense(q.double(), k.double(), v.double(), offsets, offsets, scale=magnitude)
    assert_close(actual[0], expected[0], torch.float32)
    assert_close(actual[1], expected[1], torch.float32)


def test_lowest_finite_bias_does_not_hide_keys(attend):
    offsets, v = offsets_of([20]), torch.randn(20, 1, 4)
    bias = torch.full((20, 1), torch.finfo(torch.float32).min)
    out = attend(v, v, v, offsets, offsets, key_bias=bias)[0]
    torch.testing.assert_close(out, v.mean(0).expand_as(v))


@pytest.mark.parametrize("length", [2, 21])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("operand", range(3), ids="qkv".__getitem__)
def test_nan_and_infinity_act_as_in_dense_and_stay_in_their_sequence(
    attend, operand, poison, length
):
    offsets = offsets_of([18, length, 3, 30])
    qkv = torch.randn(3, 51 + length, 2, 8)
    qkv[operand, 19, 0, 2] = poison
    leaves, exact = qkv.requires_grad_(), qkv.detach().double().requires_grad_()
    actual = attend(*leaves, offsets, offsets, want_lse=True, want_max_scores=True)
    expected = dense(*exact, offsets, offsets)
    for got, want in zip(actual, expected):
        assert_close(got, want, torch.float32)
    got, want = torch.autograd.grad([actual[0].sum(), expected[0].sum()], [leaves, exact])
    for clean in (slice(18), slice(18 + length, None)):
        assert want[:, clean].isfinite().all()
        assert_close(got[:, clean], want[:, clean], torch.float32)


def results_and_gradients(lengths, dtype):
    torch.manual_seed(1)
    offsets = offsets_of(lengths)
    shapes = [(4, 16), (2, 16), (2, 16), (4,)]
    q, k, v, bias = [
        torch.randn(sum(lengths), *shape, dtype=dtype).requires_grad_() for shape in shapes
    ]
    options = {"window": (900, 0), "key_bias": bias, "dropout_p": 0.1, "want_lse": True}
    out, lse, _ = attention(q, k, v, offsets, offsets, **options)
    return out, lse, *torch.autograd.grad(out, (q, k, v, bias), torch.randn_like(out))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", [[2100], [300, 1, 70, 0, 2] * 3], ids=["one", "many"])
def test_results_do_not_depend_on_the_thread_count(lengths, dtype):
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(results_and_gradients(lengths, dtype))
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def kept_weights(attend, seed, p=0.3):
    offsets, blank = offsets_of([200, 2]), torch.zeros(202, 4, 1)
    return dropout_factors(attend, blank, blank, offsets, offsets, None, p, seed) != 0


def test_dropout_mask_is_the_same_on_every_backend(attend):
    kept = kept_weights(attend, seed=3)
    with native.use("reference"):
        assert torch.equal(kept, kept_weights(attention, seed=3))


def test_dropout_mask_is_fair_and_independent():
    kept = kept_weights(attention, seed=3)[:200].double() - 0.7
    others = [kept.roll(1, dim) for dim in range(3)]
    others.append(kept_weights(attention, seed=4)[:200].double() - 0.7)
    deviation = 0.21**0.5
    assert kept.mean().abs() < 4 * deviation / kept.numel() ** 0.5
    for other in others:
        assert (kept * other).mean().abs() < 4 * deviation**2 / kept.numel() ** 0.5


def test_dropping_everything_gives_zeros(attend):
    q, offsets = torch.randn(20, 2, 8, requires_grad=True), offsets_of([18, 2])
    out = attend(q, q, q, offsets, offsets, dropout_p=1.0)[0]
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()


@pytest.mark.parametrize("rows", [1, 2])
def test_pair_bias_and_slopes_are_twice_differentiable(rows):
    torch.manual_seed(0)
    where = offsets_of([3, 0, 2]), offsets_of([2, 1, 3])
    shapes = (5, 2, 2), (6, 1, 2), (6, 1, 3), (rows, 12), (2,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def run(function, q, k, v, pair_bias, slopes):
        return function(q, k, v, *where, pair_bias=pair_bias, alibi_slopes=slopes, window=(-1, 0))[
            0
        ]

    assert_close(run(differentiable_attention, *leaves), run(dense, *leaves), torch.float64)
    for gradcheck in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert gradcheck(lambda *x: run(differentiable_attention, *x), leaves, fast_mode=True)
