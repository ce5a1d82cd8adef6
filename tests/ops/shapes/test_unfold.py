"""`Tensor.unfold`."""

import pytest

from tests.support import LONG, assert_along_every_dim

ON_LONG_SEQUENCES = {
    "unfold": lambda x, dim: x.unfold(dim, 2, 2),
    "unfold densely": lambda x, dim: x.unfold(dim, 3, 1),
}


@pytest.mark.parametrize("name", ON_LONG_SEQUENCES)
def test_along_every_dim_of_long_sequences(name):
    assert_along_every_dim(ON_LONG_SEQUENCES[name], LONG)
