"""Scripted functions, which a scope does not see, against the same code on each sequence."""

import pytest
import torch

import njt
from tests.vectorize.test_corners import as_alone, batch

pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit.script`"),
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no jit.script"),
]


def by_length(x):
    return x / (1 + x.size(1))


def by_count(x):
    return x * x.shape[0]


def by_len(x):
    return x * len(x)


def by_numel(x):
    return x * x.numel()


def by_unpacked_length(x):
    _, length, _ = x.shape
    return x * length


def length_alone(x):
    return torch.tensor([[float(x.size(-2))]])


def in_a_branch(x):
    return x * 2 if x.size(1) > 3 else x


def through_a_call(x):
    return by_length(x) + 1


def by_last_size(x):
    _, _, size = x.shape
    return x / (1 + x.size(-1)) / (1 + size)


def first_length(x):
    return x.size(1)


READ_A_LENGTH = [by_length, by_numel, by_unpacked_length, length_alone, in_a_branch, through_a_call]


@pytest.mark.parametrize("function", [*READ_A_LENGTH, by_count, by_len])
@pytest.mark.parametrize("after", [lambda y: y, torch.sin], ids=["returned", "used"])
def test_a_length_or_the_batch_size_is_refused(function, after):
    scripted = torch.jit.script(function)
    for _ in range(3):  # the later calls run an optimized graph
        scripted(torch.ones(1, 2, 4))
        with pytest.raises(NotImplementedError, match="TorchScript"):
            njt.vectorize(lambda x: after(scripted(x)))(batch())


@pytest.mark.parametrize("function", [by_length, by_unpacked_length, in_a_branch])
def test_groups_and_loops_give_the_true_length(function):
    scripted = torch.jit.script(function)
    as_alone(lambda x: scripted(x), grad=True, split=True)
    as_alone(lambda x: scripted(x).sin(), grad=True, split=True)
    looped = njt.vectorize(lambda x: njt.map(lambda row: scripted(row[None])[0], x).sin())
    expected = [function(row[None])[0].sin() for row in batch().unbind()]
    torch.testing.assert_close(looped(batch()).unbind(), expected)


def test_groups_run_after_a_wrong_size_made_the_code_raise():
    scripted = torch.jit.script(first_length)

    def checked(x):
        length = scripted(x)
        assert length < 6
        return x * length

    as_alone(checked, split=True)


def test_the_last_size_is_refused_only_if_it_is_a_length():
    scripted = torch.jit.script(by_last_size)
    for view in (lambda x: x.mT), (lambda x: x.permute(2, 0, 1)), (lambda x: x.permute(1, 2, 0)):
        with pytest.raises(NotImplementedError, match="TorchScript"):
            njt.vectorize(lambda x, view=view: scripted(view(scripted(x))).sum())(batch())
    as_alone(lambda x: scripted(scripted(x).sin()), grad=True)


def test_an_earlier_call_on_dense_tensors_is_no_obstacle():
    scripted = torch.jit.script(by_length)
    scripted(torch.ones(1, 2, 4))
    as_alone(lambda x: x / x.shape[1])


def gelu(x):
    return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


def positions_for(query, key, positions):
    if key.size(-2) != query.size(-2):
        return torch.arange(key.size(-2))[:, None]
    return positions


def test_activations_and_the_helpers_of_deberta():
    activation, helper = torch.jit.script(gelu), torch.jit.script(positions_for)

    def layer(x):
        positions = helper(x, x * 2, torch.arange(x.shape[1])[:, None])
        shared = activation(torch.ones(4, requires_grad=True))
        return activation(x) * positions + activation(x.mean(1))[:, None] + shared

    for _ in range(4):
        as_alone(layer, grad=True)
