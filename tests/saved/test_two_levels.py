"""What users saved with the release that wrote format 3 still opens, whole."""

import pickle
from pathlib import Path

import pytest
import torch

import njt
from tests.saved.objects import DOCUMENTS, FORMS, sequences
from tests.support import assert_sequences

FOLDER = Path(__file__).parent / "format_3"
LOADERS = {
    "zip": lambda: torch.load(FOLDER / "batches.pt"),
    "older container": lambda: torch.load(FOLDER / "older_container.pt", weights_only=False),
    "pickle": lambda: pickle.loads((FOLDER / "objects.pkl").read_bytes())["batches"],
}


@pytest.mark.parametrize("container", LOADERS)
def test_batches(container):
    batches = LOADERS[container]()
    assert batches["requires grad"].requires_grad and not batches["packed"].requires_grad
    for name, form in FORMS.items():
        assert type(batches[name]) is njt.TwoLevelTensor
        assert batches[name].lengths(1).tolist() == [len(sequences()[at]) for at in DOCUMENTS]
        assert_sequences(batches[name].values(), [form(part[None])[0] for part in sequences()])


def test_a_shape():
    saved = pickle.loads((FOLDER / "objects.pkl").read_bytes())
    assert saved["shape"] == saved["batches"]["packed"].shape
