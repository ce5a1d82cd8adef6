"""Which elements a channel dropout drops together."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import NONEMPTY, assert_same, random_batch

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("dropout", "shape"),
    [
        (F.dropout1d, (8, None)),
        (F.dropout1d, (None,)),
        (F.dropout2d, (8, 2, None)),
        (F.dropout3d, (8, None, 2, 2)),
        (F.dropout3d, (8, None, 2)),
        (F.feature_alpha_dropout, (8, None)),
    ],
)
def test_channel_dropout_draws_once_per_sequence_and_channel(dropout, shape, in_place):
    x = random_batch(shape, NONEMPTY)
    torch.manual_seed(1)
    got = dropout(x.clone(), 0.4, True, in_place)
    torch.manual_seed(1)
    wanted = dropout(x.to_padded_tensor(0), 0.4, True)
    pairs = [(row, wanted[i][tuple(map(slice, row.shape))]) for i, row in enumerate(got)]
    assert_same(pairs, [x])
    assert dropout(x, 0.4, False).equal(x)


def test_channel_dropout_drops_whole_tokens_when_they_are_the_channels():
    x = random_batch((None, 4), (30, 20))
    for tokens in (x, x @ x.mT):
        kept = (F.dropout1d(tokens) != 0).double().mean(-1)
        assert kept.values().unique().tolist() == [0, 1]
