"""`cdist`, between batches and to dense points."""

import pytest
import torch

from tests.support import assert_per_sequence, random_batch, random_dense
from tests.support.products import RAGGED_LENGTHS

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


@pytest.mark.parametrize("p", [0, 1, 2, 3, float("inf")])
@pytest.mark.parametrize("width", [3, 12])
def test_cdist_matches_dense(p, width):
    x, y = (
        random_batch((None, width), RAGGED_LENGTHS["i"]),
        random_batch((None, width), RAGGED_LENGTHS["j"]),
    )
    centres = random_dense(5, width)
    assert_per_sequence(lambda x, y: torch.cdist(x, y, p), x, y)
    assert_per_sequence(lambda x: torch.cdist(x, centres, p), x, parameters=[centres])
    assert_per_sequence(lambda x, y: torch.cdist(y, x, p), x, random_dense(4, 2, width))


def test_cdist_of_a_point_to_itself_is_tiny_with_a_finite_gradient():
    x = random_batch((None, 32), (4, 2), torch.float32)
    assert_per_sequence(lambda x: torch.cdist(x, x), x, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(None, 12), (2, None, 12), (None, 3, 12)], ids=str)
def test_near_points_far_from_the_origin(dtype, shape):
    x, y = (random_batch(shape, lengths, dtype, False) for lengths in ((3, 25, 0), (3, 25, 0)))
    x, y = ((t * 0.05 + 1e5).requires_grad_() for t in (x, y))
    assert_per_sequence(torch.cdist, x, y)
    centres = (torch.randn(4, 12, dtype=dtype) * 0.05 + 1e5).requires_grad_()
    assert_per_sequence(lambda x: torch.cdist(x, centres), x, parameters=[centres])


def test_a_point_at_infinity_beside_a_long_sequence():
    x, y = (random_batch((None, 12), lengths, grad=False) for lengths in ((3, 40), (4, 30)))
    x[0][1] = torch.inf
    assert_per_sequence(torch.cdist, x, y)
