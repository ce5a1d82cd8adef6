"""Attention in plain PyTorch, on any device, a bounded tile of scores at a time.

Sequences of similar length are padded into a batch, which at most doubles each of them. Tensors
are (sequences, key heads, queries per key head, rows, columns or features).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch import is_traced
from njt.kernels._attention_problem import Problem
from njt.kernels._indices import check_offsets, length_classes, lengths_of, put_padded, take_padded

_TILE_ELEMENTS = 1 << 21


class _Rows(NamedTuple):
    """Rows of a packed buffer as (sequences, length), and which of them are not padding."""

    packed: Tensor
    real: Tensor

    def take(self, values: Tensor, kv_heads: int, dtype: torch.dtype) -> Tensor:
        """(T, heads, features) -> (sequences, kv_heads, heads / kv_heads, length, features)."""
        taken = take_padded(values, *self).to(dtype)
        return taken.transpose(1, 2).unflatten(1, (kv_heads, -1))

    def put(self, out: Tensor, padded: Tensor) -> None:
        put_padded(out, *self, padded.flatten(1, 2).transpose(1, 2).to(out.dtype))

    def part(self, span: slice) -> "_Rows":
        return _Rows(self.packed[:, span], self.real[:, span])


class _Batch:
    """Some sequences of similar length, with their keys and values."""

    def __init__(self, problem: Problem, members: Tensor, lengths: Tensor, longest: list[int]):
        self.problem, self.members = problem, members
        self.queries = _rows(problem.q_offsets[members], lengths[0], longest[0])
        self.keys = _rows(problem.k_offsets[members], lengths[1], longest[1])
        self.shift = (lengths[1] - lengths[0]) * problem.bottom_right
        self.k, self.v = self.take(self.keys, problem.k), self.take(self.keys, problem.v)
        self.bias = None
        if problem.key_bias is not None:
            per_head = problem.key_bias.expand(-1, problem.q.shape[1])
            self.bias = self.take(self.keys, per_head[..., None]).mT

    def take(self, rows: _Rows, values: Tensor) -> Tensor:
        return rows.take(values, self.problem.k.shape[1], self.problem.accumulator)

    def tiles(self) -> Iterator[tuple[slice, slice]]:
        """Spans of queries, each with the span of keys that it may see."""
        problem, (count, keys) = self.problem, self.keys.packed.shape
        height = max(1, min(256, _TILE_ELEMENTS // (count * problem.q.shape[1] * keys)))
        least, most = torch.stack(self.shift.aminmax()).tolist() if problem.bottom_right else (0, 0)
        for first in range(0, self.queries.packed.shape[1], height):
            begin = 0 if problem.left < 0 else max(0, first + least - problem.left)
            end = keys if problem.right < 0 else min(keys, first + height + most + problem.right)
            if begin < end:
                yield slice(first, first + height), slice(begin, end)

    def scores(self, products: Tensor, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """The scores of a tile, which are -inf where they are hidden, and where that is."""
        problem = self.problem
        i, j = _positions(self.queries, rows), _positions(self.keys, columns)
        distance = j - i[:, None] - self.shift.view(-1, 1, 1, 1, 1)
        real = self.queries.real[:, rows, None] & self.keys.real[:, None, columns]
        hidden = ~(real[:, None, None] & problem.in_window(distance))
        slopes = problem.alibi_slopes
        if slopes is not None:
            slopes = slopes[self.members] if slopes.ndim == 2 else slopes
            slopes = slopes.reshape(-1, *products.shape[1:3], 1, 1)
        bias = None if self.bias is None else self.bias[..., columns]
        scores = problem.modify(products, distance, slopes, bias)
        return scores.masked_fill_(hidden, -math.inf), hidden

    def dropout_factors(self, rows: slice, columns: slice) -> Tensor | float:
        problem = self.problem
        if not problem.dropout_p:
            return 1.0
        heads = torch.arange(problem.q.shape[1], device=problem.q.device)
        return problem.dropout_factors(
            self.queries.packed[:, None, None, rows, None],
            heads.view(problem.k.shape[1], -1, 1, 1),
            _positions(self.keys, columns),
        )


def forward(problem: Problem, out: Tensor, lse: Tensor | None, max_scores: Tensor | None) -> None:
    out.zero_()
    for statistic in (lse, max_scores):
        if statistic is not None:
            statistic.fill_(-math.inf)
    for batch in _batches(problem):
        for rows, columns in batch.tiles():
            queries = batch.queries.part(rows)
            products = batch.take(queries, problem.q) @ batch.k[..., columns, :].mT
            scores, _ = batch.scores(products, rows, columns)
            highest = scores.amax(-1, keepdim=True)
            weights = scores.sub_(highest.masked_fill(highest == -math.inf, 0)).exp_()
            total = weights.sum(-1, keepdim=True)
            mixed = weights.mul_(batch.dropout_factors(rows, columns)) @ batch.v[..., columns, :]
            queries.put(out, mixed / total.masked_fill(total == 0, 1))
            if lse is not None:
                queries.put(lse[..., None], highest + total.log())
            if max_scores is not None:
                queries.put(max_scores[..., None], highest)


def backward(
    problem: Problem,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_bias: Tensor | None,
) -> None:
    """Fills the last four arguments. `grad_bias` has a column for each head."""
    for grad in (grad_q, grad_k, grad_v, grad_bias):
        if grad is not None:
            grad.zero_()
    for batch in _batches(problem):
        for_k, for_v = torch.zeros_like(batch.k), torch.zeros_like(batch.v)
        for_bias = None if grad_bias is None or batch.bias is None else torch.zeros_like(batch.bias)
        for rows, columns in batch.tiles():
            queries = batch.queries.part(rows)
            q, incoming = batch.take(queries, problem.q), batch.take(queries, grad_out)
            k, v = batch.k[..., columns, :], batch.v[..., columns, :]
            products = q @ k.mT
            scores, hidden = batch.scores(products, rows, columns)
            normaliser = batch.take(queries, lse[..., None])
            weights = scores.sub_(normaliser.masked_fill(normaliser == -math.inf, 0)).exp_()
            factors = batch.dropout_factors(rows, columns)
            mean = (incoming * batch.take(queries, out)).sum(-1, keepdim=True)
            if grad_lse is not None:
                from_lse = batch.take(queries, grad_lse[..., None])
                mean -= from_lse.masked_fill(normaliser == -math.inf, 0)
            for_scores = (incoming @ v.mT).mul_(factors).sub_(mean).mul_(weights)
            if for_bias is not None:
                for_bias[..., columns] += for_scores.masked_fill_(hidden, 0).sum(-2, keepdim=True)
            if problem.softcap:
                for_scores *= (
                    1 - torch.tanh(products * (problem.score_scale / problem.softcap)) ** 2
                )
            for_products = for_scores.mul_(problem.score_scale).masked_fill_(hidden, 0)
            queries.put(grad_q, for_products @ k)
            for_k[..., columns, :] += (for_products.mT @ q).sum(2, keepdim=True)
            for_v[..., columns, :] += (weights.mul_(factors).mT @ incoming).sum(2, keepdim=True)
        batch.keys.put(grad_k, for_k)
        batch.keys.put(grad_v, for_v)
        if grad_bias is not None and for_bias is not None:
            batch.keys.put(grad_bias[..., None], for_bias.mT)


def key_lengths(problem: Problem) -> Tensor:
    """The length of each sequence of keys. On the CPU, where reading is free, it checks them."""
    offsets, rows = problem.k_offsets, problem.k.shape[0]
    room = lengths_of(offsets)
    lengths = room if problem.k_lengths is None else problem.k_lengths
    if offsets.is_cpu and not torch.compiler.is_compiling() and not is_traced(offsets):
        check_offsets(problem.q_offsets, problem.q.shape[0])
        if offsets[0] < 0 or offsets[-1] > rows or ((lengths < 0) | (lengths > room)).any():
            raise ValueError(
                f"attention: keys must lie in order within the buffer's {rows} rows, got offsets "
                f"{offsets} and lengths {lengths}"
            )
    return lengths


def _batches(problem: Problem) -> Iterator[_Batch]:
    lengths = torch.stack([lengths_of(problem.q_offsets), key_lengths(problem)])
    _, heads, size = problem.q.shape
    if heads == 0:
        return
    for members, longest in length_classes(*lengths):
        width = max(min(longest[0], 256), size, problem.v.shape[2])
        for some in members.split(max(1, _TILE_ELEMENTS // (heads * max(longest) * width))):
            yield _Batch(problem, some, lengths[:, some], longest)


def _rows(starts: Tensor, lengths: Tensor, longest: int) -> _Rows:
    positions = torch.arange(longest, device=starts.device)
    return _Rows(starts[:, None] + positions, positions < lengths[:, None])


def _positions(rows: _Rows, span: slice) -> Tensor:
    return torch.arange(*span.indices(rows.packed.shape[1]), device=rows.packed.device)
