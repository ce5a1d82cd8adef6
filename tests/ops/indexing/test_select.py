"""`narrow`, `select_scatter` and `slice_scatter`."""

import pytest
import torch

from tests.support import LONG, WITH_EMPTY, assert_along_every_dim


def test_slice_scatter_along_every_dim():
    assert_along_every_dim(
        lambda x, dim: x.slice_scatter(-torch.ops.aten.slice(x, dim, 1), dim, 1), WITH_EMPTY
    )


ON_LONG_SEQUENCES = {
    "narrow": lambda x, dim: x.narrow(dim, -3, 2),
    "select_scatter": lambda x, dim: x.select_scatter(x.select(dim, 0), dim, -1),
}


@pytest.mark.parametrize("name", ON_LONG_SEQUENCES)
def test_along_every_dim_of_long_sequences(name):
    assert_along_every_dim(ON_LONG_SEQUENCES[name], LONG)
