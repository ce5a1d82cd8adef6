"""What code inside an unpadded model sees, and the libraries around one."""

import copy
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import njt
from njt.core.structure.grid import Grid
from tests.integrations import architectures
from tests.support.tiny_transformers import CLOSE, LENGTHS, padded, pair, random_ids


def assert_as_alone(stock, model, ids):
    expected = [stock(sequence[None])[0][0] for sequence in ids]
    assert_close(list(model(njt.nested_tensor(ids))[0]), expected, **CLOSE)
    rows = model(**padded(ids))[0]
    assert_close([row[: len(sequence)] for row, sequence in zip(rows, ids)], expected, **CLOSE)


def test_a_seeded_part_of_all_architectures():
    page = architectures.PAGE.read_text()
    served = page.partition("## Served")[2].partition("## Refused")[0].replace(",", " ").split()
    kinds = sorted(set(served) & set(transformers.CONFIG_MAPPING.keys()))
    for kind in ["t5", "mpnet", "deberta-v2", "bloom", *random.Random(0).sample(kinds, 8)]:
        vectorized, unpadded, *_ = architectures.judge(kind)
        assert unpadded[0] == "right" and vectorized[0] != "WRONG", (kind, vectorized, unpadded)


@pytest.mark.parametrize("name", ["LlamaModel", "Gemma2Model", "GptOssModel", "ModernBertModel"])
def test_windows_caps_and_sinks_reach_the_fused_kernel(name):
    stock, model = pair(name)
    with mock.patch.object(Grid, "__init__", side_effect=AssertionError("quadratic memory")):
        assert_as_alone(stock, model, random_ids())


def test_a_hook_sees_each_sequence_s_last_token():
    def steer(module, inputs, output):
        output = output.clone()
        output[:, -1] += 1
        return output

    stock, model = pair("LlamaModel")
    for one in stock, model:
        one.layers[0].register_forward_hook(steer)
    assert_as_alone(stock, model, random_ids())


def test_neftune_scales_its_noise_by_each_length():
    from transformers.integrations.neftune import activate_neftune

    model, ids = pair("LlamaForCausalLM")[1].train(), njt.nested_tensor(random_ids((16, 256)))
    activate_neftune(model, 5.0)
    noise = model(ids, output_hidden_states=True).hidden_states[0] - F.embedding(
        ids, model.model.embed_tokens.weight
    )
    assert_close(noise.abs().amax((1, 2)), torch.tensor([5 / 16, 5 / 64]), rtol=0.05, atol=0)


def test_a_loss_function_of_one_s_own_sees_sequences():
    def per_sequence(logits, labels, **_):
        losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return (losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()

    (stock, model), inputs = pair("LlamaForCausalLM"), padded(random_ids((5, 2, 9)))
    stock.loss_function = model.loss_function = per_sequence
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["input_ids"] == 0, -100)
    assert_close(model(**inputs).loss, stock(**inputs).loss)


def test_the_router_s_loss_counts_real_tokens():
    (stock, model), inputs = (
        pair("MixtralForCausalLM", output_router_logits=True),
        padded(random_ids()),
    )
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["input_ids"] == 0, -100)
    got, expected = model(**inputs), stock(**inputs)
    assert_close((got.loss, got.aux_loss), (expected.loss, expected.aux_loss), **CLOSE)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
def test_an_encoder_decoder_s_loss_is_the_stock_one(name):
    (stock, model), sources, targets = pair(name), random_ids(), random_ids((3, 6, 1, 4))
    labels = padded(targets)["input_ids"]
    inputs = padded(sources) | {"labels": labels.masked_fill(labels == 0, -100)}
    expected, got = stock(**inputs), model(**inputs)
    assert_close((got.loss, got.logits), (expected.loss, expected.logits), **CLOSE)
    jagged = model(njt.nested_tensor(sources), labels=njt.nested_tensor(targets))
    assert_close(jagged.loss, expected.loss, **CLOSE)


def test_multiple_choice_and_chunked_layers():
    stock, model = pair("BertForMultipleChoice", chunk_size_feed_forward=3)
    inputs = {name: x.view(2, 2, -1) for name, x in padded(random_ids()).items()}
    assert_close(model(**inputs).logits, stock(**inputs).logits, **CLOSE)


