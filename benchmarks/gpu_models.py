"""Models of real sizes with random weights, stock and after `njt.hf.unpad`, in bfloat16.

python -m benchmarks.gpu_models --device cuda

Each batch has 8,192 real tokens and three slots for each. The peers are the stock model on the
padded batch, and the stock model on transformers' padding-free batch with raw FlashAttention-2.
"""

import copy
import functools
import itertools

import torch

import njt
from benchmarks.common import Report, main, ratio

TOKENS, SLOTS_PER_TOKEN, SEQUENCES = 8192, 3, 64
LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "use_cache": False,
}


def random_lengths(seed):
    """They add up to TOKENS, and the longest sets the width."""
    width, generator = SLOTS_PER_TOKEN * TOKENS // SEQUENCES, torch.Generator().manual_seed(seed)
    shares = (0.6 * torch.randn(SEQUENCES - 1, generator=generator)).exp()
    lengths = (shares * (TOKENS - width) / shares.sum()).long().clamp(4, width)
    while missing := TOKENS - width - int(lengths.sum()):
        lengths[lengths.argsort()[: min(missing, 8)]] += 1
    return [width, *lengths.tolist()]


def batches(seed, device):
    """The same texts, padded and flattened."""
    from transformers import DataCollatorWithFlattening

    texts = [torch.randint(5, 30000, (length,)) for length in random_lengths(seed)]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    padded = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
    flatten = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    flattened = flatten([{"input_ids": text.tolist()} for text in texts])
    return [
        {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
        for batch in (padded, flattened)
    ]


def raw_flash(module, q, k, v, mask, *, cu_seq_lens_q, max_length_q, dropout, scaling, **_):
    rows = (x[0].transpose(0, 1) for x in (q, k, v))
    sizes = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    options = dropout, module.is_causal, False
    out = torch.ops.aten._flash_attention_forward(*rows, *sizes, *options, scale=scaling)[0]
    return out[None], None


def with_the_same_weights(model):
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def compare(report, table, label, stock, autocast=False):
    import transformers

    transformers.AttentionInterface.register("raw", raw_flash)
    by_hand = with_the_same_weights(stock)
    by_hand.set_attn_implementation("raw")
    padded, flattened = zip(*(batches(seed, report.device) for seed in range(8)))
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-5, fused=True)

    def step(model, inputs, is_training):
        inputs = itertools.cycle(inputs)
        model.train(is_training)

        def run():
            precision = torch.autocast(report.device, torch.bfloat16, autocast)
            with precision, torch.set_grad_enabled(is_training):
                loss = model(**next(inputs)).loss
            if is_training:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        run()
        return run

    peers = {
        "njt": (njt.hf.unpad(with_the_same_weights(stock)), padded),
        "padded": (stock, padded),
        "flattened": (by_hand, flattened),
    }
    for is_training in True, False:
        runs = {name: step(*peer, is_training) for name, peer in peers.items()}
        seconds = report.time(runs, least_budget=1.0)
        table.add(f"{label}, {'training' if is_training else 'inference'}", {
            "njt ms": seconds["njt"] * 1e3,
            "x padded": ratio(seconds, "padded"),
            "x flattened": ratio(seconds, "flattened"),
        })  # fmt: skip


def bert(report: Report) -> None:
    from transformers import BertConfig, BertForMaskedLM

    table = report.table("BERT-base with its masked language model head")
    with torch.device(report.device):
        model = BertForMaskedLM(BertConfig())
    compare(report, table, "autocast", model, autocast=True)
    compare(report, table, "bfloat16 weights", model.bfloat16())


def llama(report: Report) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device(report.device):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA)).bfloat16()
    compare(report, report.table("A Llama of 1.1B parameters"), "bfloat16 weights", model)


def generation(report: Report) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    table = report.table("generate() with that Llama: 16 tokens for each of those 64 prompts")
    with torch.device(report.device):
        stock = LlamaForCausalLM(LlamaConfig(**LLAMA | {"use_cache": True})).bfloat16().eval()
    padded = batches(0, report.device)[0]
    prompts = {name: padded[name].flip(1) for name in ("input_ids", "attention_mask")}
    runs = {
        name: functools.partial(model.generate, **prompts, max_new_tokens=16, pad_token_id=0)
        for name, model in {
            "njt": njt.hf.unpad(with_the_same_weights(stock)),
            "padded": stock,
        }.items()
    }
    for run in runs.values():
        run()
    seconds = report.time(runs, least_budget=1.0)
    table.add("bfloat16", {"njt ms": seconds["njt"] * 1e3, "x padded": ratio(seconds, "padded")})


if __name__ == "__main__":
    main({"bert": bert, "llama": llama, "generation": generation}, __doc__)
