"""What only format 1 needs: it holds its indices as tensors."""

import io
from pathlib import Path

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
    with pytest.raises(NotImplementedError, match=r"njt\.load_format_1"):
        torch.load(FOLDER / "batches.pt", "meta")
    saved = njt.load_format_1(FOLDER / "batches.pt", "meta")
    for name, form in FORMS.items():
        want = [form(part[None])[0].shape for part in sequences()]
        assert saved[name].is_meta and [part.shape for part in saved[name]] == want
    x = torch.load(FOLDER / "packed.pt", "meta")
    assert x.is_meta and x.sum(1).shape == (4, 8)


def test_the_older_container_opens_with_the_function_that_its_error_names():
    path = FOLDER / "older_container.pt"
    with pytest.raises(RuntimeError, match=r"njt\.load_format_1"):
        torch.load(path, weights_only=False)
    file = io.BytesIO(b"before" + path.read_bytes())
    file.seek(len(b"before"))
    for source in path, file:
        saved = njt.load_format_1(source, weights_only=False)
        for name, form in FORMS.items():
            assert_sequences(saved[name], [form(part[None])[0] for part in sequences()])
