"""Train a small causal transformer on real text with no padding, beside the same model padded.

The text is the paragraphs of Python's own help topics, as bytes. The model, in dense_gpt.py, has
no njt call in it: `njt.vectorize` runs it on jagged batches.
"""

import argparse
import copy
import random
import sys
import time
from pydoc_data.topics import topics

import torch
from dense_gpt import GPT
from torch import nn

import njt

LONGEST = 512
IGNORED = -100  # the label of padding
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A GPU would wait for Python on the small model.
SIZES = {"width": 512, "heads": 8, "layers": 6} if DEVICE.type == "cuda" else {}
BATCH_SIZE, LEARNING_RATE = (64, 1e-3) if SIZES else (32, 3e-3)


def paragraphs():
    texts = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    encoded = [text.encode()[: LONGEST + 1] for text in sorted(texts)]
    return [torch.tensor(list(text)) for text in encoded if len(text) > 1]


def jagged_batch(texts):
    inputs = njt.nested_tensor([text[:-1] for text in texts], device=DEVICE)
    return inputs, njt.nested_tensor([text[1:] for text in texts], device=DEVICE)


def padded_batch(texts):
    """Padded on the right, where causal attention needs no mask: the fastest way to pad."""
    inputs = nn.utils.rnn.pad_sequence([text[:-1] for text in texts], True)
    labels = nn.utils.rnn.pad_sequence([text[1:] for text in texts], True, IGNORED)
    return inputs.to(DEVICE), labels.to(DEVICE)


def check_agreement(runs, texts):
    results = []
    for model, make_batch in runs:
        loss = model(*make_batch(texts))
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results)
    largest = max((a - b).abs().max().item() for a, b in zip(*results))
    print(f"Jagged and padded agree on the loss and every gradient, to {largest:.1e}.")


def train(name, model, make_batch, batches, seconds):
    """Gives each step's loss and time. Stops early if the steps take more than `seconds`."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    losses, times = [], []
    for texts in batches:
        start = time.perf_counter()
        loss = model(*make_batch(texts))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # which waits for a GPU
        times.append(time.perf_counter() - start)
        if sys.stdout.isatty() or len(losses) % 25 == 0:
            end = "\r" if sys.stdout.isatty() else "\n"
            print(f"  {name}: step {len(losses)}, loss {losses[-1]:.3f}", end=end, flush=True)
        if sum(times) > seconds:
            break
    return losses, times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=20, help="the limit for each run")
    parser.add_argument("--compile", action="store_true", help="compile both models")
    options = parser.parse_args()

    torch.manual_seed(0)
    texts, sampler = paragraphs(), random.Random(0)
    batches = [sampler.sample(texts, BATCH_SIZE) for _ in range(options.steps)]
    lengths = sorted(len(text) - 1 for text in texts)
    print(f"{len(texts):,} paragraphs of {lengths[0]} to {lengths[-1]} bytes, on {DEVICE}.")
    padded_model = GPT(longest=LONGEST, **SIZES).to(DEVICE)
    jagged_model = njt.vectorize(copy.deepcopy(padded_model))
    if options.compile:
        print("Compiling...", flush=True)
        jagged_model, padded_model = (
            torch.compile(model, fullgraph=True, dynamic=True)
            for model in (jagged_model, padded_model)
        )
    check_agreement([(jagged_model, jagged_batch), (padded_model, padded_batch)], batches[0])

    losses, times = train("jagged", jagged_model, jagged_batch, batches, options.seconds)
    batches = batches[: len(losses)]
    padded_losses, padded_times = train(
        "padded", padded_model, padded_batch, batches, options.seconds
    )

    steps = len(padded_losses)
    tokens = sum(len(text) - 1 for texts in batches[:steps] for text in texts)
    print(f"\nLoss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} steps.")
    print(f"Over the {steps} steps that both took:")
    for name, loss, seconds in (
        ("jagged", losses[steps - 1], sum(times[:steps])),
        ("padded", padded_losses[-1], sum(padded_times)),
    ):
        print(f"  {name}: loss {loss:.3f}, {tokens / seconds:,.0f} real tokens per second")
    print(f"Speed-up: {sum(padded_times) / sum(times[:steps]):.1f}x")


if __name__ == "__main__":
    main()
