"""Padded calls: what is known by name, what is cut at the backbone, and what keeps its padding."""

import copy
import functools
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import njt
from njt.core import errors
from tests.support.tiny_transformers import CLOSE, LENGTHS, labels_of, padded, pair, random_ids


def with_a_head(head):
    class Model(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.body, self.out = transformers.BertModel(config), nn.Linear(16, max(LENGTHS))
            self.post_init()

        def forward(self, input_ids, attention_mask, **others):
            states = self.body(input_ids, attention_mask=attention_mask)[0]
            return head(self, states, attention_mask, **others)

    stock = Model(pair("BertModel")[0].config).eval()
    return stock, njt.hf.unpad(copy.deepcopy(stock))


def test_a_second_tower_keeps_its_own_mask():
    def head(model, states, mask, other, other_mask):
        second = model.body(other, attention_mask=other_mask)[0]
        return F.cosine_similarity(states[:, 0], second[:, 0])

    (stock, model), other = with_a_head(head), padded(random_ids(LENGTHS[::-1]))
    inputs = padded(random_ids()) | {"other": other["input_ids"]}
    inputs["other_mask"] = other["attention_mask"]
    with njt.strict():
        assert_close(model(**inputs), stock(**inputs), **CLOSE)
    explanation = njt.hf.explain(model, **inputs)
    assert (explanation.route, explanation.slots, explanation.tokens) == ("packed", 72, 36)
    assert "its head is not stock" in str(explanation)


def test_a_head_s_masked_scores_stay_masked():
    def head(model, states, mask):
        return model.out(states)[..., 0].masked_fill(mask == 0, -torch.inf).log_softmax(1)

    (stock, model), inputs = with_a_head(head), padded(random_ids())
    assert_close(model(**inputs), stock(**inputs), **CLOSE)


def test_as_many_labels_as_columns_are_not_cut():
    def head(model, states, mask, labels):
        return F.binary_cross_entropy_with_logits(model.out(states[:, 0]), labels)

    (stock, model), ids = with_a_head(head), random_ids()
    inputs = padded(ids) | {"labels": torch.rand(len(LENGTHS), max(LENGTHS))}
    assert_close(model(**inputs), stock(**inputs), **CLOSE)
    inputs |= {"input_ids": (x := njt.nested_tensor(ids)), "attention_mask": torch.ones_like(x)}
    assert_close(model(**inputs), stock(**inputs | padded(ids)), **CLOSE)


def test_scores_of_a_backbone_of_one_s_own_keep_their_padding():
    class Scorer(transformers.BertModel):
        def forward(self, input_ids, attention_mask):
            scores = super().forward(input_ids, attention_mask)[0][..., 0]
            return {"logits": scores.masked_fill(attention_mask == 0, -1e4)}

    stock, inputs = Scorer(pair("BertModel")[0].config).eval(), padded(random_ids())
    expected = stock(**inputs)
    assert njt.hf.explain(njt.hf.unpad(stock), **inputs).route == "padded"
    assert_close(stock(**inputs), expected)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("entities", [2, max(LENGTHS)])
def test_luke_s_entities_are_no_tokens(entities, side):
    options = {"entity_vocab_size": 9, "entity_emb_size": 16, "pad_token_id": 0}
    (stock, model), ids, count = pair("LukeModel", **options), random_ids(), len(LENGTHS)
    own = {"entity_ids": torch.randint(1, 9, (count, entities))}
    own["entity_attention_mask"] = torch.ones(count, entities, dtype=torch.long)
    own["entity_position_ids"] = torch.tensor([0, -1]).repeat(count, entities, 1)
    alone = [stock(x[None], **{k: v[at, None] for k, v in own.items()}) for at, x in enumerate(ids)]
    if side == "left":
        own["entity_position_ids"][..., 0] += (max(LENGTHS) - torch.tensor(LENGTHS))[:, None]
    with njt.strict():
        got = model(**padded(ids, side), **own).entity_last_hidden_state
    assert_close(got, torch.cat([each.entity_last_hidden_state for each in alone]), **CLOSE)


def test_a_column_is_counted_with_the_left_padding():
    (stock, model), ids = pair("GPT2DoubleHeadsModel"), random_ids()
    last = torch.full((len(ids),), max(LENGTHS) - 1)
    expected = [stock(x[None], mc_token_ids=torch.tensor([len(x) - 1])).mc_logits for x in ids]
    got = model(**padded(ids, "left"), mc_token_ids=last).mc_logits
    assert_close(got, torch.cat(expected), **CLOSE)


def test_a_column_that_is_returned_is_too():
    options = {"d_head": 4, "d_inner": 8, "start_n_top": 2, "end_n_top": 2, "vocab_size": 40}
    config = transformers.XLNetConfig(d_model=16, n_head=4, n_layer=1, **options)
    torch.manual_seed(0)
    stock = transformers.XLNetForQuestionAnswering(config).eval()
    ids = [torch.randperm(37)[:length] + 3 for length in (5, 3, 9)]  # equal tokens would tie
    expected = [stock(x[None]).start_top_index + 9 - len(x) for x in ids]
    assert_close(njt.hf.unpad(stock)(**padded(ids, "left")).start_top_index, torch.cat(expected))


@pytest.mark.parametrize("name", ["BertModel", "LlamaModel", "GPT2Model", "OPTModel"])
@pytest.mark.parametrize("has_a_mask", [False, True])
@pytest.mark.parametrize("positions", [[0, 1, 2, 0, 1], [0, 0, 1, 2, 3], [0, 1, 5, 6, 7]], ids=str)
def test_positions_mark_documents_only_where_they_do_for_the_stock_model(
    name, has_a_mask, positions
):
    stock, model = pair(name, **({"ffn_dim": 8} if name == "OPTModel" else {}))
    ids = torch.randint(3, 40, (2, 5))
    inputs = {"position_ids": torch.tensor([positions] * 2), "use_cache": False}
    expected = stock(ids, **inputs, attention_mask=torch.ones_like(ids) if has_a_mask else None)[0]
    for form in (lambda x: x), njt.as_nested_tensor:
        given = inputs | {"position_ids": form(inputs["position_ids"])}
        given["attention_mask"] = form(torch.ones_like(ids)) if has_a_mask else None
        assert_close(list(model(form(ids), **given)[0]), list(expected), **CLOSE)


RESTART, JUMP = [0, 1, 2, 3, 4, 0, 1, 2, 3], [0, 1, 2, 3, 4, 7, 8, 9, 10]


def assert_documents_as_in(stock, model, positions, **options):
    ids, positions = random_ids((9, 7)), [torch.tensor(positions[:n]) for n in (9, 7)]
    got = model(njt.nested_tensor(ids), position_ids=njt.nested_tensor(positions), **options)[0]
    expected = [
        stock(x[None], position_ids=p[None], **options)[0][0] for x, p in zip(ids, positions)
    ]
    assert_close(list(got), expected, **CLOSE)


@pytest.mark.parametrize("name", ["Mistral", "Mixtral", "Qwen3Moe", "Phi3", "GPTNeoX"])
def test_positions_that_restart_mark_documents(name):
    models = pair(f"{name}Model", hidden_size=32 if name == "GPTNeoX" else 16)
    assert_documents_as_in(*models, RESTART, use_cache=False)


@pytest.mark.parametrize("name, is_checkpointed", [("BertModel", False), ("LlamaModel", True)])
def test_positions_that_jump_mean_what_they_do_to_the_stock_model(name, is_checkpointed):
    models = pair(name)
    for one in models if is_checkpointed else ():
        one.train().gradient_checkpointing_enable()  # which turns the cache off
    assert_documents_as_in(*models, JUMP)


def with_a_hook_of_accelerate(name):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    stock, model = pair(name)
    return stock, njt.hf.unpad(add_hook_to_module(njt.hf.restore(model), AlignDevicesHook("cpu")))


def test_a_stock_head_with_a_hook_pools_the_first_real_token():
    (stock, model), ids = (
        with_a_hook_of_accelerate("RobertaForSequenceClassification"),
        random_ids(),
    )
    with njt.strict():
        got = model(**padded(ids, "left")).logits
    assert_close(got, torch.cat([stock(x[None]).logits for x in ids]), **CLOSE)


def test_a_stock_head_with_a_hook_keeps_padding_out_of_its_loss():
    (stock, model), ids = with_a_hook_of_accelerate("BertForQuestionAnswering"), random_ids()
    first = torch.zeros(len(ids), dtype=torch.int64)
    alone = [stock(x[None], start_positions=first[:1], end_positions=first[:1]).loss for x in ids]
    got = model(**padded(ids), start_positions=first, end_positions=first).loss
    assert_close(got, torch.stack(alone).mean(), **CLOSE)


def test_a_device_map_changes_no_loss(tmp_path):
    stock, ids = pair("LlamaForCausalLM")[0], random_ids()
    stock.save_pretrained(tmp_path)
    parts = "model.embed_tokens model.layers.0 model.norm model.rotary_emb lm_head".split()
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    model = type(stock).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "disk"
    )
    inputs, right = padded(ids, "left"), padded(ids)
    got = njt.hf.unpad(model)(**inputs, labels=labels_of(inputs)).loss
    assert_close(got, stock(**right, labels=labels_of(right)).loss, **CLOSE)


