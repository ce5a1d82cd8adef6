"""`nn.LSTM`, `nn.GRU` and `nn.RNN`."""

import pytest
from torch import nn

from tests.support import NONEMPTY, assert_per_sequence, largest_tensor, random_batch

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_take_the_sequence_first_form(kind):
    layer = kind(3, 4, 2, bidirectional=True).double()

    def call(x):
        output, state = layer(x.transpose(0, 1))
        return output.transpose(0, 1), (state[1] if kind is nn.LSTM else state).transpose(0, 1)

    assert_per_sequence(call, random_batch((None, 3), NONEMPTY), parameters=layer.parameters())


def test_dropout_acts_between_recurrent_layers_only():
    layer = nn.GRU(3, 4, 2, batch_first=True, dropout=1.0).double()
    assert_per_sequence(lambda x: layer(x)[0], random_batch((None, 3), NONEMPTY))
    assert_per_sequence(lambda x: layer(x)[1].transpose(0, 1), random_batch((None, 3), NONEMPTY))


def test_a_recurrent_layer_does_not_pad():
    x, layer = random_batch((None, 2), (300, *[1] * 300)), nn.GRU(2, 2, batch_first=True).double()
    assert largest_tensor(lambda: layer(x)) <= 600 * 6


def test_a_recurrent_layer_takes_an_empty_batch():
    output, (last, _) = nn.LSTM(3, 4, batch_first=True).double()(random_batch((None, 3), ()))
    assert (len(output), output.size(2), last.shape) == (0, 4, (1, 0, 4))


def test_misused_recurrent_layers_are_refused():
    x, layer = random_batch((None, 3), NONEMPTY), nn.GRU(3, 4, batch_first=True).double()
    with pytest.raises(RuntimeError, match="sequence 1 has length 0"):
        layer(random_batch((None, 3), (2, 0)))
    with pytest.raises(RuntimeError, match="needs no packing"):
        nn.utils.rnn.pack_padded_sequence(x, x.lengths(), batch_first=True, enforce_sorted=False)
    with pytest.raises((RuntimeError, TypeError), match="batch_first=True"):
        nn.GRU(3, 4).double()(x)
