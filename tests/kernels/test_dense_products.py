"""Linear layers on oneDNN, which is forced here whatever the processor and the size."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import njt
from njt.kernels.products import dense
from tests.support.alone import gradients_of
from tests.support.tiny_transformers import padded, pair, random_ids

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    made, product = [], dense.onednn_linear
    monkeypatch.setattr(dense, "onednn_linear", lambda *args: made.append(1) or product(*args))
    monkeypatch.setattr(dense, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(dense, "_LEAST_WORK", 1)
    monkeypatch.setattr(dense, "_LEAST_WIDTH_TO_TRANSPOSE", 1)
    return made


PRODUCTS = {
    "linear": F.linear,
    "no bias": lambda x, w, b: F.linear(x, w),
    "frozen weight": lambda x, w, b: F.linear(x, w.detach(), b),
    "frozen input": lambda x, w, b: F.linear(x.detach(), w, b),
    "column-major weight": lambda x, w, b: F.linear(x, w.T.contiguous().T, b),
    "one output": lambda x, w, b: F.linear(x, w[:1], b[:1]),
    "one input": lambda x, w, b: F.linear(x[..., :1], w[:, :1].contiguous(), b),
    "heads": lambda x, w, b: F.linear(x.unsqueeze(1).expand(-1, 2, -1, -1), w, b),
    "changed in place": lambda x, w, b: F.linear(x, w, b).relu_(),
    "matmul": lambda x, w, b: x @ w.T,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_two_derivatives_match_dense(name, calls):
    sequences = [torch.randn(n, 6, requires_grad=True) for n in (3, 0, 5)]
    weight, bias = torch.randn(4, 6, requires_grad=True), torch.randn(4, requires_grad=True)
    leaves, product = [*sequences, weight, bias], PRODUCTS[name]

    def derivatives(parts):
        loss = sum(part.sin().sum() for part in parts)
        first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return parts, first, torch.autograd.grad(penalty, leaves, materialize_grads=True)

    found = derivatives(list(product(njt.as_nested_tensor(sequences), weight, bias).unbind()))
    assert calls
    wanted = derivatives([product(x[None], weight, bias)[0] for x in sequences])
    assert_close(found, wanted, rtol=1e-4, atol=1e-3)


def test_a_weight_that_changes_is_read_again():
    x, weight = torch.randn(3, 6), torch.randn(4, 6)
    F.linear(njt.nested_tensor([x]), weight)
    weight.data.mul_(2)
    assert_close(F.linear(njt.nested_tensor([x]), weight)[0], x @ weight.T)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        lambda: FlopCounterMode(display=False),
    ],
)
def test_the_user_s_settings_win(setting, calls):
    x, weight = torch.randn(3, 6), torch.randn(4, 6)
    with setting():
        assert_close(F.linear(njt.nested_tensor([x]), weight)[0], F.linear(x, weight))
    assert not calls


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_checkpoint_may_run_one_library_and_then_the_other(has_bias, calls):
    x, layer = torch.randn(4, 4, requires_grad=True), torch.nn.Linear(4, 4, has_bias)
    with FlopCounterMode(display=False):
        y = checkpoint(lambda x: layer(x).sin(), njt.as_nested_tensor([x]), use_reentrant=False)
    leaves = [x, layer.weight]
    assert_close(gradients_of(y.unbind(), leaves), gradients_of([layer(x).sin()], leaves))
    assert calls


@pytest.mark.parametrize("name", ["BertModel", "GPT2LMHeadModel", "LlamaForCausalLM"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_unpadded_models_match_stock(name, is_checkpointed, calls):
    (stock, model), ids = pair(name), random_ids()
    if is_checkpointed:
        model.gradient_checkpointing_enable()
        for part in model.modules():
            part.training = hasattr(part, "gradient_checkpointing")
    model(njt.nested_tensor(ids), use_cache=False)  # the proof
    calls.clear()
    found = list(model(njt.nested_tensor(ids), use_cache=False)[0].unbind())
    wanted = [stock(sequence[None])[0][0] for sequence in ids]
    assert len(calls) >= 8
    assert_close(
        (found, gradients_of(found, list(model.parameters()))),
        (wanted, gradients_of(wanted, list(stock.parameters()))),
        rtol=1e-3,
        atol=1e-3,
    )


def test_generation_matches_stock_and_leaves_no_mode_on(calls):
    (stock, model), ids = pair("LlamaForCausalLM"), random_ids()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "use_cache": True}
    found = model.generate(njt.nested_tensor(ids), **options).unbind()
    assert_close(list(found), [stock.generate(prompt[None], **options)[0] for prompt in ids])
    with contextlib.suppress(IndexError):
        model.generate(**padded([ids[0] + 10_000, ids[1]]), **options)
    assert calls and not torch.overrides.has_torch_function((ids[0],))


@pytest.mark.parametrize("stride", [1, 2, (1, 3)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_pointwise_convolution_of_images_matches_dense(stride, is_transposed, calls):
    conv = torch.nn.Conv2d(3, 5, 1, stride)
    images = [torch.randn(3, *sides, requires_grad=True) for sides in ((4, 7), (5, 2), (1, 3))]
    layer = (lambda x: conv(x.mT)) if is_transposed else conv
    found = list(layer(njt.as_nested_tensor(images)).unbind())
    wanted, leaves = [layer(image) for image in images], [*images, *conv.parameters()]
    assert calls
    assert_close((found, gradients_of(found, leaves)), (wanted, gradients_of(wanted, leaves)))


def test_a_model_whose_weights_are_no_parameters_matches_stock():
    (stock, model), ids = pair("GPT2LMHeadModel"), random_ids()
    for part in model.modules():  # as DataParallel leaves a replica
        for name, weight in list(part.named_parameters(recurse=False)):
            delattr(part, name)
            setattr(part, name, weight * 1)
    found = model(njt.nested_tensor(ids), use_cache=False).logits.unbind()
    assert_close(list(found), [stock(sequence[None]).logits[0] for sequence in ids])


def test_a_batch_without_padding_gets_the_faster_layers_too(calls):
    (stock, model), ids = pair("BertModel"), torch.randint(3, 20, (2, 5))
    assert_close(model(ids, torch.ones_like(ids))[0], stock(ids)[0], rtol=1e-4, atol=1e-4)
    assert calls
