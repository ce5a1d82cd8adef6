"""A padded call fills a cache from which the next step goes on, whatever serves either call."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import njt
from tests.support.tiny_transformers import CLOSE, padded, pair, random_ids


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_a_cache_changes_no_result_and_serves_the_next_step(name, side):
    if (name, side) == ("Gemma2ForCausalLM", "right"):
        pytest.skip("the stock window would count the padding between the two calls")
    (stock, model), ids = pair(name, attn_implementation="eager"), random_ids()
    inputs = padded(ids, side)
    with njt.strict():
        output = model(**inputs, use_cache=True)
    assert_close(output.logits, model(**inputs).logits, **CLOSE)
    (key,) = output.keys() - {"logits"}
    more, mask = torch.full((len(ids), 1), 7), F.pad(inputs["attention_mask"], (0, 1), value=1)
    got = model(more, attention_mask=mask, **{key: output[key]}).logits[:, 0]
    expected = [stock(F.pad(x, (0, 1), value=7)[None]).logits[0, -1] for x in ids]
    assert_close(got, torch.stack(expected), **CLOSE)


def as_a_bias(seen):
    return torch.zeros(seen.shape).masked_fill(~seen, -1e30)


def causal_bias(mask):
    diagonal = torch.eye(mask.shape[1], dtype=torch.bool)
    return as_a_bias(mask.bool()[:, None, None] & torch.ones_like(diagonal).tril() | diagonal)


def the_mask(mask):
    return {"attention_mask": mask}


def assert_a_step_as_alone(stock, model, prefill=the_mask, step=the_mask, close=CLOSE):
    """`prefill` and `step` give the arguments of each call from its padding mask."""
    ids, more = random_ids((5, 2, 9)), torch.tensor([[7], [8], [9]])
    tokens, mask = padded(ids, "left").values()
    cache = model(input_ids=tokens, **prefill(mask), use_cache=True).past_key_values
    options = step(F.pad(mask, (0, 1), value=1))
    got = model(input_ids=more, past_key_values=cache, use_cache=True, **options)[0][:, -1]
    expected = [stock(input_ids=torch.cat(parts)[None])[0][0, -1] for parts in zip(ids, more)]
    assert_close(got, torch.stack(expected), **close)


CALLS = {
    "the column as position": {
        "step": lambda mask: the_mask(mask) | {"position_ids": torch.tensor([[mask.shape[1] - 1]])}
    },
    "a 4D mask in the step": {"step": lambda mask: the_mask(as_a_bias(mask.bool())[:, None, None])},
    "a 4D mask in the prefill": {"prefill": lambda mask: the_mask(causal_bias(mask))},
}


@pytest.mark.parametrize("name", CALLS)
def test_the_two_calls_agree_on_positions(name):
    assert_a_step_as_alone(*pair("LlamaForCausalLM"), **CALLS[name])


_DBRX = {
    "d_model": 16,
    "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
    "ffn_config": {"ffn_hidden_size": 16, "hidden_size": 16},
}


@pytest.mark.parametrize(
    "name, options", [("DbrxForCausalLM", _DBRX), ("GPTNeoXForCausalLM", {"hidden_size": 32})]
)
def test_other_architectures_take_a_step(name, options):
    assert_a_step_as_alone(*pair(name, **options))


def test_a_subclass_of_a_backbone_takes_a_step():
    class Model(transformers.LlamaModel):
        def forward(
            self,
            input_ids=None,
            attention_mask=None,
            position_ids=None,
            past_key_values=None,
            use_cache=None,
            **others,
        ):
            given = input_ids, attention_mask, position_ids, past_key_values
            return super().forward(*given, use_cache=use_cache, **others)

    stock = Model(pair("LlamaModel")[0].config).eval()
    assert_a_step_as_alone(stock, njt.hf.unpad(copy.deepcopy(stock)))


def test_a_model_with_hooks_of_accelerate_takes_a_step():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    stock, model = pair("LlamaForCausalLM")
    for part in njt.hf.restore(model), model.model:
        add_hook_to_module(part, AlignDevicesHook("cpu"))
    assert_a_step_as_alone(stock, njt.hf.unpad(model))


def test_a_model_that_accelerate_has_prepared_takes_a_step(request):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)  # the precision is a setting of the process
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    stock, model = pair("LlamaModel")
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(njt.hf.restore(model))
    assert_a_step_as_alone(stock, njt.hf.unpad(model), close={"rtol": 0, "atol": 0.15})
