import pytest
import torch

from njt.attention import facts


@pytest.fixture(autouse=True)
def alike_on_every_processor(monkeypatch):
    monkeypatch.setattr(facts, "has_matrix_units", lambda: False)


@pytest.fixture(autouse=True)
def seeded_and_uncompiled():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
