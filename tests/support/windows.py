"""Random inputs and options for convolution, pooling and interpolation."""

import torch

from tests.support.batches import random_batch

TRIALS = 30


def signals(rng, rank=1, shortest=1, longest=12, dtype=torch.float64):
    """A batch with two channels and `rank` spatial dims, one of which is ragged."""
    shape = [rng.randint(5, 7) for _ in range(rank)]
    shape[rng.randrange(rank)] = None
    return random_batch((2, *shape), [rng.randint(shortest, longest) for _ in range(3)], dtype)


def random_sizes(rng, rank, low, high):
    return [rng.randint(low, high) for _ in range(rank)]
