"""What users saved with the releases that wrote formats 1 and 2 still opens, whole."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import njt
from tests.saved import models, objects
from tests.saved.objects import FORMS, sequences
from tests.support import assert_sequences

FORMAT_1, FORMAT_2 = FOLDERS = [Path(__file__).parent / f"format_{version}" for version in (1, 2)]
SCHEMAS = {line for folder in FOLDERS for line in (folder / "schemas.txt").read_text().splitlines()}


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(scope="module")
def pickled(folder):
    return pickle.loads((folder / "objects.pkl").read_bytes())


@pytest.mark.parametrize("name", FORMS)
def test_batches(folder, pickled, name):
    for batches in (torch.load(folder / "batches.pt"), pickled["batches"]):
        assert_sequences(batches[name], [FORMS[name](part[None])[0] for part in sequences()])
        assert isinstance(batches["parameter"], nn.Parameter)


@pytest.mark.parametrize("file", ["batches.pt", "older_container.pt"])
def test_attributes_in_both_containers(file):
    batches = torch.load(FORMAT_2 / file, weights_only=file == "batches.pt")
    assert batches["parameter"].no_decay is True and batches["gaps"].source == {"shard": 3}
    for name, form in FORMS.items():
        assert_sequences(batches[name], [form(part[None])[0] for part in sequences()])


def test_the_meta_device_keeps_the_lengths():
    on_meta, on_cpu = (torch.load(FORMAT_2 / "batches.pt", device) for device in ("meta", "cpu"))
    assert all(
        on_meta[name].is_meta and on_meta[name].shape == on_cpu[name].shape for name in FORMS
    )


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


def test_public_functions_and_classes(folder, pickled):
    assert len(pickled["public"]) == (27 if folder is FORMAT_1 else 33)
    assert pickled["public"].items() <= objects.public_objects().items()


def test_a_pickle_opens_before_njt_is_imported(folder):
    script = f"import pickle; pickle.load(open({str(folder / 'objects.pkl')!r}, 'rb'))"
    subprocess.run([sys.executable, "-c", script], cwd=folder.parents[2], check=True)


def test_a_collated_dataclass():
    batch = pickle.loads((FORMAT_2 / "objects.pkl").read_bytes())["collated"]
    assert isinstance(batch, models.Sample) and batch.label.tolist() == [0, 1, 2, 3]
    assert_sequences(batch.tokens, sequences())


@pytest.mark.parametrize("name", models.dense_callables())
def test_a_vectorized_module_or_function(name):
    vectorized = torch.load(FORMAT_2 / "vectorized.pt", weights_only=False)[name]
    dense, _ = models.dense_callables()[name]
    expected = [dense(part[None])[0] for part in sequences()]
    for each in vectorized, pickle.loads(pickle.dumps(vectorized)):
        assert_sequences(each(njt.nested_tensor(sequences())), expected)
    assert_close(vectorized(sequences()[1][None])[0], expected[1])


@pytest.mark.parametrize(
    ("version", "name"), [(1, "bert"), (1, "gpt2"), (2, "bert"), (2, "gpt2"), (2, "dynamic rope")]
)
def test_an_unpadded_model(version, name):
    folder = FOLDERS[version - 1]
    model = torch.load(folder / "unpadded_models.pt", weights_only=False)[name]
    stock = objects.tiny_models()[name]
    expected = [copy.deepcopy(stock)(torch.tensor([ids]))[0][0] for ids in objects.TOKEN_IDS]
    assert_sequences(model(njt.nested_tensor(objects.TOKEN_IDS))[0], expected)
    assert_close(njt.hf.restore(model)(torch.tensor(objects.TOKEN_IDS[:1]))[0][0], expected[0])


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(folder, decomposed):
    program = torch.export.load(folder / "program.pt2")
    if decomposed:
        program = program.run_decompositions(njt.decomposition_table())
    parts = sequences((4, 1, 6, 2))
    x = njt.nested_tensor(parts)

    def alone(part):
        features = objects.pooled_features(part, F.pad(part, (0, 0, 0, 7 - part.shape[1])))
        return *features, F.scaled_dot_product_attention(part, part, part, is_causal=True).sum(1)

    expected = [torch.cat(results) for results in zip(*(alone(part[None]) for part in parts))]
    assert_close(list(program.module()(x.values(), x.offsets())), expected)


@pytest.mark.parametrize("line", sorted(SCHEMAS))
def test_a_kernel_op_only_gains_optional_trailing_arguments(line):
    released = torch._C.parse_schema(line)
    current = getattr(torch.ops.njt, released.name.removeprefix("njt::")).default._schema
    assert current.is_backward_compatible_with(released)
