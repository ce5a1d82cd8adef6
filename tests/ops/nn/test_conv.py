"""Convolution along the ragged dim, over random options."""

from functools import partial

import pytest
import torch.nn.functional as F

from tests.support import assert_per_sequence_or_refused, random_dense
from tests.support.windows import TRIALS, random_sizes, signals

pytestmark = pytest.mark.usefixtures("strict_and_seeded", "both_window_routes")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution(rng, rank):
    for _ in range(TRIALS // rank):
        groups = rng.choice([1, 2])
        weight, bias = random_dense(4, 2 // groups, *random_sizes(rng, rank, 1, 4)), random_dense(4)
        padding = rng.choice(
            [random_sizes(rng, rank, 0, 4), random_sizes(rng, rank, 0, 4), "same", "valid"]
        )
        stride = 1 if padding == "same" else random_sizes(rng, rank, 1, 4)
        options = {"stride": stride, "padding": padding, "dilation": random_sizes(rng, rank, 1, 2)}
        call = partial(getattr(F, f"conv{rank}d"), weight=weight, bias=bias, groups=groups)
        assert_per_sequence_or_refused(
            partial(call, **options), signals(rng, rank), parameters=[weight, bias]
        )


@pytest.mark.parametrize("rank", [1, 2])
def test_transposed_convolution(rng, rank):
    for _ in range(TRIALS // rank):
        weight, bias = random_dense(2, 3, *random_sizes(rng, rank, 1, 4)), random_dense(3)
        stride, dilation = random_sizes(rng, rank, 1, 4), random_sizes(rng, rank, 1, 2)
        call = partial(
            getattr(F, f"conv_transpose{rank}d"),
            weight=weight,
            bias=bias,
            stride=stride,
            padding=random_sizes(rng, rank, 0, 2),
            output_padding=[rng.randrange(max(pair)) for pair in zip(stride, dilation)],
            dilation=dilation,
        )
        assert_per_sequence_or_refused(call, signals(rng, rank), parameters=[weight, bias])
