"""Diagonals and triangles of each sequence's matrices."""

import pytest

from tests.support import WITH_EMPTY, assert_along_every_dim, assert_sequences, make_batch, on_each

ON_ANY_LENGTHS = {
    "tril": lambda x, dim: x.movedim(dim, 3).tril(1),
    "triu": lambda x, dim: x.movedim(dim, 2).triu(-1),
}


@pytest.mark.parametrize("name", ON_ANY_LENGTHS)
def test_along_every_dim(name):
    assert_along_every_dim(ON_ANY_LENGTHS[name], WITH_EMPTY)


@pytest.mark.parametrize("storage", ["packed", "gaps", "stepped", "pairs", "sliced pairs"])
@pytest.mark.parametrize("offset", [0, 2, -1])
@pytest.mark.parametrize("dims", [(1, 2), (2, 1)])
def test_diagonals_follow_each_sequences_own_shape(storage, offset, dims):
    def doubled(x):
        return x.diagonal_scatter(x.diagonal(offset, *dims) * 2, offset, *dims)

    def embedded(x):
        return x.diagonal(offset, *dims).diag_embed(offset, *dims)

    x, parts, roots = make_batch(storage, grad=True)
    for fn in (doubled, embedded):
        assert_sequences(fn(x), on_each(fn, parts), roots)
