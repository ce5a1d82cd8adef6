"""Stock models that treat a sample in a batch otherwise than alone, also apart from its padding."""

import copy
import warnings

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import njt
from tests.integrations import media_models
from tests.integrations.media_models import IMAGE, LAYERS, TEXT, VISION, padded_prompts, stock
from tests.integrations.modalities import multimodal, verdicts
from tests.support.alone import gradients_of

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
GREEDY = {"max_new_tokens": 3, "do_sample": False, "suppress_tokens": [2, IMAGE], "pad_token_id": 0}
GREEDY |= {"return_dict_in_generate": True, "output_logits": True}
FORMS = ["left", "right", "jagged"]


def unpadded(model):
    return njt.hf.unpad(copy.deepcopy(model))


def tiny(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return verdicts.first_that_runs(multimodal, kind)[0]


def texts():
    samples = [{"input_ids": torch.randint(3, 50, (1, n))} for n in (3, 9, 6)]
    return [x | {"attention_mask": torch.ones_like(x["input_ids"])} for x in samples]


def jagged(samples):
    if "pixel_values" in samples[0]:
        return njt.hf.collate(samples)
    return {"input_ids": njt.nested_tensor([x["input_ids"][0] for x in samples])}


def assert_as_alone(ours, model, samples, form):
    """Compares the first result, which has a row for each token, and its gradients."""
    inputs = jagged(samples) if form == "jagged" else padded_prompts(samples, form)
    with njt.strict():
        rows = ours(**inputs)[0].unbind()
    if form != "jagged":
        rows = [row[mask.bool()] for row, mask in zip(rows, inputs["attention_mask"])]
    alone = [model(**x)[0][0] for x in samples]
    assert_close(list(rows), alone, **CLOSE)
    expected = gradients_of(alone, list(model.parameters()))
    assert_close(gradients_of(rows, list(ours.parameters())), expected, **CLOSE)


def assert_generates_as_alone(model, samples):
    with njt.strict():
        logits = unpadded(model).generate(**padded_prompts(samples, "left"), **GREEDY).logits
    alone = [torch.stack(model.generate(**x, **GREEDY).logits, 1) for x in samples]
    assert_close(torch.stack(logits, 1), torch.cat(alone), **CLOSE)


# Without padding, SDPA gets no causal mask, and so a layer that is not causal sees later tokens.


def mistral(window, two_way_layers=(0, 1)):
    """As when a decoder is made into an encoder."""
    model = stock("MistralModel", **TEXT, sliding_window=window)
    for at in two_way_layers:
        model.layers[at].self_attn.is_causal = False
    return model


TWO_WAY = {
    "gemma": lambda: stock("GemmaModel", **TEXT, use_bidirectional_attention=True),
    "wide window": lambda: mistral(10),
    "middle window": lambda: mistral(6),
    "narrow window": lambda: mistral(2),
    "aimv2": lambda: stock("Aimv2TextModel", **LAYERS, vocab_size=64, initializer_range=0.3),
    "one layer": lambda: mistral(None, [1]),
}


@pytest.mark.parametrize("name", TWO_WAY)
def test_two_way_layers_under_a_causal_mask(name):
    model = TWO_WAY[name]()
    ours = unpadded(model)
    for form in "left", "jagged":
        assert_as_alone(ours, model, texts(), form)


def test_two_way_layers_with_a_mask_of_ones_under_vectorize():
    model, samples = mistral(None), texts()
    ids, ours = jagged(samples)["input_ids"], unpadded(model)
    got = njt.vectorize(lambda x, mask: ours(x, attention_mask=mask)[0])(ids, torch.ones_like(ids))
    assert_close(list(got), [model(**x)[0][0] for x in samples], **CLOSE)


def test_eager_attention_always_has_the_causal_mask():
    model = TWO_WAY["gemma"]()
    model.set_attn_implementation("eager")
    assert_as_alone(unpadded(model), model, texts(), "right")


@torch.no_grad()
def test_flash_attention_never_has_it():
    model, samples, narrow = mistral(10), texts(), unpadded(mistral(6))
    ours = unpadded(model)
    for each in ours, narrow:  # njt's attention takes its place, so it need not be installed
        each.config._attn_implementation = "flash_attention_2"
    assert_close(
        list(ours(**jagged(samples))[0].unbind()), [model(**x)[0][0] for x in samples], **CLOSE
    )
    with pytest.raises(NotImplementedError, match="fill its sliding window"):
        narrow(**jagged(samples))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_two_way_layers_in_a_checkpoint(is_reentrant):
    model, samples = TWO_WAY["wide window"]().train(), texts()
    ours = unpadded(model)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ours.norm.register_forward_hook(lambda *_: None)
    ours(**padded_prompts(samples, "right"))[0].sum().backward()
    sum(model(**x)[0].sum() for x in samples).backward()
    assert_close(*([x.grad for x in each.parameters()] for each in (ours, model)), **CLOSE)


def paligemma_without_types(window=None):
    text = {"model_type": "gemma3_text", "layer_types": ["sliding_attention", "full_attention"]}
    text["use_bidirectional_attention"] = True
    model, samples = media_models.paligemma(**text if window else {})
    if window:  # the config would halve it
        model.config.text_config.sliding_window = window
    return model, [{k: x[k] for k in ("input_ids", "pixel_values")} for x in samples]


@pytest.mark.parametrize("window", [None, 14, 8])  # the prompts have 8, 13 and 10 tokens
def test_paligemma_without_token_types(window):
    model, samples = paligemma_without_types(window)
    ours = unpadded(model)
    for form in FORMS:
        assert_as_alone(ours, model, samples, form)
    assert_generates_as_alone(model, samples)
    assert ours.config.text_config._attn_implementation == "sdpa"


def test_prompts_on_both_sides_of_the_window_keep_their_padding():
    model, samples = paligemma_without_types(13)
    with njt.strict(), pytest.raises(RuntimeError, match="shorter than its window"):
        unpadded(model)(**padded_prompts(samples, "left"))


# HunYuan-VL numbers the images through the batch, and takes that number as a position.


@pytest.fixture(scope="module")
def hunyuan():
    case = tiny("hunyuan_vl")
    model = transformers.HunYuanVLForConditionalGeneration(case.model.config).eval()
    model.model = case.model
    first, second, third = case.samples
    dims = {name: int(name.endswith(("_ids", "_mask"))) for name in first}
    with_two_images = {name: torch.cat([second[name], first[name]], d) for name, d in dims.items()}
    return model, [first, with_two_images, third]


@pytest.mark.parametrize("form", FORMS)
def test_each_prompt_counts_its_own_images(hunyuan, form):
    model, samples = hunyuan
    assert_as_alone(unpadded(model), model, samples, form)


@torch.no_grad()
def test_images_are_counted_so_in_every_kind_of_call(hunyuan):
    model, samples = hunyuan
    ours, alone = unpadded(model), [model(**x).logits[0] for x in samples]
    assert_generates_as_alone(model, samples)
    last = ours(**njt.hf.collate(samples), logits_to_keep=1).logits  # this call runs in a scope
    assert_close(list(last.unbind()), [x[-1:] for x in alone], **CLOSE)
    twice = padded_prompts([samples[0]] * 2, "right")
    assert_close(list(ours(**twice).logits), [alone[0]] * 2, **CLOSE)
    assert_close(njt.hf.restore(ours)(**twice).logits, model(**twice).logits)


@torch.no_grad()
def test_a_prompt_without_an_image_beside_others(hunyuan):
    model, samples = hunyuan
    ids = torch.randint(3, 50, (1, 5))
    inputs = {name: x[:0] for name, x in samples[0].items()}
    inputs |= {"input_ids": ids, "mm_token_type_ids": ids * 0}
    logits = unpadded(model)(**padded_prompts([samples[0], inputs, samples[2]], "right")).logits
    assert_close(logits[1, :5], model(ids).logits[0], **CLOSE)
    expected = model(**samples[2]).logits[0]
    assert_close(logits[2, : len(expected)], expected, **CLOSE)


# Padding that stays is told of.


def bridgetower():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1}
    parts = {"text_config": LAYERS | sizes | {"vocab_size": 64}}
    parts["vision_config"] = sizes | {"image_size": 8, "patch_size": 4}
    return stock("BridgeTowerModel", **parts, **sizes, num_attention_heads=2)


