"""Interpolation along the ragged dim, over random options."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_per_sequence, assert_per_sequence_or_refused, random_batch
from tests.support.windows import TRIALS, random_sizes, signals

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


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
        assert_per_sequence_or_refused(
            partial(F.interpolate, mode=mode, **options), x, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_interpolation_rounds_halfway_coordinates_as_dense_does(mode):
    x = random_batch((1, None), range(2, 40, 2), torch.float32, grad=False)
    for size in range(1, 120, 2):
        wanted = torch.cat([F.interpolate(row[None], size, mode=mode) for row in x])
        assert F.interpolate(x, size, mode=mode).equal(wanted)


@pytest.mark.parametrize("mode", ["nearest", "linear", "area"])
def test_interpolation_to_the_lengths_of_another_batch(mode):
    x, skip = random_batch((2, None), (3, 6, 1)), random_batch((2, None), (7, 5, 4))
    assert_per_sequence(
        lambda x, skip: F.interpolate(x, size=skip.shape[-1], mode=mode) + skip, x, skip
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "lanczos", "area"]
)
def test_images(rng, mode, dtype):
    """The sides reach past the size at which the dense op changes its kernel."""
    for _ in range(TRIALS // 2):
        options = {"size": random_sizes(rng, 2, 1, 100)}
        if rng.random() < 0.6:
            factors = rng.choices([0.3, 0.7, 1, 1.01, 1.1, 2, 2.02, 3], k=2)
            options = {"scale_factor": factors, "recompute_scale_factor": rng.choice([None, True])}
        if mode.startswith("bi"):
            options.update(align_corners=rng.random() < 0.5, antialias=rng.random() < 0.5)
        if mode == "lanczos":  # an older torch refuses it, and so must njt
            options["antialias"] = True
        if "size" in options and options.get("antialias"):  # width 1 runs once per image
            options["size"][1] += 1
        x = signals(rng, 2, 7 if options.get("antialias") else 1, 70, dtype).detach()
        if options.get("antialias") and isinstance(x.size(3), int):
            x = x.repeat(1, 1, 1, 2)
        assert_per_sequence_or_refused(
            partial(F.interpolate, mode=mode, **options), x, atol=1e-4, rtol=0
        )
