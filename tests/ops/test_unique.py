"""`unique` and `unique_consecutive`, beyond the op database."""

import pytest
import torch

import njt


def test_nan_is_refused_by_unique_and_is_its_own_run():
    x = njt.nested_tensor([[1.0, 1.0], [1.0, torch.nan, torch.nan]])
    with pytest.raises(RuntimeError, match=r"torch.unique\(jagged.*NaN.*sequence 1"):
        torch.unique(x, dim=1)
    counts = [part.unique_consecutive(return_counts=True, dim=0)[1].tolist() for part in x]
    assert x.unique_consecutive(return_counts=True, dim=1)[1].tolist() == counts


def test_runs_need_a_dim():
    with pytest.raises(RuntimeError, match="span two sequences"):
        njt.nested_tensor([[1], [1, 2]]).unique_consecutive()
