"""`diff`."""

from tests.support import WITH_EMPTY, assert_along_every_dim


def test_diff_along_every_dim():
    assert_along_every_dim(lambda x, dim: x.diff(2, dim), WITH_EMPTY)
