"""Lines of dense code. `x` is `(B, T, 4)`, and a step of a random program changes `p`."""

import math

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

_numbers = torch.Generator().manual_seed(0)
TABLE = torch.randn(12, 4, generator=_numbers, requires_grad=True)
ROW, SQUARE = torch.randn(4, generator=_numbers), torch.randn(12, 12, generator=_numbers)
TRIANGLE = torch.ones(12, 12).tril()
MHA, GRU = (
    torch.nn.MultiheadAttention(4, 2, batch_first=True),
    torch.nn.GRU(4, 4, 2, batch_first=True),
)


def attend(x, mask):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], mask)


def changed(tensor, change):
    change(tensor)
    return tensor


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


NAMES = globals() | {"arange": torch.arange, "ones": torch.ones}
NAMES |= {"math": math, "checkpoint": checkpoint}


def function_of(line, names=NAMES):
    return eval(f"lambda x: (lambda B, T, _: {line})(*x.shape)", names)


SERVED = """
x + TABLE[:T]
x + TABLE[2 : 2 + T]
x + TABLE[-T:]
x + TABLE[None, :T, :]
x + TABLE[arange(T)]
x + TABLE[arange(T - 1, -1, -1)]
x + TABLE.index_select(0, arange(T))
x + TABLE[T - 1]
x + TABLE[:T].mean(0)
x + TABLE[:T].flip(0)
x + TABLE[:T].cumsum(0) / arange(1, T + 1)[:, None]
x + TABLE.T[:, :T].t()
x + torch.outer(arange(T), ROW)
x + torch.einsum("i,j->ij", arange(T).float(), ROW)
x + ROW / T
x + torch.cat([ROW[None], TABLE[: T - 1]])
x + changed(torch.zeros(T, 4), lambda t: t[:, 0].add_(arange(T)))
x + checkpoint(lambda t: t.sin() * x, TABLE[:T], use_reentrant=False)
x.sum(1) / T
F.linear(x.sum(1), TABLE).relu() / T
x[:, 0] * T**-0.5
(x.bfloat16() * (T + 253)).float()
x * (T > 1) * (T <= 12)
x[:, T - 1]
x[:, : math.ceil(T / 2)] * round(T / 3) * 2**-T
x[arange(B), T - 1]
x[:, : T // 2]
x[:, T // 2 :]
x[:, 1:].reshape(B, T - 1, 2, 2)
x.reshape(B * T, 4).sin().view(B, T, 4)
x + torch.zeros(B * T, 4).view(B, T, 4)
x + ones(len(x), T, 1)
x * arange(T).expand(B, T)[..., None]
x * arange(T).expand(4, T).t()
x * arange(T).repeat(B, 1).unsqueeze(2)
torch.cat([x, ROW.expand(B, T, 4)], 2)
x @ x.mT + SQUARE[:T, :T]
x @ x.mT + (arange(T)[:, None] - arange(T)[None, :]).abs()
torch.einsum("bid,jd->bij", x, TABLE[:T])
ones(T, T).tril() @ x
attend(x, TRIANGLE[:T, :T].bool())
attend(x, torch.full((T, T), -math.inf).triu_(1))
attend(x, ones(T, T, dtype=torch.bool).tril().triu(-1))
attend(x, ones(T, T).triu(-1).tril(2) > 0)
attend(x, (arange(T)[:, None] - arange(T)) % 2 == 0)
attend(x, ones(T, T).tril())
attend(x, changed(ones(T, T).tril().bool(), lambda t: t.__setitem__((slice(None), 1), True)))
attend(x, SQUARE[:T, :T])
x + Doubled.apply(TABLE[:T])
x @ x.mT + Doubled.apply(ones(T, T) * TABLE[0, 0]).sin()
x * abs(T - 5) * (T << 1)
x * isinstance(T, int)
x / (x.numel() // (B * 4))
x / (x.flatten(0, 1).shape[0] // B)
x + torch.linspace(0, 1, T)[:, None]
x @ x.mT + torch.eye(T)
x * torch.tensor(T) + torch.full((T, 1), T)
x + torch.tensor([T, 1, T - 1, 2.5])
F.pad(x, (0, 0, 0, -T % 4))
F.pad(x, (0, 0, T, 1), value=2.0)
x.topk(T // 2, 1)[0]
F.avg_pool1d(x.mT, T)
x.flatten(0, 1).unflatten(0, (B, T))
x.flatten(0, 1).sum(1).view(B, -1)
F.cross_entropy(x.view(-1, 4), x.argmax(2).view(-1), reduction="none").view(B, -1)
x.view(-1, 4)[arange(B * T), x.argmax(2).view(-1)].view(B, T)
(ROW[:, None, None] * arange(T)).repeat(B, 1, 1).view(B, 4, T)
(x @ x.mT)[:, None].repeat(1, 4, 1, 1).view(-1, T, T).sin().view(B, -1, T, T)
(x.view(-1, 4).expand(2, B * T, 4) * x.view(-1, 4)[:, :2].t()[..., None]).sum(0).view(B, T, 4)
x.clamp(-1, T / 8)
MHA(x, x, x, attn_mask=(arange(T)[:, None] - arange(T)).abs() > 1)[0]
MHA(x, x, x, attn_mask=ones(T, T).triu(2).bool(), need_weights=False)[0]
MHA(x, x, x, attn_mask=-0.5 * (arange(T)[:, None] - arange(T)).abs())[1]
torch.stack([x.view(-1, 4) @ TABLE[n : n + 4] for n in range(3)]).view(3, B, T, 4).sum(0)
x.view(-1, 4).repeat(3, 1).view(3, B, -1, 4).sum(0)
x.transpose(0, 1).reshape(-1, 4).sin().view(-1, B, 4).transpose(0, 1)
x.transpose(0, 1).reshape(T, -1, 4).transpose(0, 1)
torch.stack([x, x.sin()]).flatten(0, 1).mean(1).view(2, B, 4)[1]
x / x.max() / ones(B, T).sum(1).max().item()
x[:, : torch.full((B,), T).max() - 1]
changed(x.clone(), lambda t: t.select(1, 0).mul_(2))
(lambda m: x @ x.mT * (m, m.t().contiguous().mul_(2))[0])(ones(T, T).tril())
GRU(x)[1][-1][:, None].repeat(1, T, 1) / T
GRU(x, GRU(x)[1])[0]
x @ x.mT * ones(T, T).fill_diagonal_(0)
x[range(B), T - 1]
(x @ x.mT)[:, T - 2 :] * TRIANGLE[T - 2 : T, :T]
x * torch.div(T, 2, rounding_mode="trunc")
sum(x.view(B, T, 2, 2, 1).permute(2, 0, 3, 1, 4).unbind(0))
(lambda q: q.bmm(q.mT).view(B, 2, T, T))(x.view(B, T, 2, 2).transpose(1, 2).flatten(0, 1))
torch.stack([x, x.sin(), x * 2]).mean(0)
(x.transpose(0, 1) + TABLE[:T, None]).cumsum(0).transpose(0, 1)
changed(x.clone(), lambda t: t[:, 0].zero_())
changed(x.clone(), lambda t: t[:, -1][:, :2].mul_(T))
changed(x.clone(), lambda t: t.__setitem__((slice(None), T - 1), 0))
x + changed(torch.zeros(()), lambda t: t.add_(T))
x @ x.mT + changed(ones(T, T), lambda t: t[None].triu_())
x @ x.mT + changed(ones(T, T), lambda t: t[0].zero_())
x @ x.mT + changed(ones(T, T), lambda t: t.t().triu_())
x @ x.mT + (changed(arange(T), lambda t: t.mul_(2))[:, None] - arange(T))
attend(x, -(arange(T)[:, None] - arange(T)).abs() * 0.25)
attend(x, (arange(T)[:, None] >= arange(T)).t())
attend(x, torch.zeros(T, T).masked_fill(ones(T, T).triu(2).bool(), -1e9))
attend(x, torch.zeros(T, T).masked_fill(ones(T, T).triu(2).bool(), -3.0))
attend(x, ones(B, 1, T, T).tril().bool())
x * (ones(T, T).tril() > 0).any() * (ones(T, T).tril(4) > 0).all()
""".strip().splitlines()

