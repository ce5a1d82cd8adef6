"""What speech and time-series models do: packed sequences, folded channels, computed padding."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import njt
from tests.support.alone import LENGTH_SETS, assert_as_alone, is_served


def sequences(lengths, *features):
    return [torch.randn(n, *features, requires_grad=True) for n in lengths]


def check(function, lengths, *modules, features=4, **options):
    xs = sequences(lengths, features)
    assert_as_alone(function, xs, [*xs, *(p for m in modules for p in m.parameters())], **options)


def lengths_of(x):
    return torch.ones_like(x[..., 0], dtype=torch.long).sum(1)


# Packed sequences


@pytest.mark.parametrize("lengths", LENGTH_SETS)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_packed_sequence_with_its_states(kind, batch_first, lengths):
    rnn = kind(4, 2, num_layers=2, bidirectional=True)

    def encode(x):
        first = x[:, 0, :2].expand(4, -1, -1).contiguous()
        steps = x if batch_first else x.transpose(0, 1)
        packed = pack_padded_sequence(steps, lengths_of(x).cpu(), batch_first, False)
        packed, last = rnn(packed, (first, first * 2) if kind is nn.LSTM else first)
        y, counts = pad_packed_sequence(packed, batch_first)
        last = (last[1] if kind is nn.LSTM else last)[-2:].transpose(0, 1).flatten(1)
        y = y if batch_first else y.transpose(0, 1)
        return (x + y) * last[:, None] / x.shape[1] + counts[:, None, None]

    check(encode, lengths, rnn)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("keeps_its_length", [True, False])
def test_fewer_steps_than_the_sequence_has(is_sorted, keeps_its_length):
    rnn, head = nn.GRU(4, 3), nn.Linear(3, 2)

    def encode(x):
        packed = rnn(pack_padded_sequence(x, lengths_of(x) // 2 + 1, True, is_sorted))[0]
        packed = PackedSequence(head(packed.data).tanh(), *packed[1:])
        return pad_packed_sequence(packed, True, -1.0, x.shape[1] if keeps_its_length else None)[0]

    check(encode, (5, 9, 2, 7), rnn, head)


@pytest.mark.parametrize("lengths", LENGTH_SETS)
@pytest.mark.parametrize("is_sorted", [True, False])
def test_lengths_in_a_list_and_their_maximum(is_sorted, lengths):
    rnn = nn.GRU(4, 3)

    def encode(x):
        packed = pack_padded_sequence(x, [x.shape[1] - 1] * x.shape[0], True, is_sorted)
        return pad_packed_sequence(rnn(packed)[0], True, total_length=lengths_of(x).max())[0]

    check(encode, lengths, rnn)


@pytest.mark.parametrize("batched", [(), "lengths"])
@pytest.mark.parametrize("sorts", [True, False])
def test_lengths_as_an_argument(batched, sorts):
    rnn, xs = nn.LSTM(4, 3, batch_first=True), sequences((5, 9, 2, 5), 4)

    def encode(x, lengths):
        if sorts:
            lengths, order = lengths.sort(descending=True)
            x = x[order]
        packed, (last, _) = rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=sorts))
        y, last = pad_packed_sequence(packed, True)[0], last[0]
        return (y[order.argsort()], last[order.argsort()]) if sorts else (y, last)

    x = njt.as_nested_tensor(xs)
    got = njt.vectorize(encode, batched=batched)(x, x.lengths() - 1)
    expected = [encode(x[None], torch.tensor([len(x) - 1])) for x in xs]
    for ours, theirs in zip(got, zip(*expected)):
        assert_close(list(ours.unbind()), [each[0] for each in theirs])


def test_a_loss_on_the_data_of_packed_sequences():
    xs = sequences((5, 9, 2), 4)

    def loss(x):
        lengths = lengths_of(x)
        scores, labels = (pack_padded_sequence(y, lengths, True, False) for y in (x, x.argmin(2)))
        return F.cross_entropy(scores.data, labels.data)

    expected = F.cross_entropy(torch.cat(xs), torch.cat(xs).argmin(1))
    assert_close(njt.vectorize(loss)(njt.as_nested_tensor(xs)), expected)


def test_a_packed_sequence_does_not_leave_the_call():
    pack = njt.vectorize(lambda x: pack_padded_sequence(x, lengths_of(x), True, False))
    with pytest.raises(RuntimeError, match="time first"):
        pack(njt.nested_tensor(sequences((2, 3), 4)))


@pytest.mark.parametrize("change", [-2, 1])
def test_lengths_that_do_not_fit_are_refused(change):
    pack = njt.vectorize(lambda x: pack_padded_sequence(x, lengths_of(x) + change, True, False))
    with pytest.raises(RuntimeError, match=r"at least 1, and at most.*sequence 0"):
        pack(njt.nested_tensor(sequences((2, 3), 4)))


@pytest.mark.parametrize("lengths", LENGTH_SETS)
def test_a_loop_over_the_steps_is_right_when_split(lengths):
    def running_sums(x):
        packed, start = pack_padded_sequence(x, lengths_of(x), True, False), 0
        state = x.new_zeros(x.shape[0], 4)
        for size in packed.batch_sizes:
            state = torch.cat([state[:size] / 2 + packed.data[start : start + size], state[size:]])
            start = start + size
        return state[packed.unsorted_indices]

    is_served(running_sums, sequences(lengths, 4), strict=False)
    check(running_sums, lengths, split=True, strict=False)


# Folded batches


def folded(x, embed):
    batch, length, channels = x.shape
    return embed(x.mT.reshape(batch * channels, length, 1))


def unfolded(y, x):
    return y.reshape(x.shape[0], x.shape[2], *y.shape[1:])


def later_steps(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


ATTENTION = {
    "self": lambda layer, y: layer(y, y, y, need_weights=False)[0],
    "weights": lambda layer, y: layer(y, y, y)[1],
    "heads": lambda layer, y: layer(y, y, y, average_attn_weights=False)[1],
    "causal": lambda layer, y: layer(y, y, y, attn_mask=later_steps(y), need_weights=False)[0],
    "bias": lambda layer, y: layer(y, y, y, attn_mask=later_steps(y).cumsum(0).float())[0],
    "own bias": lambda layer, y: layer(y, y, y, attn_mask=(y @ y.mT).repeat_interleave(2, 0))[0],
    "padding": lambda layer, y: layer(y, y, y, key_padding_mask=y[..., 0])[0],
    "pooled query": lambda layer, y: layer(y.mean(1, keepdim=True), y, y * 2)[0],
    "pooled keys": lambda layer, y: layer(y, y.mean(1, keepdim=True), y.amax(1, keepdim=True))[0],
}


@pytest.mark.parametrize("lengths", LENGTH_SETS[:3])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_on_each_channel(name, lengths):
    embed, layer = nn.Linear(1, 8), nn.MultiheadAttention(8, 2, batch_first=True)
    check(lambda x: unfolded(ATTENTION[name](layer, folded(x, embed)), x), lengths, embed, layer)


@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_stock_layers_on_each_channel(batch_first, has_gradients):
    embed, rnn = nn.Linear(1, 8), nn.GRU(8, 8, batch_first=batch_first)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first).eval()

    def encode(x):
        y = folded(x, embed)
        y, last = rnn(layer(y if batch_first else y.transpose(0, 1)))
        return unfolded((y if batch_first else y.transpose(0, 1)) + last[0][:, None], x)

    with torch.set_grad_enabled(has_gradients):
        check(encode, (5, 9, 2, 7), embed, rnn, layer)


@pytest.mark.parametrize("lengths", LENGTH_SETS)
def test_two_batches_are_joined_and_parted_again(lengths):
    def ratio(x):
        y = folded(x, torch.tanh)
        both = torch.cat([y, y.exp()]).cumsum(1)
        above, below = both.chunk(2)
        above.mul_(2)
        return unfolded(both.chunk(2)[0] / below, x)

    check(lambda x: ratio(x.detach()), lengths)


def test_a_group_joins_two_batches_and_parts_them_again():
    def ratio(x):
        x = x.tanh() if x.shape[1] > 4 else x
        above, below = torch.cat([x, x.exp()]).cumsum(1).chunk(2)
        return above / below

    check(ratio, (5, 9, 2, 3), split=True)


# Padding


@pytest.mark.parametrize("lengths", [*LENGTH_SETS[1:], (5, 9, 3, 7)])
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("stride", [3, torch.tensor(3)])
def test_padding_to_a_multiple_of_a_stride(stride, mode, lengths):
    check(lambda x: F.pad(x.mT, (stride - 1, -x.shape[1] % stride), mode), lengths)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_padding_of_two_dims_that_also_crops(mode):
    check(lambda x: F.pad(x[:, None], (1, 2, x.shape[1] % 3 - 1, -1), mode), (5, 9, 4, 7))


def test_a_reflection_that_one_sequence_cannot_give_is_refused():
    pad = njt.vectorize(lambda x: F.pad(x.mT, (0, 6 - x.shape[1]), "reflect"))
    with pytest.raises(RuntimeError, match="sequence 1"):
        pad(njt.nested_tensor(sequences((5, 3), 4)))


# Results that are not needed


@dataclasses.dataclass
class Coded:
    audio: torch.Tensor
    loss: torch.Tensor
    codes: torch.Tensor


def codec(x):
    return Coded(x.tanh(), x.square().mean() * x.sum((1, 2)), x.sign()[None])


USES = {
    "method": lambda x: x.sum(),
    "operator": lambda x: 2 * x,
    "comparison": lambda x: x == 0,
    "tensor": lambda x: torch.ones(2) + x,
    "function": lambda x: torch.cat([x]),
    "index": lambda x: x[0],
    "truth": bool,
}


@pytest.mark.parametrize("use", USES)
def test_a_field_that_cannot_be_returned_raises_when_it_is_used(use):
    xs = sequences((2, 3), 4)
    result = njt.vectorize(codec)(njt.as_nested_tensor(xs))
    assert_close(list(result.audio.unbind()), [x.tanh() for x in xs])
    with pytest.raises(RuntimeError, match=r"'loss' was withheld.*over all sequences"):
        USES[use](result.loss)
    with pytest.raises(RuntimeError, match=r"'codes' was withheld.*batch in dim 1"):
        USES[use](result.codes)


def test_with_split_each_sequence_has_its_own_loss():
    xs = sequences((2, 3), 4)
    got = njt.vectorize(codec, split=True)(njt.as_nested_tensor(xs)).loss
    assert_close(got, torch.cat([codec(x[None]).loss for x in xs]))


@pytest.mark.parametrize("form", [lambda x: {"loss": x.loss}, lambda x: (x.audio, x.loss)])
def test_the_only_field_or_one_without_a_name_is_refused_at_once(form):
    with pytest.raises(RuntimeError, match="over all sequences"):
        njt.vectorize(lambda x: form(codec(x)))(njt.nested_tensor(sequences((2, 3), 4)))
