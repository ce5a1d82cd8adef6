"""The attention ops in core ATen, for exported graphs that must run without njt.

A graph cannot loop over sequences, so these pad to the longest, whose length they read from the
offsets at run time. Memory follows B * H * (longest Lq) * (longest Lk), as in a padded model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.kernels.attention.inputs import Incoming, Inputs
from njt.kernels.attention.tile import Keys, Rows, ScoreTile
from njt.kernels.common.indices import positions_of, segment_ids
from njt.kernels.common.sizes import require

Results = tuple[Tensor, ...]


def _with_spare_row(values: Tensor) -> Tensor:
    """Also gives an empty buffer the row 0 from which padding is read."""
    return F.pad(values, (0, 0) * (values.ndim - 1) + (0, 1))


class _Padding:
    """One side's sequences, then a spare empty one, so that no size in the graph is 0 or 1.

    A compiler would specialise the graph on whether it is.
    """

    def __init__(self, offsets: Tensor, lengths: Tensor | None, total: int) -> None:
        self.offsets, self.total, self.spare = offsets, total, offsets.shape[0] - 1
        self.members = torch.arange(offsets.shape[0], device=offsets.device)
        if lengths is None:
            self.lengths = offsets[(self.members + 1).clamp(max=self.spare)] - offsets
        else:
            self.lengths = _with_spare_row(lengths)
        longest: Any = self.lengths.clamp(min=2).amax(0).item()
        require(longest >= 2, lambda: "attention: the padded length is at least 2")
        self.rows = Rows.of(offsets, self.lengths, 0, longest)

    def packed(self, padded: Tensor) -> Tensor:
        """The (total, heads, features) form of a result, with zeros in gaps."""
        owners = segment_ids(self.offsets, self.total).clamp(min=0)
        positions = torch.arange(self.total, device=owners.device) - self.offsets[owners]
        real = (positions >= 0) & (positions < self.lengths[owners])
        by_row = padded.flatten(1, 2).transpose(1, 2)
        return torch.where(real[:, None, None], by_row[owners, positions * real], 0)


def _whole_tile(inputs: Inputs) -> tuple[ScoreTile, _Padding, _Padding]:
    queries = _Padding(inputs.q_offsets, None, inputs.q.shape[0])
    keys = _Padding(inputs.k_offsets, inputs.k_lengths, inputs.key_count)
    spare: dict[str, Any] = {
        name: _with_spare_row(tensor)
        for name in ("q", "k", "v", "key_bias", "alibi_slopes")
        if (tensor := getattr(inputs, name)) is not None and tensor.ndim > 1
    }
    inputs, excess = inputs._replace(**spare), keys.lengths - queries.lengths
    taken = Keys.of(inputs, keys.rows)
    if inputs.pair_bias is not None:
        taken = taken._replace(bias=_padded_cells(inputs, inputs.pair_bias, queries, keys))
    return ScoreTile(inputs, queries.members, excess, queries.rows, taken), queries, keys


def _cell_offsets(queries: _Padding, keys: _Padding) -> Tensor:
    sizes = queries.lengths * keys.lengths
    return sizes.cumsum(0) - sizes


def _padded_cells(inputs: Inputs, cells: Tensor, queries: _Padding, keys: _Padding) -> Tensor:
    """(H or 1, cells) as scores are padded."""
    lines = _cell_offsets(queries, keys)[:, None] + queries.rows.positions * keys.lengths[:, None]
    real = queries.rows.real[:, :, None] & keys.rows.real[:, None]
    padded = F.pad(cells, (0, 1))[:, (lines[:, :, None] + keys.rows.positions) * real]
    padded = padded.transpose(0, 1).expand(-1, inputs.q.shape[1], -1, -1)
    return padded.unflatten(1, (inputs.k.shape[1], -1))


def _packed_cells(padded: Tensor, count: int, queries: _Padding, keys: _Padding) -> Tensor:
    """The inverse of `_padded_cells`."""
    offsets = _cell_offsets(queries, keys)
    owners = segment_ids(offsets, count)
    places, widths = positions_of(offsets, owners), keys.lengths[owners]
    return padded.flatten(1, 2)[owners, :, places // widths, places % widths].T


def _optional(wanted: bool, side: _Padding, padded: Tensor, heads: int) -> Tensor:
    return side.packed(padded).squeeze(2) if wanted else padded.new_empty((0, heads))


def forward(inputs: Inputs) -> Results:
    tile, queries, _ = _whole_tile(inputs)
    out, lse, max_scores = tile.forward()
    return (
        queries.packed(out),
        _optional(inputs.options.want_lse, queries, lse, inputs.q.shape[1]),
        _optional(inputs.options.want_max_scores, queries, max_scores, inputs.q.shape[1]),
    )


def forward_with_totals(inputs: Inputs) -> Results:
    tile, queries, _ = _whole_tile(inputs)
    out, highest, totals = map(queries.packed, tile.forward_with_totals())
    return out, highest.squeeze(2), totals.squeeze(2)


def backward(inputs: Inputs, incoming: Incoming, want_bias_grad: bool) -> Results:
    tile, queries, keys = _whole_tile(inputs)
    spare: list[Any] = [None if tensor is None else _with_spare_row(tensor) for tensor in incoming]
    for_q, for_k, for_v, for_scores = tile.backward(*spare)
    if inputs.pair_bias is None:
        for_bias = _optional(want_bias_grad, keys, for_scores.sum(-2)[..., None], inputs.q.shape[1])
    else:
        for_bias = _packed_cells(for_scores, inputs.pair_bias.shape[1], queries, keys)
    return queries.packed(for_q), keys.packed(for_k), keys.packed(for_v), for_bias
