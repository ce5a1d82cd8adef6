"""One-line calls that a new user would try, compared with dense PyTorch.

A call names its operands: see `operands`. Each runs on ordinary lengths, with gradients, and on
lengths whose sizes coincide.
"""

import functools
import linecache
import math

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

from tests.support import assert_same, from_values, listed

ORDINARY = (3, 6, 5)
COINCIDING = [(4, 4, 4, 4), (4,), (1,), (1, 2, 1), (0, 3)]
W, V, TABLE = (torch.linspace(-1, 2, n).double().sin() for n in (16, 4, 40))
W, TABLE = W.view(4, 4), TABLE.view(10, 4)


@functools.cache
def M(kind, *args, **kwargs):
    """The one module of this kind, in evaluation mode."""
    return getattr(nn, kind)(*args, **kwargs).double().eval().requires_grad_(False)


@functools.cache
def operands(lengths):
    """Each operand as one dense batch of one per sequence, and its ragged dim."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape, then=lambda t: t):
        sizes = ([1, *(n if size is None else size for size in shape)] for n in lengths)
        parts = [then(torch.randn(size, generator=generator).double()) for size in sizes]
        return parts, shape.index(None) + 1 if None in shape else None

    def classes(t):
        return (t.abs() * 100).long() % 4

    return {
        "x": make(None, 4),
        "y": make(None, 4),
        "c": make(4, None),  # channels first
        "h": make(2, None, 4),  # heads
        "s": make(None),  # scores
        "p": make(None, 4, then=lambda t: t.softmax(-1)),
        "ids": make(None, then=classes),
        "k": make(None, 4, then=lambda t: classes(t).int()),
        "m": make(None, then=lambda t: t > -0.3),
        "r": make(4),  # a dense row for each sequence
        "t": make(then=torch.abs),  # a dense number for each sequence
    }


def positions(x):
    return torch.ones_like(x, dtype=torch.int64).cumsum(1) - 1


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def turned(x):
    angles = positions(x[..., :2]) * V[:2]
    return torch.polar(torch.ones_like(angles), angles)


def written(x, write):
    x = x.clone()
    write(x)
    return x


def put(x, key, value):
    return written(x, lambda x: x.__setitem__(key, value))


EACH_SEQUENCE = [
    # Modules
    lambda x: M("Linear", 4, 3, bias=False)(x),
    lambda x, y: M("Bilinear", 4, 4, 2)(x, y),
    lambda x: M("LayerNorm", 4)(x) + M("RMSNorm", 4)(x),
    lambda c: M("GroupNorm", 2, 4)(c),
    lambda c: M("BatchNorm1d", 4)(c),
    lambda c: M("InstanceNorm1d", 4, affine=True)(c),
    lambda c: M("LocalResponseNorm", 2)(c),
    lambda c: M("Conv1d", 4, 4, 3, padding="same", groups=2)(c),
    lambda c: M("Conv1d", 4, 2, 3, padding=1, padding_mode="replicate")(c),
    lambda c: M("Conv1d", 4, 4, 3, dilation=2)(F.pad(c, (4, 0))),
    lambda c: M("ConvTranspose1d", 4, 2, 4, stride=2, padding=1)(c),
    lambda h: M("Conv2d", 2, 3, 3, stride=2, padding=1)(h),
    lambda c: M("MaxPool1d", 2, ceil_mode=True)(c),
    lambda c: M("AvgPool1d", 3, 1, 1, count_include_pad=False)(c),
    lambda c: M("AdaptiveAvgPool1d", 1)(c).squeeze(-1),
    lambda c: M("LPPool1d", 2, 2)(c),
    lambda c: M("Upsample", scale_factor=2, mode="linear")(c),
    lambda c: M("ReflectionPad1d", 2)(c),
    lambda c: M("PReLU", 4)(c),
    lambda c: M("Dropout1d")(c),
    lambda x: M("GLU")(x),
    lambda x: M("Softmax", dim=1)(x),
    lambda x: M("Flatten")(x),
    lambda x: M("Unflatten", -1, (2, 2))(x),
    lambda x, y: M("CosineSimilarity", dim=-1)(x, y),
    lambda x, y: M("PairwiseDistance")(x, y),
    lambda ids: M("Embedding", 4, 3, padding_idx=0)(ids),
    lambda ids: M("EmbeddingBag", 4, 3, mode="sum")(ids),
    lambda x: M("GRU", 4, 3, batch_first=True)(x)[0],
    lambda x: M("LSTM", 4, 3, batch_first=True, bidirectional=True)(x)[1][0].transpose(0, 1),
    lambda x: M("MultiheadAttention", 4, 2, batch_first=True)(x, x, x, need_weights=False)[0],
    lambda x: M("TransformerEncoderLayer", 4, 2, 8, batch_first=True)(x),
    lambda x: M("PixelShuffle", 2)(x.mT.unsqueeze(-1)),
    lambda h: M("PixelUnshuffle", 2)(F.pad(h, (0, 0, 1, 0)).repeat_interleave(2, 2)),
    lambda c: M("ChannelShuffle", 2)(c),
    # torch.distributions
    lambda x, y: D.Normal(x, y.exp()).log_prob(y),
    lambda x: D.Normal(0.0, 1.0).log_prob(x),
    lambda x, y: D.Normal(x, 2.0).cdf(y),
    lambda x, y: D.kl_divergence(D.Normal(x, y.exp()), D.Normal(0.0, 1.0)).sum((1, 2)),
    lambda x, y: D.Independent(D.Normal(x, y.exp()), 1).entropy(),
    lambda x, ids: D.Categorical(logits=x).log_prob(ids),
    lambda p: D.Categorical(probs=p).entropy(),
    lambda x, p: D.kl_divergence(D.Categorical(logits=x), D.Categorical(probs=p)),
    lambda s, m: D.Bernoulli(logits=s).log_prob(m.double()),
    lambda x, p: D.Dirichlet(x.exp()).log_prob(p),
    lambda x, y, p: D.Beta(x.exp(), y.exp()).log_prob(p),
    lambda x, p: D.Gamma(x.exp(), 1.0).log_prob(p),
    lambda s, ids: D.Poisson(s.exp()).log_prob(ids),
    lambda x, y: D.Laplace(x, 1.0).log_prob(y),
    lambda x, p: D.LogNormal(x, 1.0).log_prob(p),
    lambda x, y: D.StudentT(3.0, x, 1.0).log_prob(y),
    lambda x: D.Uniform(x - 1, x + 2).log_prob(x),
    lambda x, ids: D.OneHotCategorical(logits=x).log_prob(F.one_hot(ids, 4)),
    lambda x: D.TanhTransform().log_abs_det_jacobian(x, x.tanh()),
    # Sampling, with odds that leave no choice
    lambda x: D.Normal(x, 1e-12).rsample(),
    lambda ids: D.Categorical(probs=F.one_hot(ids, 4).double()).sample(),
    lambda m: D.Bernoulli(probs=m.double()).sample(),
    lambda s: torch.multinomial((s == s.amax(1, keepdim=True)).double(), 1),
    lambda s: torch.multinomial((s == s.amax(1, keepdim=True)).double(), 9, replacement=True),
    lambda s: D.Categorical(logits=1e9 * s).sample(),
    lambda p: D.Dirichlet(1e24 * p).sample(),
    lambda x: D.Uniform(x, x + 1e-12).rsample(),
    lambda m: torch.bernoulli(m.double()),
    lambda x: x.masked_fill(x < x.topk(2).values[..., -1:], -math.inf).softmax(-1),
    lambda p: p.sort(descending=True).values.cumsum(-1) > 0.9,
    lambda x: torch.zeros_like(x).scatter(-1, x.argsort(-1), x),
    lambda x: x * (torch.rand(x.shape[:2]) < 2).unsqueeze(-1),
    lambda x, t: x / t[:, None, None] + 0 * torch.randn_like(x),
    # Reshapes
    lambda x: x.view(*x.shape[:2], 2, 2).permute(0, 2, 1, 3),
    lambda x: x.view(x.size(0), -1, 2, 2).transpose(1, 2),
    lambda x: x.view(x.size()[:-1] + (2, -1)),  # noqa: RUF005
    lambda h: h.transpose(1, 2).contiguous().view(h.size(0), -1, 8),
    lambda h: h.permute(0, 2, 1, 3).flatten(2),
    lambda h: h.reshape(len(h), -1, 4),
    lambda h: h[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2),
    lambda h: h.repeat_interleave(2, dim=1),
    lambda x: x.reshape(len(x), -1, 2),
    lambda x: x.repeat(1, 2, 1).unflatten(1, (-1, 2)).mean(2),
    lambda x: (x.view(-1, 4) @ W).view(x.shape),
    lambda x: x.reshape(-1, 2).flip(1).reshape_as(x),
    lambda x: x.flatten(0, 1).relu().view(*x.shape[:2], 4),
    lambda x: torch.stack(x.unbind(-1)[::-1], dim=1),
    lambda x, y: torch.stack([x, y], 2).flatten(1, 2),
    lambda x: x[:, None].expand(-1, 2, -1, -1).sum(1),
    lambda x: x.tile(2),
    lambda x: x[..., None, :].squeeze(2),
    lambda x: x.unfold(1, 2, 1),
    lambda x: x.clone().unsqueeze(-1).squeeze(-1).mT.contiguous(),
    lambda x: torch.einsum("bnd,de->bne", x, W),
    lambda h: torch.einsum("bhid,bhjd->bhij", h, h).softmax(-1) @ h,
    lambda x, r: torch.einsum("bnd,bd->bn", x, r),
    lambda x, y: torch.einsum("bni,bnj->bij", x, y),
    lambda x: torch.tensordot(x, W, dims=1),
    lambda h: torch.tensordot(h, W.view(2, 2, 4), dims=([1, 3], [0, 2])),
    # Positions and rotary embeddings
    lambda x, s: x + TABLE[positions(s)],
    lambda x: x * (positions(x) * V).cos() + rotate_half(x) * (positions(x) * V).sin(),
    lambda h, s: h * TABLE[positions(s)].unsqueeze(1) + rotate_half(h),
    lambda x: torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2),
    lambda x: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (2, 2))) * turned(x)),
    lambda x: put(x, (..., slice(0, None, 2)), x[..., 1::2].sin()),
    lambda s: (positions(s)[:, :, None] - positions(s)[:, None, :]).abs(),
    lambda s: TABLE[(positions(s)[:, :, None] - positions(s)[:, None]).clamp(-2, 2) + 2],
    lambda x: x.roll(1, dims=1) - x.flip(1),
    lambda x: F.pad(x, (0, 0, 1, -1)),
    lambda x: x[:, 1:] - x[:, :-1],
    lambda x: torch.diff(x, dim=1, prepend=torch.zeros_like(x[:, :1])),
    lambda x, r: torch.cat([r[:, None], x], dim=1),
    lambda x: torch.cat([V.expand(len(x), 1, -1), x], 1)[:, 0],
    lambda x, r: torch.cat([x, r[:, None].expand_as(x)], -1),
    lambda ids: F.pad(ids, (1, 0), value=7)[:, :-1],
    # Pooling
    lambda x: x[:, 0] + x[:, -1],
    lambda x: x - x[:, :1],
    lambda c: c[..., -1:] * c,
    lambda x, y: torch.where(x[:, :1] > 0, y, x[:, -1:]),
    lambda x: x.clone().div_(x[:, :1]),
    lambda x: torch.cat([x, x[:, :1, :1].expand_as(x)], -1),
    lambda x: torch.broadcast_tensors(x[:, :1], x[..., :1]),
    lambda h: F.pad(h, (0, 0, 1, 0))[:, :1, -1:].squeeze((1, 2)),
    lambda x: torch.cat([x.mean(1), x.max(1).values, x.min(dim=1)[0]], -1),
    lambda x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1),
    lambda x: ((x @ V).softmax(1).unsqueeze(-1) * x).sum(1),
    lambda x, s: torch.bmm(s.softmax(-1).unsqueeze(1), x).squeeze(1),
    lambda x, r: (x @ r.unsqueeze(-1)).squeeze(-1),
    lambda x: x.abs().pow(3).mean(1).pow(1 / 3),
    lambda x: x.logsumexp(1),
    lambda x: x.median(1).values,
    lambda x: x.quantile(0.25, dim=1),
    lambda x: x.topk(2, dim=1).values.mean(1),
    lambda x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, unbiased=False) + 1).sqrt(),
    lambda x: F.normalize(x.sum(1), dim=-1),
    lambda x: x.cumsum(1) / (positions(x) + 1),
    lambda x, s: x[torch.arange(len(x)), s.argmax(1)],
    lambda x, s: x.gather(1, s.argsort(1)[..., None].expand(-1, -1, 4)),
    lambda x, s: torch.take_along_dim(x, s.argsort(1, descending=True)[..., None], 1),
    lambda x, y: (x @ y.mT).amax(2).sum(1),
    lambda x, y: torch.cdist(x, y).min(-1).values,
    lambda x: x.mT @ x,
    lambda x: x.norm(dim=(1, 2)),
    lambda x: torch.trapezoid(x, dim=1),
    lambda s, t: torch.trapezoid(s, s.exp().cumsum(1)) * t,
    lambda x: torch.cumulative_trapezoid(x, dx=0.5, dim=1),
    lambda x: torch.linalg.cross(x[..., :3], x[..., 1:]),
    lambda x: torch.cross(x[..., :3], x[..., 1:], dim=-1),
    lambda x: torch.fft.rfft(x).abs(),
    lambda x: torch.fft.fft2(x.unflatten(-1, (2, 2))).real,
    lambda x: torch.fft.fftshift(x, dim=(1, 2)) - torch.fft.ifftshift(x, dim=1),
    lambda s, ids: torch.zeros(len(s), 4).double().scatter_add(1, ids, s),
    lambda ids: F.one_hot(ids, 4).sum(1),
    # Masks
    lambda x, m: x.masked_fill(~m.unsqueeze(-1), 0.0),
    lambda x, m: torch.where(m[..., None], x, V),
    lambda m: torch.where(m, 1.0, -1),
    lambda x, m: put(x, m, 0),
    lambda x, m: put(x, m, V),
    lambda x: put(x, x < 0, 0.5),
    lambda x, y, m: put(x, m, y[m]),
    lambda x, r: put(x, (slice(None), 0), r),
    lambda x, r: put(x, (slice(None), -1, slice(2)), r[:, 2:]),
    lambda ids: put(ids, (slice(None), slice(2)), -100),
    lambda ids: (ids != 0) & ~torch.isin(ids, torch.tensor([2, 3])),
    lambda ids: (ids == 2).cumsum(1) == 0,
    lambda ids: (ids == 2).int().argmax(1),
    lambda ids: ids[:, :, None] == ids[:, None, :],
    lambda m: (m[:, :, None] & m[:, None, :]).tril().sum(-1),
    lambda x: (x @ x.mT).masked_fill(torch.ones_like(x @ x.mT).triu(1).bool(), -1e9).softmax(-1),
    lambda x: (x @ x.mT).diagonal(dim1=1, dim2=2),
    lambda h: F.scaled_dot_product_attention(query=h, key=h, value=h, is_causal=True),
    lambda m: m.any(1) ^ m.all(dim=-1),
    lambda m: m.float().mean(1),
    lambda x: x.isfinite().all(-1).logical_not(),
    # Losses for each token
    lambda x, ids: F.cross_entropy(x.transpose(1, 2), ids, reduction="none").sum(1),
    lambda x, ids: x.log_softmax(-1).gather(-1, ids.unsqueeze(-1)).squeeze(-1),
    lambda x, ids: F.cross_entropy(x.view(-1, 4), ids.view(-1), reduction="none").view_as(ids),
    lambda s, m: F.binary_cross_entropy_with_logits(s, m.double(), reduction="none"),
    # Keywords
    lambda x: torch.sum(input=x, axis=1, keepdims=True),
    lambda x: x.mean(dim=[1, -1], dtype=torch.float32),
    lambda x: torch.softmax(input=x, dim=1),
    lambda x, y: torch.add(other=y, input=x, alpha=2),
    lambda x, y: torch.where(input=x, other=y, condition=x > y),
    lambda x, y: torch.searchsorted(input=y, sorted_sequence=x.sort().values),
    lambda x: torch.searchsorted(input=x, sorted_sequence=V.sort().values),
    lambda x: torch.bucketize(boundaries=V.sort().values, input=x),
    lambda x: torch.pow(self=2, exponent=x),
    lambda x: torch.matmul(other=W, input=x),
    lambda x: torch.linalg.norm(x, ord=1, axis=1),
    lambda x: torch.linalg.vector_norm(x=x, dim=1),
    lambda x: torch.linalg.det(A=x.unflatten(-1, (2, 2))),
    lambda x: F.linear(weight=W, input=x, bias=V),
    lambda x, y: torch.concatenate(tensors=(x, y), axis=1),
    lambda x, y: torch.cosine_similarity(x2=y, x1=x, dim=2),
    lambda x: x.transpose(dim1=2, dim0=1),
    lambda x: x.flatten(start_dim=1),
    lambda x: x.reshape(shape=(len(x), -1, 2, 2)),
    lambda x: x.permute(dims=(0, 2, 1)),
    lambda x: x.unsqueeze(axis=-1).squeeze(axis=-1),
    lambda x: x.split(dim=-1, split_size=3),
    lambda x: torch.chunk(x, dim=2, chunks=2),
    lambda x: x.narrow(length=2, start=1, dim=2),
    lambda x: x.clamp(max=0.5).clip(min=-0.5),
    lambda x: x.std(axis=-1, correction=0),
    lambda x: x.topk(dim=-1, k=2, largest=False),
    lambda x: x.sort(stable=True, dim=1, descending=True),
    lambda x: x.max(axis=1, keepdims=True),
    lambda x: x.to(dtype=torch.float32, device="cpu", non_blocking=True),
    lambda x, m: x.masked_fill(value=1, mask=m[..., None]),
    lambda x: x.index_select(index=torch.tensor([3, 0]), dim=2),
    lambda x: x.roll(dims=1, shifts=-1).flip(dims=[1, 2]),
    lambda x: x.new_full(fill_value=2, size=x.shape),
    # Tensors as numbers
    lambda x: x * torch.tensor(2) + torch.tensor([1.0]),
    lambda x: x.float() * torch.tensor(2.0, dtype=torch.float64),
    lambda x: x.clamp(torch.tensor(-0.5), torch.tensor(0.5)),
    lambda x: x.masked_fill(x > 0, torch.tensor(3.0)),
    lambda x: torch.tensor(2.0) ** x,
    lambda x: torch.max(x, torch.tensor(0.0)),
    lambda x: x[:, torch.tensor(0)],
    lambda x: x[:, : torch.tensor(2), torch.tensor(1)],
    lambda x: x.sum(torch.tensor(1)),
    lambda x: x.topk(torch.tensor(1), 1).values,
    lambda x: x.view(len(x), -1, torch.tensor(2)),
    lambda x: x.view(len(x), torch.tensor(-1), 2),
    lambda x: x.repeat_interleave(torch.tensor(2), 1),
    lambda x: x.roll(torch.tensor(1), 1),
    lambda x: x.split(torch.tensor(2), -1),
    lambda x: torch.full_like(x, torch.tensor(2.0)),
    lambda x, y: torch.lerp(x, y, torch.tensor(0.25).double()),
    lambda x: x / math.sqrt(x.size(-1)),
    # Integers and booleans
    lambda k: (k / 2, k // 2, k % 3, -k, k**2, k << 1, 7 - k),
    lambda k: (k.sum(1), k.prod(1), k.cumsum(1), k.sum(1, dtype=torch.int8)),
    lambda k: (k.amax(1), k.argmin(1), k.max(1).indices, k.cummax(1).values),
    lambda k: (k * 0.5, k + True, k.sqrt(), k.logsumexp(1)),
    lambda k: k.sort(dim=1, stable=True),
    lambda k: (k.median(1).values, k.mode(1).values),
    lambda k: k.mean(1),
    lambda k: k.softmax(1),
    lambda k: k.softmax(1, dtype=torch.float64),
    lambda k: k.mT @ k,
    lambda k: (k * 80).byte().sum(1),
    lambda k: (k * 80).byte().cumsum(1, dtype=torch.uint8),
    lambda k: (k * 40).char().mT @ k.char(),
    lambda k: torch.baddbmm(k, k, k.mT @ k, beta=2.5, alpha=1.5),
    lambda k: torch.div(k, 2, rounding_mode="trunc"),
    lambda k, x: k * x.half(),
    lambda m: (m + m, m * 2, m.sum(1), m.cumsum(1), m.prod(1), m.amax(1)),
    lambda m: m.sum(1, dtype=torch.bool),
    lambda m: m.max(1),
    lambda m: m.sort(dim=1, stable=True),
    lambda m: m.diff(dim=1),
    lambda m: -m,
    lambda m, ids: torch.cat([m, ids], 1),
    lambda ids, s: torch.stack([ids, s], -1),
    lambda ids: V[ids],
    lambda ids: F.embedding(ids.int(), TABLE),
    lambda x: x.bfloat16().sum(1),
    # Writing through views
    lambda x: written(x, lambda x: x[..., 0].zero_()),
    lambda x: written(x, lambda x: x[:, 1:].mul_(2)),
    lambda x: written(x, lambda x: x[:, ::2, 1].neg_()),
    lambda x: written(x, lambda x: x.mT.add_(1)),
    lambda x: written(x, lambda x: x.view(-1, 4).add_(1)),
    lambda x: written(x, lambda x: x.flatten(1).add_(1)),
    lambda x: written(x, lambda x: x.unflatten(1, (-1, 1)).add_(1)),
    lambda x: written(x, lambda x: x.narrow(2, 1, 2).fill_(3)),
    lambda x: written(x, lambda x: x.to(x.dtype).contiguous().clamp_(min=0)),
    lambda x: written(x, lambda x: x.clone().zero_()),
    lambda x: written(x, lambda x: x.flip(1).zero_()),
    lambda x: written(x, lambda x: x.roll(0, 1).zero_()),
    lambda x: written(x, lambda x: x.repeat(1, 1, 1).zero_()),
    lambda x: written(x, lambda x: x.repeat_interleave(1, 1).zero_()),
    lambda x: written(x, lambda x: torch.cat([x], 1).zero_()),
    lambda x: written(x, lambda x: F.pad(x, (0, 0, 0, 0)).zero_()),
    lambda x: written(x, lambda x: x.sum(1, keepdim=True).zero_()),
    lambda x: written(x, lambda x: x.cumsum(1).zero_()),
    lambda x: written(x, lambda x: x[:, :, [0, 1, 2, 3]].zero_()),
    lambda x: written(x, lambda x: x.__ipow__(2)),
    lambda x: written(x, lambda x: x.__ipow__(None) is NotImplemented and x.zero_()),
]

# Each of these gives what it gives on one long sequence.
WHOLE_BATCH = [
    lambda x: (x.sum(), x.mean(), x.std(), x.max(), x.norm(), x.median()),
    lambda x: x.mean((0, 1)) / x.var(dim=(0, 1), correction=0).add(1),
    lambda c: c.amax((0, 2), keepdim=True),
    lambda x: x.square().sum() / x.numel(),
    lambda x: x.abs().quantile(0.9),
    lambda x, m: x[m],
    lambda x, m: x[m].sum(0),
    lambda x: x[x > 0],
    lambda x, ids: (x.argmax(-1) == ids).float().mean(),
    lambda x, ids: F.cross_entropy(x.mT, ids, ignore_index=9, label_smoothing=0.1),
    lambda x, ids: F.cross_entropy(x[:, :].flatten(0, 1), ids.flatten()),
    lambda x, ids: M("NLLLoss", reduction="sum")(x.log_softmax(-1).mT, ids),
    lambda x, y: M("MSELoss")(x, y) + M("HuberLoss")(x, y) + M("L1Loss")(x, y),
    lambda s, m: M("BCEWithLogitsLoss")(s, m.double()),
    lambda x, p: F.kl_div(x.log_softmax(-1), p, reduction="sum"),
    lambda ids: ids.unique(return_counts=True),
    lambda ids: torch.bincount(ids.flatten(), minlength=4),
    lambda x: torch.histc(x.detach(), 3, -1, 1),
    lambda c: F.batch_norm(c, None, None, training=True).square().mean(),
    lambda x: torch.cov(x.flatten(0, 1).T, correction=0),
    lambda x: torch.tensor([x.sum().item(), float(x.detach().max()), bool((x > 0).any())]),
    lambda x: nn.utils.get_total_norm([x, 2 * x]),
    lambda x: torch.tensor(torch.allclose(x, x + 1e-12) and torch.equal(x, x.clone())),
]


def source(call):
    code = call.__code__
    return linecache.getline(code.co_filename, code.co_firstlineno).partition(": ")[2].strip(",\n")


def bind(call, lengths):
    """The leaves, the call's operands, and its operands for each sequence."""
    code, leaves, batches, alone = call.__code__, [], [], []
    for name in code.co_varnames[: code.co_argcount]:
        parts, dim = operands(lengths)[name]
        leaf = torch.cat(parts, dim or 0)
        if lengths == ORDINARY and leaf.is_floating_point():
            leaves.append(leaf.requires_grad_())
        batches.append(from_values(leaf[0], lengths, dim) if dim else leaf)
        alone.append(leaf.split(lengths, dim) if dim else leaf.split(1))
    return leaves, batches, list(zip(*alone))