RIGHT_OR_REFUSED = """
x / math.sqrt(T)
x * sum(range(T))
x * min(T, 5)
x * (T > 4)
x * len(x[0])
x * len(arange(T))
x * {T: 1}[T]
x + TABLE[:T][0] + TABLE[: T + 6].sum(0)
x + TABLE[:3][:T]
x + (x.sum(1).T / T).T[:, None]
x.flatten(0, 1)[arange(B) * T]
x.flatten(0, 1)[arange(0, B * T, T)]
F.linear(x, TABLE[:4] / T)
F.linear(x, TABLE[:1] / T)
x + changed(TABLE.detach().clone(), lambda t: t[:T].zero_())[:1]
x + (ROW[None] * T).view(T, -1)
x / arange(T).expand(B, T).max()
x / len(x.unbind()[0])
x.flatten(0, 1)[x[..., 0].long() * 0 + arange(len(x))[:, None] * T]
(lambda t: (lambda view, _: x + view)(t[:T], t.zero_()))(TABLE.detach().clone())
x / x.numel()
(x.repeat(2, 1, 1) + torch.cat([x.mean(1), x.sum(1)])[:, None]).view(2, B, T, 4)[1]
x.sum(1) / max(torch.full((B,), T))
x / torch.full((B,), T)[0]
x.sum(1) / x[:1].shape[1]
torch.tensor([T] * B)
changed(x.new_zeros(len(x), T, 4), lambda t: t.__setitem__((slice(None), slice(1, None)), x[:, 1:]))
changed(x.clone(), lambda t: t.narrow(1, 0, 1).mul_(2))
changed(x.clone(), lambda t: t[:, -1:].squeeze(1).mul_(2))
x.as_strided((B, T, 2), (x.stride(0), 3, 1))
x.reshape(-1, 4).gather(0, (arange(B) * T)[:, None].expand(B, 4))
x * (2 ** (T * 8) / 2 ** (T * 8 - 1))
F.unfold(x[:, None], (3, 1), padding=(1, 0))
x.reshape(B, 2, 8)
x - x.mean()
x.sum(1) / x.std()
x / (x[..., 0] > -9).sum()
x + changed(TRIANGLE.clone(), lambda t: t[:T, :T].zero_())[0, :4]
x + changed(TRIANGLE.clone(), lambda t: t[:T, :T][0].zero_())[0, :4]
(lambda m: x @ x.mT + (lambda view, _: view)(m.t(), m[0].zero_()))(ones(T, T))
(lambda y: (lambda row, _: row)(y[:, 0], y.zero_()))(x.clone())
x.flip(0).sum(1) / T
x + arange(B * T).view(B, T, 1)
x + arange(B)[:, None, None] * 0 * T
""".strip().splitlines()

