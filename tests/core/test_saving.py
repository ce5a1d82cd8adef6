import copy
import io
import pickle
import pickletools

import pytest
import torch
from torch import nn

import njt
from tests.support import assert_sequences, gapped, packed, sequences

FORMS = [
    lambda x: x,
    lambda x: x.mT,
    lambda x: x[:, 1:],
    lambda x: x[:, ::2],
    lambda x: x[:, :, :1] * x[:, 1:, :1].mT,
    lambda x: (x[:, :, :1] * x[:, 1:, :1].mT).unsqueeze(2).transpose(1, 3),
]


def through_a_file(value, map_location=None, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    # Torch 2.16 opens its older container only with weights_only=False.
    is_zip = options.get("_use_new_zipfile_serialization", True)
    return torch.load(file, map_location, weights_only=is_zip)


COPIERS = [through_a_file, lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy, copy.copy]
COPIERS.append(lambda x: through_a_file(x, _use_new_zipfile_serialization=False))


@pytest.mark.parametrize("duplicate", COPIERS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [packed, gapped])
def test_round_trip(duplicate, form, build):
    x = form(build(sequences())).requires_grad_()
    result = duplicate(x)
    assert result.shape == x.shape and result.requires_grad and result.is_leaf
    assert_sequences(result, [form(part[None])[0] for part in sequences()])


@pytest.mark.parametrize("duplicate", COPIERS[:3])
def test_a_parameter_stays_one_and_gets_its_own_memory(duplicate):
    original = nn.Parameter(packed(sequences()))
    result = duplicate(original)
    assert isinstance(result, nn.Parameter)
    result.detach().zero_()
    assert_sequences(original, sequences())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [packed, gapped])
def test_loading_to_the_meta_device_keeps_the_lengths(form, build):
    x = form(build(sequences()))
    result = through_a_file(x, "meta")
    assert result.is_meta and result.shape == x.shape


@pytest.mark.parametrize("duplicate", [*COPIERS[:2], *COPIERS[3:]])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.clone])
def test_attributes_are_kept(duplicate, kind):
    x = kind(packed(sequences()))
    x.no_decay, x._group = True, "embeddings"
    (x * 2).mT.sum()
    result = duplicate(x)
    assert (result.no_decay, result._group) == (True, "embeddings")


def test_the_stored_form_names_one_public_function():
    stream = pickle.dumps(packed(sequences()), protocol=2)
    names = {name for op, name, _ in pickletools.genops(stream) if op.name == "GLOBAL"}
    assert {name for name in names if "njt" in name} == {"njt rebuild"}


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        (0, {"offsets": torch.tensor([0, 2, 99])}, r"offsets\[2\] is 99"),
        (0, {"lengths": torch.tensor([3, 5, 0, 3])}, "sequence 0 starts at 0 with length 3"),
        (0, {"offsets": b"short"}, "cut short"),
        (0, {"attributes": {"_layout": None}}, "a name that njt uses"),
        (0, {"dims": (7,)}, "out of range"),
        (0, {"values": None}, "field 'values'"),
        (4, {"minor_offsets": torch.tensor([0, 9, 9, 9, 9])}, "lengths do not fit"),
        (4, {"offsets": torch.tensor([0, 2**62, 2**62, 2**62, 2**62])}, "damaged"),
        (4, {"dims": (2, 1)}, "do not fit"),
    ],
)
def test_a_damaged_file_is_refused(form, damage, message):
    _, (version, state) = FORMS[form](packed(sequences())).__reduce_ex__(2)
    with pytest.raises(RuntimeError, match=message):
        njt.rebuild(version, state | damage)


def test_a_newer_file_asks_for_an_upgrade():
    with pytest.raises(RuntimeError, match="format 4 by a newer njt"):
        njt.rebuild(4, {})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [packed, gapped])
def test_a_slice_with_no_sequences_loads(form, build):
    empty = form(build(sequences()))[9:]
    loaded = through_a_file(empty)
    assert (len(loaded), loaded.ndim, loaded.numel()) == (0, empty.ndim, 0)


def test_to_dlpack_raises():
    x = packed(sequences())
    for batch in x, x[:, 1:], x.detach().requires_grad_() * 2:
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.to_dlpack(batch)
