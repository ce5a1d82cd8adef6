"""Clips and images on unpadded models, against the stock model on each sample alone."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import njt
from njt.hf import media_call
from tests.integrations.media_models import LAYERS, SEQ2SEQ, detr, padded, stock, wav2vec2

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
LABELS = torch.tensor([[5, 6, 7], [8, 9, -100], [4, -100, -100]])
NO_DROPOUT = dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout"], 0.0)
NO_DROPOUT |= {"final_dropout": 0.0, "layerdrop": 0.0}


def clips(*tail, lengths=(400, 650, 230)):
    return [torch.randn(n, *tail) for n in lengths]


def images(sides=((32, 48), (40, 24), (17, 30))):
    return [torch.randn(3, *each) for each in sides]


def unpadded(model):
    return njt.hf.unpad(copy.deepcopy(model))


def assert_rows(batch, alone):
    """Each row begins with that sample's own result, and has zeros after it."""
    expected = torch.zeros_like(batch)
    assert len(batch) == len(alone)
    for at, own in enumerate(alone):
        expected[at][tuple(map(slice, own.shape[1:]))] = own[0].detach()
    assert_close(batch, expected, **CLOSE)


def gradients(loss, model):
    weights = [x for x in model.parameters() if x.requires_grad]
    return torch.autograd.grad(loss, weights, materialize_grads=True)


@pytest.mark.parametrize("extra", [0, 37])
@pytest.mark.parametrize(
    "name, settings",
    [("Wav2Vec2ForCTC", {}), ("Wav2Vec2Model", {"add_adapter": True}), ("WavLMModel", {})],
)
@torch.no_grad()
def test_waveforms_give_the_stock_shapes(name, settings, extra):
    model, samples = wav2vec2(name, **settings), clips()
    inputs = padded(samples, [1], extra)
    with njt.strict():
        output = unpadded(model)(*inputs)
    assert {k: x.shape for k, x in output.items()} == {
        k: x.shape for k, x in model(*inputs).items()
    }
    for key, value in output.items():
        assert_rows(value, [model(x[None])[key] for x in samples])


@torch.no_grad()
def test_left_padding_a_single_clip_and_a_tuple():
    model, samples = wav2vec2(), clips()
    values, mask = (x.flip(1) for x in padded([x.flip(0) for x in samples], [1]))
    (logits,) = unpadded(model)(values, mask, return_dict=False)
    assert_rows(logits, [model(x[None]).logits for x in samples])
    logits = unpadded(model)(values[:1], mask[:1]).logits
    assert logits.shape == model(values[:1]).logits.shape
    assert_rows(logits, [model(samples[0][None]).logits])


@torch.no_grad()
def test_padding_decodes_to_blanks():
    model = wav2vec2(pad_token_id=9)
    ids = unpadded(model)(*padded(clips(), [1])).logits.argmax(2)
    assert ids[2, model(clips()[2][None]).logits.shape[1] :].unique().tolist() == [9]


@pytest.mark.parametrize("route", ["padded", "collated", "vectorize", "split"])
def test_training_with_spec_augment_and_ctc(route):
    model, samples = wav2vec2(mask_feature_prob=0.3, **NO_DROPOUT).train(), clips()
    np.random.seed(0)
    expected = sum(model(x[None], labels=own[None]).loss for x, own in zip(samples, LABELS))
    batch = {"input_values": njt.nested_tensor(samples), "labels": LABELS}
    if route == "padded":
        ours, batch = (
            unpadded(model),
            batch | dict(zip(["input_values", "attention_mask"], padded(samples, [1]))),
        )
    elif route == "collated":
        rows = [{"input_values": [x.numpy()], "labels": y[y >= 0]} for x, y in zip(samples, LABELS)]
        ours, batch = unpadded(model), njt.hf.collate(rows)
    else:
        ours = njt.vectorize(model, split=route == "split")
    np.random.seed(0)
    with njt.strict():
        loss = ours(**batch).loss
    assert_close(loss, expected, **CLOSE)
    assert_close(gradients(loss, ours), gradients(expected, model), rtol=1e-3, atol=1e-3)
    assert type(model.wav2vec2) is transformers.Wav2Vec2Model


def test_spec_augment_deep_in_a_saved_module():
    model, samples = Transcriber().train(), clips()
    ours = pickle.loads(pickle.dumps(njt.vectorize(model)))
    np.random.seed(0)
    expected = [model(x[None])[0] for x in samples]
    np.random.seed(0)
    assert_close(list(ours(njt.nested_tensor(samples)).unbind()), expected, **CLOSE)


