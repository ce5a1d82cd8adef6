"""Finds out whether a `mask_mod` shows each query one interval of keys, and which."""

import collections
from typing import NamedTuple

import torch
from torch import Tensor

from njt.attention.flex.plan import FlexPlan
from njt.attention.flex.trace import Recording
from njt.kernels.common.indices import lengths_of

_MOST_KEPT_PER_TOKEN = 16  # elements of captured tensors, beyond which a search is not remembered
_MOST_KEPT_ANYWAY = 1 << 16


class _Search(NamedTuple):
    """All that a search read, by value, so that a remembered result cannot be stale."""

    calls: tuple
    tensors: list[Tensor]
    result: Tensor | None


def _searches_on(q_offsets: Tensor) -> collections.deque[_Search]:
    """Layers share their offsets, and a model has few kinds of mask."""
    return vars(q_offsets).setdefault("_njt_searches", collections.deque(maxlen=4))


def key_ranges(mask: Recording, q_offsets: Tensor, k_offsets: Tensor) -> Tensor | None:
    """(Tq, 2): the first key that each query sees, and one past its last.

    It is None unless all heads agree, and neither bound falls within a sequence.
    """
    if mask.depends_only_on_distance(q_offsets.new_zeros(())):
        return _by_distance(mask, q_offsets, k_offsets)
    if mask.uses_the_head():
        return None
    calls, tensors = mask.signature(), [q_offsets, k_offsets, *mask.captured]
    searches = _searches_on(q_offsets)
    for search in list(searches):
        if search.calls == calls and all(map(_is_same, search.tensors, tensors)):
            return search.result
    result = _by_search(mask, q_offsets, k_offsets)
    room = _MOST_KEPT_ANYWAY + _MOST_KEPT_PER_TOKEN * int(q_offsets[-1] + k_offsets[-1])
    if calls is not None and sum(tensor.numel() for tensor in mask.captured) <= room:
        searches.append(_Search(calls, [tensor.detach().clone() for tensor in tensors], result))
    return result


def _is_same(kept: Tensor, tensor: Tensor) -> bool:
    if kept.dtype is not tensor.dtype or kept.shape != tensor.shape:
        return False
    # By their bytes, since -0.0 equals 0.0.
    return torch.equal(*(t.flatten().clone().view(torch.uint8) for t in (kept, tensor.detach())))


def _by_distance(mask: Recording, q_offsets: Tensor, k_offsets: Tensor) -> Tensor | None:
    """The first column and the first row of the scores show every distance that there is."""
    q_lengths, k_lengths = lengths_of(q_offsets), lengths_of(k_offsets)
    paired = (q_lengths > 0) & (k_lengths > 0)
    zero = q_offsets.new_zeros((1, 1))
    i, j = (
        torch.arange(int(lengths[paired].max()), device=zero.device)[None]
        for lengths in (q_lengths, k_lengths)
    )
    column, row = (
        mask.on_tile(mask.captured, None, zero[0], zero[0], *pair).flatten()
        for pair in ((i, zero), (zero, j))
    )
    seen = torch.cat((column.flip(0), row[1:])).nonzero().flatten() - (len(column) - 1)
    low, high = (int(seen[0]), int(seen[-1]) + 1) if len(seen) else (0, 0)
    if high - low != len(seen):
        return None
    ids = torch.repeat_interleave(q_lengths)
    positions = torch.arange(len(ids), device=ids.device) - q_offsets[ids]
    ranges = torch.stack((positions + low, positions + high), 1)
    return torch.minimum(ranges.clamp_(min=0), k_lengths[ids, None])


def _by_search(mask: Recording, q_offsets: Tensor, k_offsets: Tensor) -> Tensor | None:
    ranges = q_offsets.new_zeros((int(q_offsets[-1]), 2))
    plan = FlexPlan(q_offsets, k_offsets, 1, 1.0, mask_mod=mask)
    for group in plan.groups(features=1):
        for tile in plan.tiles(*group, mask.captured):
            assert tile.mask is not None
            seen = tile.mask[:, 0].view(torch.uint8)
            count, first = seen.sum(-1), seen.argmax(-1)
            end = seen.shape[-1] - seen.flip(-1).argmax(-1)
            if ((end - first != count) & (count > 0)).any():
                return None
            ranges[tile.queries.rows] = torch.stack((first, first + count), -1) + tile.columns.start

    # As rows of k, bounds rise through the whole batch. An empty one moves to the last end so far.
    starts = k_offsets[:-1].repeat_interleave(lengths_of(q_offsets))[:, None]
    is_empty = ranges[:, :1] == ranges[:, 1:]
    rows = ranges.masked_fill(is_empty, 0) + starts
    rows = torch.where(is_empty, rows[:, 1:].cummax(0).values, rows)
    return rows - starts if (rows.diff(dim=0) >= 0).all() else None
