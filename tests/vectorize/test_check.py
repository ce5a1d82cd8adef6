import pytest
import torch

import njt
from tests.support import dense_models


def batch():
    return njt.nested_tensor([torch.randn(n, 4) for n in (3, 3, 5)])


def test_a_model_that_is_right_passes_and_keeps_its_gradients():
    model = njt.vectorize(dense_models.StoredMask())
    njt.check(model, njt.nested_tensor([[1, 2, 3], [4, 5]]))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_dense_rows_go_with_their_sequences():
    njt.check(
        lambda x, rows: {"y": x * rows[:, None], "loss": x.sum()}, batch(), rows=torch.randn(3, 4)
    )


def test_the_first_sequence_that_differs_is_named():
    def mixing(x):
        first = x[:, 0]
        return x + first[[0] * len(first)][:, None]

    with pytest.raises(AssertionError, match="result 0 of sequence 1 is not what it is alone"):
        njt.check(mixing, batch())


def test_a_wrong_gradient_is_found():
    weight = torch.ones(4, requires_grad=True)
    with pytest.raises(AssertionError, match="the gradient of sequence 0"):
        njt.check(lambda x: x.detach() + (x - x.detach()) * len(x), batch())
    with pytest.raises(AssertionError, match=r"the gradient of a tensor of shape \[4\]"):
        njt.check(lambda x: x + (weight - weight.detach()) * len(x), batch())


def test_it_needs_something_to_compare():
    with pytest.raises(ValueError, match="must be a jagged batch"):
        njt.check(torch.sin, torch.ones(2))
    with pytest.raises(ValueError, match="no tensor with a batch dim"):
        njt.check(torch.sum, batch())


def test_flattened_tokens_and_final_states_are_compared():
    njt.check(njt.vectorize(torch.nn.GRU(4, 4, 2, batch_first=True)), batch())
    with pytest.raises(AssertionError, match="result 1 of sequence 1"):
        njt.check(lambda x: (x, x.flatten(0, 1).cumsum(0)), batch())
