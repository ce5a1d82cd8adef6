"""Adaptive pooling along the ragged dim, over random options."""

from functools import partial

import pytest
import torch.nn.functional as F

from tests.support import assert_per_sequence
from tests.support.windows import TRIALS, signals

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["avg", "max"])
def test_adaptive_pooling(rng, kind, rank):
    for _ in range(TRIALS // 3):
        options = {"return_indices": True} if kind == "max" else {}
        call = getattr(F, f"adaptive_{kind}_pool{rank}d")
        x = signals(rng, rank).detach().round().requires_grad_()
        sizes = [rng.choice([1, 2, 3, 8, *[None] * (rank - 1)]) for _ in range(rank)]
        assert_per_sequence(partial(call, output_size=sizes, **options), x)
