"""Recurrent and hybrid models after `njt.hf.unpad`, against the stock model on each text alone."""

import copy
import functools
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import njt
from njt.hf import packed_forms
from njt.hf.packed_forms import run_packed
from tests.support.alone import gradients_of

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
HYBRID = {"num_hidden_layers": 2, "intermediate_size": 16}
HYBRID |= {"num_attention_heads": 2, "num_key_value_heads": 2}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 4}
MAMBA2 |= {"mamba_chunk_size": 8}
DELTA = HYBRID | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 4, "linear_value_head_dim": 6}
OWN = {
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | {"mlp_only_layers": [0, 1]},
    "falcon_mamba": {"state_size": 4},
    "jamba": HYBRID | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "bamba": HYBRID | MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": HYBRID | MAMBA2 | {"mamba_d_ssm": 32, "num_hidden_layers": 1},
}
FAMILIES = list(OWN)[:3]
LENGTHS = (5, 37, 2, 16, 33)  # less than the taps, a whole chunk, and two that go on to a third


def build(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | OWN[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a slow decay, so that a state reaches later chunks
            parameter.data.uniform_(-4, 0)
    return model


def texts_of(lengths=LENGTHS):
    return [torch.randint(3, 50, (n,)) for n in lengths]


def alone(model, texts):
    return [model(text[None], use_cache=False).logits[0] for text in texts]


def together(model, texts):
    """The convolution and the scan must each take all tokens in one call."""
    with njt.strict(), mock.patch.object(packed_forms, "run_packed", wraps=run_packed) as spy:
        logits = model(njt.nested_tensor(texts)).logits
    assert [call.args[1].total for call in spy.call_args_list].count(sum(map(len, texts))) == 2
    return list(logits.unbind())


def assert_same(got, expected, tolerance=1e-4):
    for a, b in zip(got, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * max(b.abs().max().item(), 1))


def assert_same_with_gradients(model, stock, texts):
    got, expected = together(model, texts), alone(stock, texts)
    assert_same(got, expected)
    assert_same(
        gradients_of(got, list(model.parameters())),
        gradients_of(expected, list(stock.parameters())),
    )


def padded(texts, side):
    masks = [torch.ones_like(text) for text in texts]
    ids, mask = (pad_sequence(x, True, padding_side=side) for x in (texts, masks))
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("route", ["packed", "vectorized"])
@pytest.mark.parametrize("kind", OWN)
def test_one_batch_with_gradients(kind, route):
    stock, texts = build(kind), texts_of()
    model = njt.hf.unpad(copy.deepcopy(stock))
    if route == "vectorized":
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    assert njt.hf.explain(model.base_model, njt.nested_tensor(texts)).route == route
    assert_same_with_gradients(model, stock, texts)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_loss_of_texts_with_a_common_prefix(kind):
    stock, (stem, *ends) = build(kind), texts_of((40, 3, 5, 4))
    model, texts = njt.hf.unpad(copy.deepcopy(stock)), [torch.cat([stem, end]) for end in ends]
    batch = padded(texts, "right")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    got, expected = (x(**batch, labels=labels, use_cache=False).loss for x in (model, stock))
    assert_same([got], [expected])
    assert_same(
        torch.autograd.grad(got, list(model.parameters())),
        torch.autograd.grad(expected, list(stock.parameters())),
    )


@pytest.mark.parametrize("kind", FAMILIES)
def test_training_with_checkpoints_after_inference_and_pickling(kind):
    stock, texts = build(kind).train(), texts_of((18, 3))
    model = pickle.loads(pickle.dumps(njt.hf.unpad(copy.deepcopy(stock))))
    with torch.inference_mode():
        together(model, texts)
    model.gradient_checkpointing_enable()
    assert_same_with_gradients(model, stock, texts)


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_long_texts_padding_and_documents(kind):
    model, texts = build(kind), texts_of((590, 64, 130, 1))
    expected = alone(model, texts)
    njt.hf.unpad(model)
    with njt.strict():
        logits = model(**padded(texts, "left")).logits
        assert_same([row[-len(text) :] for row, text in zip(logits, texts)], expected)
        ends = torch.tensor([0, 64, 194])
        logits = model(torch.cat(texts[1:3])[None], cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
    assert_same(logits[0].split([64, 130]), expected[1:3])


@pytest.mark.parametrize("marks", ["position_ids", "seq_idx"])
@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_flattened_texts_do_not_leak(kind, marks):
    model, texts = build(kind), texts_of((5, 1, 9, 3))
    collate = transformers.DataCollatorWithFlattening(
        return_position_ids=marks == "position_ids", return_seq_idx=marks == "seq_idx"
    )
    expected = alone(model, texts)
    result = njt.hf.unpad(model)(**collate([{"input_ids": text.tolist()} for text in texts]))
    assert_same(result.logits[0].split([5, 1, 9, 3]), expected)
    labels = torch.cat([text[1:] for text in texts])
    loss = torch.nn.functional.cross_entropy(torch.cat([x[:-1] for x in expected]), labels)
    assert_same([result.loss], [loss])


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_a_nan_stays_in_its_text(kind):
    model, texts = build(kind), [torch.randn(n, 16) for n in (20, 19, 21)]
    texts[1][-1] = torch.nan
    expected = [model(inputs_embeds=x[None]).logits[0] for x in texts[::2]]
    got = njt.hf.unpad(model)(inputs_embeds=njt.nested_tensor(texts)).logits.unbind()
    assert_same(got[::2], expected)


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_half_precision(kind):
    model, texts = build(kind), texts_of((18, 3))
    stock = copy.deepcopy(model)
    njt.hf.unpad(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(together(model, texts), alone(stock, texts), 0.05)
    assert_same(together(model.bfloat16(), texts), alone(stock.bfloat16(), texts), 0.05)


@pytest.mark.parametrize("kind", FAMILIES)
def test_generate(kind):
    model, batch = build(kind), padded(texts_of((4, 9)), "left")
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**batch, **options)
    assert torch.equal(njt.hf.unpad(model).generate(**batch, **options), expected)


@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "l2norm", "causal_conv1d_fn"])
@torch.no_grad()
def test_a_function_that_is_patched_later_runs(name, monkeypatch):
    stock, texts = build("qwen3_5_text"), texts_of((5, 7))
    model, file = njt.hf.unpad(copy.deepcopy(stock)), sys.modules[type(stock).__module__]
    before, original = together(model, texts), getattr(file, name)

    @functools.wraps(original)
    def patched(x, *args, **kwargs):
        return original(x.relu(), *args, **kwargs)

    monkeypatch.setattr(file, name, patched)
    expected = alone(stock, texts)
    assert not torch.allclose(before[0], expected[0], atol=1e-2)
    assert_same(model(njt.nested_tensor(texts)).logits.unbind(), expected)


@torch.no_grad()
def test_a_release_that_computes_something_else_runs_its_own_code(monkeypatch):
    stock, texts = build("qwen3_5_text"), texts_of((5, 7))
    model, file = njt.hf.unpad(copy.deepcopy(stock)), sys.modules[type(stock).__module__]
    together(njt.hf.unpad(copy.deepcopy(stock)), texts)
    monkeypatch.setattr(file.l2norm, "__code__", (lambda x, dim=-1, eps=0: x.tanh()).__code__)
    assert_same(model(njt.nested_tensor(texts)).logits.unbind(), alone(stock, texts))
