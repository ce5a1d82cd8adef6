"""Convolution, pooling and interpolation along the ragged dim, over random options."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import njt
from tests.ops.each_sequence import batch, check, dense, largest_tensor

TRIALS = 30


@pytest.fixture(autouse=True)
def packed_and_seeded():
    torch.manual_seed(0)
    with njt.strict():
        yield


@pytest.fixture
def rng():
    return random.Random(0)


def signals(rng, rank=1, shortest=1, longest=12, dtype=torch.float64):
    shape = [rng.randint(5, 7) for _ in range(rank)]
    shape[rng.randrange(rank)] = None
    return batch((2, *shape), [rng.randint(shortest, longest) for _ in range(3)], dtype)


def check_or_refused(call, x, **options):
    """Where dense PyTorch refuses a sequence, so must njt."""
    try:
        for sequence in x:
            call(sequence[None])
    except RuntimeError:
        with pytest.raises(RuntimeError):
            call(x)
    else:
        check(call, x, **options)


def each(rng, rank, low, high):
    return [rng.randint(low, high) for _ in range(rank)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution(rng, rank):
    for _ in range(TRIALS // rank):
        groups = rng.choice([1, 2])
        weight, bias = dense(4, 2 // groups, *each(rng, rank, 1, 4)), dense(4)
        padding = rng.choice([each(rng, rank, 0, 4), each(rng, rank, 0, 4), "same", "valid"])
        stride = 1 if padding == "same" else each(rng, rank, 1, 4)
        options = {"stride": stride, "padding": padding, "dilation": each(rng, rank, 1, 2)}
        call = partial(getattr(F, f"conv{rank}d"), weight=weight, bias=bias, groups=groups)
        check_or_refused(partial(call, **options), signals(rng, rank), parameters=[weight, bias])


@pytest.mark.parametrize("rank", [1, 2])
def test_transposed_convolution(rng, rank):
    for _ in range(TRIALS // rank):
        weight, bias = dense(2, 3, *each(rng, rank, 1, 4)), dense(3)
        stride, dilation = each(rng, rank, 1, 4), each(rng, rank, 1, 2)
        call = partial(
            getattr(F, f"conv_transpose{rank}d"),
            weight=weight,
            bias=bias,
            stride=stride,
            padding=each(rng, rank, 0, 2),
            output_padding=[rng.randrange(max(pair)) for pair in zip(stride, dilation)],
            dilation=dilation,
        )
        check_or_refused(call, signals(rng, rank), parameters=[weight, bias])


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["avg", "max", "lp"])
def test_pooling(rng, kind, rank):
    for _ in range(TRIALS // rank):
        x, kernel = signals(rng, rank), each(rng, rank, 1, 4)
        options = {"stride": rng.choice([None, each(rng, rank, 1, 4)])}
        options.update(kernel_size=kernel, ceil_mode=rng.random() < 0.5)
        if kind == "lp":
            options.update(norm_type=2, kernel_size=kernel[0])
        else:
            options["padding"] = [rng.randint(0, size // 2) for size in kernel]
        if kind == "avg":
            options.update(count_include_pad=rng.random() < 0.5, stride=options["stride"] or [])
        if kind == "max":
            options.update(dilation=rng.randint(1, 2), return_indices=True)
            # Rounded for ties. No length 1: dense goes out of bounds if a window misses it.
            x = signals(rng, rank, shortest=2).detach().round().requires_grad_()
        check_or_refused(partial(getattr(F, f"{kind}_pool{rank}d"), **options), x)


def test_max_pooling_never_picks_the_padding():
    x = torch.full_like(batch((2, None), (5, 3)), -torch.inf).requires_grad_()
    check(lambda x: F.max_pool1d(x, 3, 1, 1, 2, return_indices=True), x)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["avg", "max"])
def test_adaptive_pooling(rng, kind, rank):
    for _ in range(TRIALS // 3):
        options = {"return_indices": True} if kind == "max" else {}
        call = getattr(F, f"adaptive_{kind}_pool{rank}d")
        x = signals(rng, rank).detach().round().requires_grad_()
        sizes = [rng.choice([1, 2, 3, 8, *[None] * (rank - 1)]) for _ in range(rank)]
        check(partial(call, output_size=sizes, **options), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "area"])
def test_interpolation_picks_the_rows_that_dense_picks(rng, mode, dtype):
    for _ in range(TRIALS):
        options = {"size": rng.randint(1, 100)}
        if rng.random() < 0.5:
            options = {"scale_factor": rng.choice([0.3, 0.7, 1, 1.01, 1.1, 2, 2.02, 3])}
            options["recompute_scale_factor"] = rng.choice([None, True])
        if mode == "linear":
            options["align_corners"] = rng.random() < 0.5
        x = signals(rng, longest=100, dtype=dtype).detach()
        check_or_refused(partial(F.interpolate, mode=mode, **options), x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_interpolation_rounds_halfway_places_as_dense_does(mode):
    x = batch((1, None), range(2, 40, 2), torch.float32, grad=False)
    for size in range(1, 120, 2):
        wanted = torch.cat([F.interpolate(row[None], size, mode=mode) for row in x])
        assert F.interpolate(x, size, mode=mode).equal(wanted)


@pytest.mark.parametrize("mode", ["nearest", "linear", "area"])
def test_interpolation_to_the_lengths_of_another_batch(mode):
    x, skip = batch((2, None), (3, 6, 1)), batch((2, None), (7, 5, 4))
    check(lambda x, skip: F.interpolate(x, size=skip.shape[-1], mode=mode) + skip, x, skip)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv1d(x, torch.ones(2, 2, 3), padding=1),
        lambda x: F.conv_transpose1d(x, torch.ones(2, 2, 3), stride=2),
        lambda x: F.avg_pool1d(x, 3, 1, 1),
        lambda x: F.max_pool1d(x, 3, 1, 1),
        lambda x: F.adaptive_avg_pool1d(x, 2),
        lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    ],
)
def test_memory_follows_the_elements_and_a_nan_stays_in_its_sequence(call):
    x = batch((2, None), (3, 5000, *[3] * 500), torch.float32, grad=False)
    x[1].fill_(torch.nan)
    assert largest_tensor(lambda: call(x)) < 4 * 2 * 6503
    assert call(x).isnan().any((1, 2)).nonzero().tolist() == [[1]]


def test_a_sequence_that_is_too_short_is_named():
    x = batch((2, None), (5, 2, 4))
    with pytest.raises(RuntimeError, match="at least 3, but sequence 1 has length 2"):
        F.conv1d(x, dense(2, 2, 3))
    with pytest.raises(RuntimeError, match="sequence 1 has length 0"):
        F.interpolate(x, scale_factor=0.4)
    with pytest.raises(RuntimeError, match=r"pass x.transpose\(1, 2\)"):
        F.conv1d(x.mT, dense(2, 2, 1))
