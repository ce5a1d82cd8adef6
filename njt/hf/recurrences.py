"""The recurrences of Mamba, Mamba 2 and the gated delta rule, on packed rows.

Each tensor has the tokens in dim 0. No product holds two sequences, so a NaN stays in its own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch.functorch import outside_transforms
from njt.core.structure.ragged import Ragged
from njt.kernels.common.streams import stream_cache, upload
from njt.kernels.scans import segment_recurrence

_CACHED_STATES = 1 << 18  # so many elements of each temporary stay in a CPU's cache


class Chunks:
    """Cuts each sequence into chunks of one size, and fills its last chunk with zeros.

    All first chunks come first, then all second ones, and so on, with longer sequences first. So
    the sequences that go on to another step are the first ones of each step.

    Attributes:
        counts: The number of chunks in each step.
    """

    def __init__(self, ragged: Ragged) -> None:
        host, mean = Ragged(ragged.host_offsets, ragged.total), ragged.total / ragged.count
        self.size = 64 if mean >= 256 else 32 if mean >= 48 else 16
        each = (host.lengths + self.size - 1) // self.size
        counts = ragged.count - each.bincount().cumsum(0)[:-1]
        ranks = each.argsort(descending=True, stable=True).argsort()
        chunks = (counts.cumsum(0) - counts)[host.positions // self.size] + ranks[host.ids]
        self.counts: list[int] = counts.tolist()
        self._slots = upload(chunks * self.size + host.positions % self.size, ragged.device)

    @classmethod
    def of(cls, ragged: Ragged) -> "Chunks":
        """The same for all layers."""
        cache = stream_cache(ragged, ragged.device)
        if cls not in cache:
            with outside_transforms():
                cache[cls] = cls(ragged)
        return cache[cls]

    def cut(self, rows: Tensor) -> Tensor:
        """From `(total, heads, ...)` to `(chunks, heads, size, ...)`."""
        slots = rows.new_zeros(sum(self.counts) * self.size, *rows.shape[1:])
        slots = slots.index_copy_(0, self._slots, rows).unflatten(0, (-1, self.size))
        return slots.transpose(1, 2).contiguous()

    def join(self, chunks: Tensor) -> Tensor:
        return chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._slots)


def _decays_between(log_decays: Tensor) -> Tensor:
    """At `[..., i, j]`, what is left at token i of token j's term. It is 0 where j is later.

    Each entry has a sum of its own, since the difference of two running sums would lose digits.
    """
    size = log_decays.shape[-1]
    return log_decays.unsqueeze(-1).expand(*log_decays.shape, size).tril(-1).cumsum(-2).exp().tril()


def selective_scan(
    x: Tensor, steps: Tensor, rates: Tensor, write: Tensor, read: Tensor, ragged: Ragged
) -> Tensor:
    """Mamba: `h = exp(step * rates) * h + step * x * write`, and then `h @ read`.

    `x` and `steps` are `(total, D)`, `rates` is `(D, N)`, and `write` and `read` are `(total, N)`.
    """
    width = x.shape[1]
    if x.is_cpu:
        width = max(_CACHED_STATES // write.numel() // 16, 2) * 16
    write, read = write.contiguous().unsqueeze(2), read.contiguous().unsqueeze(1)
    operands = steps.unsqueeze(1), (steps * x).unsqueeze(1), rates.T
    results = []
    for parts in zip(*(each.split(width, -1) for each in operands)):
        step, term, rate = (part.contiguous() for part in parts)
        states = segment_recurrence((step * rate).exp_(), term * write, ragged.offsets, False)
        results.append(torch.bmm(read, states).squeeze(1))
    return torch.cat(results, 1)


def scalar_decay_scan(
    x: Tensor, log_decays: Tensor, write: Tensor, read: Tensor, ragged: Ragged
) -> Tensor:
    """Mamba 2: `h = exp(log_decay) * h + outer(write, x)`, and then `read @ h`.

    `x` is `(total, H, P)` and `log_decays` `(total, H)`. `write` and `read` are `(total, G, N)`,
    for G groups of heads.
    """
    chunks, groups = Chunks.of(ragged), write.shape[1]
    x, log_decays = (chunks.cut(each).unflatten(1, (groups, -1)) for each in (x, log_decays))
    write, read = chunks.cut(write), chunks.cut(read)
    between, since_start = _decays_between(log_decays), log_decays.cumsum(-1).exp().unsqueeze(-1)
    within = ((read @ write.mT).unsqueeze(2) * between) @ x
    until_end = between[..., -1, :, None]

    results, state = [], None  # the state is (sequences, G, N, heads of a group, P)
    steps = zip(*(t.split(chunks.counts) for t in (within, x, write, read, since_start, until_end)))
    for (result, x, write, read, since_start, until_end), going_on in zip(
        steps, [*chunks.counts[1:], 0]
    ):
        if state is not None:
            carried = (read @ state.flatten(3)).unflatten(3, state.shape[3:]).transpose(2, 3)
            result = torch.addcmul(result, carried, since_start)
        results.append(result)
        if going_on:
            terms = (x[:going_on] * until_end[:going_on]).transpose(2, 3)
            added = (write[:going_on].mT @ terms.flatten(3)).unflatten(3, terms.shape[3:])
            kept = since_start[:going_on, :, None, :, -1]
            state = added if state is None else torch.addcmul(added, state[:going_on], kept)
    return chunks.join(torch.cat(results).flatten(1, 2))


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, rates: Tensor, ragged: Ragged
) -> Tensor:
    """`h *= exp(log_decay)`, `h += outer(k, rate * (v - k @ h))`, and then `q @ h`.

    `q` and `k` are `(total, G, K)`, for G groups of heads. `v` is `(total, H, V)`, and the others
    are `(total, H)`.
    """
    chunks, groups = Chunks.of(ragged), k.shape[1]
    q, k = chunks.cut(q).unsqueeze(2), chunks.cut(k).unsqueeze(2)
    v, log_decays, rates = (
        chunks.cut(each).unflatten(1, (groups, -1)) for each in (v, log_decays, rates)
    )
    between, since_start = _decays_between(log_decays), log_decays.cumsum(-1).exp().unsqueeze(-1)
    scores, until_end = (q @ k.mT) * between, between[..., -1, :, None]
    # What a token writes depends on what the earlier ones of its chunk wrote: a triangular system.
    system = (k @ k.mT) * between * rates.unsqueeze(-1)
    solver = torch.linalg.solve_triangular(
        system, torch.diag_embed(rates), upper=False, unitriangular=True
    )

    results, state = [], None  # the state is (sequences, G, heads of a group, K, V)
    steps = zip(
        *(t.split(chunks.counts) for t in (q, k, v, scores, solver, since_start, until_end))
    )
    for (q, k, v, scores, solver, since_start, until_end), going_on in zip(
        steps, [*chunks.counts[1:], 0]
    ):
        if state is None:
            written = solver @ v
            results.append(scores @ written)
        else:
            written = solver @ torch.addcmul(v, k @ state, since_start, value=-1)
            results.append(torch.addcmul(scores @ written, q @ state, since_start))
        if going_on:
            added = (k[:going_on] * until_end[:going_on]).mT @ written[:going_on]
            kept = since_start[:going_on, :, :, -1:]
            state = added if state is None else torch.addcmul(added, state[:going_on], kept)
    return chunks.join(torch.cat(results).flatten(1, 2))


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, ragged: Ragged
) -> Tensor:
    """Convolves each channel of `(total, D)` with its row of `weight`, after zeros."""
    reach = (weight.shape[1] - 1) * dilation
    places = ragged.row_numbers + ragged.ids * reach
    apart = x.new_zeros(ragged.total + ragged.count * reach, x.shape[1])
    apart = apart.index_copy_(0, places + reach, x)
    # As an image with its channels last, for which the depthwise kernels are written.
    image, taps = apart[None, None].permute(0, 3, 1, 2), weight[:, None, None]
    result = F.conv2d(image, taps, bias, dilation=(1, dilation), groups=len(weight))
    return result.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, places)
