"""A recommender that attends over each user's history and pools it. A new user has none.

python examples/recommender.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import njt

GENRES, PER_GENRE, WIDTH, HEADS = 20, 10, 32, 2
ITEMS = GENRES * PER_GENRE


def make_user():
    """Most histories are short and a few are long. Users mostly keep to one genre."""
    length = int((2 + torch.randn(())).exp())
    items = torch.randint(GENRES, ()) * PER_GENRE + torch.randint(PER_GENRE, (length + 1,))
    history = torch.where(torch.rand(length) < 0.8, items[:-1], torch.randint(ITEMS, (length,)))
    return {"history": history, "next": items[-1]}


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.importance = nn.Linear(WIDTH, 1)
        self.scores = nn.Linear(WIDTH, ITEMS)

    def forward(self, history):
        x = self.items(history)  # (B, j, WIDTH)
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        weights = self.importance(x).softmax(1)  # over each user's own items
        return self.scores((weights * x).sum(1))  # an empty history pools to zeros


def main():
    torch.manual_seed(0)
    users = [make_user() for _ in range(3500)]
    loader = DataLoader(users[500:], batch_size=64, shuffle=True, collate_fn=njt.data.collate)
    model = Recommender()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(3):
        for batch in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(batch["history"]), batch["next"]).backward()
            optimizer.step()

    held_out = njt.data.collate(users[:500])
    with torch.no_grad():
        best = model(held_out["history"]).topk(10).indices
    hit_rate = (best == held_out["next"][:, None]).any(1).float().mean()
    print(f"hit rate at 10: {hit_rate:.2f}, against {10 / ITEMS:.2f} by chance")


if __name__ == "__main__":
    main()