@pytest.mark.parametrize("name", ["cosine", "sdpa"])
def test_the_user_s_attention_function_runs(monkeypatch, name):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def cosine(module, q, k, *args, **options):
        q, k = 8 * F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        return sdpa_attention_forward(module, q, k, *args, **options)

    (stock, model), ids = pair("LlamaModel"), random_ids()
    model(**padded(ids))
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, cosine)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, name, sdpa_mask)
    for one in stock, model:
        one.set_attn_implementation(name)
    expected = pad_sequence([stock(sequence[None])[0][0] for sequence in ids], True)
    assert_close(model(**padded(ids))[0], expected, **CLOSE)


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3Moe", "Jamba"])
def test_router_logits_have_a_row_for_each_slot(name):
    options = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    options |= {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    stock, model = pair(f"{name}ForCausalLM", **options, moe_intermediate_size=8)
    inputs = padded(random_ids()) | {"output_router_logits": True}
    real = inputs["attention_mask"].flatten().bool()
    labels = labels_of(inputs)
    got, expected = (one(**inputs, labels=labels) for one in (model, stock))
    assert_close([got.loss, got.aux_loss], [expected.loss, expected.aux_loss], **CLOSE)
    for logits in got.router_logits, model.model(**inputs).router_logits:
        assert_close([x[real] for x in logits], [x[real] for x in expected.router_logits], **CLOSE)


def test_a_call_that_keeps_its_padding_warns_once_or_raises(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    (stock, model), inputs = pair("BertModel"), padded(random_ids())
    inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, 30)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(model(**inputs)[0], stock(**inputs)[0], **CLOSE)
    assert [each.category for each in seen] == [njt.PerformanceWarning]
    with njt.strict(), pytest.raises(RuntimeError, match="BertModel computes its padding"):
        model(**inputs)
    assert "masked tokens are words" in njt.hf.explain(model, **inputs).reason


def test_padding_that_is_not_the_config_s_is_skipped():
    model, inputs = pair("BertModel")[1], padded(random_ids())
    inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, 1)
    assert njt.hf.explain(model, **inputs).route == "packed"


