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
