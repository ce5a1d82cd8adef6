"""Builds batches with two levels, and compares them with dense PyTorch on each inner sequence."""

import itertools

import torch

import njt
from tests.support import assert_same

# The lengths of each document's sequences.
FULL = [[3, 2], [], [4], [2, 5, 3]]
WITH_EMPTY = [[], [2, 0], [0], [1, 3, 0], []]
STORAGES = ("packed", "gaps", "outer gaps", "strided")


def documents(lengths=FULL, tail=(4,)):
    options = {"dtype": torch.float64, "requires_grad": True}
    return [[torch.randn(n, *tail, **options) for n in document] for document in lengths]


def leaves_of(docs):
    return list(itertools.chain(*docs))


def batch_of(docs, storage="packed"):
    """Whatever is not part of the batch is NaN."""
    sequences, counts = leaves_of(docs), [len(doc) for doc in docs]
    junk = sequences[0].new_full((2, *sequences[0].shape[1:]), torch.nan)
    if storage == "packed":
        return njt.as_nested_tensor(docs, jagged_dim=(1, 2))
    if storage == "outer gaps":
        inner = njt.as_nested_tensor([part for doc in docs for part in (junk, *doc)] + [junk])
        offsets = [1 + n for n in itertools.accumulate([0, *(count + 1 for count in counts)])]
        return njt.nested_tensor_from_jagged(inner, offsets, counts)
    if storage == "gaps":
        inner = njt.as_nested_tensor([torch.cat([junk, part]) for part in sequences])[:, 2:]
    else:
        moved = [part.movedim(0, -1) for part in sequences]
        inner = njt.as_nested_tensor(moved, jagged_dim=-1).movedim(-1, 1)
    return njt.nested_tensor_from_jagged(inner, lengths=counts)


def assert_documents(result, expected, leaves=()):
    """`result` has two levels, or is `(B, j, ...)`, and holds these lists of dense tensors."""
    got = [document.unbind() for document in result.unbind()]
    assert [*map(len, got)] == [*map(len, expected)]
    assert_same(list(zip(leaves_of(got), leaves_of(expected))), leaves, allow_unused=True)


def on_each_sequence(fn, docs):
    """`fn` on each sequence as a dense batch of one document that holds nothing else."""
    return [[fn(part[None, None])[0, 0] for part in doc] for doc in docs]