class Transcriber(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = wav2vec2("Data2VecAudioForCTC", **NO_DROPOUT)

    def forward(self, waves):
        return self.inner(waves).logits


def test_a_clip_that_is_shorter_than_a_mask_trains():
    model, samples = wav2vec2(**NO_DROPOUT).train(), clips(lengths=(400, 70))
    logits = unpadded(model)(*padded(samples, [1])).logits
    assert_rows(logits[1:], [model.eval()(samples[1][None]).logits])


def test_masks_that_the_caller_chose():
    model, samples = wav2vec2("Wav2Vec2Model"), clips()
    chosen = [torch.rand(model(x[None])[0].shape[1]) < 0.3 for x in samples]
    output = unpadded(model)(*padded(samples, [1]), mask_time_indices=padded(chosen, [1])[0])
    assert_rows(output[0], [model(x[None], None, own[None])[0] for x, own in zip(samples, chosen)])


def test_the_trainer_trains_and_predicts(tmp_path):
    model = njt.hf.unpad(wav2vec2())
    model.gradient_checkpointing_enable()
    rows = [{"input_values": x, "labels": y[y >= 0].tolist()} for x, y in zip(clips(), LABELS)]
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=3, learning_rate=1e-2, report_to=[], use_cpu=True, save_strategy="no"
    )
    trainer = transformers.Trainer(model, settings, njt.hf.collate, rows)
    before = trainer.evaluate(rows)["eval_loss"]
    trainer.train()
    result = trainer.predict(rows)
    assert result.metrics["test_loss"] < before
    with torch.no_grad():
        for row, got in zip(rows, result.predictions, strict=True):
            expected = njt.hf.restore(model)(row["input_values"][None]).logits[0]
            assert_close(torch.from_numpy(got[: len(expected)]), expected, **CLOSE)


@torch.no_grad()
def test_features_under_a_decoder():
    sizes = {"vocab_size": 30, "input_feat_per_channel": 6, "conv_channels": 16, "init_std": 0.3}
    model = stock("Speech2TextForConditionalGeneration", **SEQ2SEQ, **sizes)
    ours, samples = unpadded(model), [x + 1 for x in clips(6, lengths=(21, 40, 6))]
    values, mask = padded(samples, [1])
    ids, options = torch.randint(3, 30, (3, 4)), {"max_new_tokens": 3, "min_new_tokens": 3}
    alone = [model(x[None], decoder_input_ids=own[None]).logits for x, own in zip(samples, ids)]
    with njt.strict():
        assert_rows(ours(values, mask, decoder_input_ids=ids).logits, alone)
        expected = torch.cat([model.generate(x[None], **options) for x in samples])
        assert_close(ours.generate(values, attention_mask=mask, **options), expected)
        assert_close(ours.generate(njt.nested_tensor(samples), **options), expected)


@torch.no_grad()
@torch.no_grad()
def test_a_model_that_counts_the_frames_of_one_clip_at_a_time():
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in layers.items()}
    model = stock("MoonshineModel", hidden_size=32, intermediate_size=8, vocab_size=8, **sizes)
    samples = clips(lengths=(2000, 3100))
    inputs = padded(samples, [1], extra=800)
    states = unpadded(model.encoder)(*inputs)[0]
    assert states.shape == model.encoder(*inputs)[0].shape
    assert_rows(states, [model.encoder(x[None])[0] for x in samples])


def test_a_codec_has_its_channels_and_its_chunks_first():
    sizes = {"hidden_size": 8, "num_filters": 4, "codebook_size": 16, "upsampling_ratios": [4, 2]}
    model = stock("EncodecModel", **sizes, target_bandwidths=[24.0], use_causal_conv=False)
    samples = [torch.randn(1, n) for n in (90, 41, 64)]
    inputs, alone = padded(samples, [2]), [model(x[None]) for x in samples]
    with njt.strict():
        output = unpadded(model)(*inputs)
    assert output.audio_codes.shape == model(*inputs).audio_codes.shape
    assert_rows(output.audio_values, [x.audio_values for x in alone])


@torch.no_grad()
def test_whisper_keeps_its_fixed_length():
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes = {"vocab_size": 30, "num_mel_bins": 4, "max_source_positions": 10}
    model = stock("WhisperForConditionalGeneration", **SEQ2SEQ, **sizes, **tokens)
    values, mask = padded([torch.randn(4, n) for n in (20, 7, 12)], [2])
    ours, rows = (
        unpadded(model),
        [{"input_features": x, "labels": y[y >= 0]} for x, y in zip(values, LABELS)],
    )
    with njt.strict():
        assert_close(ours(values, mask, labels=LABELS).loss, model(values, labels=LABELS).loss)
        assert_close(ours(**njt.hf.collate(rows)).loss, model(values, labels=LABELS).loss)
    assert "a fixed length" in str(njt.hf.explain(ours, values, mask, labels=LABELS))


