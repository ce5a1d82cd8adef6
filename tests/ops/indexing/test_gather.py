"""`gather`, `take_along_dim` and the scatters."""

import pytest

from tests.support import WITH_EMPTY, assert_along_every_dim


def twice(x):
    return x[..., None].expand(-1, -1, -1, -1, 2)


def order(x, dim):
    return x.detach().argsort(dim)


ON_ANY_LENGTHS = {
    "gather": lambda x, dim: x.gather(dim, order(x, dim)),
    "gather fewer": lambda x, dim: x.gather(dim, order(x, dim)[:, 1:, :2, 1:]),
    "gather expanded": lambda x, dim: twice(x).gather(dim, twice(order(x, dim))),
    "take_along_dim": lambda x, dim: x.take_along_dim(order(x, dim), dim),
    "scatter": lambda x, dim: x.scatter(dim, order(x, dim)[:, 1:], x.detach() * 2),
    "scatter_reduce": lambda x, dim: x.scatter_reduce(dim, order(x, dim) // 2, x.cos(), "amax"),
}


@pytest.mark.parametrize("name", ON_ANY_LENGTHS)
def test_along_every_dim(name):
    assert_along_every_dim(ON_ANY_LENGTHS[name], WITH_EMPTY)
