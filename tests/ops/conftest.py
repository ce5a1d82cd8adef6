import random

import pytest
import torch

import njt


@pytest.fixture
def strict_and_seeded():
    """A rule that would loop over the sequences raises instead."""
    torch.manual_seed(0)
    with njt.strict():
        yield


@pytest.fixture
def rng():
    return random.Random(0)
