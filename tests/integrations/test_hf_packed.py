"""The packed route must be invisible: whatever changes after a call, the next one follows it."""

import copy
import gc
import subprocess
import sys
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
from tests.support.tiny_transformers import CLOSE, labels_of, padded, pair, random_ids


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


def test_a_loss_function_on_the_model_is_followed():
    def smoothed(logits, labels, vocab_size, **_):
        scores, targets = logits[:, :-1].reshape(-1, vocab_size), labels[:, 1:].reshape(-1)
        return F.cross_entropy(scores, targets, label_smoothing=0.1)

    (stock, model), inputs = pair("LlamaForCausalLM"), padded(random_ids())
    inputs["labels"] = labels_of(inputs)
    assert route_of(model, **inputs) == "packed"
    stock.loss_function = model.loss_function = smoothed
    assert_close(model(**inputs).loss, stock(**inputs).loss, **CLOSE)


def test_a_method_on_the_model_is_followed():
    def causal(embedding_output, **_):
        length = embedding_output.shape[1]
        return torch.full((length, length), -1e9).triu(1)[None, None], None

    stock, model = pair("BertModel")
    assert route_of(model) == "packed"
    stock._create_attention_masks = model._create_attention_masks = causal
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


def test_an_adapter_with_a_sparse_matrix_is_served():
    import peft

    config = peft.FrodConfig(target_modules=["q_proj", "up_proj"])
    stock = peft.get_peft_model(pair("LlamaForCausalLM")[0], config).eval()
    assert_as_alone(stock, njt.hf.unpad(copy.deepcopy(stock)))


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
        labels = map(labels_of, batches)
        sum(one(**x, labels=y).loss for x, y in zip(batches, labels)).backward()
    assert_close(*([p.grad for p in one.parameters()] for one in (model, stock)), **CLOSE)


@pytest.mark.parametrize("route", ["packed", "vectorized"])
def test_the_first_call_may_lie_in_the_user_s_checkpoint(route):
    (stock, model), inputs = pair("LlamaModel"), padded(random_ids())
    if route == "vectorized":
        model.norm.register_forward_hook(lambda *_: None)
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


def test_a_proof_keeps_no_removed_layer_alive():
    model, inputs = pair("LlamaForCausalLM")[1], padded(random_ids())
    model(**inputs)
    weight = weakref.ref(model.model.layers[1].mlp.up_proj.weight)
    del model.model.layers[1]
    model(**inputs)
    gc.collect()
    assert weight() is None


def test_a_masked_prompt_does_not_spoil_the_proof():
    model, inputs = pair("LlamaForCausalLM")[1], padded(random_ids((20, 15)))
    model(**inputs, labels=labels_of(inputs).index_fill(1, torch.arange(12), -100))
    assert njt.hf.explain(model, **inputs, labels=labels_of(inputs)).steps[0][1] == "packed"


def test_compiling_something_else_keeps_the_route():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    assert route_of(pair("LlamaModel")[1]) == "packed"


def test_a_thread_that_outlives_the_main_one_gets_its_proof(request):
    code = """
import threading, njt
from tests.support.tiny_transformers import padded, pair, random_ids

def work(model):
    threading.main_thread().join()
    print(njt.hf.explain(model, **padded(random_ids())).route)

threading.Thread(target=work, args=pair("BertModel")[1:]).start()
"""
    options = {"cwd": request.config.rootpath, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", code], check=True, **options)
    assert done.stdout.strip() == "packed", done.stderr


def sines(x):
    return sum(row.sin().sum() for row in x.unbind())


# The model, its options, and from its output a loss and a tensor on the way there.
ON_THE_WAY = {
    "hidden states": (
        "BertModel",
        lambda ids: {"output_hidden_states": True},
        lambda out: (sines(out[0]) + sines(out.hidden_states[1]), out.hidden_states[1]),
    ),
    "hidden states under a head": (
        "BertForSequenceClassification",
        lambda ids: {"output_hidden_states": True},
        lambda out: (sines(out.logits), out.hidden_states[1]),
    ),
    "logits": (
        "LlamaForCausalLM",
        lambda ids: {"labels": ids, "num_items_in_batch": 7},
        lambda out: (out.loss, out.logits),
    ),
    "pooled states": ("BertModel", lambda ids: {}, lambda out: (sines(out.pooler_output), out[0])),
    "router logits": (
        "MixtralModel",
        lambda ids: {"output_router_logits": True},
        lambda out: (sines(out[0]), out.router_logits[0]),
    ),
}


@pytest.mark.parametrize("is_retained", [False, True])
@pytest.mark.parametrize("case", ON_THE_WAY)
def test_an_output_gets_the_gradient_of_those_that_follow_from_it(case, is_retained):
    name, options_for, parts_of = ON_THE_WAY[case]

    def gradient(model, ids):
        loss, tensor = parts_of(model(ids, **options_for(ids)))
        if is_retained:
            tensor.retain_grad()
            loss.backward()
        found = tensor.grad if is_retained else torch.autograd.grad(loss, tensor)[0]
        return torch.cat(found.unbind()) if found.ndim == 3 else found

    (stock, model), ids = pair(name), random_ids()
    expected = torch.cat([gradient(stock, sequence[None]) for sequence in ids])
    assert_close(gradient(model, njt.nested_tensor(ids)), expected, rtol=1e-3, atol=1e-3)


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
