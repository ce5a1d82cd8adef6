"""What only format 1 needs: it holds its indices as tensors."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import njt
from tests.saved.objects import FORMS, sequences
from tests.support import assert_sequences

FOLDER = Path(__file__).parent / "format_1"


def test_small_batches():
    saved = torch.load(FOLDER / "small_batches.pt")
    assert saved["packed"].tolist() == [[1, 2], [], [3]]
    assert saved["gaps"].tolist() == [[1.0], [3.0, 4.0]]
    assert saved["gaps"].values().tolist() == [0.0, 1.0, 2.0, 3.0, 4.0]
    assert saved["ragged_last"].tolist() == [[[0], [1]], [[2, 4], [3, 5]]]
    assert saved["two_ragged_dims"].tolist() == [[[1, 2], [2, 4]], [], [[9]]]
    assert isinstance(saved["parameter"], nn.Parameter) and saved["parameter"].requires_grad


def test_loading_to_the_meta_device():
    with pytest.raises(NotImplementedError, match=r"load it to the CPU, and use to\('meta'\)"):
        torch.load(FOLDER / "batches.pt", "meta")
    x = torch.load(FOLDER / "packed.pt", "meta")
    assert x.is_meta and x.sum(1).shape == (4, 8)


def test_the_older_container_opens_by_the_recipe_in_its_error():
    with pytest.raises(RuntimeError, match="_use_new_zipfile_serialization=False"):
        torch.load(FOLDER / "older_container.pt", weights_only=False)
    with mock.patch("njt.rebuild", lambda *args: args):
        saved = torch.load(FOLDER / "older_container.pt", weights_only=False)
    for name, form in FORMS.items():
        assert_sequences(njt.rebuild(*saved[name]), [form(part[None])[0] for part in sequences()])