def test_prefix_tuning_gives_the_stock_result_and_says_that_it_pads():
    import peft

    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(pair("LlamaForCausalLM")[0], config).eval()
    inputs = padded(random_ids())
    expected, real = model(**inputs).logits, inputs["attention_mask"].bool()
    assert "already holds tokens" in njt.hf.explain(njt.hf.unpad(model), **inputs).reason
    assert_close(model(**inputs).logits[real], expected[real], **CLOSE)


def doubled(model):
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda **inputs: {"twice": 2 * inner(**inputs).logits})


@pytest.mark.parametrize("steps", ["wu", "uw", "wur", "uwr", "uwru", "wurur", "uwrur"])
def test_a_wrapper_may_come_before_or_after(steps):
    stock, inputs = pair("LlamaForCausalLM")[0], padded(random_ids())
    model, real = copy.deepcopy(stock), inputs["attention_mask"].bool()
    for step in steps:
        {"w": doubled, "u": njt.hf.unpad, "r": njt.hf.restore}[step](model)
    got, expected = model(**inputs)["twice"], 2 * stock(**inputs).logits
    assert_close(got[real], expected[real], **CLOSE)
    assert torch.allclose(got, expected, atol=1e-4) == steps.endswith("r")


def test_the_models_of_a_trainer_or_a_pipeline_are_found():
    first, second = (pair("LlamaForCausalLM")[0] for _ in range(2))
    trainer = types.SimpleNamespace(model=first, model_wrapped=first, ref_model=second)
    assert njt.hf.unpad(trainer) is trainer
    for model in first, second:
        assert njt.hf.explain(model, **padded(random_ids())).route == "packed"
    njt.hf.restore(trainer)
    assert type(first) is type(second) is transformers.LlamaForCausalLM
