"""A byte-level language model, trained on several processes under a token budget.

torchrun --nproc-per-node 2 examples/distributed_lm.py
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import njt

WIDTH, HEADS, LONGEST = 64, 4, 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, HEADS, WIDTH // HEADS))
        x = x + self.out(njt.varlen_attention_qkvpacked(qkv, causal=True).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, ids):
        return self.layers(self.tokens(ids) + self.positions(ids.positions()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--paragraphs", type=int, default=2000)
    args = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    paragraphs = "\n\n".join(topics.values()).split("\n\n")[: args.paragraphs]
    texts = [list(paragraph.encode()[:LONGEST]) for paragraph in paragraphs]
    sampler = njt.data.TokenBatchSampler([len(text) for text in texts], max_tokens=2048)
    loader = DataLoader(texts, batch_sampler=sampler, collate_fn=njt.data.collate)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(LanguageModel().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        seen = torch.zeros(2, device=device)
        for ids in loader:
            ids = ids.to(device)
            inputs, targets = ids[:, :-1], ids[:, 1:]  # each text loses its own last or first byte
            logits = model(inputs).flatten(0, 1)
            total = F.cross_entropy(logits, targets.flatten(0, 1), reduction="sum")

            # DDP averages over ranks. This makes that the mean over all ranks' tokens.
            step = torch.stack([total.detach(), targets.lengths().sum()])
            dist.all_reduce(step)
            optimizer.zero_grad()
            (total * dist.get_world_size() / step[1]).backward()
            optimizer.step()
            seen += step
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {seen[0] / seen[1]:.3f} over {seen[1]:.0f} tokens")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
