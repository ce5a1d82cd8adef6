"""`unpad` and `vectorize` on a GPU, on random weights of real sizes.

The truth is the stock model in float32 on each sequence alone. In bfloat16, njt may be at most
twice as far from it as the stock model is.
"""

import copy

import pytest
import torch
import transformers
from torch import nn

import njt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LENGTHS = [200, 17, 1, 64, 129, 5]
DECODER = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
CONFIGS = {
    "bert": {},
    "roberta": {},
    "distilbert": {},
    "modernbert": {"num_hidden_layers": 6},
    "mpnet": {},
    "deberta-v2": {
        "num_hidden_layers": 4,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
    },
    "gpt2": {},
    "bloom": {"hidden_size": 1024, "n_head": 16, "vocab_size": 32000},
    "llama": DECODER,
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": 48},
    # Stock sdpa leaves out the soft cap.
    "gemma2": DECODER | {"sliding_window": 48, "attn_implementation": "eager"},
    "mixtral": DECODER | {"intermediate_size": 1024, "num_experts_per_tok": 8},
}


def outputs_and_gradients(model, outputs):
    outputs = torch.cat(list(outputs)).float()
    upstream = torch.arange(outputs.numel(), device="cuda").view_as(outputs).cos()
    weights = list(model.parameters())
    gradients = torch.autograd.grad(outputs, weights, upstream, materialize_grads=True)
    return outputs.detach(), torch.cat([gradient.flatten().float() for gradient in gradients])


def assert_as_near_as_stock(model, run_alone, run_packed, precision):
    truth = outputs_and_gradients(model, run_alone(model))
    if precision == "bfloat16":
        model = model.bfloat16()
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
        alone, packed = run_alone(model), run_packed(twin := copy.deepcopy(model))
    results = outputs_and_gradients(model, alone), outputs_and_gradients(twin, packed)
    for true, stock, ours in zip(truth, *results):
        error, stock_error = (float((x - true).norm() / true.norm()) for x in (ours, stock))
        assert error <= max(2 * stock_error, 1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "float32"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_unpad(kind, precision):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config).eval()
        texts = [torch.randint(5, 30000, (length,)) for length in LENGTHS]
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)

    def run_packed(model):
        with njt.strict():
            states = njt.hf.unpad(model)(ids, attention_mask=(ids != 0).long())[0]
        return [row[:length] for row, length in zip(states, LENGTHS)]

    assert_as_near_as_stock(
        model, lambda model: [model(text[None])[0][0] for text in texts], run_packed, precision
    )


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30000, 768), nn.Embedding(512, 768)
        # With ReLU, one rounding error flips a few of the units, and moves the gradient by 5e-4.
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def forward(self, ids):
        length = ids.shape[1]
        x = self.words(ids) + self.places(torch.arange(length, device=ids.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, ids.device, x.dtype)
        x = self.layers(x, mask, is_causal=True)
        return x + x.softmax(1).cumsum(1) / length**0.5


@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "float32"])
def test_vectorize(precision):
    torch.manual_seed(0)
    texts = [torch.randint(30000, (length,), device="cuda") for length in LENGTHS]
    assert_as_near_as_stock(
        Encoder().cuda(),
        lambda model: [model(text[None])[0] for text in texts],
        lambda model: njt.vectorize(model)(njt.nested_tensor(texts)).unbind(),
        precision,
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_generate(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        texts = [torch.randint(5, 30000, (length,)) for length in LENGTHS]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    alone = [model.generate(text[None], **options)[0].tolist() for text in texts]
    assert njt.hf.unpad(model).generate(njt.nested_tensor(texts), **options).tolist() == alone


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_steps_in_bfloat16_give_the_logits_of_one_pass(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    with torch.device("cuda"):
        exact = transformers.AutoModelForCausalLM.from_config(config).eval()
        stem = torch.randint(5, 30000, (80,))
        texts = [torch.cat([stem, torch.randint(5, 30000, (length,))]) for length in LENGTHS]
    stock = copy.deepcopy(exact).bfloat16()
    options = {"max_new_tokens": 70, "min_new_tokens": 70, "output_logits": True}
    result = njt.hf.unpad(copy.deepcopy(stock)).generate(
        njt.nested_tensor(texts), **options, return_dict_in_generate=True, pad_token_id=0
    )
    with torch.no_grad():
        truth, theirs = (
            torch.stack([model(row[None]).logits[0, -71:-1].float() for row in result.sequences])
            for model in (exact, stock)
        )
    assert (torch.stack(result.logits, 1) - truth).norm() <= 2 * (theirs - truth).norm()


@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "float32"])
def test_shared_prefixes_and_the_loss(precision):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **DECODER)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        stem = torch.randint(5, 30000, (80,))
        texts = [torch.cat([stem, torch.randint(5, 30000, (length,))]) for length in LENGTHS]
    x, count = njt.nested_tensor(texts), {"num_items_in_batch": 1}

    def run_alone(model):
        outputs = [model(text[None], labels=text[None], **count) for text in texts]
        loss = sum(output.loss for output in outputs).view(1) / 100
        return [loss, *(output.logits.flatten().float() for output in outputs)]

    def run_packed(model):
        output = njt.hf.unpad(model)(x, labels=x, **count)
        return [output.loss.view(1) / 100, output.logits.values().flatten().float()]

    assert_as_near_as_stock(model, run_alone, run_packed, precision)