STARTS = """
arange(T)
arange(T - 1, -1, -2)
TABLE[:T]
TABLE[1 : T + 1, :1]
TABLE[T]
ROW * T
ones(T, T)
ones(4, T)
SQUARE[:T, :T]
TRIANGLE[None, :T, :T]
arange(T)[:, None] - arange(2, T + 2)
arange(T) > arange(T)[:, None]
""".strip().splitlines()

STEPS = (
    """
p.sum() ; p.sum(d) ; p.sum(d, keepdim=True) ; p.float().mean(dim=d) ; p.max() ; p.amin((d, e))
p.max(d)[0] ; p.any(d) ; p.cumsum(d) ; p.float().softmax(d) ; p.flip(d) ; p.roll(1, d)
p.unsqueeze(d) ; p.squeeze(d) ; p.transpose(d, e) ; p.movedim(d, e) ; p.t() ; p.mT ; p.flatten()
p.flatten(d) ; p.reshape(-1) ; p.reshape(1, -1) ; p.reshape(T, -1) ; p.reshape(-1, T)
p.reshape(-1, 2) ; p.view(1, T, T) ; p[None] ; p[:, None] ; p[..., None] ; p[0] ; p[-1] ; p[1:]
p[..., ::2] ; p[:, 1] ; p[:T] ; p[T - 1] ; p[..., : T // 2] ; p[: T - 1, 1:T] ; p[0, :T]
p[None, -T:] ; p[arange(T) // 3] ; p[..., arange(2)] ; p[arange(T) % 2, arange(T) % 2]
p[0, arange(2)] ; p[arange(2), :, arange(2)] ; p[:, :, None, 0] ; p.triu() ; p.tril(d)
p.clone().triu_(d) ; p.clone().mul_(2) ; p.bool() ; p.double() ; p.int() ; p + p ; p * T ; T - p
p / T ; p % T ; p > T / 2 ; p * ROW ; p * ROW[:, None, None] ; p + arange(T) ; p * ROW[0].double()
p + arange(T).sum() ; p * ones(T).double().sum() ; p.clamp(max=T - 2) ; p - p.transpose(d, e)
p[:, None] >= p ; torch.where(p > 0, p, T) ; p.masked_fill(p > 1, 7) ; torch.cat([p, p], d)
torch.stack([p, p], d) ; p.chunk(2, d)[0] ; p.split(1, d)[0] ; p.unbind(d)[0] ; p.select(d, 0)
p.repeat_interleave(2, d) ; p.repeat(2, 1) ; p.repeat(1, T) ; p.expand(4, *p.shape)
p.expand(-1, T) ; p.gather(d, torch.zeros_like(p).long()) ; p.index_select(d, arange(T) % 2)
F.pad(p, (1, 0)) ; F.pad(p, (0, 0, 1, 1)) ; F.linear(p, TABLE) ; F.embedding(p % 3, TABLE)
p @ p.mT ; p @ TABLE[:4] ; SQUARE[:4, :4] @ p ; p.new_ones(T) ; torch.min(p, p.flip(d))
p.unflatten(d, (1, -1)) ; changed(p.clone(), lambda t: t.__setitem__(0, T))
changed(p.clone(), lambda t: t[..., :1].zero_())
changed(p.clone(), lambda t: t.__setitem__(slice(T // 2), 3)) ; p.clone().add_(arange(T))
""".strip()
    .replace("\n", " ; ")
    .split(" ; ")
)
