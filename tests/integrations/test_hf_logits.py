"""A language model's loss in chunks, and its logits when they are read."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import njt
from njt.hf import language_model, logits
from tests.support.tiny_transformers import CLOSE, padded, pair, random_ids


@pytest.fixture(autouse=True)
def large_at_a_small_size(monkeypatch):
    monkeypatch.setattr(language_model, "_FEW_LOGITS", 0)
    monkeypatch.setattr(logits, "rows_in_a_chunk", lambda width, device: 7)


def labelled(shares=False, side="right"):
    stem = torch.randint(3, 40, (20 * shares,))
    inputs = padded([torch.cat([stem, x]) for x in random_ids()], side)
    is_real = inputs["attention_mask"].bool()
    has_a_label = is_real & is_real.roll(1, 1) & (torch.rand(is_real.shape) < 0.7)
    return inputs | {"labels": torch.randint(40, is_real.shape).masked_fill(~has_a_label, -100)}


def real_logits(output, inputs):
    if isinstance(output.logits, njt.JaggedTensor):
        return output.logits.packed()[0]
    return output.logits[inputs["attention_mask"].bool()]


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("form", ["right", "left", "jagged"])
@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_the_loss_and_the_logits_are_stock(name, shares, form, has_gradients):
    (stock, model), inputs = pair(name), labelled(shares, form.replace("jagged", "right"))
    inputs |= {"num_items_in_batch": torch.tensor(9)} if shares else {}
    given, mask = inputs, inputs["attention_mask"].bool()
    if form == "jagged":
        given = {k: njt.from_padded(x, mask=mask) if x.ndim else x for k, x in inputs.items()}
    with torch.set_grad_enabled(has_gradients):
        got, expected = model(**given), stock(**inputs)
        results = [(x.loss, real_logits(x, inputs)) for x in (got, expected)]
    assert_close(*results, **CLOSE)
    if has_gradients:
        for loss, values in results:
            (loss + values.sin().mean()).backward()
        assert_close(gradients(model), gradients(stock), **CLOSE)


class Largest(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.shape[-1:] == (40,) and result.shape != (16, 40):
            self.rows = max(self.rows, result.numel() // 40)
        return result


def test_a_step_holds_no_more_than_a_chunk_of_logits():
    from accelerate.utils import convert_to_fp32

    model, inputs = pair("LlamaForCausalLM")[1], labelled(shares=True)
    with Largest() as largest:
        with torch.autocast("cpu"):
            output = convert_to_fp32(model(**inputs))
        output["loss"].backward()
        assert output[0] is output.loss
    assert largest.rows == 7
    assert type(output.logits) is torch.Tensor and output.logits.dtype is torch.float32


@pytest.mark.parametrize(
    "read",
    [
        lambda output: output.logits,
        lambda output: output["logits"],
        lambda output: output[1],
        lambda output: output.get("logits"),
        lambda output: output.to_tuple()[1],
        lambda output: list(output.values())[1],
        lambda output: dict(output.items())["logits"] + 0,
        lambda output: copy.copy(output).logits,
        lambda output: pickle.loads(pickle.dumps(output)).logits,
    ],
)
def test_logits_that_are_read_after_the_optimizer_s_step_are_those_of_the_call(read):
    (stock, model), inputs = pair("GPT2LMHeadModel"), labelled()
    output, mask = model(**inputs), inputs["attention_mask"].bool()
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    got = read(output)
    assert type(got) is torch.Tensor
    assert_close(got[mask], stock(**inputs).logits[mask], **CLOSE)


def test_another_change_of_the_weights_is_an_error():
    model = pair("LlamaForCausalLM")[1]
    output = model(**labelled())
    model.lm_head.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="output layer has changed"):
        output.logits.sum()


def test_a_gradient_that_the_logits_cannot_get_is_an_error():
    output = pair("LlamaForCausalLM")[1](**labelled())
    output.logits.retain_grad()
    with pytest.raises(RuntimeError, match="no gradient from it"):
        output.loss.backward()


def test_a_label_outside_the_vocabulary_is_an_error():
    inputs = labelled()
    inputs["labels"][0, 1] = -1
    with pytest.raises(IndexError, match="label -1"):
        pair("LlamaForCausalLM")[1](**inputs)


def test_a_loss_with_another_term_is_left_to_the_model():
    (stock, model), inputs = pair("MixtralForCausalLM", router_aux_loss_coef=1e-3), labelled()
    got, expected = (one(**inputs, output_router_logits=True).loss for one in (model, stock))
    assert_close(got, expected)


def test_a_small_step_in_bfloat16_is_noticed():
    model = pair("LlamaForCausalLM")[1].bfloat16()
    output = model(**labelled())
    model.lm_head.weight.data.mul_(1.01)
    with pytest.raises(RuntimeError, match="output layer has changed"):
        output.logits.sum()
