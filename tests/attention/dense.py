"""The meaning of attention, in float64 on one dense sequence at a time, and how to compare."""

import math

import torch

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def sequences(lengths, *shape, dtype=torch.float64, device="cpu"):
    """Leaves of shape (length, *shape)."""
    return [torch.randn(n, *shape).to(device, dtype).requires_grad_() for n in lengths]


def attention(q, k, v, modify=None, scale=None):
    """The output, lse and max scores for (heads, length, size) tensors.

    `modify` takes the scaled scores (heads, rows, columns), then grids of h, i and j.
    """
    group = len(q) // len(k)
    q, k, v = q.double(), *(t.double().repeat_interleave(group, 0) for t in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if modify is not None:
        grids = torch.meshgrid(
            *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
        )
        scores = modify(scores, *grids)
    blind = (scores == -math.inf).all(-1)
    scores = scores.masked_fill(blind[..., None], 0)
    out = (scores.softmax(-1) @ v).masked_fill(blind[..., None], 0)
    highest = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1)
    return out, *(t.masked_fill(blind, -math.inf) for t in (scores.logsumexp(-1), highest))


def varlen(q, k, v, b, causal=False, scale=None, window=None, softcap=None, alibi_slopes=None):
    """`njt.varlen_attention` on sequence `b`."""

    def modify(scores, h, i, j):
        ahead = j - i - (k.shape[1] - q.shape[1] if causal == "bottom_right" else 0)
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[b]
            scores = scores - slopes.double()[h] * ahead.abs()
        left, right = (math.inf if n in (None, -1) else n for n in window or (None, None))
        right = 0 if causal else right
        return scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)

    return attention(q, k, v, modify, scale)


def assert_close(got, want, dtype):
    """Errors are measured against the largest value, as rounding in a sum is."""
    assert got.shape == want.shape
    finite = want[want.isfinite()].abs()
    largest = max(1.0, finite.max().item() if finite.numel() else 0.0)
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=TOLERANCE[dtype] * largest)


def assert_matches(got, want, leaves=(), dtype=torch.float64):
    """Lists of tensors agree in value, and in their gradients along one random direction."""
    assert len(got) == len(want)
    for mine, theirs in zip(got, want):
        assert_close(mine.detach(), theirs.detach(), dtype)
    if not leaves:
        return
    directions = [torch.randn(t.shape).to(t.device, dtype).double() for t in want]

    def gradients(parts):
        terms = [(t.double().nan_to_num(neginf=0) * d).sum() for t, d in zip(parts, directions)]
        return torch.autograd.grad(sum(terms), leaves, materialize_grads=True, retain_graph=True)

    for mine, theirs in zip(gradients(got), gradients(want)):
        assert_close(mine, theirs, dtype)
