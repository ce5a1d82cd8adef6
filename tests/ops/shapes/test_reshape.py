"""Two ragged dims in every order, among fixed dims."""

from itertools import combinations, permutations

import pytest
import torch
from torch.testing import assert_close

import njt

SIDES = ((4, 6), (6, 2), (2, 4))
BUILDS = {
    "permuted": lambda parts, order: njt.as_nested_tensor(parts).permute(
        0, *[d + 1 for d in order]
    ),
    "built so": lambda parts, order: njt.as_nested_tensor([p.permute(order) for p in parts]),
    "sliced": lambda parts, order: njt.as_nested_tensor(
        [torch.nn.functional.pad(part, (1, 0, 1, 0)) for part in parts]
    )[..., 1:, 1:].permute(0, *[d + 1 for d in order]),
}


def reshapes(ndim):
    for start, end in combinations(range(1, ndim), 2):
        yield lambda x, start=start, end=end: x.flatten(start, end)
    for shape in (-1,), (-1, 2), (2, -1), (3, -1, 2), (6, -1), (1, -1, 6):
        yield lambda x, shape=shape: x.reshape(x.shape[0], *shape)
    for dim in range(1, ndim):
        yield lambda x, dim=dim: x.unflatten(dim, (1, -1))


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_a_reshape_keeps_the_order_of_the_elements(build, order):
    parts = [torch.randn(2, 3, *sides, dtype=torch.float64, requires_grad=True) for sides in SIDES]
    alone = [part.permute(order)[None] for part in parts]
    for reshape in reshapes(5):
        got = reshape(BUILDS[build](parts, order)).unbind()
        wanted = [reshape(each)[0] for each in alone]
        assert_close(got, wanted)
        weights = [torch.randn_like(each) for each in wanted]
        assert_close(*(torch.autograd.grad(side, parts, weights) for side in (got, wanted)))
    x = BUILDS[build](parts, order)
    assert_close(x.reshape(-1, 2), torch.cat([each.reshape(-1, 2) for each in alone]))


@pytest.mark.parametrize("shape", [(2, -1), (-1,)])
def test_no_view_merges_two_ragged_dims_around_a_fixed_one(shape):
    x = njt.nested_tensor([torch.randn(3, 2, 4), torch.randn(5, 2, 2)])
    with pytest.raises(RuntimeError, match="use reshape"):
        x.view(shape)


def test_a_reshape_that_may_be_a_view_when_dense_refuses_changes():
    x = njt.nested_tensor([torch.randn(3, 2, 4), torch.randn(5, 2, 2)])
    flat = x.flatten(1)
    with pytest.raises(RuntimeError, match="would not reach its base"):
        flat.zero_()
    x.zero_()
    with pytest.raises(RuntimeError, match="its base has changed"):
        flat.sum()


@pytest.mark.parametrize("sizes", [(2, -1), (-1, 2), (-1,)])
def test_unflatten_infers_the_lengths_without_elements(sizes):
    given = [torch.zeros(n, 0) for n in (4, 2)]
    got = njt.nested_tensor(given).unflatten(1, sizes)
    assert [each.shape for each in got] == [each.unflatten(0, sizes).shape for each in given]
