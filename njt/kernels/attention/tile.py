"""Attention on some sequences padded into a batch, in plain PyTorch that changes no tensor.

Padded tensors are (sequences, key heads, queries per key head, rows, columns or features).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from njt.kernels.attention.inputs import Inputs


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

    def take(self, inputs: Inputs, values: Tensor) -> Tensor:
        """The padded form of (T, heads, features), with zeros for padding."""
        taken = torch.where(self.real[..., None, None], values[self.packed], 0)
        key_heads = inputs.k.shape[1]
        split = (key_heads, values.shape[1] // key_heads)
        return taken.to(inputs.accumulator).transpose(1, 2).unflatten(1, split)


class Keys(NamedTuple):
    rows: Rows
    k: Tensor
    v: Tensor
    bias: Tensor | None  # With keys in its last dim, as scores have them.

    @staticmethod
    def of(inputs: Inputs, rows: Rows) -> "Keys":
        bias = inputs.key_bias
        if bias is not None:
            bias = rows.take(inputs, bias.expand(-1, inputs.q.shape[1])[..., None]).mT
        stored = rows
        if inputs.page_table is not None:
            stored = rows._replace(packed=inputs.key_rows(rows.packed) * rows.real)
        return Keys(rows, stored.take(inputs, inputs.k), stored.take(inputs, inputs.v), bias)

    def part(self, span: slice) -> "Keys":
        rows = Rows(*(field[..., span] for field in self.rows))
        bias = None if self.bias is None else self.bias[..., span]
        return Keys(rows, self.k[..., span, :], self.v[..., span, :], bias)


class ScoreTile:
    """The scores of some queries of the sequences `members` with all the keys that they see."""

    def __init__(self, inputs: Inputs, members: Tensor, excess: Tensor, rows: Rows, keys: Keys):
        """`excess` is each member's number of keys less its number of queries."""
        self.inputs, self.rows, self.keys = inputs, rows, keys
        self.q = rows.take(inputs, inputs.q)
        self.products = self.q @ keys.k.mT
        distance = keys.rows.positions - rows.positions[:, None]
        if inputs.options.bottom_right:
            distance = distance - excess[:, None, None, None, None]
        real = rows.real[:, None, None, :, None] & keys.rows.real[:, None, None, None]
        self.visible = real & inputs.in_window(distance)
        by_head = self.q.shape[1:3]
        slopes = inputs.alibi_slopes
        if slopes is not None:
            slopes = slopes[members] if slopes.ndim == 2 else slopes
            slopes = slopes.unflatten(-1, by_head)[..., None, None]
        scores = inputs.modify(self.products, distance, slopes, keys.bias)
        self.scores = torch.where(self.visible, scores, -math.inf)
        self.factors = None
        if inputs.options.dropout_p:
            heads = torch.arange(inputs.q.shape[1], device=scores.device).view(*by_head, 1, 1)
            packed = rows.packed[:, None, None, :, None]
            self.factors = inputs.dropout_factors(packed, heads, keys.rows.positions)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, lse and max_scores."""
        out, highest, total = self.forward_with_totals()
        return out, torch.where(highest == math.inf, highest, highest + total.log()), highest

    def forward_with_totals(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, max_scores, and the sums of e^(score - max_score)."""
        highest = self.scores.amax(-1, keepdim=True)
        weights = self._weights(highest)
        total = weights.sum(-1, keepdim=True)
        out = self._dropped(weights) @ self.keys.v / torch.where(total == 0, 1, total)
        return out, highest, total

    def backward(
        self, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """From packed tensors, this tile's share of the gradients of q, k, v and the scores."""
        inputs, rows = self.inputs, self.rows
        incoming, lse = rows.take(inputs, grad_out), rows.take(inputs, lse[..., None])
        mean = (incoming * rows.take(inputs, out)).sum(-1, keepdim=True)
        if grad_lse is not None:
            mean = mean - torch.where(lse == -math.inf, 0, rows.take(inputs, grad_lse[..., None]))
        weights = self._weights(lse)
        for_scores = weights * (self._dropped(incoming @ self.keys.v.mT) - mean)
        for_products = for_scores * inputs.score_scale
        if inputs.options.softcap:
            fraction = torch.tanh(self.products * (inputs.score_scale / inputs.options.softcap))
            for_products = for_products * (1 - fraction * fraction)
        for_products = torch.where(self.visible, for_products, 0)
        return (
            for_products @ self.keys.k,
            (for_products.mT @ self.q).sum(2, keepdim=True),
            (self._dropped(weights).mT @ incoming).sum(2, keepdim=True),
            torch.where(self.visible, for_scores, 0),
        )

    def _weights(self, shift: Tensor) -> Tensor:
        return (self.scores - torch.where(shift == -math.inf, 0, shift)).exp()

    def _dropped(self, tile: Tensor) -> Tensor:
        return tile if self.factors is None else tile * self.factors
