"""The distribution of random draws."""

import pytest
import torch

import njt


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_positions_by_their_weights(replacement):
    torch.manual_seed(0)
    weights = [torch.tensor([1.0, 0.0, 3.0]), torch.tensor([0.0, 5.0, 2.0, 3.0, 0.0])]
    drawn = torch.multinomial(njt.nested_tensor(weights).repeat(4000, 1), 2, replacement)
    for at, own in enumerate(weights):
        shares = drawn[at::2, 0].bincount(minlength=len(own)) / 4000
        torch.testing.assert_close(shares, own / own.sum(), atol=0.03, rtol=0)
        assert (own[drawn[at::2]] > 0).all()
    assert bool((drawn[:, 0] == drawn[:, 1]).any()) == replacement
    with pytest.raises(RuntimeError, match="sequence 1"):
        torch.multinomial(njt.nested_tensor([[1.0], [0.0, 0.0]]), 1, replacement)
