"""Shared prefixes are computed once, and each sequence still gets what it gets alone."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import njt
from tests.attention.test_cuda_routes import pretend
from tests.support.alone import gradients_of
from tests.support.tiny_transformers import CLOSE, RowsSeen, padded, pair

NAMES = "GPT2LMHeadModel LlamaModel Gemma2ForCausalLM GptOssForCausalLM MixtralForCausalLM".split()


def random_tree(draw):
    """A sequence may also be another's prefix, or equal to it."""
    sequences = [draw.choices(range(3, 40), k=draw.randint(18, 24))]
    for _ in range(draw.randint(2, 6)):
        parent = sequences[0] if len(sequences) == 1 else draw.choice(sequences)
        kept = len(parent) if len(sequences) == 1 else draw.randint(0, len(parent))
        sequences.append(parent[:kept] + draw.choices(range(3, 40), k=draw.randint(not kept, 5)))
    draw.shuffle(sequences)
    return [torch.tensor(sequence) for sequence in sequences]


def distinct_prefixes(ids):
    return len({tuple(x[: n + 1].tolist()) for x in ids for n in range(len(x))})


def outputs_of(model, ids, form):
    if form == "jagged":
        return list(model(njt.nested_tensor(ids))[0].unbind())
    rows = model(**padded(ids, form))[0]
    return [row[-len(x) :] if form == "left" else row[: len(x)] for row, x in zip(rows, ids)]


def assert_as_alone(stock, model, ids, form="jagged"):
    """Gives the number of tokens that were computed."""
    with RowsSeen(model) as rows:
        got = outputs_of(model, ids, form)
    expected = [stock(x[None])[0][0] for x in ids]
    assert_close(got, expected, **CLOSE)
    if torch.is_grad_enabled():
        gradients = [
            gradients_of(outputs, [p for p in one.parameters() if p.requires_grad])
            for one, outputs in ((model, got), (stock, expected))
        ]
        assert_close(*gradients, rtol=1e-3, atol=1e-3)
    return sum(rows)


@pytest.mark.parametrize("seed", range(30))
def test_random_trees(seed):
    draw = random.Random(seed)
    (stock, model), ids = pair(NAMES[seed % len(NAMES)]), random_tree(draw)
    with torch.set_grad_enabled(draw.random() < 0.6):
        computed = assert_as_alone(stock, model, ids, draw.choice(["jagged", "left", "right"]))
    assert computed == distinct_prefixes(ids)


def test_with_lora_and_checkpoints():
    import peft

    ids, models = random_tree(random.Random(0)), pair("Gemma2ForCausalLM")
    for model in models:
        torch.manual_seed(1)
        peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).train()
    models[1].gradient_checkpointing_enable({"use_reentrant": False})
    assert assert_as_alone(*models, ids) == distinct_prefixes(ids)


def test_each_sequence_has_its_own_labels():
    (stock, model), ids = pair("LlamaForCausalLM"), random_tree(random.Random(1))
    inputs = padded(ids)
    labels = torch.randint(40, inputs["input_ids"].shape).masked_fill(
        inputs["attention_mask"] == 0, -100
    )
    assert_close(model(**inputs, labels=labels).loss, stock(**inputs, labels=labels).loss, **CLOSE)


def test_the_flop_counter_sees_the_saving():
    model, prompt = pair("LlamaForCausalLM")[1], torch.randint(3, 40, (100,))
    flops = []
    for count in 1, 8:
        with FlopCounterMode(display=False) as counter:
            model(njt.nested_tensor([F.pad(prompt, (0, 5), value=3 + at) for at in range(count)]))
        flops.append(counter.get_total_flops())
    assert flops[1] < 2 * flops[0]


def with_dropout(model):
    model.model.layers[0].self_attn.attention_dropout = 0.5
    model.train()


@pytest.mark.parametrize(
    "change",
    [
        with_dropout,
        lambda model: model.model.norm.register_forward_hook(lambda *_: None),
        lambda model: njt.hf.unpad(model, share_prefixes=False),
        lambda model: setattr(model.config, "is_causal", False),
    ],
)
def test_only_what_is_sure_to_be_equal_is_shared(change):
    model, ids = pair("LlamaForCausalLM")[1], random_tree(random.Random(2))
    assert njt.hf.explain(model, **padded(ids)).tokens == distinct_prefixes(ids)
    change(model)
    assert njt.hf.explain(model, **padded(ids)).tokens == sum(map(len, ids))


@pytest.mark.parametrize("name", ["position_ids", "token_type_ids"])
def test_equal_tokens_with_other_inputs_are_not_shared(name):
    (stock, model), ids = pair("GPT2Model"), torch.randint(3, 40, (30,)).expand(3, -1)
    own = torch.arange(30) + torch.tensor([[0], [0], [4]])
    x, values = njt.as_nested_tensor(ids), njt.as_nested_tensor(own)
    with RowsSeen(model) as rows:
        got = model(x, attention_mask=torch.ones_like(x), **{name: values})[0]
    assert_close(list(got), list(stock(ids, **{name: own})[0]), **CLOSE)
    assert rows[0] == 60


def test_router_logits_get_their_whole_gradient():
    (stock, model), ids = pair("MixtralModel"), random_tree(random.Random(3))

    def gradient(model, ids):
        output = model(ids, output_router_logits=True)
        return torch.autograd.grad(output[0].sin().sum(), output.router_logits[0])[0]

    expected = torch.cat([gradient(stock, sequence[None]) for sequence in ids])
    assert_close(gradient(model, njt.nested_tensor(ids)), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM"])
def test_prefixes_and_steps_on_stand_ins_for_cuda_s_kernels(monkeypatch, name, dtype):
    sizes = {"head_dim": 8, "num_key_value_heads": 2, "sliding_window": 5}
    (stock, model), ids = pair(name, **sizes, initializer_range=0.1), random_tree(random.Random(4))
    options = {"max_new_tokens": 70, "output_logits": True, "return_dict_in_generate": True}
    with pretend(monkeypatch) as machine:
        whole = outputs_of(model.to(dtype), ids, "jagged")
        gradients = gradients_of([x.float() for x in whole], list(model.parameters()))
        result = model.generate(njt.nested_tensor(ids), **options)
    assert ("flash" if dtype is torch.float16 else "efficient") in str(machine.log.calls)
    expected = [stock(x[None]).logits[0] for x in ids]
    steps = torch.stack([stock(row[None]).logits[0, -71:-1] for row in result.sequences])
    assert_close(
        (whole, gradients, torch.stack(result.logits, 1)),
        (expected, gradients_of(expected, list(stock.parameters())), steps),
        rtol=3e-2 if dtype is torch.float16 else 1e-3,
        atol=3e-2 if dtype is torch.float16 else 1e-4,
        check_dtype=False,
    )
