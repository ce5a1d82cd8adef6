"""Scans and sorting within each sequence, in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from njt.kernels.common.checks import check_offsets
from njt.kernels.common.dtypes import upcast_to_float32, upcast_to_widest
from njt.kernels.common.host_lengths import read_lengths
from njt.kernels.common.indices import as_column, checked_ids, lengths_of, positions_of
from njt.kernels.common.length_classes import class_rows, length_classes, put_padded, take_padded

State = list[Tensor]


def scan(values: Tensor, offsets: Tensor, how: str, reverse: bool) -> Tensor:
    if how != "sum":  # overflow and complex phases depend on the order of the terms
        dense = torch.cumprod if how == "prod" else torch.logcumsumexp
        return dense_scan(values, offsets, dense, reverse)
    if reverse:
        return scan(values.flip(0), values.shape[0] - offsets.flip(0), how, False).flip(0)
    starts = _starts(values, offsets)
    return _tree_scan([upcast_to_widest(values)], starts, lambda a, b: [a[0] + b[0]])[0]


def dense_scan(
    values: Tensor, offsets: Tensor, dense: Callable[..., Tensor], reverse: bool
) -> Tensor:
    """`dense` along each class of lengths, padded."""
    check_offsets(offsets, values.shape[0])
    values = upcast_to_float32(values)
    out = values.new_empty(values.shape)
    for members, (length,) in length_classes(read_lengths(offsets), device=offsets.device):
        rows, real = class_rows(offsets, members, length)
        if reverse:
            rows = (offsets[members] + offsets[members + 1] - 1)[:, None] - rows
        put_padded(out, rows, real, dense(take_padded(values, rows, real), 1).to(out.dtype))
    return out


def last_product(values: Tensor, offsets: Tensor) -> Tensor:
    """The product of each sequence, for values with at least one row."""
    starts = _starts(values, offsets)
    (running,) = _tree_scan([upcast_to_widest(values)], starts, lambda a, b: [a[0] * b[0]])
    last = running.index_select(0, (offsets[1:] - 1).clamp(min=0))
    return last.masked_fill(as_column(lengths_of(offsets) == 0, last), 1)


def recurrence(factors: Tensor, terms: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    if reverse:
        flipped = terms.shape[0] - offsets.flip(0)
        return recurrence(factors.flip(0), terms.flip(0), flipped, False).flip(0)
    return _tree_scan(
        [upcast_to_widest(factors), upcast_to_widest(terms)], _starts(terms, offsets), compose_steps
    )[1]


def compose_steps(left: State, right: State) -> State:
    """The factor and the term that do the work of two steps of a recurrence."""
    return [left[0] * right[0], left[1] * right[0] + right[1]]


def argscan(values: Tensor, offsets: Tensor, how: str) -> Tensor:
    pick = torch.maximum if how == "amax" else torch.minimum
    ids = checked_ids(offsets, values.shape[0])
    positions = as_column(positions_of(offsets, ids), values)
    starts = positions == 0
    (best,) = _tree_scan([values], starts, lambda left, right: [pick(left[0], right[0])])
    # As in dense, the latest of equal elements wins, and so does the latest NaN.
    records = positions * ((values == best) | (values != values))
    return _tree_scan([records], starts, lambda left, right: [left[0].maximum(right[0])])[0]


def argsort(values: Tensor, offsets: Tensor, descending: bool) -> Tensor:
    ids = checked_ids(offsets, values.shape[0])
    by_value = values.argsort(dim=0, descending=descending, stable=True)
    by_sequence = by_value.gather(0, ids[by_value].argsort(dim=0, stable=True))
    return by_sequence - as_column(offsets[ids], values)


def _starts(values: Tensor, offsets: Tensor) -> Tensor:
    ids = checked_ids(offsets, values.shape[0])
    return as_column(positions_of(offsets, ids) == 0, values)


def _tree_scan(state: State, starts: Tensor, combine: Callable[[State, State], State]) -> State:
    """An inclusive scan that begins again at each row in `starts`.

    Neighbouring rows are combined in pairs and the pairs are scanned, which settles the odd rows.
    Each even row is then one step from its predecessor. The work is linear in the rows.
    """
    count = starts.shape[0]
    out = [part.clone() for part in state]
    if count < 2:
        return out

    def extend(before: State, rows: slice) -> State:
        own = [part[rows] for part in state]
        return [torch.where(starts[rows], *pair) for pair in zip(own, combine(before, own))]

    left, odd, even = slice(0, count - 1, 2), slice(1, None, 2), slice(2, None, 2)
    pairs = extend([part[left] for part in state], odd)
    odd_rows = _tree_scan(pairs, starts[left] | starts[odd], combine)
    even_rows = extend([part[: (count - 1) // 2] for part in odd_rows], even)
    for part, odd_part, even_part in zip(out, odd_rows, even_rows):
        part[odd], part[even] = odd_part, even_part
    return out
