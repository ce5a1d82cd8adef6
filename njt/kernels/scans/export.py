"""Scans and sorting within each sequence, with no size or loop that depends on the data."""

from collections.abc import Callable

import torch
from torch import Tensor

from njt.kernels.common.dtypes import upcast_to_widest
from njt.kernels.common.indices import as_column, positions_of, segment_ids
from njt.kernels.scans.reference import State, compose_steps

# A graph cannot loop over an unknown size, so it has steps for sequences of up to 2^32 rows.
_MOST_STEPS = 32


def scan(values: Tensor, offsets: Tensor, how: str, reverse: bool) -> Tensor:
    wide = upcast_to_widest(values)
    if how == "prod" and wide.is_floating_point():
        return _doubling_scan([wide, wide.isfinite()], offsets, reverse, _multiply)[0]
    combines: dict[str, Callable] = {"sum": torch.add, "prod": torch.mul}
    combine = combines.get(how, torch.logaddexp)
    return _doubling_scan([wide], offsets, reverse, lambda a, b: [combine(a[0], b[0])])[0]


def _multiply(left: State, right: State) -> State:
    """Joins products and whether their factors are finite: then a zero outweighs an overflow."""
    later = torch.where((left[0] == 0) & right[1] & right[0].isinf(), right[0].sign(), right[0])
    return [left[0] * later, left[1] & right[1]]


def recurrence(factors: Tensor, terms: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    return _doubling_scan(
        [upcast_to_widest(factors), upcast_to_widest(terms)], offsets, reverse, compose_steps
    )[1]


def argscan(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    beats = torch.ge if how == "amax" else torch.le

    def latest_best(left: State, right: State) -> State:
        wins = beats(right[0], left[0]) | (right[0] != right[0])
        return [torch.where(wins, *pair) for pair in zip(right, left)]

    positions = positions_of(offsets, segment_ids(offsets, values.shape[0]))
    state = [values, as_column(positions, values).expand_as(values)]
    return _doubling_scan(state, offsets, False, latest_best)[1]


def argsort(values: Tensor, offsets: Tensor, descending: bool) -> Tensor:
    """Core ATen's sort need not be stable, so each later sort has keys that are all different."""
    total = values.shape[0]
    ids, rows = segment_ids(offsets, total), torch.arange(total, device=offsets.device)
    ordered, order = values.sort(0, descending)
    previous = ordered.index_select(0, (rows - 1).clamp(min=0))
    changes = (ordered != previous) & ((ordered == ordered) | (previous == previous))
    by_value = (changes.long().cumsum(0) * total + order).sort(0).values % total
    by_sequence = (ids[by_value] * total + as_column(rows, values)).sort(0).indices
    return by_value.gather(0, by_sequence) - as_column(offsets[ids], values)


def _doubling_scan(
    state: State, offsets: Tensor, reverse: bool, combine: Callable[[State, State], State]
) -> State:
    """Each step joins a row's state with that of a row twice as far back as the step before."""
    total = state[0].shape[0]
    ids, rows = segment_ids(offsets, total), torch.arange(total, device=offsets.device)
    room = offsets.index_select(0, ids + 1) - 1 - rows if reverse else positions_of(offsets, ids)
    for step in range(total.bit_length() if isinstance(total, int) else _MOST_STEPS):
        exists = room >= 2**step
        sources = torch.where(exists, rows + 2**step if reverse else rows - 2**step, rows)
        joined = combine([part.index_select(0, sources) for part in state], state)
        state = [torch.where(as_column(exists, new), new, old) for new, old in zip(joined, state)]
    return state
