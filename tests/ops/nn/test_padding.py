"""`F.pad` in each mode, with positive and negative widths."""

import pytest
import torch.nn.functional as F

from tests.support import LONG, WITH_EMPTY, assert_along_every_dim


def widths(dim, before, after):
    return (0, 0) * (3 - dim) + (before, after)


def test_pad_along_every_dim():
    assert_along_every_dim(lambda x, dim: F.pad(x, widths(dim, 1, 2), value=7), WITH_EMPTY)


ON_LONG_SEQUENCES = {
    "crop": lambda x, dim: F.pad(x, (*widths(dim, -1, 2), 0, 0)),
    **{
        f"{mode} {pair}": lambda x, dim, mode=mode, pair=pair: F.pad(
            x, widths(dim, *pair) + (0, 0) * (dim - 1), mode=mode
        )
        for mode in ("reflect", "replicate", "circular")
        for pair in ((2, 1), (-1, 2), (1, -1))
    },
}


@pytest.mark.parametrize("name", ON_LONG_SEQUENCES)
def test_along_every_dim_of_long_sequences(name):
    assert_along_every_dim(ON_LONG_SEQUENCES[name], LONG)
