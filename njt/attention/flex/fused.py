"""Flex attention on the C++ kernel, for a `score_mod` that adds a bias, or none.

Key ranges alone take one call. A bias, or a mask that is no ranges, is given a tile at a time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from njt.attention.flex.plan import FlexPlan, FlexTile, Side, wide_dtype
from njt.kernels.attention import cpu
from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.options import Options
from njt.kernels.common import native

_LEAST_TILE_ROWS = 64  # the kernel's widest block


class _Rows(NamedTuple):
    """The real rows of one side of a tile, packed."""

    place: Tensor | slice
    offsets: Tensor

    @classmethod
    def of(cls, side: Side) -> "_Rows":
        rows = side.rows[side.real]
        offsets = torch.nn.functional.pad(side.real.sum(1).cumsum(0), (1, 0))
        if len(side.rows) == 1 and len(rows):
            return cls(slice(int(rows[0]), int(rows[-1]) + 1), offsets)
        return cls(rows, offsets)

    def take(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        place = self.place
        part = values[place] if isinstance(place, slice) else values.index_select(0, place)
        return part.to(dtype)

    def put(self, values: Tensor, part: Tensor) -> None:
        if isinstance(self.place, slice):
            values[self.place] = part
        else:
            values.index_copy_(0, self.place, part.to(values.dtype))

    def add(self, values: Tensor, part: Tensor) -> None:
        if isinstance(self.place, slice):
            values[self.place].add_(part)
        else:
            values.index_add_(0, self.place, part)


def _inputs(plan: FlexPlan, q: Tensor, k: Tensor, v: Tensor, *offsets: Tensor) -> Inputs:
    options = Options(plan.scale, want_lse=True, want_max_scores=True)
    return Inputs(q, k, v, offsets[0], offsets[1], None, None, None, None, options)


def _forward(inputs: Inputs, pattern: cpu.Pattern) -> tuple[Tensor, Tensor, Tensor]:
    q = inputs.q
    out = native.empty((*q.shape[:2], inputs.v.shape[2]), q.dtype)
    lse, max_scores = (native.empty(q.shape[:2], inputs.accumulator) for _ in range(2))
    cpu.forward(inputs, out, lse, max_scores, pattern)
    return out, lse, max_scores


def _backward(
    inputs: Inputs, pattern: cpu.Pattern, incoming: Incoming, for_pairs: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (native.empty(x.shape, x.dtype) for x in inputs[:3])
    cpu.backward(inputs, incoming, dq, dk, dv, None, pattern=pattern, for_pairs=for_pairs)
    return dq, dk, dv


def _bias(plan: FlexPlan, tile: FlexTile, captured: Sequence[Tensor], zero: Tensor) -> Tensor:
    """(sequences, heads, columns, rows): what the functions make of a score of zero."""
    bias = zero
    if plan.score_mod is not None:
        own = captured[: plan.score_captures]
        bias = plan.score_mod.on_transposed_tile(own, zero, *tile.indices).to(zero.dtype)
    if tile.mask is not None:
        bias = torch.where(tile.mask.mT.contiguous(), bias, -math.inf)
    return bias.expand(-1, plan.heads, -1, -1)


def _calls(
    plan: FlexPlan, q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor]
) -> Iterator[tuple[_Rows, _Rows, Inputs, cpu.Pattern]]:
    """Each tile as a small batch of its own. Its bias is tracked if a captured tensor is."""
    plan, wide = plan._replace(holds_scores=False), wide_dtype(q.dtype)
    zero = q.new_zeros((), dtype=wide)
    for members, queries, keys in plan.groups(q.shape[2]):
        for tile in plan.tiles(members, queries, keys, captured, _LEAST_TILE_ROWS):
            rows, columns = _Rows.of(tile.queries), _Rows.of(keys.cut(tile.columns))
            operands = rows.take(q, wide), columns.take(k, wide), columns.take(v, wide)
            ranges = plan.key_ranges
            if ranges is not None:
                ranges = rows.take(ranges, torch.int64) - tile.columns.start
            with torch.enable_grad():
                pattern = cpu.Pattern(ranges, _bias(plan, tile, captured, zero))
            yield rows, columns, _inputs(plan, *operands, rows.offsets, columns.offsets), pattern


def forward(
    plan: FlexPlan, q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    if plan.score_mod is None and plan.mask_mod is None:
        inputs = _inputs(plan, q, k, v, plan.q_offsets, plan.k_offsets)
        return _forward(inputs, cpu.Pattern(plan.key_ranges))
    out = native.empty((*q.shape[:2], v.shape[2]), q.dtype).zero_()
    lse = q.new_full(q.shape[:2], -math.inf, dtype=wide_dtype(q.dtype))
    results = out, lse, lse.clone()
    for rows, _, inputs, pattern in _calls(plan, q, k, v, [t.detach() for t in captured]):
        for result, part in zip(results, _forward(inputs, pattern)):
            rows.put(result, part)
    return results


def backward(
    plan: FlexPlan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    captured: Sequence[Tensor],
    incoming: Incoming,
    sums: dict[Tensor, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """As `tiled.backward`."""
    if plan.score_mod is None and plan.mask_mod is None:
        inputs = _inputs(plan, q, k, v, plan.q_offsets, plan.k_offsets)
        return _backward(inputs, cpu.Pattern(plan.key_ranges), incoming)
    wide = wide_dtype(q.dtype)
    dq, dk, dv = (native.empty(x.shape, wide).zero_() for x in (q, k, v))
    for rows, columns, inputs, pattern in _calls(plan, q, k, v, captured):
        bias = pattern.pair_bias
        assert bias is not None
        for_pairs = bias.new_zeros(bias.shape) if bias.requires_grad else None
        own = Incoming(*(rows.take(x, wide) for x in incoming))  # type: ignore[arg-type]
        for_q, for_k, for_v = _backward(inputs, pattern, own, for_pairs)
        rows.put(dq, for_q)
        columns.add(dk, for_k)
        columns.add(dv, for_v)
        if for_pairs is not None:
            parts = torch.autograd.grad(bias, list(sums), for_pairs, materialize_grads=True)
            for total, part in zip(sums.values(), parts):
                total += part
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)