def test_lora_with_an_adapter_for_each_sequence():
    import peft

    config = peft.LoraConfig(r=2, init_lora_weights=False)
    model = peft.get_peft_model(pair("LlamaForCausalLM")[0], config).eval()
    ids, names = random_ids(), ["default", "__base__", "__base__", "default"]
    expected = [model(x[None], adapter_names=[name]).logits[0] for x, name in zip(ids, names)]
    got = njt.hf.unpad(model)(njt.nested_tensor(ids), adapter_names=names).logits
    assert_close(list(got), expected, **CLOSE)


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_packed_documents_are_sequences_of_their_own(name, with_offsets):
    (stock, model), ids = pair(name), random_ids()
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    inputs = collator([{"input_ids": sequence.tolist()} for sequence in ids])
    expected = torch.cat([stock(sequence[None]).logits for sequence in ids], 1)
    assert_close(model(**inputs).logits, expected, **CLOSE)
    rows = [
        njt.nested_tensor(list(inputs[key][0].split([6, 12])))
        for key in ("input_ids", "position_ids")
    ]
    assert_close(
        list(model(rows[0], position_ids=rows[1]).logits), list(expected[0].split([6, 12])), **CLOSE
    )


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_follows_each_sequence_s_own_length(kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
        rope["original_max_position_embeddings"] = 4
    stock, model = pair(
        "LlamaModel", rope_parameters=rope, max_position_embeddings=4 if kind == "dynamic" else 16
    )
    ids = random_ids((9, 3, 6))
    expected = [copy.deepcopy(stock)(sequence[None])[0][0] for sequence in ids]
    assert_close(list(model(njt.nested_tensor(ids))[0]), expected, **CLOSE)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    "name", ["BertForSequenceClassification", "GPT2LMHeadModel", "LlamaForCausalLM"]
)
def test_padded_hidden_states_get_the_stock_gradients(name, checkpointing):
    inputs, found = padded(random_ids()), []
    real = inputs["attention_mask"].bool()
    for model in pair(name):
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            for layer in model.modules():
                layer.training = isinstance(layer, transformers.GradientCheckpointingLayer)
        output = model(**inputs, output_hidden_states=True, use_cache=False)
        logits = output.logits[real] if output.logits.ndim == 3 else output.logits
        found.append(
            [x[real] for x in torch.autograd.grad(logits.sin().sum(), output.hidden_states)]
        )
    assert_close(*found, **CLOSE)


def test_masked_tokens_that_are_no_padding_keep_their_outputs():
    (stock, model), inputs = pair("BertModel"), padded(random_ids())
    inputs["input_ids"][inputs["attention_mask"] == 0] = 2  # as ColBERT expands a query
    assert_close(model(**inputs)[0], stock(**inputs)[0], **CLOSE)


def test_copies_replicas_and_shared_configs_are_independent():
    from accelerate.utils import convert_outputs_to_fp32

    (stock, model), ids = pair("BertForMaskedLM"), random_ids()
    sibling = njt.hf.unpad(transformers.BertForMaskedLM(model.config))
    njt.hf.restore(sibling)
    replica = model._replicate_for_data_parallel()
    replica.cls = copy.deepcopy(model.cls)
    # What accelerate does for mixed precision.
    model.forward = convert_outputs_to_fp32(model.forward.__func__).__get__(model)
    copied = copy.deepcopy(model)
    model.cls.predictions.bias.data += 5
    for one in copied, replica:
        assert_as_alone(stock, one, ids)


def test_del_frees_the_weights():
    model = pair("LlamaForCausalLM")[1]
    gc.collect()
    gc.disable()
    try:
        model(**padded(random_ids()))
        model.generate(**padded(random_ids(), "left"), max_new_tokens=2)
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_export_says_what_to_do():
    with pytest.raises(Exception, match=r"njt\.hf\.restore"):
        torch.export.export(pair("BertModel")[1], (), padded(random_ids()))


def test_a_decoder_compiles_whole_on_jagged_ids():
    torch.compiler.reset()
    stock, model = pair("LlamaForCausalLM", num_hidden_layers=1)
    compiled, ids = torch.compile(model, backend="aot_eager", fullgraph=True), random_ids()
    expected = [stock(sequence[None]).logits[0] for sequence in ids]
    assert_close(list(compiled(njt.nested_tensor(ids)).logits), expected, **CLOSE)


