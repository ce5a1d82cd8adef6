"""Builds batches, and compares what they give with dense PyTorch on each sequence."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import njt

LENGTHS = (2, 5, 0, 3)


def sequences(lengths=LENGTHS, *features, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(n, *(features or (8,)), generator=generator, dtype=dtype) for n in lengths]


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def packed(parts):
    return njt.as_nested_tensor(parts)


def gapped(parts):
    """With a row of NaN before each sequence and after the last."""
    gap = parts[0].new_full((1, *parts[0].shape[1:]), torch.nan)
    values = torch.cat([piece for part in parts for piece in (gap, part)] + [gap])
    lengths = torch.tensor([len(part) for part in parts])
    return njt.nested_tensor_from_jagged(values, offsets_of(lengths + 1) + 1, lengths)


def strided(parts):
    """Whose features are not adjacent in memory."""
    values = torch.cat(parts).transpose(0, -1).contiguous().transpose(0, -1)
    return njt.nested_tensor_from_jagged(values, offsets_of(map(len, parts)))


LAYOUTS = (packed, gapped, strided)


def random_lengths(batches, seed=0):
    rng = random.Random(seed)
    return [[rng.randint(1, 9) for _ in range(rng.randint(2, 9))] for _ in range(batches)]


def assert_sequences(batch, expected):
    assert_close([part.detach() for part in batch.unbind()], [part.detach() for part in expected])


def weighted_sum(parts):
    """A scalar to which every element matters differently."""
    return sum(
        (
            part * (torch.arange(part.numel(), dtype=part.dtype) + 3 * at).cos().view(part.shape)
        ).sum()
        for at, part in enumerate(parts)
    )


def assert_like_dense(fn, dense=None, *, lengths=LENGTHS, build=packed, parameters=(), leaf=False):
    """`fn` on a batch gives what `dense` gives on each sequence alone, gradients too."""
    parts = [part.requires_grad_() for part in sequences(lengths)]
    parameters = list(parameters)
    expected = [(dense or fn)(part[None])[0] for part in parts]
    x = build(parts)
    if leaf:
        x = x.detach().requires_grad_()
    result = fn(x)
    assert_sequences(result, expected)

    def gradients(outputs, inputs):
        for tensor in inputs:
            tensor.grad = None
        weighted_sum(outputs).backward()
        return [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs]

    wanted = gradients(expected, parts + parameters)
    got = gradients(result.unbind(), ([x] if leaf else parts) + parameters)
    assert_close([*got[0].unbind(), *got[1:]] if leaf else got, wanted)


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
