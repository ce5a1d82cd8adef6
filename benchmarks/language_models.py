"""Shared prefixes, the loss and `generate()` of SmolLM2-135M, after `njt.hf.unpad` and stock.

The texts are the paragraphs of Python's own help.
"""

import copy
import functools
import random
import tempfile
from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.profiler import ProfilerActivity, profile

import njt
from benchmarks.common import Report, main, ratio, threads

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(NAME)


def texts_of(lengths, seed=0):
    tokens = tokenizer()(" ".join(" ".join(topics.values()).split())[:200_000], verbose=False)
    tokens, draw = torch.tensor(tokens["input_ids"]), random.Random(seed)
    return [tokens[draw.randrange(len(tokens) - n) :][:n] for n in lengths]


def stock_model(device):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)


def padded(texts, device, side="right", fill=0):
    return pad_sequence(texts, True, fill, padding_side=side).to(device)


def batch_of(texts, device, side="right"):
    mask = padded([torch.ones_like(text) for text in texts], device, side)
    return {"input_ids": padded(texts, device, side), "attention_mask": mask}


def train(model, batch):
    model(**batch, use_cache=False).loss.backward()
    model.zero_grad()


def prefixes(report: Report) -> None:
    table = report.table("A training step: prompts of 120 and 200 tokens, with 8 answers each")
    stock, draw = stock_model(report.device).train(), random.Random(0)
    prompts = [prompt for prompt in texts_of((120, 200)) for _ in range(8)]
    answers = texts_of([draw.randrange(8, 48) for _ in prompts], seed=1)
    batch = batch_of(list(map(torch.cat, zip(prompts, answers))), report.device)
    labels = [torch.cat([torch.full_like(x, -100), answer]) for x, answer in zip(prompts, answers)]
    batch["labels"] = padded(labels, report.device, fill=-100)
    models = {
        "njt": njt.hf.unpad(copy.deepcopy(stock)),
        "unshared": njt.hf.unpad(copy.deepcopy(stock), share_prefixes=False),
        "stock": stock,
    }
    for model in models.values():
        train(model, {name: x[:2, 100:130] for name, x in batch.items()})
    runs = {name: functools.partial(train, model, batch) for name, model in models.items()}
    seconds = report.time(runs, rounds=2, least_budget=10)
    cells = {f"x {peer}": ratio(seconds, peer) for peer in ("stock", "unshared")}
    table.add("labels on the answers", {"njt s": seconds["njt"], **cells})


def dpo(report: Report) -> None:
    import datasets
    import trl

    table = report.table("A step of TRL's DPO: 4 pairs, prompts of 100 to 200, answers of 16 to 64")
    draw, runs = random.Random(0), {}
    columns = {
        name: tokenizer().batch_decode(texts_of([draw.randint(*span) for _ in range(4)], seed))
        for seed, (name, span) in enumerate(
            {"prompt": (100, 200), "chosen": (16, 64), "rejected": (16, 64)}.items()
        )
    }
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": 4, "bf16": False, "report_to": []}
        settings = trl.DPOConfig(folder, use_cpu=report.device == "cpu", **options)
        for name in "njt", "unshared", "stock":
            models = stock_model(report.device), stock_model(report.device)
            data = datasets.Dataset.from_dict(columns)
            trainer = trl.DPOTrainer(*models, settings, None, data, processing_class=tokenizer())
            if name != "stock":
                njt.hf.unpad(trainer, share_prefixes=name == "njt")
            trainer.current_gradient_accumulation_steps = 1
            batch = next(iter(trainer.get_train_dataloader()))
            runs[name] = functools.partial(trainer.training_step, trainer.model, batch)
        seconds = report.time(runs, rounds=1, least_budget=10)
    cells = {f"x {peer}": ratio(seconds, peer) for peer in ("stock", "unshared")}
    table.add("with a reference model", {"njt s": seconds["njt"], **cells})


