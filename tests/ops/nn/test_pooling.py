"""Pooling along the ragged dim, over random options."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_per_sequence, assert_per_sequence_or_refused, random_batch
from tests.support.windows import TRIALS, random_sizes, signals

pytestmark = pytest.mark.usefixtures("strict_and_seeded", "both_window_routes")


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["avg", "max", "lp"])
def test_pooling(rng, kind, rank):
    for _ in range(TRIALS // rank):
        x, kernel = signals(rng, rank), random_sizes(rng, rank, 1, 4)
        options = {"stride": rng.choice([None, random_sizes(rng, rank, 1, 4)])}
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
        assert_per_sequence_or_refused(partial(getattr(F, f"{kind}_pool{rank}d"), **options), x)


def test_max_pooling_never_picks_the_padding():
    x = torch.full_like(random_batch((2, None), (5, 3)), -torch.inf).requires_grad_()
    assert_per_sequence(lambda x: F.max_pool1d(x, 3, 1, 1, 2, return_indices=True), x)
