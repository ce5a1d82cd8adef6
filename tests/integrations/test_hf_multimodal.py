"""Prompts with images on unpadded models, against the stock model on each prompt alone."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import njt
from tests.integrations import media_models
from tests.integrations.media_models import IMAGE, padded_prompts
from tests.integrations.modalities import multimodal, verdicts

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
ROUTES = dict.fromkeys(["llava", "smolvlm", "qwen2_vl"], "packed")
ROUTES |= dict.fromkeys(["gemma3", "paligemma", "qwen3_vl"], "vectorized")
GREEDY = {"max_new_tokens": 3, "do_sample": False, "suppress_tokens": [2, IMAGE], "pad_token_id": 0}


@pytest.fixture(scope="module", params=ROUTES)
def case(request):
    stock, samples = getattr(media_models, request.param)()
    return stock, njt.hf.unpad(copy.deepcopy(stock)), samples, ROUTES[request.param]


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_padded_prompts(case, side):
    stock, model, samples, route = case
    inputs = padded_prompts(samples, side)
    with njt.strict():
        logits = model(**inputs).logits
    for row, mask, sample in zip(logits, inputs["attention_mask"], samples, strict=True):
        assert_close(row[mask.bool()], stock(**sample).logits[0], **CLOSE)
    explanation = njt.hf.explain(model, **inputs, use_cache=False)
    assert explanation.route == route, explanation
    assert explanation.slots - explanation.tokens == (inputs["attention_mask"] == 0).sum()


def test_collated_prompts_give_the_loss_and_its_gradients(case):
    stock, model, samples, _ = case
    samples = [
        x | {"labels": x["input_ids"].masked_fill(x["input_ids"] == IMAGE, -100)} for x in samples
    ]
    counts = [(x["labels"][0, 1:] >= 0).sum() for x in samples]
    alone = [stock(**x) for x in samples]
    expected = sum(x.loss * n for x, n in zip(alone, counts)) / sum(counts)
    output = model(**njt.hf.collate(samples))
    assert_close(list(output.logits.unbind()), [x.logits[0] for x in alone], **CLOSE)
    assert_close(output.loss, expected, **CLOSE)
    ours, theirs = (
        torch.autograd.grad(loss, list(owner.parameters()), materialize_grads=True)
        for loss, owner in ((output.loss, model), (expected, stock))
    )
    assert_close(ours, theirs, **CLOSE)


def test_generation(case):
    stock, model, samples, route = case
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    alone = [stock.generate(**x, **options) for x in samples]
    inputs = padded_prompts(samples, "left")
    with njt.strict():
        result = model.generate(**inputs, **options)
        sequences = model.generate(**njt.hf.collate(samples), **GREEDY)
    expected = torch.cat([torch.stack(x.logits, 1) for x in alone])
    assert_close(torch.stack(result.logits, 1), expected, **CLOSE)
    assert sequences.tolist() == [x.sequences[0].tolist() for x in alone]
    generating = torch.nn.Module()
    generating.model, generating.forward = model, lambda: model.generate(**inputs, **GREEDY)
    explanation = njt.hf.explain(generating)
    assert explanation.route == route, explanation
    assert explanation.slots - explanation.tokens == (inputs["attention_mask"] == 0).sum()


def test_beams(case):
    stock, model, samples, _ = case
    inputs = padded_prompts(samples, "left") | GREEDY | {"num_beams": 2}
    assert_close(model.generate(**inputs), stock.generate(**inputs))


# Qwen's stock code takes no mask in such a step.
@pytest.mark.parametrize("case", ["llava", "gemma3", "paligemma"], indirect=True)
@torch.no_grad()
def test_a_cache_from_left_padded_prompts_is_continued(case):
    stock, model, samples, _ = case
    inputs, new = padded_prompts(samples, "left"), torch.full((3, 1), 7)
    step = {"input_ids": new, "attention_mask": torch.cat([inputs["attention_mask"], new // 7], 1)}
    name = njt.hf.models.cache_name(model)

    def second_logits(model, first, second):
        return model(**second, **{name: model(**first, use_cache=True)[name]}).logits

    expected = torch.cat([second_logits(stock, x, {"input_ids": new[:1]}) for x in samples])
    assert_close(second_logits(model, inputs, step), expected, **CLOSE)


def tiny(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return verdicts.first_that_runs(multimodal, kind)[0]


def test_positions_that_do_not_start_at_zero_are_left_to_the_model():
    case = tiny("kosmos-2")
    expected = case.model(**case.samples[0]).last_hidden_state
    assert_close(njt.hf.unpad(case.model)(**case.samples[0]).last_hidden_state, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_adaptor_sees_only_the_frames_of_its_clip(side):
    case = tiny("fun_asr_nano")
    features, mask = case.batch["input_features"], case.batch["input_features_mask"]
    clips = [(x[None, own.bool()], own[None, own.bool()]) for x, own in zip(features, mask)]
    expected = torch.cat([case.model.get_audio_features(*x).pooler_output for x in clips])
    if side == "left":
        shifts = (mask == 0).sum(1).tolist()
        features = torch.stack([x.roll(n, 0) for x, n in zip(features, shifts)])
        mask = mask.flip(1)
    model = njt.hf.unpad(case.model)
    assert_close(model.get_audio_features(features, mask).pooler_output, expected, **CLOSE)
    assert njt.hf.restore(model).config.adaptor_config._attn_implementation is None


@pytest.mark.parametrize("name", ["gemma3", "qwen2_vl"])
@pytest.mark.parametrize("reason", ["holes", "the weights of its attention"])
@torch.no_grad()
def test_prompts_that_need_their_padding_keep_it(name, reason):
    stock, samples = getattr(media_models, name)()
    stock.set_attn_implementation("eager")
    inputs = padded_prompts(samples, "left") | {"output_attentions": reason != "holes"}
    inputs["attention_mask"][:, -2] = reason != "holes"
    model = njt.hf.unpad(copy.deepcopy(stock))
    assert_close(model(**inputs).logits[:, -1], stock(**inputs).logits[:, -1], **CLOSE)
    assert reason in str(njt.hf.explain(model, **inputs))
