from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import njt
from njt.hf import cache
from tests.support.tiny_transformers import CLOSE, LENGTHS, padded, pair, random_ids

DECODERS = ["GPT2LMHeadModel", "LlamaForCausalLM", "Gemma2ForCausalLM", "GptOssForCausalLM"]


def rows_seen_by(model):
    rows = []

    def count(module, inputs, output):
        rows.append(len(output.values()) if isinstance(output, njt.JaggedTensor) else None)

    model.get_input_embeddings().register_forward_hook(count)
    return rows


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
@pytest.mark.parametrize("name", DECODERS)
def test_padded_prompts_give_the_stock_result_and_no_padding_is_computed(name, options):
    (stock, model), inputs = pair(name), padded(random_ids(), "left")
    options = options | {
        "max_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    rows, found = rows_seen_by(model), []
    for one in model, stock:
        torch.manual_seed(1)
        result = one.generate(**inputs, **options)
        found.append((result.sequences, result.logits))
    assert_close(*found, **CLOSE)
    copies = options.get("num_return_sequences", 1)
    assert rows == [copies * sum(LENGTHS)] + [copies * len(LENGTHS)] * 4


def test_the_cache_grows_past_its_first_room():
    (stock, model), inputs = (
        pair("GPT2LMHeadModel", num_hidden_layers=1),
        padded(random_ids(), "left"),
    )
    rows = rows_seen_by(model)
    assert_close(*(one.generate(**inputs, max_length=50) for one in (model, stock)))
    assert None not in rows


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_the_returned_cache_goes_on_in_the_stock_model(name):
    (stock, model), inputs = pair(name), padded(random_ids(), "left")
    first = model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    kept = {name: first[name] for name in ("cache", "past_key_values") if name in first.keys()}  # noqa: SIM118
    got = stock.generate(first.sequences, attention_mask=mask, max_new_tokens=3, **kept)
    assert_close(got, stock.generate(**inputs, max_new_tokens=6))


def test_the_stock_path_takes_over_from_a_step_that_fails():
    (stock, model), inputs = pair("LlamaForCausalLM"), padded(random_ids(), "left")
    rows, update = rows_seen_by(model), cache._Layer.update

    def failing(layer, *args, **kwargs):
        result = update(layer, *args, **kwargs)
        if len(rows) == 3:
            raise NotImplementedError
        return result

    with mock.patch.object(cache._Layer, "update", failing):
        assert_close(*(one.generate(**inputs, max_new_tokens=5) for one in (model, stock)))
    assert rows[3:] == [None] * 3


@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 6, "eos_token_id": list(range(3, 12))},
        {"max_new_tokens": 4, "repetition_penalty": 3.0},
        {"max_new_tokens": 3, "num_beams": 2},
        {"max_new_tokens": 3, "no_repeat_ngram_size": 2},
        {"max_length": 11},
        {"max_new_tokens": 3, "stopping_criteria": [transformers.MaxLengthCriteria(6)]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize(
    "name",
    ["LlamaForCausalLM", "BloomForCausalLM", "T5ForConditionalGeneration", "BartForCausalLM"],
)
def test_jagged_prompts_give_what_each_gives_alone(name, options):
    (stock, model), ids = pair(name), random_ids()
    expected = [stock.generate(prompt[None], **options)[0] for prompt in ids]
    assert_close(list(model.generate(njt.nested_tensor(ids), **options)), expected)


def test_a_prompt_needs_a_token():
    with pytest.raises(RuntimeError, match="sequence 1 has length 0"):
        pair("LlamaForCausalLM")[1].generate(njt.nested_tensor([[3], []]), max_new_tokens=1)
