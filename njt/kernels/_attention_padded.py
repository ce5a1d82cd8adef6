"""Attention on some sequences padded into a batch, in plain PyTorch that changes no tensor.

Padded tensors are (sequences, key heads, queries per key head, rows, columns or features).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from njt.kernels._attention_problem import Problem


class Rows(NamedTuple):
    """A span of positions in each sequence, their packed rows, and which are not padding."""

    positions: Tensor
    packed: Tensor
    real: Tensor

    @staticmethod
    def of(starts: Tensor, lengths: Tensor, begin: int, end: int) -> "Rows":
        positions = torch.arange(begin, end, device=starts.device)
        real = positions < lengths[:, None]
        return Rows(positions, (starts[:, None] + positions) * real, real)

    def take(self, problem: Problem, values: Tensor) -> Tensor:
        """The padded form of (T, heads, features), with zeros for padding."""
        taken = torch.where(self.real[..., None, None], values[self.packed], 0)
        key_heads = problem.k.shape[1]
        split = (key_heads, values.shape[1] // key_heads)
        return taken.to(problem.accumulator).transpose(1, 2).unflatten(1, split)


class Keys(NamedTuple):
    rows: Rows
    k: Tensor
    v: Tensor
    bias: Tensor | None  # With keys in its last dim, as scores have them.

    @staticmethod
    def of(problem: Problem, rows: Rows) -> "Keys":
        bias = problem.key_bias
        if bias is not None:
            bias = rows.take(problem, bias.expand(-1, problem.q.shape[1])[..., None]).mT
        return Keys(rows, rows.take(problem, problem.k), rows.take(problem, problem.v), bias)

    def part(self, span: slice) -> "Keys":
        rows = Rows(*(field[..., span] for field in self.rows))
        bias = None if self.bias is None else self.bias[..., span]
        return Keys(rows, self.k[..., span, :], self.v[..., span, :], bias)


class Tile:
    """The scores of some queries of the sequences `members` with all the keys that they see."""

    def __init__(self, problem: Problem, members: Tensor, excess: Tensor, rows: Rows, keys: Keys):
        """`excess` is each member's number of keys less its number of queries."""
        self.problem, self.rows, self.keys = problem, rows, keys
        self.q = rows.take(problem, problem.q)
        self.products = self.q @ keys.k.mT
        distance = keys.rows.positions - rows.positions[:, None]
        if problem.bottom_right:
            distance = distance - excess[:, None, None, None, None]
        real = rows.real[:, None, None, :, None] & keys.rows.real[:, None, None, None]
        self.visible = real & problem.in_window(distance)
        by_head = self.q.shape[1:3]
        slopes = problem.alibi_slopes
        if slopes is not None:
            slopes = slopes[members] if slopes.ndim == 2 else slopes
            slopes = slopes.unflatten(-1, by_head)[..., None, None]
        scores = problem.modify(self.products, distance, slopes, keys.bias)
        self.scores = torch.where(self.visible, scores, -math.inf)
        self.factors = None
        if problem.dropout_p:
            heads = torch.arange(problem.q.shape[1], device=scores.device).view(*by_head, 1, 1)
            packed = rows.packed[:, None, None, :, None]
            self.factors = problem.dropout_factors(packed, heads, keys.rows.positions)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, lse and max_scores."""
        highest = self.scores.amax(-1, keepdim=True)
        weights = self._weights(highest)
        total = weights.sum(-1, keepdim=True)
        out = self._dropped(weights) @ self.keys.v / torch.where(total == 0, 1, total)
        return out, torch.where(highest == math.inf, highest, highest + total.log()), highest

    def backward(
        self, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """From packed tensors, this tile's share of the gradients of q, k, v and key_bias."""
        problem, rows = self.problem, self.rows
        incoming, lse = rows.take(problem, grad_out), rows.take(problem, lse[..., None])
        mean = (incoming * rows.take(problem, out)).sum(-1, keepdim=True)
        if grad_lse is not None:
            mean = mean - torch.where(lse == -math.inf, 0, rows.take(problem, grad_lse[..., None]))
        weights = self._weights(lse)
        for_scores = weights * (self._dropped(incoming @ self.keys.v.mT) - mean)
        for_products = for_scores * problem.score_scale
        if problem.softcap:
            fraction = torch.tanh(self.products * (problem.score_scale / problem.softcap))
            for_products = for_products * (1 - fraction * fraction)
        for_products = torch.where(self.visible, for_products, 0)
        return (
            for_products @ self.keys.k,
            (for_products.mT @ self.q).sum(2, keepdim=True),
            (self._dropped(weights).mT @ incoming).sum(2, keepdim=True),
            torch.where(self.visible, for_scores, 0).sum(-2)[..., None],
        )

    def _weights(self, shift: Tensor) -> Tensor:
        return (self.scores - torch.where(shift == -math.inf, 0, shift)).exp()

    def _dropped(self, tile: Tensor) -> Tensor:
        return tile if self.factors is None else tile * self.factors
