"""Transformers' continuous batching on an unpadded model."""

import warnings

import pytest
import torch
import transformers
from torch.testing import assert_close

import njt
from njt.hf import continuous
from tests.support.tiny_transformers import CLOSE, pair, random_ids

pytest.importorskip("transformers", minversion="5.27")

NEW = 7
GROUPED = {"num_key_value_heads": 2, "head_dim": 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 6, "num_key_value_heads": 4, "first_k_dense_replace": 2}
MODELS = {
    "GPT2LMHeadModel": {},
    "LlamaForCausalLM": {},
    "MistralForCausalLM": GROUPED | {"sliding_window": 5},
    "Gemma2ForCausalLM": {"attn_implementation": "eager"},
    "GptOssForCausalLM": {},
    "DeepseekV3ForCausalLM": LATENT,
    "DiffLlamaForCausalLM": GROUPED,
}


def settings(**options):
    small = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 32, "return_logprobs": True}
    return {
        "generation_config": transformers.GenerationConfig(max_new_tokens=NEW, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**small | options),
    }


def prompts(lengths=(5, 1, 13, 3, 8)):
    return [ids.tolist() for ids in random_ids(lengths)]


def generate_batch(model, inputs, **options):
    """The loop logs its errors and goes on, so a warning that is raised shows as a failure."""
    with warnings.catch_warnings(), njt.strict():
        warnings.simplefilter("error", njt.PerformanceWarning)
        results = list(model.generate_batch(inputs, **settings(**options)).values())
    assert [result.error for result in results] == [None] * len(inputs)
    return results


def assert_each_is_as_alone(stock, inputs, results):
    for prompt, result in zip(inputs, results, strict=True):
        with torch.no_grad():
            logits = stock(torch.tensor([prompt + result.generated_tokens])).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert len(result.generated_tokens) == NEW
        assert result.generated_tokens == best.indices.tolist()
        assert_close(torch.tensor(result.logprobs), best.values, **CLOSE)


@pytest.fixture
def calls(monkeypatch):
    """What njt's attention was given. A dispatch mode would not reach the loop's thread."""
    seen, attend = [], continuous.attend
    monkeypatch.setattr(continuous, "attend", lambda call: seen.append(call) or attend(call))
    return seen


@pytest.mark.parametrize("max_batch_tokens", [32, 6], ids=["whole prompts", "chunks"])
@pytest.mark.parametrize("name", MODELS)
def test_each_request_gets_what_it_would_alone(name, max_batch_tokens, calls):
    (stock, model), inputs = pair(name, **MODELS[name]), prompts()
    setting = model.config._attn_implementation
    results = generate_batch(model, inputs, max_batch_tokens=max_batch_tokens)
    assert_each_is_as_alone(stock, inputs, results)
    assert model.config._attn_implementation == setting
    assert len(calls) >= NEW * model.config.num_hidden_layers
    has_plain_pages = not name.startswith(("Mistral", "DeepseekV3", "DiffLlama"))
    assert any(call.page_table is not None for call in calls) == has_plain_pages


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM", "GptOssForCausalLM"])
def test_the_tokens_are_those_of_stock_generate_batch(name):
    models, inputs = pair(name, **MODELS[name]), prompts()
    want, got = ([each.generated_tokens for each in generate_batch(x, inputs)] for x in models)
    assert got == want


def test_after_the_first_step_all_keys_are_read_in_place(calls):
    generate_batch(pair("LlamaForCausalLM")[1], prompts())
    later = calls[-2 * (NEW - 1) :]
    assert all(call.page_table is not None for call in later)
    assert len({x.untyped_storage().data_ptr() for call in later for x in (call.k, call.v)}) == 1


def test_the_manager_shares_the_pages_of_a_prefix(calls):
    (stock, model), (prefix, *ends) = pair("LlamaForCausalLM"), prompts((9, 2, 3, 1))
    inputs = [prefix + end for end in ends]
    with model.continuous_batching_context_manager(**settings()) as manager:
        manager.add_request(inputs[0])
        results = [manager.get_result(timeout=60)]
        calls.clear()
        with manager.pause():
            names = [manager.add_request(prompt) for prompt in inputs[1:]]
        later = {each.request_id: each for each in (manager.get_result(timeout=60) for _ in names)}
    assert_each_is_as_alone(stock, inputs, results + [later[name] for name in names])
    assert calls[0].queries.lengths.tolist() == [4, 2]  # two pages of each prompt were cached
    first, second = calls[0].page_table.view(2, -1)
    assert first[:2].tolist() == second[:2].tolist()


def test_requests_that_wait_for_pages_are_right():
    (stock, model), inputs = pair("LlamaForCausalLM"), prompts((9, 6, 11, 7, 10, 5))
    assert_each_is_as_alone(stock, inputs, generate_batch(model, inputs, num_blocks=10))


def test_a_mask_that_a_layer_changes_goes_to_the_stock_attention(calls):
    def soften(module, args, kwargs):
        if (mask := kwargs["attention_mask"]) is None:  # the call that sizes the cache
            return None
        return args, kwargs | {"attention_mask": mask - torch.arange(mask.shape[-1]) % 2}

    models, inputs = pair("LlamaForCausalLM"), prompts()
    for model in models:
        model.model.layers[1].self_attn.register_forward_pre_hook(soften, with_kwargs=True)
    want, got = ([each.logprobs for each in generate_batch(x, inputs)] for x in models)
    assert_close(got, want, **CLOSE)
    assert calls and all(call.page_table is None for call in calls)


def test_a_model_that_changes_its_ways_between_steps_is_refused():
    def copy_the_mask_in_decoding(module, args, kwargs):
        if kwargs.get("max_length_q") == 1:
            return args, kwargs | {"attention_mask": kwargs["attention_mask"].clone()}
        return None

    model = pair("LlamaForCausalLM")[1]
    layer = model.model.layers[0].self_attn
    layer.register_forward_pre_hook(copy_the_mask_in_decoding, with_kwargs=True)
    (result,) = model.generate_batch(prompts([5]), warmup=False, **settings()).values()
    assert "changed how it uses its keys" in result.error


def test_compiled_steps_take_the_stock_attention(calls):
    (stock, model), inputs = pair("LlamaForCausalLM", num_hidden_layers=1), prompts((5, 2))
    config = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    results = generate_batch(
        model, inputs, varlen_compile_config=config, decode_compile_config=config
    )
    assert_each_is_as_alone(stock, inputs, results)
    assert not calls


def test_a_restored_model_is_stock(calls):
    (stock, model), inputs = pair("LlamaForCausalLM"), prompts()
    assert_each_is_as_alone(stock, inputs, generate_batch(njt.hf.restore(model), inputs))
    assert not calls
