"""Random inputs and options for convolution, pooling and interpolation."""

import torch

import njt
from tests.support.batches import random_batch

TRIALS = 30


def signals(rng, rank=1, shortest=1, longest=12, dtype=torch.float64):
    """A batch with two channels and `rank` spatial dims, one or two of which are ragged."""
    shape = [rng.randint(5, 7) for _ in range(rank)]
    if rank > 1 and rng.random() < 0.6:
        dims = rng.sample(range(rank), 2)
        shapes = [
            [rng.randint(shortest, longest) if d in dims else n for d, n in enumerate(shape)]
            for _ in range(3)
        ]
        parts = [torch.randn(2, *own, dtype=dtype) for own in shapes]
        x = njt.nested_tensor(parts, jagged_dim=[dim + 2 for dim in dims])
        if dims[0] > dims[1]:  # the later dim is major
            x = x.transpose(dims[0] + 2, dims[1] + 2)
        return x.detach().requires_grad_()
    shape[rng.randrange(rank)] = None
    return random_batch((2, *shape), [rng.randint(shortest, longest) for _ in range(3)], dtype)


def random_sizes(rng, rank, low, high):
    return [rng.randint(low, high) for _ in range(rank)]
