"""`gather`, `take_along_dim` and the scatters."""

import pytest
import torch

import njt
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


# The shapes of a sequence's source and index, and the dim to gather along.
BY_HEAD = {
    "pairs from features": lambda n: ((2, 3, n, 7), (1, 1, n, n), -1),
    "features": lambda n: ((3, n, 7), (1, n, 4), -1),
    "fewer heads than the source": lambda n: ((3, n, 7), (1, n, 4), -1),
    "one of two dims of heads": lambda n: ((2, 3, n, 7), (1, 3, n, 4), -1),
    "positions": lambda n: ((3, n, 7), (1, 2 * n, 1), -2),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", BY_HEAD)
def test_an_expanded_index_gathers_as_in_dense_code(name, trains):
    torch.manual_seed(0)
    shapes, dim = [BY_HEAD[name](n) for n in (3, 0, 5, 1)], BY_HEAD[name](1)[2]
    leaves = [torch.randn(s[-2], *s[:-2], s[-1], requires_grad=trains) for s, _, _ in shapes]
    indices = [torch.randint(max(source[dim], 1), index) for source, index, _ in shapes]
    heads = [2] if name.startswith("fewer") else shapes[0][0][:-2]
    sizes = *heads, -1, 7 if dim == -2 else -1
    expected = [x.movedim(0, -2).gather(dim, i.expand(sizes)) for x, i in zip(leaves, indices)]
    source, index = njt.as_nested_tensor(leaves).movedim(1, -2), njt.nested_tensor(indices)
    actual = source.gather(dim, index.expand(-1, *sizes)).unbind()
    torch.testing.assert_close(list(actual), expected)
    if trains:
        losses = (sum(x.square().sum() for x in each) for each in (actual, expected))
        torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


def test_an_expanded_index_out_of_range_names_its_sequence():
    source = njt.nested_tensor([torch.zeros(3, n, 7) for n in (2, 4)])
    index = njt.nested_tensor([torch.full((1, n, 2), n + 3) for n in (2, 4)])
    with pytest.raises(IndexError, match="sequence 1"):
        source.gather(-1, index.expand(-1, 3, -1, -1))
