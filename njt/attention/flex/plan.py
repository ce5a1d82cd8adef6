"""Cuts the scores of a batch into bounded tiles, on which the user's functions are replayed.

Sequences of about the same length share a tile. A shorter one repeats its last row to fill it, so
the functions only ever see positions that exist.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from njt.attention.flex.trace import Recording
from njt.kernels.common.length_classes import length_classes

TILE_CELLS = 1 << 20
_MAX_TILE_ROWS = 128  # few enough rows that a causal or windowed mask hides many columns of each


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Side(NamedTuple):
    """The queries or keys of a group of sequences. Each field is (sequences, longest)."""

    positions: Tensor
    rows: Tensor
    real: Tensor

    @classmethod
    def of(cls, offsets: Tensor, members: Tensor, longest: int) -> "Side":
        starts = offsets[members, None]
        last = offsets[members + 1, None] - starts - 1
        steps = torch.arange(longest, device=offsets.device)
        positions = torch.minimum(steps, last)
        return cls(positions, starts + positions, steps <= last)

    def cut(self, span: slice) -> "Side":
        return Side(*(field[:, span] for field in self))

    def take(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """(total, heads, ...) -> (sequences, heads, longest, ...)"""
        taken = values.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)
        return taken.transpose(1, 2).to(dtype).contiguous()

    def put(self, values: Tensor, tile: Tensor) -> None:
        values[self.rows[self.real]] = tile.transpose(1, 2)[self.real].to(values.dtype)


class FlexTile(NamedTuple):
    """A block of rows, with the span of columns that some row of it sees."""

    queries: Side
    columns: slice
    indices: tuple[Tensor, Tensor, Tensor, Tensor]  # b, h, i, j
    mask: Tensor | None  # (sequences, heads or 1, rows, columns), unless the plan has key ranges


class FlexPlan(NamedTuple):
    """Everything about one call, except the tensors that may have gradients."""

    q_offsets: Tensor
    k_offsets: Tensor
    heads: int
    scale: float
    score_mod: Recording | None = None
    mask_mod: Recording | None = None
    key_ranges: Tensor | None = None  # what `intervals.key_ranges` gave, in place of `mask_mod`
    holds_scores: bool = True  # or a tile is only a bias, and can be larger in the same memory

    @property
    def tile_cells(self) -> int:
        return TILE_CELLS if self.holds_scores else 2 * TILE_CELLS

    @property
    def max_tile_rows(self) -> int:
        is_masked = self.mask_mod is not None or self.key_ranges is not None
        return _MAX_TILE_ROWS if self.holds_scores or is_masked else 2 * _MAX_TILE_ROWS

    @property
    def captured(self) -> list[Tensor]:
        """What the functions captured: first `score_mod`, then `mask_mod`."""
        mods = self.score_mod, self.mask_mod
        return [tensor for mod in mods if mod is not None for tensor in mod.captured]

    @property
    def score_captures(self) -> int:
        return 0 if self.score_mod is None else len(self.score_mod.captured)

    def groups(self, features: int) -> Iterator[tuple[Tensor, Side, Side]]:
        """Sequences whose lengths differ by less than a factor of sqrt(2), a tile's worth each."""
        lengths = self.q_offsets.diff(), self.k_offsets.diff()
        for alike, (max_q, max_k) in length_classes(*lengths, per_doubling=2):
            rows = min(max_q, self.max_tile_rows)
            cells = self.heads * max(rows * max_k, (rows + max_k) * features)
            for members in alike.split(max(1, self.tile_cells // cells)):
                queries = Side.of(self.q_offsets, members, max_q)
                yield members, queries, Side.of(self.k_offsets, members, max_k)

    def tiles(
        self,
        members: Tensor,
        queries: Side,
        keys: Side,
        captured: Sequence[Tensor],
        least_rows: int = 8,
    ) -> Iterator[FlexTile]:
        """The tiles of one group, except those in which no key is seen."""
        h = torch.arange(self.heads, device=members.device)
        step = self.tile_cells // (self.heads * keys.rows.numel())
        step = min(max(step, least_rows), self.max_tile_rows)
        for start in range(0, queries.rows.shape[1], step):
            block = queries.cut(slice(start, start + step))
            columns, mask = slice(0, keys.rows.shape[1]), None
            if self.key_ranges is not None:
                columns = slice(*map(int, self.key_ranges[block.rows].aminmax()))
            elif self.mask_mod is not None:
                own = captured[self.score_captures :]
                mask = self.mask_mod.on_tile(own, None, members, h, block.positions, keys.positions)
                mask = keys.real[:, None, None] & (mask[:, :1] if mask.stride(1) == 0 else mask)
                seen = mask.flatten(0, 2).any(0).nonzero()
                columns = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(0, 0)
                mask = mask[..., columns]
            if columns.start < columns.stop:
                indices = members, h, block.positions, keys.positions[:, columns]
                yield FlexTile(block, columns, indices, mask)
