"""Pretrained models, stock and after `njt.hf.unpad`, on the paragraphs of Python's own help.

Both get the same padded batches of 32. All the paragraphs are batched, and then evenly spaced
batches are timed. A larger `--budget` times more of them.
"""

import copy
import functools
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import njt
from benchmarks.common import Report, main, ratio, threads

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, MAX_TOKENS = 32, 256  # the defaults of sentence-transformers for this model

Batch = dict[str, Tensor]


@functools.cache
def batches_by_order(name: str) -> dict[str, list[Batch]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenize = functools.partial(tokenizer, truncation=True, max_length=MAX_TOKENS)
    texts = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    orders = {
        "given order": texts,
        "sorted by length": sorted(texts, key=len),
        "sorted by tokens": sorted(texts, key=lambda text: len(tokenize(text)["input_ids"])),
    }
    if name != NAME:
        orders = {"given order": texts}
    return {
        order: [
            dict(tokenize(texts[start : start + BATCH_SIZE], padding=True, return_tensors="pt"))
            for start in range(0, len(texts), BATCH_SIZE)
        ]
        for order, texts in orders.items()
    }


def models(device: str, name: str = NAME, kind: str = "AutoModel") -> dict[str, Any]:
    import transformers

    stock = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).to(device)
    return {"njt": njt.hf.unpad(copy.deepcopy(stock)), "stock": stock}


def embed(model: Any, batch: Batch) -> Tensor:
    states = model(**batch).last_hidden_state  # an engine may drop columns that are all padding
    mask = batch["attention_mask"][:, : states.shape[1], None]
    return F.normalize((states * mask).sum(1) / mask.sum(1))


def compare(
    report: Report,
    title: str,
    steps: dict[str, Callable[[Batch], Tensor]],
    share: float,
    orders: dict[str, list[Batch]] | None = None,
    exact: str = "stock",
) -> None:
    """Each batch is run once by each model in turn, as in real use, where no batch recurs."""
    table, wait = report.table(title), torch.get_device_module(report.device).synchronize
    stride = max(1, round(1 / share))
    for order, every_batch in (orders or batches_by_order(NAME)).items():
        batches = [
            {name: tensor.to(report.device) for name, tensor in batch.items()}
            for batch in every_batch[stride // 2 :: stride] or every_batch[:1]
        ]
        for step in steps.values():
            step({name: tensor[:2] for name, tensor in batches[0].items()})
        seconds, difference = dict.fromkeys(steps, 0.0), 0.0
        for batch in batches:
            results = {}
            for name, step in steps.items():
                wait()
                start = time.perf_counter()
                results[name] = step(batch)
                wait()
                seconds[name] += time.perf_counter() - start
            error = (results["njt"] - results[exact]).abs().max()
            difference = max(difference, float(error))
        real = torch.cat([batch["attention_mask"].flatten() for batch in batches])
        texts = sum(len(batch["input_ids"]) for batch in batches)
        cells = {
            "batches": f"{len(batches)} of {len(every_batch)}",
            "padding %": 100 * (1 - float(real.float().mean())),
            **{f"{name} texts/s": texts / spent for name, spent in seconds.items()},
            **{f"x {peer}": ratio(seconds, peer) for peer in steps if peer != "njt"},
        }
        if not torch.is_grad_enabled():  # in training, the two draw different dropout masks
            cells["largest difference"] = f"{difference:.0e}"
        table.add(order, cells)
    table.note("Length is in characters, by which SentenceTransformer.encode sorts.")


def fine_tuning(report: Report) -> None:
    def trainer(model: Any) -> Callable[[Batch], Tensor]:
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

        def step(batch: Batch) -> Tensor:
            embeddings = embed(model, batch)
            targets = torch.arange(len(embeddings), device=report.device)
            loss = F.cross_entropy(embeddings @ embeddings.T, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    steps = {name: trainer(model) for name, model in models(report.device).items()}
    compare(report, "MiniLM fine-tuning, with dropout and AdamW", steps, share=report.budget / 4)


@torch.no_grad()
def mpnet(report: Report) -> None:
    name = "sentence-transformers/all-mpnet-base-v2"
    steps = {key: functools.partial(embed, one) for key, one in models(report.device, name).items()}
    compare(report, "mpnet sentence embeddings", steps, report.budget / 2.5, batches_by_order(name))


def on_flattened_batches(step: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
    """Transformers' own way to skip padding, with its default attention."""
    from transformers import DataCollatorWithFlattening

    def flattened_step(batch: Batch) -> Tensor:
        texts = [ids[mask.bool()] for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
        flattened = DataCollatorWithFlattening()([{"input_ids": text.tolist()} for text in texts])
        return step({name: x.to(texts[0].device) for name, x in flattened.items()})

    return flattened_step


def decoder(report: Report) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def trainer(model: Any) -> Callable[[Batch], Tensor]:
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

        def step(batch: Batch) -> Tensor:
            if "labels" not in batch:
                is_padding = batch["attention_mask"] == 0
                batch = batch | {"labels": batch["input_ids"].masked_fill(is_padding, -100)}
            loss = model(**batch, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    both = models(report.device, name, "AutoModelForCausalLM")
    steps = {key: trainer(model) for key, model in both.items()}
    steps["flattened"] = on_flattened_batches(trainer(copy.deepcopy(both["stock"])))
    compare(report, f"Fine-tuning {name}", steps, report.budget / 8, batches_by_order(name))


def host(report: Report) -> None:
    """The models are so small that only Python counts, as it mostly does on a GPU."""
    import transformers

    table = report.table("Twelve tiny layers on one thread: the time over the stock model's")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 12}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    texts = [torch.randint(3, 30, (length,)) for length in (2, 5, 3)]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    padded = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    flattened = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in texts])
    del flattened["labels"]

    def step(model: Any, batch: Batch) -> None:
        with torch.inference_mode(not model.training):
            states = model(**batch)[0]
        if model.training:
            states.sum().backward()

    for kind in "bert", "roberta", "llama", "qwen3":
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
        stock, cells = transformers.AutoModel.from_config(config), {}
        peers = {"njt": (njt.hf.unpad(copy.deepcopy(stock)), padded), "stock": (stock, padded)}
        if "bert" not in kind:  # an encoder would attend across the texts
            peers["flattened"] = stock, flattened
        for mode in "inference", "training":
            runs = {
                name: functools.partial(step, model.train(mode == "training"), batch)
                for name, (model, batch) in peers.items()
            }
            runs["njt"]()  # which makes the proof
            with threads(1):
                seconds = report.time(runs, rounds=21, least_budget=0.5)
            for name in seconds.keys() - {"stock"}:
                cells[f"{name}, {mode}"] = seconds[name] / seconds["stock"]
        table.add(kind, dict(sorted(cells.items(), reverse=True)))


SECTIONS = {
    "host": host,
    "fine-tuning": fine_tuning,
    "mpnet": mpnet,
    "decoder": decoder,
}

if __name__ == "__main__":
    main(SECTIONS, __doc__)
