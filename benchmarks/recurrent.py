"""Mamba, Mamba 2 and the gated delta rule, after `njt.hf.unpad` and stock on padding.

The models have random weights. The stock ones run transformers' own PyTorch code, as they do
wherever their optional CUDA packages are missing.
"""

import copy
import functools

import torch
from torch.nn.utils.rnn import pad_sequence

import njt
from benchmarks.common import Report, lognormal_lengths, main, ratio

SIZES = {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 2}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MODELS = {
    "Mamba": ("mamba", {}),
    "Mamba 2": ("mamba2", {"num_heads": 8, "n_groups": 1}),
    "Qwen3-Next": ("qwen3_next", DELTA_NET | {"mlp_only_layers": [0, 1]}),
    "Qwen3.5": ("qwen3_5_text", DELTA_NET),
}


def infer(model, batch):
    with torch.no_grad():
        return model(**batch, use_cache=False).last_hidden_state


def train(model, batch):
    states = model(**batch, use_cache=False).last_hidden_state
    (states * batch["attention_mask"].unsqueeze(-1)).square().mean().backward()
    model.zero_grad()


def compare(report: Report, title: str, step, lengths) -> None:
    from transformers import AutoConfig, AutoModel

    texts = [torch.randint(SIZES["vocab_size"], (n,)) for n in lengths.tolist()]
    mask = pad_sequence([torch.ones_like(text) for text in texts], True).to(report.device)
    batch = {"input_ids": pad_sequence(texts, True).to(report.device), "attention_mask": mask}
    share = 1 - mask.float().mean()
    table = report.table(
        f"{title}: {len(texts)} texts of up to {max(lengths)}, {share:.0%} padding"
    )
    for label, (kind, own) in MODELS.items():
        stock = AutoModel.from_config(AutoConfig.for_model(kind, **SIZES, **own))
        stock = stock.to(report.device).train(step is train)
        models = {"njt": njt.hf.unpad(copy.deepcopy(stock)), "stock": stock}
        with njt.strict():
            ours, theirs = (infer(model, batch)[mask.bool()] for model in models.values())
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
        runs = {name: functools.partial(step, model, batch) for name, model in models.items()}
        seconds = report.time(runs, rounds=3, least_budget=0.5)
        table.add(label, {"njt ms": seconds["njt"] * 1e3, "x stock": ratio(seconds, "stock")})


def inference(report: Report) -> None:
    compare(report, "Inference", infer, lognormal_lengths(16, 64, 4, 256))
    compare(report, "Inference", infer, torch.arange(113, 129, 2))


def training(report: Report) -> None:
    compare(report, "A training step", train, lognormal_lengths(8, 32, 4, 96))


if __name__ == "__main__":
    main({"inference": inference, "training": training}, __doc__)
