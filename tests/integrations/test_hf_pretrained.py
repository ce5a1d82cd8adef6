"""Models downloaded by name, against their stock selves."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import njt

TEXTS = [
    "A short one.",
    "Padding costs time in proportion to the longest text in the batch, however short the rest.",
    "Hello",
    "Each sequence gets the answer that it would get alone.",
]


def assert_same_gradients(got, expected):
    """In float32, relative to the largest: some, such as a key bias's, are only rounding noise."""
    largest = max(gradient.abs().max() for gradient in expected if gradient is not None)
    assert_close(got, expected, rtol=0, atol=1e-4 * largest.item())


def test_minilm_encodes_and_trains_as_the_stock_model(pretrained):
    from sentence_transformers import SentenceTransformer

    model = pretrained(SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    rows = []
    model[0].auto_model.encoder.register_forward_pre_hook(
        lambda _, args: rows.append(args[0].flatten(0, 1).numel() // args[0].shape[2])
    )

    def run():
        encoded = model.encode(TEXTS, convert_to_tensor=True)
        embeddings = model(model.preprocess(TEXTS))["sentence_embedding"]
        loss = (embeddings @ embeddings.T).square().sum()
        return encoded, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)

    expected = run()
    njt.hf.unpad(model[0].auto_model)
    got = run()
    assert_close(got[0], expected[0])
    assert_same_gradients(got[1], expected[1])
    assert rows[2:] == [sum(map(len, model.tokenizer(TEXTS)["input_ids"]))] * 2


@pytest.fixture(scope="module")
def distilgpt2(pretrained):
    tokenizer = pretrained(AutoTokenizer.from_pretrained, "distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    return pretrained(AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2"), tokenizer


def test_distilgpt2_scores_and_trains_as_the_stock_model(distilgpt2):
    model, tokenizer = distilgpt2

    def run(side):
        inputs = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        real = inputs["attention_mask"].bool()
        output = model(**inputs, labels=inputs["input_ids"].masked_fill(~real, -100))
        gradients = torch.autograd.grad(output.loss, list(model.transformer.h.parameters()))
        return (output.loss, output.logits[real]), gradients

    njt.hf.restore(model)
    expected = run("right")
    njt.hf.unpad(model)
    for side in ("right", "left"):
        got = run(side)
        assert_close(got[0], expected[0], rtol=1e-5, atol=1e-4)  # logits are near -100
        assert_same_gradients(got[1], expected[1])


def test_distilgpt2_generates_the_stock_text(distilgpt2):
    model, tokenizer = distilgpt2
    inputs = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    expected = njt.hf.restore(model).generate(**inputs, **options)
    assert_close(njt.hf.unpad(model).generate(**inputs, **options), expected)


def test_mpnet_encodes_as_the_stock_model(pretrained):
    from sentence_transformers import SentenceTransformer

    model = pretrained(SentenceTransformer, "sentence-transformers/all-mpnet-base-v2", device="cpu")
    expected = model.encode(TEXTS, convert_to_tensor=True)
    assert_close(njt.hf.unpad(model).encode(TEXTS, convert_to_tensor=True), expected)


def test_t5_translates_and_trains_as_the_stock_model(pretrained):
    tokenizer = pretrained(AutoTokenizer.from_pretrained, "google-t5/t5-small")
    model = pretrained(AutoModelForSeq2SeqLM.from_pretrained, "google-t5/t5-small")
    sources = [f"translate English to German: {text}" for text in TEXTS]
    inputs = tokenizer(sources, padding=True, return_tensors="pt")
    labels = tokenizer(TEXTS, padding=True, return_tensors="pt")["input_ids"]
    labels = labels.masked_fill(labels == tokenizer.pad_token_id, -100)

    def run(**given):
        loss = model(**given).loss
        return loss, torch.autograd.grad(loss, list(model.encoder.block.parameters()))

    expected, texts = run(**inputs, labels=labels), model.generate(**inputs, max_new_tokens=6)
    njt.hf.unpad(model)
    ids, targets = (njt.nested_tensor(tokenizer(each)["input_ids"]) for each in (sources, TEXTS))
    for got in run(**inputs, labels=labels), run(input_ids=ids, labels=targets):
        assert_close(got[0], expected[0])
        assert_same_gradients(got[1], expected[1])
    answers = model.generate(ids, max_new_tokens=6).unbind()
    assert tokenizer.batch_decode(
        list(answers), skip_special_tokens=True
    ) == tokenizer.batch_decode(texts, skip_special_tokens=True)


def test_an_instruction_tuned_decoder_answers_each_prompt_as_alone(pretrained):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = pretrained(AutoTokenizer.from_pretrained, name)
    model = pretrained(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    chats = [[{"role": "user", "content": text}] for text in TEXTS[:3]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = [model.generate(torch.tensor([prompt]), **options)[0] for prompt in prompts]
    assert_close(
        list(njt.hf.unpad(model).generate(njt.nested_tensor(prompts), **options)), expected
    )
