"""The attention ops in core ATen, for exported graphs that must run without njt.

A graph cannot loop over sequences, so these pad to the longest, whose length they read from the
offsets at run time. Memory follows B * H * (longest Lq) * (longest Lk), as in a padded model.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt._torch import check_size
from njt.kernels._attention_ops import packed_problem
from njt.kernels._attention_padded import Keys, Rows, Tile
from njt.kernels._attention_problem import Problem
from njt.kernels._indices import segment_ids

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
        check_size(longest >= 2, lambda: "attention: the padded length is at least 2")
        self.rows = Rows.of(offsets, self.lengths, 0, longest)

    def packed(self, padded: Tensor) -> Tensor:
        """The contiguous (total, heads, features) form of a result, with zeros in gaps."""
        owners = segment_ids(self.offsets, self.total).clamp(min=0)
        positions = torch.arange(self.total, device=owners.device) - self.offsets[owners]
        real = (positions >= 0) & (positions < self.lengths[owners])
        by_row = padded.flatten(1, 2).transpose(1, 2)
        taken = torch.where(real[:, None, None], by_row[owners, positions * real], 0)
        return taken.clone(memory_format=torch.contiguous_format)


def _whole_tile(problem: Problem) -> tuple[Tile, _Padding, _Padding]:
    queries = _Padding(problem.q_offsets, None, problem.q.shape[0])
    keys = _Padding(problem.k_offsets, problem.k_lengths, problem.k.shape[0])
    spare: dict[str, Any] = {
        name: _with_spare_row(tensor)
        for name in ("q", "k", "v", "key_bias", "alibi_slopes")
        if (tensor := getattr(problem, name)) is not None and tensor.ndim > 1
    }
    problem, excess = problem._replace(**spare), keys.lengths - queries.lengths
    tile = Tile(problem, queries.members, excess, queries.rows, Keys.of(problem, keys.rows))
    return tile, queries, keys


def _optional(wanted: bool, side: _Padding, padded: Tensor, heads: int) -> Tensor:
    return side.packed(padded).squeeze(2) if wanted else padded.new_empty((0, heads))


def _forward(problem: Problem, want_lse: bool, want_max_scores: bool) -> Results:
    tile, queries, _ = _whole_tile(problem)
    out, lse, max_scores = tile.forward()
    return (
        queries.packed(out).to(problem.q.dtype),
        _optional(want_lse, queries, lse, problem.q.shape[1]),
        _optional(want_max_scores, queries, max_scores, problem.q.shape[1]),
    )


def _backward(problem: Problem, results: tuple[Any, ...], want_bias_grad: bool) -> Results:
    tile, queries, keys = _whole_tile(problem)
    spare: list[Any] = [None if tensor is None else _with_spare_row(tensor) for tensor in results]
    for_q, for_k, for_v, for_bias = tile.backward(*spare)
    return (
        queries.packed(for_q).to(problem.q.dtype),
        keys.packed(for_k).to(problem.q.dtype),
        keys.packed(for_v).to(problem.q.dtype),
        _optional(want_bias_grad, keys, for_bias, problem.q.shape[1]),
    )


def _attention(*args: Any) -> Results:
    return _forward(Problem(*args[:-2]), *args[-2:])


def _attention_backward(*args: Any) -> Results:
    return _backward(Problem(*args[4:-1]), args[:4], args[-1])


def _qkvpacked(*args: Any) -> Results:
    return _forward(packed_problem(*args[:-2]), *args[-2:])


def _qkvpacked_backward(*args: Any) -> Results:
    *for_qkv, for_bias = _backward(packed_problem(*args[4:-1]), args[:4], args[-1])
    return torch.stack(for_qkv, 1), for_bias


DECOMPOSITIONS: dict[Any, Callable[..., Results]] = {
    torch.ops.njt.attention.default: _attention,
    torch.ops.njt.attention_backward.default: _attention_backward,
    torch.ops.njt.attention_qkvpacked.default: _qkvpacked,
    torch.ops.njt.attention_qkvpacked_backward.default: _qkvpacked_backward,
}
