"""`flip` and `roll`."""

import pytest

from tests.support import WITH_EMPTY, assert_along_every_dim

ON_ANY_LENGTHS = {
    "flip": lambda x, dim: x.flip(dim, dim % 3 + 1),
    "roll": lambda x, dim: x.roll(-7, dim),
}


@pytest.mark.parametrize("name", ON_ANY_LENGTHS)
def test_along_every_dim(name):
    assert_along_every_dim(ON_ANY_LENGTHS[name], WITH_EMPTY)