def with_images(samples):
    return [x | {"pixel_values": torch.randn(1, 3, 8, 8)} for x in samples]


@torch.no_grad()
def test_a_head_that_runs_the_layers_of_its_text_model_itself():
    model, samples = bridgetower(), with_images(texts())
    ours, inputs = unpadded(model), padded_prompts(samples, "left")
    with njt.strict(), pytest.raises(RuntimeError, match="BridgeTowerModel computes its padding"):
        ours(**inputs)
    with pytest.warns(njt.PerformanceWarning, match="computes its padding") as caught:
        assert_close(ours(**inputs).pooler_output, model(**inputs).pooler_output)
    assert len(caught) == 1
    explanation = njt.hf.explain(ours, **inputs)
    assert (explanation.route, explanation.slots, explanation.tokens) == ("padded", 27, 27)
    expected = torch.cat([model(**x).pooler_output for x in samples])
    with njt.strict():
        assert_close(ours(**njt.hf.collate(samples)).pooler_output, expected, **CLOSE)
        assert_close(ours(**samples[0]).pooler_output, expected[:1])


@pytest.mark.parametrize("kind", ["instructblip", "layoutlmv3", "sam3", "udop"])
def test_other_heads_tell_of_left_padding_and_take_jagged_text(kind):
    case = tiny(kind)
    ours = unpadded(case.model)
    inputs = {
        name: pad_sequence(x.unbind(), True, 0, "left") if isinstance(x, njt.JaggedTensor) else x
        for name, x in case.batch.items()
    }
    if kind == "instructblip":
        inputs["qformer_attention_mask"] = (inputs["qformer_input_ids"] != 0).long()
    with torch.no_grad():
        with njt.strict(), pytest.raises(RuntimeError, match="computes its padding"):
            ours(**inputs)
        if kind == "udop":
            with pytest.raises(RuntimeError, match="not what each sequence gives alone"):
                ours(**case.batch)
            return
        alone = [case.outputs(case.model(**x))[0][0] for x in case.samples]
        assert_close(list(case.outputs(ours(**case.batch))[0].unbind()), alone, **CLOSE)


