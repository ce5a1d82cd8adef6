"""Small dense models in common styles. None of them knows about njt."""

import math

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, D, H, BLOCK = 50, 16, 4, 32


def heads(x):
    B, T, _ = x.shape
    return x.view(B, T, H, -1).transpose(1, 2)


class StoredMask(nn.Module):
    """GPT style: learned positions, and a triangle kept in a buffer."""

    def __init__(self, fused=False, block=BLOCK):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB, D), nn.Embedding(block, D)
        self.qkv, self.head, self.fused, self.block = (
            nn.Linear(D, 3 * D),
            nn.Linear(D, VOCAB),
            fused,
            block,
        )
        self.register_buffer("bias", torch.ones(block, block).tril().view(1, 1, block, block))

    def forward(self, ids):
        B, T = ids.size()
        assert self.block >= T, f"{T} tokens are too many"
        x = self.tokens(ids) + self.places(torch.arange(0, T, dtype=torch.long, device=ids.device))
        q, k, v = map(heads, self.qkv(x).split(D, dim=2))
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, self.bias[:, :, :T, :T] == 1)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            y = scores.masked_fill(self.bias[:, :, :T, :T] == 0, -math.inf).softmax(-1) @ v
        x = x + y.transpose(1, 2).contiguous().view(B, T, D)
        return self.head(x.view(B * T, D)).view(B, T, VOCAB)


class RotaryWithCache(nn.Module):
    """Llama style: complex rotations sliced from a table, and a preallocated cache."""

    def __init__(self):
        super().__init__()
        self.tokens, self.qkv = nn.Embedding(VOCAB, D), nn.Linear(D, 3 * D, bias=False)
        angles = torch.outer(torch.arange(BLOCK), 100.0 ** -torch.arange(0, 1, 2 * H / D))
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def step(self, ids, start, keys, values):
        B, T = ids.shape
        q, k, v = (t.view(B, T, H, -1) for t in self.qkv(self.tokens(ids)).chunk(3, -1))
        turns = self.turns[start : start + T]
        assert turns.shape == (q.shape[1], q.shape[-1] // 2)

        def rotate(t):
            pairs = torch.view_as_complex(t.reshape(*t.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * turns.view(1, T, 1, -1)).flatten(3)

        keys[:B, start : start + T], values[:B, start : start + T] = rotate(k), v
        k, v = (cache[:B, : start + T].transpose(1, 2) for cache in (keys, values))
        scores = rotate(q).transpose(1, 2) @ k.transpose(2, 3) / 2
        if T > 1:
            mask = torch.triu(torch.full((T, T), float("-inf")), diagonal=1)
            scores = scores + torch.hstack([torch.zeros((T, start)), mask]).type_as(q)
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(B, T, -1)

    def forward(self, ids):
        caches = torch.zeros(2, 8, BLOCK, H, D // H)
        return self.step(ids, 0, caches[0].clone(), caches[1].clone())


class Sinusoidal(nn.Module):
    """Positions from a stored table and from one made on each call, and a mean by division."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCAB, D), nn.Linear(D, 3)
        layer = nn.TransformerEncoderLayer(D, H, 32, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.register_buffer("pe", self.waves(BLOCK).unsqueeze(0))

    def waves(self, n):
        angles = torch.arange(n).unsqueeze(1) * torch.exp(torch.arange(0, D, 2) * -0.5)
        table = torch.zeros(n, D)
        table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
        return table

    def forward(self, ids):
        T = ids.size(1)
        x = self.tokens(ids) + self.pe[:, :T] + self.waves(T)
        x = self.encoder(x, mask=nn.Transformer.generate_square_subsequent_mask(T))
        return self.head(x.sum(1) / T)


class RelativeBuckets(nn.Module):
    """T5 style: a learned bias for each bucket of distances."""

    def __init__(self):
        super().__init__()
        self.tokens, self.qkv, self.bias = (
            nn.Embedding(VOCAB, D),
            nn.Linear(D, 3 * D),
            nn.Embedding(16, H),
        )

    def forward(self, ids):
        q, k, v = map(heads, self.qkv(self.tokens(ids)).chunk(3, -1))
        pos = torch.arange(ids.shape[1])
        offset = pos[None, :] - pos[:, None]
        distance = offset.abs()
        far = 4 + (torch.log(distance.float() / 4) * 2).long()
        bucket = torch.where(distance < 4, distance, torch.min(far, torch.full_like(far, 7)))
        bucket += (offset > 0).long() * 8
        bias = self.bias(bucket).permute([2, 0, 1]).unsqueeze(0)
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


class WindowAndSlopes(nn.Module):
    """One layer with a sliding window and one with ALiBi, pooled by the last token."""

    def __init__(self):
        super().__init__()
        self.tokens, self.qkv = nn.Embedding(VOCAB, D), nn.Linear(D, 3 * D)

    def attend(self, x, mask):
        y = F.scaled_dot_product_attention(*map(heads, self.qkv(x).chunk(3, -1)), attn_mask=mask)
        return x + y.transpose(1, 2).reshape(x.shape)

    def forward(self, ids):
        T = ids.shape[1]
        i, j = torch.arange(T).view(-1, 1), torch.arange(T).view(1, -1)
        x = self.attend(self.tokens(ids), (j <= i) & (i - j < 3))
        slopes = 2.0 ** -torch.arange(1, H + 1).view(H, 1, 1)
        future = torch.triu(torch.ones(T, T), 1).bool()
        return self.attend(x, (slopes * (j - i)).masked_fill(future, -math.inf))[:, T - 1]


class Halving(nn.Module):
    """Speech style: joins pairs of frames, and takes positions as fractions of the length."""

    def __init__(self):
        super().__init__()
        self.tokens, self.join = nn.Embedding(VOCAB, D), nn.Linear(2 * D, D)

    def forward(self, ids):
        B, T = ids.shape
        x = self.join(self.tokens(ids)[:, : T - T % 2].reshape(B, T // 2, 2 * D))
        x = x + (torch.arange(T // 2) / (T - 1))[None, :, None].repeat(B, 1, 1)
        left = torch.arange(T // 2, 0, -1).unsqueeze(0).expand(B, -1)
        return x * T**-0.5 + self.tokens(left)


MODELS = [
    StoredMask,
    lambda: StoredMask(fused=True),
    RotaryWithCache,
    Sinusoidal,
    RelativeBuckets,
    WindowAndSlopes,
    Halving,
]