def compare(pairs, leaves):
    used = [leaf for leaf in leaves if any(wanted.requires_grad for _, wanted in pairs)]
    # So that each leaf has a gradient, even if the call does not use it.
    assert_same([*pairs, *((leaf.sum(), leaf.sum()) for leaf in used)], used)


@pytest.mark.parametrize("call", EACH_SEQUENCE, ids=source)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_sequence_gets_what_it_gets_alone(call):
    for lengths in (ORDINARY, *COINCIDING):
        leaves, batches, sequences = bind(call, lengths)
        try:
            wanted = [listed(call(*sequence)) for sequence in sequences]
        except (RuntimeError, IndexError, ValueError):
            if 0 not in lengths:  # njt takes an empty sequence in more ops than dense does
                with pytest.raises((RuntimeError, IndexError, ValueError)):
                    call(*batches)
            continue
        try:
            results = listed(call(*batches))
        except RuntimeError as error:
            assert "sequence 0 has length 0" in str(error)
            continue
        assert all(len(result) == len(lengths) for result in results)
        pairs = [
            (got[at], theirs[0])
            for at, alone in enumerate(wanted)
            for got, theirs in zip(results, alone, strict=True)
        ]
        compare(pairs, leaves)


def test_gradient_clipping_counts_the_real_elements():
    _, (x,), _ = bind(lambda x: x, (1, 2, 1))
    ours, theirs = nn.Parameter(x.clone()), nn.Parameter(x.values().clone())
    for parameter in (ours, theirs):
        parameter.square().sum().backward()
        nn.utils.clip_grad_norm_([parameter], 1.0)
        nn.utils.clip_grad_value_([parameter], 0.2)
        torch.optim.Adam([parameter], lr=0.1).step()
    torch.testing.assert_close((ours.values(), ours.grad.values()), (theirs, theirs.grad))


@pytest.mark.parametrize("call", WHOLE_BATCH, ids=source)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_statistics_of_the_batch_count_the_real_elements(call):
    for lengths in (ORDINARY, (4, 4, 4, 4), (4,), (0, 3)):
        leaves, batches, sequences = bind(call, lengths)
        dims = [operands(lengths)[name][1] for name in call.__code__.co_varnames]
        concatenated = [torch.cat(parts, dim) for parts, dim in zip(zip(*sequences), dims)]
        compare(list(zip(listed(call(*batches)), listed(call(*concatenated)), strict=True)), leaves)
