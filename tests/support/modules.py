"""A model and custom Functions that tests run on dense and jagged batches alike."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """A transformer block, written as it usually is for dense batches."""

    def __init__(self, width=8, heads=2):
        super().__init__()
        torch.manual_seed(0)
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.double()

    def forward(self, x):
        count, length, width = x.shape
        q, k, v = (
            part.view(count, length, self.heads, width // self.heads).transpose(1, 2)
            for part in self.qkv(self.norm(x)).chunk(3, -1)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.gelu(self.out(attended.transpose(1, 2).reshape(count, length, width)))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        assert type(gradient) is type(x)
        return 2 * gradient * x


class Reversed(torch.autograd.Function):
    """Returns its input, with a backward that is not its derivative."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient
