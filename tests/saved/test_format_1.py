"""What users saved with the release that wrote format 1 still opens, whole."""

import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import njt
from tests.saved import objects
from tests.saved.objects import FORMS, sequences
from tests.support import assert_sequences

FOLDER = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((FOLDER / "objects.pkl").read_bytes())


def test_small_batches():
    saved = torch.load(FOLDER / "small_batches.pt")
    assert saved["packed"].tolist() == [[1, 2], [], [3]]
    assert saved["gaps"].tolist() == [[1.0], [3.0, 4.0]]
    assert saved["gaps"].values().tolist() == [0.0, 1.0, 2.0, 3.0, 4.0]
    assert saved["ragged_last"].tolist() == [[[0], [1]], [[2, 4], [3, 5]]]
    assert saved["two_ragged_dims"].tolist() == [[[1, 2], [2, 4]], [], [[9]]]
    assert isinstance(saved["parameter"], nn.Parameter) and saved["parameter"].requires_grad


@pytest.mark.parametrize("name", FORMS)
def test_batches(pickled, name):
    for batches in (torch.load(FOLDER / "batches.pt"), pickled["batches"]):
        assert_sequences(batches[name], [FORMS[name](part[None])[0] for part in sequences()])
        assert isinstance(batches["parameter"], nn.Parameter)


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


def test_shapes(pickled):
    assert pickled["shape"] == njt.nested_tensor(sequences()).shape
    assert_sequences(torch.ones(pickled["shape"]), [torch.ones(n, 8) for n in objects.LENGTHS])
    doubled = torch.ones(4, pickled["twice the length"])
    assert doubled.lengths().tolist() == [2 * n for n in objects.LENGTHS]


def test_a_sampler_goes_on_with_its_epoch(pickled):
    sampler = pickled["sampler"]
    assert list(sampler) == pickled["sampler's steps"]
    sampler.set_epoch(3)
    assert all(sum(objects.SAMPLER_LENGTHS[at] for at in step) <= 12 for step in sampler)


def test_attention_s_records(pickled):
    assert type(pickled["request"]) is njt.AuxRequest and pickled["request"] == (True, False)
    assert type(pickled["aux"]) is njt.AuxOutput and pickled["aux"].max_scores is None
    lse = [(part @ part.T / 8**0.5).logsumexp(1)[None] for part in sequences()]
    assert_sequences(pickled["aux"].lse, lse)
    assert str(pickled["explanation"]).startswith("Attention runs on the math backend\n  not")


def test_public_functions_and_classes(pickled):
    assert len(pickled["public"]) == 27
    assert pickled["public"].items() <= objects.public_objects().items()


def test_a_pickle_opens_before_njt_is_imported():
    script = f"import pickle; pickle.load(open({str(FOLDER / 'objects.pkl')!r}, 'rb'))"
    subprocess.run([sys.executable, "-c", script], cwd=FOLDER.parents[2], check=True)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_an_unpadded_model(name):
    model = torch.load(FOLDER / "unpadded_models.pt", weights_only=False)[name]
    stock = objects.tiny_models()[name]
    expected = [stock(torch.tensor([ids]))[0][0] for ids in objects.TOKEN_IDS]
    assert_sequences(model(njt.nested_tensor(objects.TOKEN_IDS))[0], expected)
    assert_close(njt.hf.restore(model)(torch.tensor(objects.TOKEN_IDS[:1]))[0][0], expected[0])


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(decomposed):
    program = torch.export.load(FOLDER / "program.pt2")
    if decomposed:
        program = program.run_decompositions(njt.decomposition_table())
    parts = sequences((4, 1, 6, 2))
    x = njt.nested_tensor(parts)

    def alone(part):
        features = objects.pooled_features(part, F.pad(part, (0, 0, 0, 7 - part.shape[1])))
        return *features, F.scaled_dot_product_attention(part, part, part, is_causal=True).sum(1)

    expected = [torch.cat(results) for results in zip(*(alone(part[None]) for part in parts))]
    assert_close(list(program.module()(x.values(), x.offsets())), expected)


@pytest.mark.parametrize("line", (FOLDER / "schemas.txt").read_text().splitlines())
def test_a_kernel_op_only_gains_optional_trailing_arguments(line):
    released = torch._C.parse_schema(line)
    current = getattr(torch.ops.njt, released.name.removeprefix("njt::")).default._schema
    assert current.is_backward_compatible_with(released)
