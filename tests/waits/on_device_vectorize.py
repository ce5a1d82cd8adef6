"""`vectorize`, `unpad` and `generate` on the simulated device. `test_waits.py` runs this file."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.testing import assert_close

import njt
from opinfo.waits.device import DEVICE, watching
from tests.support import tiny_transformers
from tests.support.alone import gradients_of, is_served
from tests.vectorize import idioms
from tests.waits import sweep
from tests.waits.support import unlisted

pytestmark = pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")

TABLE = idioms.TABLE.detach().to(DEVICE).requires_grad_()
NAMES = idioms.NAMES | {"TABLE": TABLE}
NAMES |= {name: idioms.NAMES[name].to(DEVICE) for name in ("ROW", "SQUARE", "TRIANGLE")}
NAMES |= {name: copy.deepcopy(idioms.NAMES[name]).to(DEVICE) for name in ("MHA", "GRU")}
FACTORIES = {name: functools.partial(NAMES[name], device=DEVICE) for name in ("arange", "ones")}
MORE = [
    "x + changed(torch.tensor(0).to(x.device), lambda t: t.add_(T))",
    "x[:, :, None].expand(-1, -1, T, -1)[:, 0]",
    "F.pad(x @ x.mT, (0, 12 - T))",
    "F.pad(x @ x.mT, (0, T % 3)).sum(2)",
    "x.new_ones(B, T, T % 3 + 1).sum(2)",
    "x.new_ones(B, T // 2, T).sum(1)",
]


def on_the_host(outputs, leaves):
    outputs = [output.cpu() for output in outputs]
    return [*outputs, *(gradient.cpu() for gradient in gradients_of(outputs, leaves))]


@pytest.mark.parametrize("is_default", [False, True], ids=["named device", "default device"])
@pytest.mark.parametrize("line", idioms.SERVED + idioms.RIGHT_OR_REFUSED + MORE)
def test_an_idiom(line, is_default):
    sequences = [torch.randn(n, 4) for n in (5, 9, 2, 7)]
    if not is_served(idioms.function_of(line), sequences, strict=False):
        pytest.skip("it is refused on the CPU")
    function = idioms.function_of(line, NAMES if is_default else NAMES | FACTORIES)
    context = functools.partial(torch.device, DEVICE) if is_default else contextlib.nullcontext
    parts = [sequence.to(DEVICE).requires_grad_() for sequence in sequences]
    try:
        with context(), watching() as dense:
            expected = [function(part[None].clone())[0] for part in parts]
    except RuntimeError:
        pytest.skip("the dense code mixes devices")
    x = njt.as_nested_tensor(parts)
    with context(), watching() as waits:
        result = njt.vectorize(function)(x)
    assert len(unlisted(waits)) <= len(dense) / len(parts), waits
    results = (on_the_host(side, [*parts, TABLE]) for side in (result.unbind(), expected))
    assert_close(*results, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("kind", ["bert", "llama", "mixtral", "bloom", "t5", "deberta-v2"])
def test_an_architecture(kind):
    assert sweep.check(kind)


@pytest.mark.parametrize("form", ["padded", "jagged"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_a_step_of_generate_waits_no_more_than_the_stock_one(name, form):
    stock, model = map(sweep.to_device, tiny_transformers.pair(name))
    prompts = [ids.to(DEVICE) for ids in tiny_transformers.random_ids()]
    padded = tiny_transformers.padded(prompts, "left")
    inputs = padded if form == "padded" else {"input_ids": njt.nested_tensor(prompts)}
    counts = []
    for one, given in (stock, padded), (model, inputs):
        one.generate(**given, max_new_tokens=6)  # `unpad` checks a model at its first calls
        for steps in 3, 6:
            with watching() as waits:
                result = one.generate(**given, max_new_tokens=steps)
            counts.append(len(unlisted(waits)))
    assert counts[3] - counts[2] <= counts[1] - counts[0], waits
    for prompt, row in zip(prompts, result.unbind()):
        alone = stock.generate(prompt[None], max_new_tokens=6)[0]
        assert row[-len(alone) :].tolist() == alone.tolist()


@pytest.mark.parametrize("has_gradients", [True, False])
def test_shared_prefixes_and_the_loss_in_chunks(monkeypatch, has_gradients):
    monkeypatch.setattr(njt.hf.language_model, "_FEW_LOGITS", 0)
    monkeypatch.setattr(njt.hf.logits, "rows_in_a_chunk", lambda width, device: 7)
    stem = torch.randint(3, 40, (20,))
    inputs = tiny_transformers.padded(
        [torch.cat([stem, x]) for x in tiny_transformers.random_ids()]
    )
    inputs["labels"], results = tiny_transformers.labels_of(inputs), []
    stock, model = tiny_transformers.pair("Gemma2ForCausalLM")
    for one, device in (stock, "cpu"), (sweep.to_device(model), DEVICE):
        with torch.set_grad_enabled(has_gradients):
            output = one(**{name: x.to(device) for name, x in inputs.items()})
        found = [output.loss.cpu(), output.logits.cpu()[inputs["attention_mask"].bool()]]
        if has_gradients:
            output.loss.backward()
            found += [weight.grad.cpu() for weight in one.parameters()]
        results.append(found)
    torch.testing.assert_close(*results, **tiny_transformers.CLOSE)
