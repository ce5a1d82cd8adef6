"""The meaning of attention, in float64 on one dense sequence at a time, and how to compare."""

import math
import random

import torch

import njt

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def sequences(lengths, *shape, dtype=torch.float64, device="cpu"):
    """Leaves of shape (length, *shape)."""
    return [torch.randn(n, *shape).to(device, dtype).requires_grad_() for n in lengths]


def attention(q, k, v, modify=None, scale=None, sinks=None):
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
    highest = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, q.shape[1], 1)], 2)
        v = torch.nn.functional.pad(v, (0, 0, 0, 1))
    blind = (scores == -math.inf).all(-1)
    scores = scores.masked_fill(blind[..., None], 0)
    out = (scores.softmax(-1) @ v).masked_fill(blind[..., None], 0)
    return out, scores.logsumexp(-1).masked_fill(blind, -math.inf), highest


def varlen(
    q, k, v, b, causal=False, scale=None, window=None, softcap=None, alibi_slopes=None, sinks=None
):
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

    return attention(q, k, v, modify, scale, sinks)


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

    def gradients(parts, keep):
        terms = [(t.double().nan_to_num(neginf=0) * d).sum() for t, d in zip(parts, directions)]
        return torch.autograd.grad(sum(terms), leaves, materialize_grads=True, retain_graph=keep)

    for theirs, mine in zip(gradients(want, True), gradients(got, False)):
        assert_close(mine, theirs, dtype)


def heads_first(*lists):
    """Lists of (length, heads, size) tensors as (B, heads, j, size) views of one jagged batch."""
    joined = njt.as_nested_tensor(
        [torch.cat([t.flatten(1) for t in row], 1) for row in zip(*lists)]
    )
    shapes = [tensors[0].shape[1:] for tensors in lists]
    parts = joined.split([shape.numel() for shape in shapes], -1)
    return [part.unflatten(-1, shape).transpose(1, 2) for part, shape in zip(parts, shapes)]


class Operands:
    """q, k and v, as jagged batches and as each sequence's (heads, length, size) tensors."""

    def __init__(self, q_lengths, k_lengths=None, heads=(2, 2), sizes=(8, 8), **kind):
        shared = k_lengths is None
        self.q_lengths, self.k_lengths = q_lengths, q_lengths if shared else k_lengths
        qs = sequences(q_lengths, heads[0], sizes[0], **kind)
        ks, vs = (sequences(self.k_lengths, heads[1], size, **kind) for size in sizes)
        self.leaves, self.dtype = qs + ks + vs, qs[0].dtype
        self.each = [tuple(t.transpose(0, 1) for t in row) for row in zip(qs, ks, vs)]
        self.jagged = heads_first(qs, ks, vs) if shared else heads_first(qs) + heads_first(ks, vs)

    def check(self, got, want, *more_leaves):
        """`got` lists jagged results, and `want` has a row of them for each sequence."""
        parts = [part for result in got for part in result.unbind()]
        expected = [row[index] for index in range(len(got)) for row in want]
        leaves = [*self.leaves, *more_leaves] if got[0].requires_grad else []
        assert bool(leaves) == torch.is_grad_enabled()
        assert got[0].dtype == self.dtype
        assert_matches(parts, expected, leaves, self.dtype)

    def check_varlen(self, function=njt.varlen_attention, lse=False, max_scores=False, **options):
        request = njt.AuxRequest(lse=lse, max_scores=max_scores)
        out, aux = function(*self.jagged, return_aux=request, **options)
        assert (aux.lse is not None, aux.max_scores is not None) == (lse, max_scores)
        want = [varlen(*row, b, **options) for b, row in enumerate(self.each)]
        asked = [0] + [1] * lse + [2] * max_scores
        learned = [options["sinks"]] if options.get("sinks") is not None else []
        got = [(out, *aux)[i] for i in asked]
        self.check(got, [[row[i] for i in asked] for row in want], *learned)


def random_case(seed, dtypes, device="cpu", fused_only=False):
    """Seeded operands, and options for `Operands.check_varlen`."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    count = pick([1, 3, 5])
    q_lengths, k_lengths = ([pick([0, 1, 1, 2, 7, 18, 70]) for _ in range(count)] for _ in "qk")
    heads, sizes = pick([(1, 1), (2, 2), (4, 2), (3, 1)]), pick([(8, 8), (16, 8), (5, 11)])
    kind = {"dtype": pick(dtypes), "device": device}
    operands = Operands(q_lengths, pick([None, k_lengths]), heads, sizes, **kind)
    options = {
        "causal": pick([False, True, "bottom_right"]),
        "scale": pick([None, 0.2]),
        "window": pick([None, None, (3, 0), (0, 2), (None, 20), (5, None)]),
        "lse": pick([False, True]),
    }
    if not fused_only:
        slopes = torch.rand(count, heads[0], device=device)
        options["softcap"] = pick([None, 1.5])
        options["alibi_slopes"] = pick([None, slopes, slopes[0]])
        options["max_scores"] = pick([False, True])
    options["sinks"] = pick([None, None, torch.randn(heads[0], **kind).requires_grad_()])
    return operands, options
