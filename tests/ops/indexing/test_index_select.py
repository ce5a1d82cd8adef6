"""`index_select`, `index_fill`, `index_add` and `index_copy`."""

import pytest
import torch

from tests.support import LONG, assert_along_every_dim

PAIR = torch.tensor([2, 0])
ON_LONG_SEQUENCES = {
    "index_select": lambda x, dim: x.index_select(dim, PAIR),
    "index_fill": lambda x, dim: x.index_fill(dim, PAIR - 1, 5),
    "index_add": lambda x, dim: x.index_add(dim, PAIR // 3, x.narrow(dim, 0, 2), alpha=2),
    "index_copy": lambda x, dim: x.index_copy(dim, PAIR, x.narrow(dim, 0, 2)),
}


@pytest.mark.parametrize("name", ON_LONG_SEQUENCES)
def test_along_every_dim_of_long_sequences(name):
    assert_along_every_dim(ON_LONG_SEQUENCES[name], LONG)
