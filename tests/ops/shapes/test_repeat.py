"""`repeat` and `repeat_interleave`."""

import pytest
import torch

from tests.support import WITH_EMPTY, assert_along_every_dim, assert_sequences, make_batch, packed

ON_ANY_LENGTHS = {
    "repeat": lambda x, dim: x.repeat([1 + (d == dim) for d in range(4)]),
    "repeat no times": lambda x, dim: x.repeat([int(d != dim) for d in range(4)]),
    "repeat_interleave": lambda x, dim: x.repeat_interleave(3, dim),
}


@pytest.mark.parametrize("name", ON_ANY_LENGTHS)
def test_along_every_dim(name):
    assert_along_every_dim(ON_ANY_LENGTHS[name], WITH_EMPTY)


def test_jagged_counts_repeat_each_position():
    x, parts, roots = make_batch("transposed", grad=True)
    counts = [torch.arange(n) % 3 for n in WITH_EMPTY]
    expected = [part.repeat_interleave(n, 1) for part, n in zip(parts, counts)]
    assert_sequences(x.repeat_interleave(packed(counts), 2), expected, roots)
