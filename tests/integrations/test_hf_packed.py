"""The packed route must be invisible: whatever changes after a call, the next one follows it."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt.hf import proof
from tests.support.alone import gradients_of
from tests.support.tiny_transformers import CLOSE, padded, pair, random_ids


def route_of(model, **inputs):
    return njt.hf.explain(model, **inputs or padded(random_ids())).route


def assert_as_alone(stock, model, ids=None):
    ids = ids or random_ids()
    results = []
    for one, outputs in (
        (stock, [stock(sequence[None])[0][0] for sequence in ids]),
        (model, list(model(njt.nested_tensor(ids))[0].unbind())),
    ):
        weights = [weight for weight in one.parameters() if weight.requires_grad]
        results.append((outputs, gradients_of(outputs, weights)))
    assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    "BertModel RobertaForMaskedLM AlbertModel GPT2LMHeadModel LlamaForCausalLM Gemma2Model "
    "MixtralForCausalLM GptOssModel ModernBertModel LlamaForSequenceClassification".split(),
)
def test_stock_models_run_packed(name):
    stock, model = pair(name)
    assert route_of(model) == "packed"
    assert_as_alone(stock, model)


def running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


class Mixer(nn.Module):
    def forward(self, x):
        return running_mean(x)


def change_class(model):
    model.layers[0].mlp.__class__ = Mixer


CHANGES = {
    "hook": lambda m: m.layers[0].mlp.register_forward_hook(lambda *call: running_mean(call[2])),
    "pre-hook": lambda m: m.norm.register_forward_pre_hook(lambda _, args: args[0].flip(1)),
    "forward": lambda m: setattr(m.layers[1].mlp, "forward", running_mean),
    "submodule": lambda m: setattr(m.layers[0], "mlp", Mixer()),
    "stock submodule": lambda m: setattr(m.layers[0].mlp, "act_fn", nn.Softmax(1)),
    "child of the model": lambda m: setattr(m, "norm", nn.Softmax(1)),
    "class": change_class,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_followed(change):
    stock, model = pair("LlamaModel")
    assert route_of(model) == "packed"
    for one in stock, model:
        CHANGES[change](one)
    assert route_of(model) == "vectorized"
    assert_as_alone(stock, model)


def test_an_attribute_and_the_config_are_followed():
    stock, model = pair("Gemma2Model")
    for one in stock, model:
        one.layers[0].mlp.act_fn = nn.Softmax(-1)
    assert route_of(model) == "packed"
    for one in stock, model:
        one.config.sliding_window = 2
    assert route_of(model) == "packed"
    assert_as_alone(stock, model)
    for one in stock, model:
        one.layers[0].mlp.act_fn.dim = 1
    assert_as_alone(stock, model)


@pytest.mark.parametrize("owner", ["LlamaMLP.forward", "rotate_half"])
def test_patched_code_is_followed(monkeypatch, owner):
    stock, model = pair("LlamaModel")
    assert route_of(model) == "packed"
    name = f"transformers.models.llama.modeling_llama.{owner}"
    monkeypatch.setattr(name, lambda *args: args[-1].cumsum(-2))
    assert_as_alone(stock, model)


def test_a_hook_for_all_modules_is_followed():
    def mix(module, _, output):
        return running_mean(output) if isinstance(module, nn.Embedding) else None

    stock, model = pair("LlamaModel")
    assert route_of(model) == "packed"
    with nn.modules.module.register_module_forward_hook(mix):
        assert_as_alone(stock, model)
    assert route_of(model) == "packed"


def test_adapters_are_followed():
    import peft

    stock, model = pair("LlamaForCausalLM")
    assert route_of(model) == "packed"
    wrappers = []
    for one in stock, model:
        torch.manual_seed(1)
        options = {"r": 2, "init_lora_weights": False, "target_modules": ["v_proj"]}
        wrappers.append(peft.get_peft_model(one, peft.LoraConfig(**options)))
        wrappers[-1].add_adapter("second", peft.LoraConfig(**options, use_dora=True))
    for adapter in "default", "second", "default":
        for wrapper in wrappers:
            wrapper.set_adapter(adapter)
        assert_as_alone(stock, model)
    assert route_of(model) == "packed"
    ids = random_ids()
    with wrappers[0].disable_adapter(), wrappers[1].disable_adapter():
        assert_close(model(**padded(ids)).logits[2], stock(ids[2][None]).logits[0], **CLOSE)


def test_train_is_followed_and_draws_what_the_scope_draws():
    model, inputs = pair("BertModel")[1], padded(random_ids())
    evaluated, results = model(**inputs)[0], []
    model.train()
    for route in "packed", "vectorized":
        torch.manual_seed(0)
        results.append(model(**inputs)[0])
        assert route_of(model) == route
        model.pooler.register_forward_hook(lambda *_: None)
    assert_close(*results)
    assert not torch.allclose(results[0], evaluated)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_followed(reentrant):
    stock, model = pair("Gemma2ForCausalLM")
    assert route_of(model.train()) == "packed"
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert route_of(model) == "packed"
    batches = [padded(random_ids(lengths)) for lengths in ((5, 1, 9), (7, 8))]
    for one in stock, model:
        labels = [x["input_ids"].masked_fill(x["attention_mask"] == 0, -100) for x in batches]
        sum(one(**x, labels=y).loss for x, y in zip(batches, labels)).backward()
    assert_close(*([p.grad for p in one.parameters()] for one in (model, stock)), **CLOSE)


def test_the_first_call_may_lie_in_the_user_s_checkpoint():
    (stock, model), inputs = pair("LlamaModel"), padded(random_ids())
    for one in stock, model:
        states = checkpoint(lambda one=one: one(**inputs)[0], use_reentrant=False)
        states[inputs["attention_mask"].bool()].sin().sum().backward()
    assert_close(*([p.grad for p in one.parameters()] for one in (model, stock)), **CLOSE)


def test_a_window_longer_than_the_proof_s_tokens_is_kept():
    stock, model = pair("Gemma2Model", sliding_window=20)
    assert route_of(model) == "packed"
    assert_as_alone(stock, model, random_ids((50, 21, 20, 3)))


def test_a_proof_is_made_once_for_each_mode(monkeypatch):
    made, prove = [], proof.prove
    monkeypatch.setattr(proof, "prove", lambda *args: made.append(1) or prove(*args))
    model = pair("LlamaForCausalLM")[1]
    for step in range(6):
        inputs = padded(random_ids((step + 2, 1)))
        model.train(step % 2 == 0)(
            **inputs, labels=inputs["input_ids"], num_items_in_batch=step + 1
        )
    assert len(made) == 2


def test_a_proof_keeps_no_model_alive():
    model = pair("BertModel")[1]
    assert route_of(model) == "packed"
    weight = weakref.ref(model.pooler.dense.weight)
    gc.collect()  # what the proof itself has left
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_threads_share_a_model():
    stock, model = pair("LlamaModel")
    batches, results = [random_ids((n, 2, 9 - n)) for n in range(1, 5)], {}

    def work(at):
        results[at] = [list(model(njt.nested_tensor(batches[at]))[0]) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    for step in "start", "join":
        for thread in threads:
            getattr(thread, step)()
    expected = {at: [[stock(x[None])[0][0] for x in ids]] * 5 for at, ids in enumerate(batches)}
    assert_close(results, expected, **CLOSE)


def test_a_backbone_runs_packed_inside_the_user_s_vectorized_code():
    (stock, model), ids = pair("BertModel"), random_ids()

    def embed(model, ids):
        output = model(ids, attention_mask=torch.ones_like(ids))
        return F.normalize(output.last_hidden_state.mean(1) + output.pooler_output)

    expected = torch.cat([embed(stock, sequence[None]) for sequence in ids])
    assert_close(njt.vectorize(embed)(model, njt.nested_tensor(ids)), expected, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantized_layers_run_packed(dtype):
    stock, ids = pair("BertModel", initializer_range=0.05)[0], random_ids()
    stock = torch.ao.quantization.quantize_dynamic(stock, {nn.Linear}, dtype)
    model = njt.hf.unpad(copy.deepcopy(stock))
    explanation = njt.hf.explain(model, **padded(ids))
    assert (explanation.route, explanation.loops) == ("packed", [])
    expected = [stock(sequence[None])[0][0] for sequence in ids]
    # The scale of int8 follows the whole batch, as it does in dense code.
    assert_close(list(model(njt.nested_tensor(ids))[0]), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_a_hook", [False, True])
def test_layers_of_bitsandbytes_run_packed(tmp_path, bits, has_a_hook):
    pytest.importorskip("bitsandbytes")
    pair("LlamaForCausalLM", hidden_size=64, intermediate_size=64, head_dim=16)[0].save_pretrained(
        tmp_path
    )
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_threshold=0.0)
    stock, model = (
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config).train()
        for _ in range(2)
    )
    if has_a_hook:
        model.model.norm.register_forward_hook(lambda *_: None)
    explanation = njt.hf.explain(njt.hf.unpad(model), **padded(random_ids()))
    assert (explanation.route, explanation.loops) == ("vectorized" if has_a_hook else "packed", [])
    assert_as_alone(stock, model)
