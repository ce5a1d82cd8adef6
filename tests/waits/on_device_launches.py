"""How many ops one layer launches, and that padded groups give what dense code does."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import njt
from njt.kernels.common.host_lengths import attached_to
from opinfo.waits.device import DEVICE, counting
from opinfo.waits.fused_attention import fused_attention
from tests.waits.support import batch, waits

LENGTHS = torch.linspace(4, 105, 32).long()[torch.arange(32) * 7 % 32]
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
MODELS = {
    "BERT": ("BertModel", SIZES),
    "MPNet": ("MPNetModel", SIZES),
    "T5": ("T5EncoderModel", {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 32}),
    "DeBERTa-v2": ("DebertaV2Model", SIZES),
    "relative DeBERTa-v2": ("DebertaV2Model", SIZES | RELATIVE),
}


def launches_of_a_layer(name, trains, prepare):
    kind, counts = getattr(transformers, MODELS[name][0]), []
    mask = (torch.arange(105) < LENGTHS[:, None]).long()
    ids, mask = (mask * 7).to(DEVICE), mask.to(DEVICE)
    for layers in 2, 3:
        config = kind.config_class(**MODELS[name][1], vocab_size=9, num_hidden_layers=layers)
        model = prepare(kind(config).to(DEVICE).train(trains))
        for _ in range(2):  # `unpad` checks a model at its first call
            model.zero_grad()
            with fused_attention(), counting() as launches, torch.set_grad_enabled(trains):
                states = model(ids, attention_mask=mask)[0]
                if trains:
                    states.sum().backward()
        counts.append(len(launches))
    return counts[1] - counts[0]


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", MODELS)
def test_a_layer_launches_at_most_twice_the_stock_ops_and_twenty(name, trains):
    stock = launches_of_a_layer(name, trains, lambda model: model)
    assert launches_of_a_layer(name, trains, njt.hf.unpad) <= 2 * stock + 20


def by_math(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


PROGRAMS = {
    "written out": lambda x: (x @ x.mT).softmax(-1) @ x,
    "a matrix for each sequence": lambda x: x @ (x.mT @ x) / 99,
    "fused": lambda x: F.scaled_dot_product_attention(x, x, x),
    "causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "pair bias": lambda x: F.scaled_dot_product_attention(x, x, x, (x @ x.mT).sin()),
    "math": by_math,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("lengths", [(5, 9, 3), (2, 0, 70, *[1] * 20)], ids=["even", "skewed"])
def test_a_kept_plan_serves_later_calls_and_nothing_waits(name, lengths):
    parts = [torch.randn(n, 2, 4, requires_grad=True) for n in lengths]
    x, program = njt.as_nested_tensor(parts).to(DEVICE).transpose(1, 2), PROGRAMS[name]
    with torch.inference_mode(), counting() as first:
        program(x)
    with torch.no_grad(), counting() as second:
        program(x)
    assert len(second) < len(first)
    with waits(0):
        result = program(x)
    got = result.cpu().unbind()
    expected = [program(part.transpose(0, 1)[None])[0] for part in parts]
    totals = [sum(part.sin().sum() for part in side) for side in (got, expected)]
    assert_close(list(got), expected, rtol=1e-4, atol=1e-4)
    assert_close(*(torch.autograd.grad(total, parts) for total in totals), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", PROGRAMS)
def test_plans_go_with_their_batch(name):
    x = batch([torch.randn(n, 2, 4) for n in (5, 9)]).transpose(1, 2)
    plans = weakref.ref(attached_to(x._layout.ragged.offsets))
    gc.disable()  # a cycle would hold the device's memory until a collection
    try:
        PROGRAMS[name](x)
        del x
        assert plans() is None
    finally:
        gc.enable()
