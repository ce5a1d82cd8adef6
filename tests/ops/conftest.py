import random

import pytest
import torch

import njt
from njt.ops.common.windows import sliding


@pytest.fixture
def strict_and_seeded():
    """A rule that would loop over the sequences raises instead."""
    torch.manual_seed(0)
    with njt.strict():
        yield


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture(params=["set apart", "by length class"])
def both_window_routes(request, monkeypatch):
    if request.param == "by length class":
        monkeypatch.setattr(sliding, "FREE_FILLER", -(2**40))
