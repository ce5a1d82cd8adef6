"""`diff` and the trapezoid rule."""

import pytest
import torch

import njt
from tests.support import WITH_EMPTY, assert_along_every_dim, assert_sequences


def test_diff_along_every_dim():
    assert_along_every_dim(lambda x, dim: x.diff(2, dim), WITH_EMPTY)


@pytest.mark.parametrize("rule", [torch.trapezoid, torch.cumulative_trapezoid])
def test_float16_does_not_overflow_on_the_way(rule):
    parts = [torch.full((n,), 30000.0, dtype=torch.float16) for n in (2, 3)]
    found = rule(njt.nested_tensor(parts), dx=0.5)
    assert_sequences(found, [rule(part.double(), dx=0.5).half() for part in parts])
