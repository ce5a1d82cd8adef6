"""`njt.linear_scan`, beyond the op database."""

import pytest
import torch
from torch.testing import assert_close

import njt
from opinfo.families.linear_scan import step_by_step
from tests.support import assert_sequences, random_dense


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_dense_operands(dim):
    a, b = random_dense(4, 1), random_dense(3, 4, 5)
    wanted = step_by_step(a, b, dim, True)
    assert_sequences(njt.linear_scan(a, b, dim, reverse=True), wanted, [a, b])


def test_a_discount_is_not_rounded_to_16_bits():
    rewards = njt.nested_tensor([torch.ones(2000), torch.ones(1)], dtype=torch.bfloat16)
    returns = njt.linear_scan(0.999, rewards, reverse=True)[:, 0]
    assert_close(returns, torch.tensor([(1 - 0.999**2000) / 0.001, 1]).bfloat16())


def test_the_first_factor_and_the_neighbours_do_not_matter():
    a = njt.nested_tensor([[torch.nan, 2.0], [1.0], [torch.inf, 3.0]])
    b = njt.nested_tensor([[1.0, 1.0], [torch.nan], [1.0, 1.0]])
    h = njt.linear_scan(a, b).tolist()
    assert (h[0], h[2]) == ([1, 3], [1, 4])


def test_the_result_is_no_view():
    for b in (random_dense(2, 3), njt.nested_tensor([[1.0], [2.0, 3.0]], requires_grad=True)):
        h, seen = njt.linear_scan(0.5, b), []
        h.register_hook(seen.append)
        h.mul_(2).sum().backward()
        assert (seen[0] == 2).all()