def test_trainer_evaluates_and_predicts_jagged_labels(tmp_path):
    stock, model = pair("BertForTokenClassification")
    samples = [{"input_ids": x.tolist(), "labels": (x % 2).tolist()} for x in random_ids()]
    settings = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=3, report_to=[], use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(
        model,
        settings,
        njt.hf.collate,
        compute_metrics=lambda found: {"tokens": int((found.label_ids != -100).sum())},
    )
    assert trainer.evaluate(samples)["eval_tokens"] == sum(LENGTHS)
    for row, sample in zip(trainer.predict(samples).predictions, samples):
        expected = stock(torch.tensor([sample["input_ids"]])).logits[0]
        assert_close(torch.from_numpy(row[: len(expected)]), expected, **CLOSE)


def test_collate_follows_transformers():
    samples = [{"input_ids": [1] * n, "label": n, "text": "a", "extra": None} for n in (2, 3)]
    batch = njt.hf.collate(samples)
    assert list(batch) == ["input_ids", "labels"] and batch["labels"].tolist() == [2, 3]
    assert batch["input_ids"].lengths().tolist() == [2, 3]
    several = njt.hf.collate([{"labels": [0.0, 1.0]}] * 3)["labels"]
    assert_close(several, torch.tensor([[0.0, 1.0]] * 3))


def test_fine_tuning_compiles_without_a_break():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    (stock, model), inputs = pair("LlamaForCausalLM", num_hidden_layers=1), padded(random_ids())
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["input_ids"] == 0, -100)
    counter = CompileCounterWithBackend("aot_eager")
    assert_close(torch.compile(model, backend=counter)(**inputs).loss, stock(**inputs).loss)
    assert counter.frame_count == 1


def test_reentrant_checkpoints_pass_on_a_position_bias():
    inputs, found = padded(random_ids()), []
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["input_ids"] == 0, -100)
    for model in pair("T5ForConditionalGeneration", dropout_rate=0.0):
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
        model(**inputs).loss.backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert_close(*found, rtol=1e-3, atol=1e-3)


def test_alora_starts_at_each_sequence_s_own_invocation():
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, alora_invocation_tokens=[2]
    )
    model = peft.get_peft_model(njt.hf.restore(pair("LlamaForCausalLM")[1]), config).eval()
    inputs = padded([torch.tensor(row) for row in ([5, 2, 6], [7, 8, 9, 2, 4, 3])])
    expected = model(**inputs).logits
    assert_close(njt.hf.unpad(model)(**inputs).logits, expected)


def test_a_row_may_start_within_a_document_and_is_one_sequence_with_a_cache():
    (stock, model), (first, second) = pair("LlamaModel"), random_ids((2, 3))
    inputs = {
        "input_ids": torch.cat([first, second])[None],
        "position_ids": torch.tensor([[3, 4, 0, 1, 2]]),
    }
    assert_close(model(**inputs)[0][:, 2:], stock(second[None])[0], **CLOSE)
    assert_close(model(**inputs, use_cache=True)[0], stock(**inputs, use_cache=True)[0], **CLOSE)


def test_a_later_patch_of_the_stock_class_is_followed(monkeypatch):
    model = pair("BertModel")[1]
    monkeypatch.setattr(
        transformers.BertModel, "forward", lambda self, input_ids, **_: input_ids * 2
    )
    assert model(input_ids=torch.ones(1, 1)) == 2


def test_seq2seq_trainer_generates_from_jagged_batches(tmp_path):
    stock, model = pair("BartForConditionalGeneration")
    samples = [{"input_ids": x.tolist(), "labels": x.tolist()} for x in random_ids()]
    settings = transformers.Seq2SeqTrainingArguments(
        tmp_path, predict_with_generate=True, generation_max_length=4, report_to=[], use_cpu=True
    )
    rows = transformers.Seq2SeqTrainer(model, settings, njt.hf.collate).predict(samples).predictions
    expected = [stock.generate(torch.tensor([x["input_ids"]]), max_length=4)[0] for x in samples]
    assert rows[:, :4].tolist() == [row.tolist() for row in expected]
