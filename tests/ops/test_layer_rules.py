"""Losses, norms, dropouts and recurrent layers, where the op database cannot express them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import njt
from tests.ops.each_sequence import assert_same, batch, check, dense, largest_tensor

LENGTHS = (3, 6, 2, 6)
REDUCTIONS = ["none", "mean", "sum"]


@pytest.fixture(autouse=True)
def packed_and_seeded():
    torch.manual_seed(0)
    with njt.strict():
        yield


# Losses


@pytest.mark.parametrize("loss", [F.l1_loss, F.mse_loss, F.huber_loss])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_element_weights_count(loss, reduction):
    x, y, weight = (batch((None, 2), LENGTHS) for _ in range(3))
    got = loss(x, y, weight=weight, reduction=reduction)
    wanted = loss(x.values(), y.values(), weight=weight.values(), reduction=reduction)
    assert_same([(got.values() if got.ndim else got, wanted)], [x, y, weight])


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_among_the_positions_of_each_sequence(smoothing):
    x, target = batch((None,), LENGTHS), torch.tensor([2, -100, 0, 5])
    loss = nn.CrossEntropyLoss(reduction="none", label_smoothing=smoothing)
    check(loss, x, target)
    check(loss, x, x.detach().exp().softmax(1))
    check(loss, batch((None, 2), LENGTHS), torch.tensor([[2, 0], [5, -100], [1, 1], [0, 3]]))
    assert_close(F.cross_entropy(x, target, label_smoothing=smoothing), loss(x, target).sum() / 3)
    with pytest.raises(IndexError, match="sequence 2 has length 2"):
        loss(x, torch.tensor([0, 0, 2, 0]))


def test_margin_losses_among_the_positions_of_each_sequence():
    x, y = batch((None,), LENGTHS), batch((None,), LENGTHS)
    check(nn.MultiMarginLoss(2, 0.7, reduction="none"), x, torch.tensor([2, 1, 0, 5]))
    check(nn.CosineEmbeddingLoss(-0.5, reduction="none"), x, y, torch.tensor([1, -1, -1, 1]))
    labels = njt.nested_tensor([[2, -1, 0], [1, 4, 1, -1, 0, 0], [-1, 0], [5, 4, 3, 2, 1, 0]])
    check(nn.MultiLabelMarginLoss(reduction="none"), x, labels)


@pytest.mark.parametrize("shape", [(None, 3), (3, None)])
def test_losses_along_the_last_dim(shape):
    x, y, z = (batch(shape, LENGTHS) for _ in range(3))
    check(nn.MultiLabelSoftMarginLoss(reduction="none"), x, y)
    check(nn.TripletMarginLoss(p=1, swap=True, reduction="none"), x, y, z)
    distance = nn.CosineSimilarity(-1)
    check(nn.TripletMarginWithDistanceLoss(distance_function=distance, reduction="none"), x, y, z)


def test_token_labels_need_the_classes_in_dim_1():
    x = batch((None, 5), LENGTHS)
    with pytest.raises(RuntimeError, match=r"logits.transpose\(1, 2\)"):
        F.cross_entropy(x, x.argmax(-1))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_ctc_loss_matches_the_padded_one(reduction):
    logits = batch((None, 5), (9, 2, 40, 0, 7))
    log_probs = logits.log_softmax(-1)
    targets = njt.nested_tensor([[1, 2, 2], [1, 1, 3], [4, 3, 2, 1, 2], [], []], dtype=torch.int64)
    rest = log_probs.lengths(), targets.lengths(), 0, reduction, True
    padded = log_probs.to_padded_tensor(0).transpose(0, 1)
    wanted = F.ctc_loss(padded, targets.to_padded_tensor(0), *rest)
    for labels in (targets, targets.values(), targets.to_padded_tensor(0)):
        assert_same([(F.ctc_loss(log_probs.transpose(0, 1), labels, *rest), wanted)], [logits])
    assert_same([(F.ctc_loss(padded, targets, *rest), wanted)], [logits])
    with pytest.raises(RuntimeError, match=r"transpose\(0, 1\)"):
        F.ctc_loss(log_probs, targets, *rest)
    with pytest.raises(RuntimeError, match="sequence 0 has length 9"):
        F.ctc_loss(log_probs.transpose(0, 1), targets, rest[0] + 1, rest[1])


# Norms


def test_instance_norm_tracks_the_mean_statistic_of_the_sequences():
    x = batch((3, None), (4, 0, 7))
    layer = nn.InstanceNorm1d(3, affine=True, track_running_stats=True).double()
    alone = [copy.deepcopy(layer), copy.deepcopy(layer)]
    layer(x), alone[0](x[0][None]), alone[1](x[2][None])
    assert_close(layer.running_mean, (alone[0].running_mean + alone[1].running_mean) / 2)
    assert_close(layer.running_var, (alone[0].running_var + alone[1].running_var) / 2)
    check(layer.eval(), batch((3, None), LENGTHS), parameters=layer.parameters())


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_tracks_real_elements_only(momentum):
    padded = torch.full((2, 4, 3), torch.nan)
    padded[0, :2], padded[1, :3] = torch.randn(2, 3), torch.randn(3, 3)
    x = njt.narrow(padded, 1, 0, torch.tensor([2, 3]))
    layer, twin = (nn.BatchNorm1d(3, momentum=momentum) for _ in range(2))
    layer(x.mT), twin(torch.cat(x.unbind()))
    assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("size", [1, 2, 5])
def test_local_response_norm_along_the_ragged_dim(size):
    check(nn.LocalResponseNorm(size, 0.5), batch((None, 3), (3, 0, 6, 1)))


def test_a_norm_over_the_ragged_dim_takes_no_weight():
    x = batch((None, 3), LENGTHS)
    with pytest.raises(RuntimeError, match="cannot have a weight"):
        F.layer_norm(x, x.shape[1:], dense(3))


# Channel dropouts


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
    x = batch(shape, LENGTHS)
    torch.manual_seed(1)
    got = dropout(x.clone(), 0.4, True, in_place)
    torch.manual_seed(1)
    wanted = dropout(x.to_padded_tensor(0), 0.4, True)
    pairs = [(row, wanted[i][tuple(map(slice, row.shape))]) for i, row in enumerate(got)]
    assert_same(pairs, [x])
    assert dropout(x, 0.4, False).equal(x)


def test_channel_dropout_drops_whole_tokens_when_they_are_the_channels():
    x = batch((None, 4), (30, 20))
    for tokens in (x, x @ x.mT):
        kept = (F.dropout1d(tokens) != 0).double().mean(-1)
        assert kept.values().unique().tolist() == [0, 1]


# Recurrent layers


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_take_the_sequence_first_form(kind):
    layer = kind(3, 4, 2, bidirectional=True).double()

    def call(x):
        output, state = layer(x.transpose(0, 1))
        return output.transpose(0, 1), (state[1] if kind is nn.LSTM else state).transpose(0, 1)

    check(call, batch((None, 3), LENGTHS), parameters=layer.parameters())


def test_dropout_acts_between_recurrent_layers_only():
    layer = nn.GRU(3, 4, 2, batch_first=True, dropout=1.0).double()
    check(lambda x: layer(x)[0], batch((None, 3), LENGTHS))
    check(lambda x: layer(x)[1].transpose(0, 1), batch((None, 3), LENGTHS))


def test_a_recurrent_layer_does_not_pad():
    x, layer = batch((None, 2), (300, *[1] * 300)), nn.GRU(2, 2, batch_first=True).double()
    assert largest_tensor(lambda: layer(x)) <= 600 * 6


def test_a_recurrent_layer_takes_an_empty_batch():
    output, (last, _) = nn.LSTM(3, 4, batch_first=True).double()(batch((None, 3), ()))
    assert (len(output), output.size(2), last.shape) == (0, 4, (1, 0, 4))


def test_misused_recurrent_layers_are_refused():
    x, layer = batch((None, 3), LENGTHS), nn.GRU(3, 4, batch_first=True).double()
    with pytest.raises(RuntimeError, match="sequence 1 has length 0"):
        layer(batch((None, 3), (2, 0)))
    with pytest.raises(RuntimeError, match="needs no packing"):
        nn.utils.rnn.pack_padded_sequence(x, x.lengths(), batch_first=True, enforce_sorted=False)
    with pytest.raises((RuntimeError, TypeError), match="batch_first=True"):
        nn.GRU(3, 4).double()(x)
