"""Tiny random models against their stock selves, on padded batches and on each sequence alone."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import njt

PAD, VOCABULARY, LABELS = 1, 23, 3
LENGTHS = (5, 1, 9, 3)
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
# Longer than any sequence, but shorter than all together.
SIZES = {"vocab_size": VOCABULARY, "max_position_embeddings": 16, "num_labels": LABELS}
TOKENS = {"pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": None}
FAMILIES = {
    "Bert": {"intermediate_size": 8},
    "Roberta": {"intermediate_size": 8},
    "XLMRoberta": {"intermediate_size": 8},
    "DistilBert": {"hidden_dim": 8},
    "GPT2": {"scale_attn_by_inverse_layer_idx": True},
    "Llama": {"intermediate_size": 8, "num_key_value_heads": 2},
}
ENCODERS = ["Bert", "Roberta", "XLMRoberta", "DistilBert"]
DECODERS = ["GPT2LMHeadModel", "LlamaForCausalLM", "BertLMHeadModel", "RobertaForCausalLM"]
MODELS = [
    *(f"{family}Model" for family in FAMILIES),
    *(f"{family}For{task}Classification" for family in FAMILIES for task in ("Sequence", "Token")),
    *(f"{family}ForQuestionAnswering" for family in FAMILIES),
    *(f"{family}ForMaskedLM" for family in ENCODERS),
    *(*DECODERS, "XLMRobertaForCausalLM", "BertForPreTraining", "BertForNextSentencePrediction"),
]
POOLED = ("pooler_output", "seq_relationship_logits")
# The stock losses, and Llama's norms and angles, are computed in float32.
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def is_causal_lm(name):
    return "LMHead" in name or "CausalLM" in name


def tiny(name, **options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    family = kind.config_class.__name__.removesuffix("Config")
    options = {**LAYERS, **SIZES, **TOKENS, **FAMILIES[family], "initializer_range": 0.3, **options}
    config = kind.config_class(**options, **({"is_decoder": True} if is_causal_lm(name) else {}))
    if "QuestionAnswering" in name:
        config.num_labels = 2
    return kind(config).double().eval()


def pair(name, **options):
    return tiny(name, **options), njt.hf.unpad(tiny(name, **options))


def random_ids(high=VOCABULARY, low=2):
    return [torch.randint(low, high, (n,)) for n in LENGTHS]


def batched(sequences, form, fill=PAD):
    if form == "jagged":
        return njt.as_nested_tensor(sequences)
    return pad_sequence(sequences, True, fill, padding_side=form)


def inputs_of(ids, form):
    ones = [torch.ones(len(sequence), dtype=torch.int64) for sequence in ids]
    return {"input_ids": batched(ids, form), "attention_mask": batched(ones, form, 0)}


def sequences_of(output, form):
    if form == "jagged":
        return list(output.unbind())
    assert output.shape[:2] == (len(LENGTHS), max(LENGTHS))
    return [row[-n:] if form == "left" else row[:n] for row, n in zip(output, LENGTHS)]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def labels_for(name):
    """Each label's name and values: a list for those of tokens, a vector for those of sequences."""
    count = len(LENGTHS)
    if "QuestionAnswering" in name:
        ends = torch.tensor(LENGTHS) - 1
        return {"start_positions": ends // 2, "end_positions": ends}
    if "SequenceClassification" in name or "NextSentence" in name:
        return {"labels": torch.randint(2, (count,))}
    if "TokenClassification" in name:
        return {"labels": random_ids(LABELS, 0)}
    if "PreTraining" in name:
        return {"labels": random_ids(), "next_sentence_label": torch.randint(2, (count,))}
    return {"labels": random_ids()} if "LM" in name.removeprefix("XLM") else {}


@pytest.mark.parametrize("form", ["right", "left", "jagged"])
@pytest.mark.parametrize("name", MODELS)
def test_each_sequence_gets_what_it_would_alone(name, form):
    stock, model = pair(name)
    ids = random_ids()
    got = model(**inputs_of(ids, form), output_hidden_states=True)
    alone = [stock(sequence[None], output_hidden_states=True, use_cache=False) for sequence in ids]
    assert type(got) is type(alone[0]) and list(got) == list(alone[0])

    actual, expected = [], []
    for key, value in got.items():
        if key == "hidden_states":
            for layer, states in enumerate(value):
                actual += sequences_of(states, form)
                expected += [one[key][layer][0] for one in alone]
        else:
            pooled = key in POOLED or "Sequence" in name or "NextSentence" in name
            actual += list(value) if pooled else sequences_of(value, form)
            expected += [one[key][0] for one in alone]
    assert_close(actual, expected, **CLOSE)
    assert_close(
        gradients(model, sum(part.sin().mean() for part in actual)),
        gradients(stock, sum(part.sin().mean() for part in expected)),
        **CLOSE,
    )


@pytest.mark.parametrize("form", ["right", "left", "jagged"])
@pytest.mark.parametrize("name", [name for name in MODELS if labels_for(name)])
def test_losses_and_gradients_are_those_of_the_padded_model(name, form):
    stock, model = pair(name)
    ids, labels = random_ids(), labels_for(name)

    def arguments(form, fill):
        return inputs_of(ids, form) | {
            key: batched(value, form, fill) if isinstance(value, list) else value
            for key, value in labels.items()
        }

    given = arguments(form, 2)  # labels at the padding must not count
    if "QuestionAnswering" in name:
        # The stock loss spreads probability over the padding too.
        losses = [
            stock(sequence[None], **{key: value[at, None] for key, value in labels.items()}).loss
            for at, sequence in enumerate(ids)
        ]
        expected = torch.stack(losses).mean()
        if form == "left":
            given |= {key: labels[key] + max(LENGTHS) - torch.tensor(LENGTHS) for key in labels}
    else:
        expected = stock(**arguments("right", -100)).loss
    loss = model(**given, return_dict=False)[0]
    assert_close(loss, expected, **CLOSE)
    assert_close(gradients(model, loss), gradients(stock, expected), **CLOSE)


def test_only_real_tokens_are_computed():
    model, shapes = njt.hf.unpad(tiny("LlamaForCausalLM")), []
    for layer in (model.model.layers[1].mlp, model.lm_head):
        layer.register_forward_pre_hook(lambda _, args: shapes.append(len(args[0].values())))
    inputs = inputs_of(random_ids(), "right")
    logits = model(**inputs).logits
    assert shapes == [sum(LENGTHS)] * 2
    assert not logits[inputs["attention_mask"] == 0].any()


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel", "GPT2Model"])
def test_embeddings_types_and_positions_can_be_given(name):
    stock, model = pair(name)
    embeddings = torch.randn(len(LENGTHS), max(LENGTHS), 16, dtype=torch.float64)
    given = inputs_of(random_ids(), "right") | {"input_ids": None, "inputs_embeds": embeddings}
    given["token_type_ids"] = batched(random_ids(2, 0), "right")
    for positions in ({}, {"position_ids": torch.arange(3, 12)[None]}):
        got, expected = (sequences_of(m(**given, **positions)[0], "right") for m in (model, stock))
        assert_close(got, expected)


@pytest.mark.parametrize(
    "name", ["RobertaForSequenceClassification", "GPT2ForSequenceClassification"]
)
def test_real_tokens_with_the_padding_id_count_as_in_the_stock_model(name):
    stock, model = pair(name)
    ids = [torch.tensor(row) for row in ([4, PAD, 5, PAD], [PAD], [6, 7])]
    expected = torch.cat([stock(sequence[None]).logits for sequence in ids])
    assert_close(model(batched(ids, "jagged")).logits, expected)


def test_an_empty_sequence_is_ordinary_unless_it_must_be_pooled():
    stock, model = pair("GPT2LMHeadModel")
    ids = [torch.tensor(row, dtype=torch.int64) for row in ([], [4, 5, 6], [], [7, 8], [])]
    expected = stock(**inputs_of(ids[1::2], "right"), labels=batched(ids[1::2], "right", -100))
    x = batched(ids, "jagged")
    assert_close(model(x, labels=x).loss, expected.loss)
    with pytest.raises(RuntimeError, match="sequence 0 has length 0"):
        njt.hf.unpad(tiny("BertModel"))(x)


@pytest.mark.parametrize("form", ["right", "left", "jagged"])
@pytest.mark.parametrize("size", [1, 4, 20])
def test_logits_to_keep_keeps_the_last_columns(form, size):
    stock, model = pair("GPT2LMHeadModel")
    ids = random_ids()
    alone = [stock(sequence[None]).logits[0] for sequence in ids]
    got = model(**inputs_of(ids, form), logits_to_keep=size).logits
    if form == "jagged":
        assert_close(list(got.unbind()), [logits[-size:] for logits in alone])
    else:
        assert_close(got, batched(alone, form, 0)[:, -size:])


def test_the_trainer_s_loss_arguments_are_honoured():
    stock, model = pair("LlamaForCausalLM")
    inputs, labels = inputs_of(random_ids(), "right"), batched(random_ids(), "right", -100)
    given = {**inputs, "labels": labels, "shift_labels": labels, "num_items_in_batch": 7}
    assert_close(model(**given).loss, stock(**given).loss)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"])
def test_checkpointing_replays_dropout_with_the_same_boundaries(name, reentrant):
    dropout = {"attention_dropout": 0.2} if "Llama" in name else {}
    models = [njt.hf.unpad(tiny(name, **dropout)).train() for _ in range(2)]
    models[1].gradient_checkpointing_enable({"use_reentrant": reentrant})
    x, other, found = batched(random_ids(), "jagged"), batched(random_ids()[:2], "jagged"), []
    for model in models:
        torch.manual_seed(1)
        found.append(gradients(model, model(x, labels=x).loss + model(other, labels=other).loss))
    assert_close(*found)


def test_attention_dropout_applies_in_training_only():
    model, x = (
        njt.hf.unpad(tiny("LlamaModel", attention_dropout=0.5)),
        batched(random_ids(), "jagged"),
    )
    assert torch.equal(model(x)[0], model(x)[0])
    assert not torch.equal(model.train()(x)[0], model(x)[0])


def test_autocast_gives_the_stock_dtypes():
    stock, model = (model.float() for model in pair("LlamaForCausalLM", initializer_range=0.05))
    inputs = inputs_of(random_ids(), "right")
    with torch.autocast("cpu"):
        got, expected = (sequences_of(m(**inputs).logits, "right") for m in (model, stock))
    assert_close(got, expected, rtol=0, atol=2**-6)  # a few steps of bfloat16


def test_a_compiled_model_follows_new_lengths():
    stock, model = pair("BertForSequenceClassification", num_hidden_layers=1)
    compiled, ids = torch.compile(model, backend="aot_eager"), random_ids()
    for sequences in (ids, ids[::-1]):
        inputs = inputs_of(sequences, "right")
        got, expected = compiled(**inputs).logits, stock(**inputs).logits
        assert_close(got, expected)
        assert_close(gradients(model, got.sum()), gradients(stock, expected.sum()))


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", DECODERS)
def test_generate_gives_the_stock_tokens(name, options):
    stock, model = pair(name)
    for side in ("left", "right"):
        inputs = inputs_of(random_ids(), side) | {"max_new_tokens": 4, **options}
        assert_close(model.generate(**inputs), stock.generate(**inputs))


def test_a_decoding_loop_gets_its_cache_or_an_error():
    stock, model = pair("GPT2LMHeadModel")
    ids = torch.randint(2, VOCABULARY, (2, 6))
    output = model(ids[:, :5], attention_mask=torch.ones(2, 5))
    name = "cache" if hasattr(output, "cache") else "past_key_values"  # in older transformers
    assert_close(model(ids[:, 5:], **{name: output[name]}).logits, stock(ids).logits[:, 5:])
    mask = F.pad(torch.tensor([[0], [1]]), (0, 5), value=1)
    cache = model(ids[:, :5], attention_mask=mask[:, :5]).get(name)
    with pytest.raises(ValueError, match="pass use_cache=True"):
        model(ids[:, 5:], attention_mask=mask, **{name: cache})


def test_saved_files_are_those_of_the_stock_model(tmp_path):
    stock, model = pair("BertForMaskedLM")
    assert list(model.state_dict()) == list(stock.state_dict())
    saved = []
    for name, one in (("stock", stock), ("unpadded", model)):
        one.save_pretrained(tmp_path / name)
        saved.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert saved[0] == saved[1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_unpadded_and_has_its_own_weights(clone):
    stock, model = pair("BertLMHeadModel")
    copied, ids = clone(model), random_ids()
    model.bert.embeddings.word_embeddings.weight.data.zero_()
    expected = [stock(sequence[None]).logits[0] for sequence in ids]
    assert_close(list(copied(batched(ids, "jagged")).logits.unbind()), expected)
    assert_close(*(one.generate(ids[0][None], max_new_tokens=3) for one in (copied, stock)))


def test_restore_gives_back_the_stock_model():
    stock, model = pair("GPT2LMHeadModel", attn_implementation="eager")
    inputs = inputs_of(random_ids(), "left") | {"output_attentions": True, "use_cache": False}
    assert njt.hf.restore(njt.hf.unpad(model)) is model
    assert_close(model(**inputs), stock(**inputs), rtol=0, atol=0)
    assert not any({"forward", "generate"} & set(vars(module)) for module in model.modules())


def test_a_head_of_one_s_own_is_served_and_so_is_its_base_model_alone():
    class Custom(transformers.BertForMaskedLM):
        def forward(self, **inputs):
            return self.bert(**inputs).last_hidden_state[:, 0]

    model, inputs = Custom(tiny("BertModel").config).eval(), inputs_of(random_ids(), "right")
    expected = model(**inputs)
    for part in model.base_model, model:
        njt.hf.unpad(part)
        assert_close(model(**inputs), expected)


def test_what_holds_no_model_or_an_old_transformers_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="Linear holds no transformers model"):
        njt.hf.unpad(torch.nn.Linear(1, 1))
    model = tiny("BertModel")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.2.0")
    with pytest.raises(ImportError, match=r"5\.4 or later"):
        njt.hf.unpad(model)


JAGGED = njt.nested_tensor([[3, 4, 5], [6]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "GPT2LMHeadModel does not support output_attentions"),
        ({"logits_to_keep": torch.tensor([0])}, "does not support logits_to_keep"),
        ({"attention_mask": torch.ones(2, 4)}, r"attention_mask .* got \[2, 4\]"),
        ({"attention_mask": torch.tensor([[1, 1, 0], [1, 0, 1]])}, "that of sequence 1 is not"),
        ({"attention_mask": torch.tensor([[1, 2, 0], [1, 0, 0]])}, "that of sequence 0 is not"),
        ({"attention_mask": torch.zeros(2, 3)}, "at least one token"),
        ({"labels": torch.ones(2, 2).long()}, r"labels must have the shape \[2, 3\]"),
        ({"labels": JAGGED}, "labels must be jagged if and only if"),
        ({"input_ids": JAGGED, "attention_mask": JAGGED * 0}, "None or all ones"),
        ({"input_ids": JAGGED, "use_cache": True}, "a cache with jagged"),
        (
            {
                "input_ids": JAGGED,
                "attention_mask": None,
                "labels": njt.nested_tensor([[3], [4] * 3]),
            },
            "labels must have the lengths of the tokens.*sequence 0",
        ),
    ],
)
def test_arguments_that_cannot_be_served_are_refused_by_name(arguments, message):
    inputs = inputs_of(list(JAGGED), "right")
    with pytest.raises((NotImplementedError, ValueError, TypeError), match=message):
        njt.hf.unpad(tiny("GPT2LMHeadModel"))(**inputs | arguments)


def test_attention_may_be_changed_afterwards():
    stock, model = pair("BertModel")
    model.set_attn_implementation("eager")
    assert_close(list(model(JAGGED)[0]), [stock(ids[None])[0][0] for ids in JAGGED])
    assert model.config._attn_implementation == "eager"
