"""Ops along dim 0, which move whole sequences."""

import pytest
import torch

from tests.support import STORAGES, assert_sequences, make_batch

PAIR = torch.tensor([2, 0])


@pytest.mark.parametrize("storage", STORAGES)
def test_ops_along_the_batch_dim_move_whole_sequences(storage):
    x, parts, roots = make_batch(storage, grad=True)
    assert_sequences(reversed(x), parts[::-1], roots)
    assert_sequences(x.roll(2, 0), parts[-2:] + parts[:-2], roots)
    assert_sequences(x.repeat(2, 1, 1, 1), parts * 2, roots)
    assert_sequences(torch.vstack([x, x[1:]]), parts + parts[1:], roots)
    assert_sequences(x.split([2, 3])[1], parts[2:], roots)
    added = [part * (1 + (i in (0, 2))) for i, part in enumerate(parts)]
    assert_sequences(x.index_add(0, PAIR, x[PAIR]), added, roots)
    assert_sequences(
        x.index_fill(0, PAIR, 0), [2 * part - more for part, more in zip(parts, added)], roots
    )