@torch.no_grad()
def test_padded_text_beside_images_that_are_taken_apart():
    model = unpadded(stock("ViltModel", **VISION, vocab_size=64))
    pixels, mask = media_models.padded([torch.randn(3, 8, n) for n in (8, 4, 8)], [2, 3])
    inputs = padded_prompts(texts(), "left") | {"pixel_values": pixels, "pixel_mask": mask}
    with njt.strict(), pytest.raises(RuntimeError, match="its text is padded"):
        model(**inputs)


@torch.no_grad()
def test_a_table_of_masks_that_keeps_its_padding():
    model, samples = media_models.gemma3()
    inputs = padded_prompts(samples, "left")
    inputs["attention_mask"][:, -2] = 0
    with njt.strict(), pytest.raises(RuntimeError, match="has holes"):
        unpadded(model)(**inputs)


class Jagging(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)

    def forward(self, input_ids, attention_mask):
        ids = njt.from_padded(input_ids, mask=attention_mask.bool())
        return njt.vectorize(lambda x: self.bert(x)[0].mean(1))(ids)


@torch.no_grad()
def test_a_head_that_drops_the_padding_itself_is_silent():
    model, samples = Jagging(transformers.BertConfig(**LAYERS, vocab_size=64)).eval(), texts()
    with warnings.catch_warnings(action="error"), njt.strict():
        means = unpadded(model)(**padded_prompts(samples, "left"))
    assert_close(means, torch.cat([model.bert(**x)[0].mean(1) for x in samples]), **CLOSE)


@torch.no_grad()
def test_an_encoder_with_a_cache_setting_under_a_head_that_pools_the_first_column():
    case = tiny("ultravbert")
    model = unpadded(transformers.UltraVBertForSequenceClassification(case.model.config))
    with njt.strict(), pytest.raises(RuntimeError, match="may pool the first column"):
        model(**padded_prompts(case.samples, "left"))


@torch.no_grad()
def test_jagged_prompts_are_classified():
    generator, samples = media_models.gemma3()
    generator.config.update({"num_labels": 20, "pad_token_id": 0})  # more classes than tokens
    model = transformers.Gemma3ForSequenceClassification(generator.config).eval()
    expected = torch.cat([model(**x).logits for x in samples])
    assert_close(unpadded(model)(**njt.hf.collate(samples)).logits, expected, **CLOSE)