def peak_bytes(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    changes = [x for x in recorded.profiler.kineto_results.events() if x.name() == "[memory]"]
    sizes = torch.tensor([x.nbytes() for x in sorted(changes, key=lambda x: x.start_ns())])
    return int(sizes.cumsum(0).max())


def loss_memory(report: Report) -> None:
    """Its one layer is tiny beside the logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    table = report.table(
        "Peak MB of the loss on the CPU: 2,048 slots, a fifth of the tokens labelled"
    )
    config = AutoConfig.from_pretrained(NAME, num_hidden_layers=1, intermediate_size=16)
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    texts = texts_of([256, 250, 240, 200, 180, 160, 140, 120])
    labels = [x.masked_fill(torch.arange(len(x)) < 0.8 * len(x), -100) for x in texts]
    batch = batch_of(texts, "cpu") | {"labels": padded(labels, "cpu", fill=-100)}
    models = {"njt": njt.hf.unpad(copy.deepcopy(stock)), "stock": stock}

    def step(model):
        output = model(**batch, use_cache=False)
        if output.loss.requires_grad:
            output.loss.backward()
            model.zero_grad()

    for label, has_gradients in ("training", True), ("without gradients", False):
        with torch.set_grad_enabled(has_gradients):
            step(models["njt"])
            peaks = {
                name: peak_bytes(functools.partial(step, x)) / 1e6 for name, x in models.items()
            }
        table.add(label, peaks | {"share": peaks["njt"] / peaks["stock"]})


def generation(report: Report) -> None:
    from transformers import GenerationConfig

    table = report.table(
        "generate(): 16 prompts of 16 to 128 tokens, whose answers end after 4 to 96"
    )
    stock, draw = stock_model(report.device), random.Random(0)
    prompts = texts_of([draw.randint(16, 128) for _ in range(16)])
    answers = [4, 96, *(min(max(round(draw.lognormvariate(3.2, 0.8)), 4), 96) for _ in range(14))]
    batch, end = batch_of(prompts, report.device, "left"), tokenizer().eos_token_id
    ends = torch.tensor(answers, device=report.device) + batch["input_ids"].shape[1] - 1

    def end_there(input_ids, scores):
        scores[:, end] = torch.where(ends == input_ids.shape[1], 1e9, -1e9)
        return scores

    def generate(model):
        return model.generate(**batch, max_new_tokens=96, logits_processor=[end_there])

    def continuous_batching():
        config = GenerationConfig(max_new_tokens=96, eos_token_id=-1, do_sample=False)
        with stock.continuous_batching_context_manager(generation_config=config) as manager:
            for prompt, count in zip(prompts, answers):
                manager.add_request(prompt.tolist(), max_new_tokens=count)
            return [manager.get_result() for _ in prompts]

    model = njt.hf.unpad(copy.deepcopy(stock))
    model.generate(**batch, max_new_tokens=2)
    runs = {"njt": lambda: generate(model), "stock": lambda: generate(stock)}
    seconds = report.time(runs | {"generate_batch": continuous_batching}, rounds=1, least_budget=10)
    cells = {f"x {peer}": ratio(seconds, peer) for peer in ("stock", "generate_batch")}
    table.add(f"{sum(answers)} new tokens", {"njt s": seconds["njt"], **cells})


def host(report: Report) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    table = report.table("generate() of 32 tokens with a tiny Llama, on one thread")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    batch = batch_of([torch.randint(3, 30, (n,)) for n in (2, 5, 3)], "cpu", "left")
    for layers in 2, 16:
        config = LlamaConfig(**sizes, num_hidden_layers=layers, eos_token_id=None, pad_token_id=0)
        stock = LlamaForCausalLM(config).eval()
        runs = {
            name: functools.partial(model.generate, **batch, max_new_tokens=32)
            for name, model in {"njt": njt.hf.unpad(copy.deepcopy(stock)), "stock": stock}.items()
        }
        runs["njt"]()
        with threads(1):
            seconds = report.time(runs, least_budget=1)
        table.add(
            f"{layers} layers", {"njt ms": seconds["njt"] * 1e3, "x stock": ratio(seconds, "stock")}
        )


if __name__ == "__main__":
    sections = prefixes, dpo, loss_memory, generation, host
    main({section.__name__: section for section in sections}, __doc__)
