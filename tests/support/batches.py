"""Builds jagged batches, and the dense sequences that they hold."""

import random

import pytest
import torch

import njt

LENGTHS = (2, 5, 0, 3)
WITH_EMPTY = (3, 0, 5, 1, 4)
NONEMPTY = (3, 6, 2, 6)
LONG = (4, 6, 5, 8)
STORAGES = ("packed", "transposed", "gaps", "stepped", "pairs", "swapped pairs", "sliced pairs")
every_storage = pytest.mark.parametrize("storage", STORAGES)


def sequences(lengths=LENGTHS, *features, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(n, *(features or (8,)), generator=generator, dtype=dtype) for n in lengths]


def random_lengths(batches, seed=0):
    rng = random.Random(seed)
    return [[rng.randint(1, 9) for _ in range(rng.randint(2, 9))] for _ in range(batches)]


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def from_values(values, lengths, dim=1):
    """A batch over `values`, which holds the sequences end to end. `dim` is the ragged dim."""
    return njt.nested_tensor_from_jagged(values, offsets_of(lengths), jagged_dim=dim)


def packed(parts):
    return njt.as_nested_tensor(parts)


def gapped(parts):
    """With a row of NaN before each sequence and after the last."""
    gap = parts[0].new_full((1, *parts[0].shape[1:]), torch.nan)
    values = torch.cat([piece for part in parts for piece in (gap, part)] + [gap])
    lengths = torch.tensor([len(part) for part in parts])
    return njt.nested_tensor_from_jagged(values, offsets_of(lengths + 1) + 1, lengths)


def strided(parts):
    """A batch whose features are not adjacent in memory."""
    values = torch.cat(parts).transpose(0, -1).contiguous().transpose(0, -1)
    return from_values(values, map(len, parts))


LAYOUTS = (packed, gapped, strided)


def random_batch(shape, lengths, dtype=torch.float64, grad=True):
    """A random batch. `shape` leaves out the batch dim, and has None for the ragged one."""
    rows = torch.randn(sum(lengths), *(size for size in shape if size is not None), dtype=dtype)
    x = from_values(rows, lengths).movedim(1, shape.index(None) + 1)
    return x.detach().requires_grad_(grad)


def random_dense(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def make_batch(storage, lengths=WITH_EMPTY, grad=False):
    """A four-dim batch in one of `STORAGES`, its sequences, and the leaves behind both."""
    generator = torch.Generator().manual_seed(0)

    def leaves(shape):
        return [
            torch.randn(shape(n), generator=generator, dtype=torch.float64, requires_grad=grad)
            for n in lengths
        ]

    if "pairs" in storage:
        rows, columns = leaves(lambda n: (n, 1, 3)), leaves(lambda n: (1, n + 1, 3))
        wide = from_values(torch.cat(columns, 1), [n + 1 for n in lengths], 2)
        x = from_values(torch.cat(rows), lengths) * wide
        parts = [a * b for a, b in zip(rows, columns)]
        roots = rows + columns
    else:
        room = {"gaps": lambda n: n + 2, "stepped": lambda n: 2 * n}.get(storage, lambda n: n)
        roots = leaves(lambda n: (room(n), 4, 3))
        x, parts = from_values(torch.cat(roots), map(len, roots)), [root.clone() for root in roots]
    view = {
        "transposed": lambda t: t.transpose(1, 2),
        "gaps": lambda t: t[:, 1:-1],
        "stepped": lambda t: t[:, 1::2],
        "swapped pairs": lambda t: t.permute(0, 3, 2, 1),
        "sliced pairs": lambda t: t[:, :, 1:],
    }.get(storage, lambda t: t)
    return view(x), [view(part[None])[0] for part in parts], roots
