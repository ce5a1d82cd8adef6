import pytest
import torch
import torch.nn.functional as F

from njt._torch import callers


class WeightReader(torch.Tensor):
    @classmethod
    def __torch_function__(cls, op, types, args=(), kwargs=None):
        return callers.weight_of_l1_loss()


@pytest.mark.parametrize("weight", [None, torch.ones(2)])
def test_the_weight_of_l1_loss_is_found_through_a_mode(weight):
    x = torch.ones(2).as_subclass(WeightReader)
    with torch.device("cpu"):
        assert F.l1_loss(x, x, weight=weight) is weight


def test_accelerate_is_seen_asking_for_batches():
    loaders, seen = pytest.importorskip("accelerate.data_loader"), []

    class Batches:
        batch_size = None

        def __iter__(self):
            seen.append(callers.accelerate_is_sharding())
            return iter([[0], [1]])

    list(Batches())
    next(iter(loaders.BatchSamplerShard(Batches(), 2, even_batches=False)))
    assert seen == [False, True]
