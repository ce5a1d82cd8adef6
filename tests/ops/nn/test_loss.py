"""Losses: weights, classes along the ragged dim, and errors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import njt
from tests.support import NONEMPTY, assert_per_sequence, assert_same, random_batch

pytestmark = pytest.mark.usefixtures("strict_and_seeded")
REDUCTIONS = ["none", "mean", "sum"]


@pytest.mark.parametrize("loss", [F.l1_loss, F.mse_loss, F.huber_loss])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_element_weights_count(loss, reduction):
    x, y, weight = (random_batch((None, 2), NONEMPTY) for _ in range(3))
    got = loss(x, y, weight=weight, reduction=reduction)
    wanted = loss(x.values(), y.values(), weight=weight.values(), reduction=reduction)
    assert_same([(got.values() if got.ndim else got, wanted)], [x, y, weight])


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_among_the_positions_of_each_sequence(smoothing):
    x, target = random_batch((None,), NONEMPTY), torch.tensor([2, -100, 0, 5])
    loss = nn.CrossEntropyLoss(reduction="none", label_smoothing=smoothing)
    assert_per_sequence(loss, x, target)
    assert_per_sequence(loss, x, x.detach().exp().softmax(1))
    assert_per_sequence(
        loss, random_batch((None, 2), NONEMPTY), torch.tensor([[2, 0], [5, -100], [1, 1], [0, 3]])
    )
    assert_close(F.cross_entropy(x, target, label_smoothing=smoothing), loss(x, target).sum() / 3)
    with pytest.raises(IndexError, match="sequence 2 has length 2"):
        loss(x, torch.tensor([0, 0, 2, 0]))


def test_margin_losses_among_the_positions_of_each_sequence():
    x, y = random_batch((None,), NONEMPTY), random_batch((None,), NONEMPTY)
    assert_per_sequence(nn.MultiMarginLoss(2, 0.7, reduction="none"), x, torch.tensor([2, 1, 0, 5]))
    assert_per_sequence(
        nn.CosineEmbeddingLoss(-0.5, reduction="none"), x, y, torch.tensor([1, -1, -1, 1])
    )
    labels = njt.nested_tensor([[2, -1, 0], [1, 4, 1, -1, 0, 0], [-1, 0], [5, 4, 3, 2, 1, 0]])
    assert_per_sequence(nn.MultiLabelMarginLoss(reduction="none"), x, labels)


@pytest.mark.parametrize("shape", [(None, 3), (3, None)])
def test_losses_along_the_last_dim(shape):
    x, y, z = (random_batch(shape, NONEMPTY) for _ in range(3))
    assert_per_sequence(nn.MultiLabelSoftMarginLoss(reduction="none"), x, y)
    assert_per_sequence(nn.TripletMarginLoss(p=1, swap=True, reduction="none"), x, y, z)
    distance = nn.CosineSimilarity(-1)
    assert_per_sequence(
        nn.TripletMarginWithDistanceLoss(distance_function=distance, reduction="none"), x, y, z
    )


def test_token_labels_need_the_classes_in_dim_1():
    x = random_batch((None, 5), NONEMPTY)
    with pytest.raises(RuntimeError, match=r"logits.transpose\(1, 2\)"):
        F.cross_entropy(x, x.argmax(-1))


def test_a_loss_whose_classes_would_broadcast_is_refused():
    p = random_batch((None, 4), (1, 2, 1), grad=False).softmax(-1)
    for scores in (torch.randn(4, dtype=torch.float64), p[..., :1]):
        with pytest.raises(RuntimeError, match="holds the classes"):
            F.multilabel_soft_margin_loss(scores, p)
