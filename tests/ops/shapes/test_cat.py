"""`cat` and `stack`."""

import pytest
import torch

from tests.support import LONG, WITH_EMPTY, assert_along_every_dim, assert_sequences, make_batch

ON_ANY_LENGTHS = {
    "cat": lambda x, dim: torch.cat([x, x.tensor_split(2, dim)[1] * 2], dim),
    "stack": lambda x, dim: torch.stack([x, -x], dim),
}


@pytest.mark.parametrize("name", ON_ANY_LENGTHS)
def test_along_every_dim(name):
    assert_along_every_dim(ON_ANY_LENGTHS[name], WITH_EMPTY)


def test_cat_with_a_regular_part_along_every_dim():
    assert_along_every_dim(lambda x, dim: torch.cat([x.narrow(dim, 1, 2), x], dim), LONG)


def test_cat_takes_a_shared_token_and_an_empty_cache():
    x, parts, _ = make_batch("gaps")
    token = torch.ones(1, 1, 4, 3)
    expected = [torch.cat([token[0], part]) for part in parts]
    assert_sequences(torch.cat([torch.tensor([]), token, x], 1), expected)
