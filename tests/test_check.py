import dataclasses
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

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

    with pytest.raises(AssertionError, match="result 0 of sequence 1 differs between the batch"):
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
    with pytest.raises(ValueError, match="no tensor or number to compare"):
        njt.check(lambda x: None, batch())


def test_flattened_tokens_and_final_states_are_compared():
    njt.check(njt.vectorize(torch.nn.GRU(4, 4, 2, batch_first=True)), batch())
    with pytest.raises(AssertionError, match="result 1 of sequence 1"):
        njt.check(lambda x: (x, x.flatten(0, 1).cumsum(0)), batch())


def faulty(function, error=0.1):
    """`function` on a batch whose values are off, and on sequences whose values are not."""
    return lambda x, *rest, **named: function(x + error * (len(x) > 1), *rest, **named)


def assert_tells_right_from_wrong(function, *rest, **named):
    x = njt.nested_tensor([torch.randn(n, 4) + at for at, n in enumerate((2, 3, 7))])
    njt.check(function, x, *rest, **named)
    with pytest.raises(AssertionError, match=r"njt\.check: result"):
        njt.check(faulty(function), x, *rest, **named)


@pytest.mark.parametrize(
    "mask",
    [
        [-1e9, 0, 0, 0],
        [-1e9, -1e9, -1e9, 0],
        [-1e4, -1e4, -1e4, 0],
        [-2e9, -1e9, 1e6, 0],
        [-torch.inf, torch.finfo().min, 0, 0],
    ],
)
def test_masked_logits_hide_no_error(mask):
    assert_tells_right_from_wrong(lambda x: x + torch.tensor(mask))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_passes_at_any_scale(scale, dtype):
    x = njt.nested_tensor([torch.randn(n, 64, dtype=dtype) * scale for n in (30, 1, 70)])
    weight = torch.randn(64, 64, dtype=dtype)
    njt.check(lambda x: (x @ weight).cumsum(1), x)


@dataclasses.dataclass(slots=True)
class Slotted:
    y: object


class Looped:
    def __init__(self, y):
        self.y, self.itself, self.name = y, self, "looped"


@pytest.mark.parametrize(
    "function",
    [
        torch.sum,
        torch.mean,
        torch.max,
        torch.min,
        lambda x: x.mean(1).mean(),
        lambda x: x.sum((0, 1)),
        lambda x: x.mean().item(),
        lambda x: x.sum(1).detach().numpy(),
        lambda x: x.sum((1, 2)).squeeze(),
        lambda x: x.tolist(),
        lambda x: list(x.unbind()),
        lambda x: (x * 100).long().sum(),
        lambda x: types.SimpleNamespace(y=x, size=len(x), width=x.shape[2], nothing=None),
        lambda x: {"inner": [Slotted(x)]},
        Looped,
    ],
)
def test_scalars_and_objects_are_compared(function):
    assert_tells_right_from_wrong(function)


def test_other_values_are_compared():
    with pytest.raises(AssertionError, match="result 1 of sequence 0"):
        njt.check(lambda x: (x, "many" if len(x) > 1 else "one"), batch())
    with pytest.raises(AssertionError, match="result 0 has other parts"):
        njt.check(lambda x: {len(x): x}, batch())
    with pytest.raises(AssertionError, match="result 1 of sequence 0"):
        njt.check(lambda x: (x, x if len(x) > 1 else None), batch())
    with pytest.raises(AssertionError, match="result 1 of sequence 0"):
        njt.check(lambda x: (x, x if len(x) == 1 else None), batch())
    with pytest.warns(UserWarning, match="cannot compare result 1, a function"):
        njt.check(lambda x: (x, lambda: 0), batch())


@pytest.mark.parametrize("shift", [0, 1])
def test_a_loss_may_ignore_labels(shift):
    def loss(x, labels):
        logits = x[:, :-1] if shift else x
        return F.cross_entropy(logits.flatten(0, 1), labels[:, shift:].flatten(0, 1))

    labels = njt.nested_tensor([[-100, -100], [0, -100, 2], [3, 1, 0, 0, -100, 1, 2]])
    x = njt.nested_tensor([torch.randn(n, 4) for n in (2, 3, 7)])
    njt.check(loss, x, labels)
    with pytest.raises(AssertionError, match="is not the sum, mean"):
        njt.check(lambda x, labels: loss(x, labels) + 0.01 * (len(x) > 1), x, labels)


