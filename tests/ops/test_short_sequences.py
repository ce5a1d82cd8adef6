"""An error names the sequence that is too short for the op."""

import pytest
import torch
import torch.nn.functional as F

import njt
from tests.support import random_batch, random_dense

ALL = slice(None)
ONES = torch.ones(3, dtype=torch.int64)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:, 1],
        lambda x: x[:, -2],
        lambda x: x[:, [0, 1]],
        lambda x: x[torch.arange(3), ONES],
        lambda x: x.__setitem__((ALL, 1), 0.0),
        lambda x: x.index_select(1, ONES),
        lambda x: x.index_fill_(1, ONES, 0.0),
        lambda x: x.index_add_(1, ONES, torch.ones(3, 3)),
        lambda x: x.gather(1, ONES[:, None]),
        lambda x: x.gather(1, torch.tensor([[0], [-1], [0]])),
        lambda x: x.scatter_(1, ONES[:, None], 0.0),
        lambda x: x.narrow(1, 1, 1),
        lambda x: x.unfold(1, 2, 2),
        lambda x: x.chunk(2, 1),
        lambda x: torch.zeros(4)[x.long() % 4 + 9 * (x == 4)],
    ],
)
def test_a_short_sequence_is_named_and_nothing_changes(call):
    rows = [[1.0, 2.0, 3.0], [4.0], [5.0, 6.0]]
    x = njt.nested_tensor(rows)
    with pytest.raises((IndexError, RuntimeError), match="sequence 1"):
        call(x)
    assert x.tolist() == rows


@pytest.mark.usefixtures("strict_and_seeded")
def test_a_sequence_that_is_too_short_is_named():
    x = random_batch((2, None), (5, 2, 4))
    with pytest.raises(RuntimeError, match="at least 3, but sequence 1 has length 2"):
        F.conv1d(x, random_dense(2, 2, 3))
    with pytest.raises(RuntimeError, match="sequence 1 has length 0"):
        F.interpolate(x, scale_factor=0.4)
    with pytest.raises(RuntimeError, match=r"pass x.transpose\(1, 2\)"):
        F.conv1d(x.mT, random_dense(2, 2, 1))