@pytest.mark.parametrize("extra", [0, 9])
@torch.no_grad()
def test_a_detector_gives_each_image_its_boxes_and_its_cells(extra):
    model, samples = detr(), images()
    inputs = padded(samples, [2, 3], extra)
    output, alone = unpadded(model)(*inputs), [model(x[None]) for x in samples]
    assert {k: x.shape for k, x in output.items()} == {
        k: x.shape for k, x in model(*inputs).items()
    }
    assert_rows(output.pred_boxes, [x.pred_boxes for x in alone])

    def as_a_map(states, pixels):
        return states.unflatten(1, [-(-side // 8) for side in pixels.shape[-2:]])

    maps = [as_a_map(own.encoder_last_hidden_state, x) for own, x in zip(alone, samples)]
    assert_rows(as_a_map(output.encoder_last_hidden_state, inputs[0]), maps)
    explanation = njt.hf.explain(unpadded(model), *inputs)
    assert (explanation.slots, explanation.tokens) == (inputs[1].numel(), inputs[1].sum())


def first_query_s_loss(logits, labels, device, boxes, *_):
    pairs = zip(logits, boxes, labels, strict=True)
    terms = [(box[:1] - y["boxes"]).abs().sum() - x[0, y["class_labels"][0]] for x, box, y in pairs]
    return sum(terms), {}, None


def test_a_detector_trains():
    model, samples = detr(), images()
    model.loss_function = first_query_s_loss  # the stock one needs SciPy and Pillow
    labels = [{"class_labels": torch.tensor([1]), "boxes": torch.rand(1, 4) / 2} for _ in samples]
    alone = [model(x[None]) for x in samples]
    logits, boxes = (torch.cat([x[name] for x in alone]) for name in ("logits", "pred_boxes"))
    expected = model.loss_function(logits, labels, "cpu", boxes, model.config)[0]
    ours, rows = (
        unpadded(model),
        [{"pixel_values": x, "labels": y} for x, y in zip(samples, labels)],
    )
    assert_close(ours(**njt.hf.collate(rows)).loss, expected, **CLOSE)
    loss = ours(*padded(samples, [2, 3]), labels=labels).loss
    assert_close(gradients(loss, ours), gradients(expected, model), **CLOSE)


@torch.no_grad()
def test_code_that_no_scope_can_follow_runs_on_each_size():
    model, samples = wav2vec2(), clips()
    model.lm_head.register_forward_hook(
        lambda _, args, x: torch.from_numpy(np.cumsum(x.numpy(), 1))
    )
    inputs = padded(samples, [1])
    assert_rows(unpadded(model)(*inputs).logits, [model(x[None]).logits for x in samples])
    assert njt.hf.explain(unpadded(model), *inputs).route == "grouped"


def holes(values, mask):
    return values, mask.index_fill(1, torch.tensor([5]), 0)


@pytest.mark.parametrize(
    "build, change, reason",
    [
        (wav2vec2, lambda values, mask: (values,), "seems to be padded"),
        (wav2vec2, holes, "has holes"),
        (detr, lambda values, mask: (values,), "seems to be padded"),
        (detr, lambda values, mask: (values, mask[:, ::2, ::2]), "does not fit"),
    ],
)
@torch.no_grad()
def test_padding_that_stays_is_told_of(build, change, reason):
    model = build()
    inputs = change(*(padded(images(), [2, 3]) if build is detr else padded(clips(), [1])))
    with njt.strict(), pytest.raises(RuntimeError, match=reason):
        unpadded(model)(*inputs)
    with pytest.warns(njt.PerformanceWarning, match=reason):
        assert_close(unpadded(model)(*inputs).logits, model(*inputs).logits)
    assert reason in njt.hf.explain(unpadded(model), *inputs).reason


@torch.no_grad()
def test_whole_samples_are_stock_and_silent():
    model, values = wav2vec2(), torch.randn(2, 300)
    with warnings.catch_warnings(action="error"), njt.strict():
        assert_close(unpadded(model)(values).logits, model(values).logits)
        assert_close(unpadded(model)(values, torch.ones(2, 300))[0], model(values).logits)


def test_collate_takes_what_processors_give():
    pictures = images()
    rows = [
        {"pixel_values": [x.numpy()], "pixel_mask": x[:1] * 0 + 1, "label": 1} for x in pictures
    ]
    batch = njt.hf.collate(rows)
    assert_close(list(batch["pixel_values"].unbind()), pictures)
    assert batch["pixel_mask"].lengths(2).tolist() == [48, 24, 30]
    one = njt.hf.collate(rows[:1])["pixel_values"]
    assert one.lengths(2).tolist() == [32] and one.lengths(3).tolist() == [48]
    waves = njt.hf.collate([{"input_values": [0.5] * n} for n in (2, 3)])["input_values"]
    assert waves.dtype is torch.float32 and waves.tolist() == [[0.5] * 2, [0.5] * 3]
    features = clips(4, lengths=(3, 5))
    batch = njt.hf.collate([{"input_features": x[None]} for x in features])
    assert_close(list(batch["input_features"].unbind()), features)


def test_collate_goes_by_more_than_the_start_of_a_name():
    ids = [[5, 6], [7, 8, 9]]
    rows = [{"input_ids": x, "feature_ids": x, "image_id": len(x)} for x in ids]
    batch = njt.hf.collate(rows)
    assert batch["feature_ids"].tolist() == ids and batch["image_id"].tolist() == [2, 3]
    rows = [{"input_ids": x, "pixel_values": torch.ones(3, 4, len(x)), "image_id": 1} for x in ids]
    assert njt.hf.collate(rows)["pixel_values"].lengths(3).tolist() == [2, 3]  # and not filled
    batch = njt.hf.collate([x | {"image_sizes": x["pixel_values"].shape[1:]} for x in rows])
    assert batch["image_sizes"].tolist() == [[4, 2], [4, 3]]
    assert type(batch["pixel_values"]) is torch.Tensor and batch["image_id"].tolist() == [1, 1]


@pytest.mark.parametrize("lengths", [(10, 9), (10,)])
@torch.no_grad()
def test_collated_features_of_one_shape_keep_their_mask(lengths):
    model = stock("Wav2Vec2BertModel", **LAYERS, feature_projection_input_dim=6)
    samples = clips(6, lengths=lengths)
    rows = [{"input_features": x, "attention_mask": y} for x, y in zip(*padded(samples, [1]))]
    with njt.strict():
        states = unpadded(model)(**njt.hf.collate(rows))[0]
    assert_rows(states, [model(x[None])[0] for x in samples])


def test_a_trainer_generates_from_features_of_any_lengths(tmp_path):
    sizes = {"vocab_size": 20, "input_feat_per_channel": 6, "conv_channels": 8, "init_std": 0.3}
    model = stock("Speech2TextForConditionalGeneration", **SEQ2SEQ, **sizes)
    samples = clips(6, lengths=(30, 44, 17))  # the last is a batch of its own, which is stacked
    rows = [{"input_features": x, "labels": y[y >= 0]} for x, y in zip(samples, LABELS)]
    options = {"predict_with_generate": True, "per_device_eval_batch_size": 2}
    settings = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, **options)
    trainer = transformers.Seq2SeqTrainer(unpadded(model), settings, njt.hf.collate)
    lengths = {"min_length": 4, "max_length": 4}
    expected = torch.cat([model.generate(x[None], **lengths) for x in samples])
    assert trainer.predict(rows, **lengths).predictions[:, :4].tolist() == expected.tolist()


def test_collated_features_with_their_masks_give_a_decoder_s_loss():
    sizes = {"vocab_size": 20, "input_feat_per_channel": 6, "conv_channels": 8, "init_std": 0.3}
    model = stock("Speech2TextForConditionalGeneration", **SEQ2SEQ, **sizes)
    rows = [
        {"input_features": x, "attention_mask": torch.ones(len(x)).long(), "labels": y[y >= 0]}
        for x, y in zip(clips(6, lengths=(30, 44, 17)), LABELS)
    ]
    total = sum(model(**{k: x[None] for k, x in r.items()}).loss * len(r["labels"]) for r in rows)
    loss = unpadded(model)(**njt.hf.collate(rows)).loss
    assert_close(loss, total / (LABELS >= 0).sum(), **CLOSE)


@pytest.mark.parametrize("is_jagged", [False, True])
def test_large_clips_run_apart_unless_something_could_tell(monkeypatch, is_jagged):
    monkeypatch.setattr(media_call, "_LARGE_SAMPLE", 1)
    model, samples = wav2vec2(), clips()
    inputs, own = (
        [njt.nested_tensor(samples)] if is_jagged else padded(samples, [1]),
        unpadded(model),
    )
    assert njt.hf.explain(own, *inputs).route == "grouped"
    with njt.strict():
        logits = own(*inputs).logits
    logits = logits.to_padded_tensor() if is_jagged else logits
    alone = [model(x[None]).logits for x in samples]
    assert_rows(logits, alone)
    losses = logits.sum(), sum(x.sum() for x in alone)
    assert_close(gradients(losses[0], own), gradients(losses[1], model), rtol=1e-3, atol=1e-3)
    own.lm_head.register_forward_hook(lambda *_: None)
    assert njt.hf.explain(own, *inputs).route == "vectorized"