def test_the_gradient_of_a_loss_is_compared():
    with pytest.raises(AssertionError, match="the gradient of sequence 0"):
        njt.check(lambda x: (x.detach() + (x - x.detach()) * len(x)).mean(), batch())


def test_a_model_output_is_compared():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = njt.hf.unpad(transformers.LlamaForCausalLM(config))
    ids = njt.nested_tensor([[1, 2, 3], [4, 5], [6, 7, 8, 9, 1]])
    njt.check(model, ids, labels=ids, use_cache=False)


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.size = nn.BatchNorm1d(4), 1
        self.register_buffer("table", torch.ones(1))
        self.register_buffer("steps", torch.ones(()))

    def forward(self, x):
        self.norm(x.flatten(0, 1)).sum().backward()
        self.table, self.size = torch.ones(self.size + 1), self.size + 1
        self.steps += 1
        return x * self.steps * self.size * torch.rand(()) * random.random() * np.random.rand()


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
@pytest.mark.parametrize("error", [0, 1])
def test_the_state_is_left_as_it_was(wrap, error):
    def draws():
        return [torch.rand(()).item(), random.random(), np.random.rand()]

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    model, x = Tracking(), batch()
    model.norm.bias.grad = gradient = torch.ones(4)
    seed()
    try:
        njt.check(faulty(wrap(model), error), x)
        assert not error
    except AssertionError as difference:
        assert error and "njt.check" in str(difference)
    after = draws()
    seed()
    assert after == draws()
    assert_close(model.state_dict(), Tracking().state_dict())
    assert model.size == 1 and model.norm.weight.grad is None
    assert model.norm.bias.grad is gradient and gradient.eq(1).all()


def test_arguments_are_left_as_they_were():
    x, rows = batch(), torch.zeros(3, 4)
    before = x.clone()
    njt.check(lambda x, rows: x.mul_(2) + rows.add_(1)[:, None], x, rows)
    assert_close(x.values(), before.values())
    assert not rows.any()


def test_a_size_that_equals_the_batch_size_decides_nothing():
    x, matrix = njt.nested_tensor([torch.randn(n, 3) for n in (2, 3, 4)]), torch.randn(3, 3)
    njt.check(lambda x, w: x @ w, x, matrix)
    njt.check(lambda x, w: x * w, x, matrix[0])
    njt.check(lambda x, w, rows: x @ w + rows[:, None], x, matrix, matrix.T)
    njt.check(nn.GRU(3, 5, 2, batch_first=True), x, torch.randn(2, 3, 5))
    with pytest.raises(AssertionError, match="Name it in shared= or batched="):
        njt.check(faulty(lambda x, w: x @ w), x, matrix)


def test_declared_arguments_are_taken_at_their_word():
    def forward(x, w):
        return x * w

    x, w = njt.nested_tensor([torch.randn(n, 3) for n in (2, 3, 4)]), torch.randn(3)
    njt.check(forward, x, w, shared="w")
    with pytest.raises(AssertionError, match="sequence 0"):
        njt.check(forward, x, w=w, batched=["w"])
    with pytest.raises(ValueError, match="no argument is named 'v'"):
        njt.check(forward, x, w, shared=["v"])
    with pytest.raises(ValueError, match=r"have \[2, 3\] sequences"):
        njt.check(forward, x, w[:2], batched=["w"])
    forward.njt_options = types.SimpleNamespace(split=False, shared=(), batched=("w", "absent"))
    with pytest.raises(AssertionError, match="sequence 0"):
        njt.check(forward, x, w)
    njt.check(forward, x, w, shared=["w"])


def test_attention_layers_and_batches_in_objects():
    x, attention = batch(), nn.MultiheadAttention(4, 2)
    first = x.transpose(0, 1)
    njt.check(lambda *qkv: attention(*qkv, need_weights=False), first, first, first)
    njt.check(lambda held: held.x.softmax(1), types.SimpleNamespace(x=x))
    njt.check(lambda x: (x.sum(1), x.mean()), njt.nested_tensor([[1.0, 2.0], [], [4.0]]))
