"""Running statistics, and norms over the ragged dim."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import njt
from tests.support import NONEMPTY, assert_per_sequence, random_batch, random_dense

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


def test_instance_norm_tracks_the_mean_statistic_of_the_sequences():
    x = random_batch((3, None), (4, 0, 7))
    layer = nn.InstanceNorm1d(3, affine=True, track_running_stats=True).double()
    alone = [copy.deepcopy(layer), copy.deepcopy(layer)]
    layer(x), alone[0](x[0][None]), alone[1](x[2][None])
    assert_close(layer.running_mean, (alone[0].running_mean + alone[1].running_mean) / 2)
    assert_close(layer.running_var, (alone[0].running_var + alone[1].running_var) / 2)
    assert_per_sequence(
        layer.eval(), random_batch((3, None), NONEMPTY), parameters=layer.parameters()
    )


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
    assert_per_sequence(nn.LocalResponseNorm(size, 0.5), random_batch((None, 3), (3, 0, 6, 1)))


def test_a_norm_over_the_ragged_dim_takes_no_weight():
    x = random_batch((None, 3), NONEMPTY)
    with pytest.raises(RuntimeError, match="cannot have a weight"):
        F.layer_norm(x, x.shape[1:], random_dense(3))
