"""Flattened tokens remember their batch, with no scope open."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import njt

LENGTHS = (2, 6, 4)  # their number divides their sum
WEIGHT = torch.randn(5, 4)
B = len(LENGTHS)


def sequences(lengths=LENGTHS):
    return [torch.randn(n, 4, requires_grad=True) for n in lengths]


def losses(x):
    return F.cross_entropy(x.view(-1, 4), x.argmax(2).view(-1), reduction="none").view(len(x), -1)


def after_a_break(x):
    flat = x.flatten(0, 1) * 2
    torch._dynamo.graph_break()
    return flat.sin().view(len(x), -1)


JAGGED_AGAIN = [
    losses,
    after_a_break,
    lambda x: F.linear(x.flatten(0, 1), WEIGHT).softmax(1).reshape(len(x), -1, 5),
    lambda x: x.flatten().tanh().view(x.shape[0], -1),
    lambda x: x[:, 1:].reshape(-1, 4).sum(-1).unflatten(0, (len(x), -1)),
    lambda x: x[x[..., 0] > -9].view(len(x), -1, 4),
]
REFUSED = [
    lambda x: x.flatten(0, 1).cumsum(0).view(B, -1),
    lambda x: torch.cat([part.tanh() for part in x.flatten(0, 1).split(5)]).view(B, -1, 4),
    lambda x: x.flatten(0, 1).T.reshape(4, B, -1),
    lambda x: x.flatten(0, 1).view(B, 4, 4),
    lambda x: x.flatten(0, 1).view_as(torch.empty(B, 16)),
    lambda x: torch.cdist(x.flatten(0, 1), WEIGHT).view(B, -1),
]


@pytest.mark.parametrize("function", JAGGED_AGAIN)
def test_a_view_by_the_batch_size_is_jagged_again(function):
    given = sequences()
    got, wanted = list(function(njt.as_nested_tensor(given))), [function(x[None])[0] for x in given]
    gradients = (torch.autograd.grad(sum(y.sin().sum() for y in ys), given) for ys in (got, wanted))
    assert_close(got, wanted)
    assert_close(*gradients)


@pytest.mark.parametrize("function", REFUSED)
def test_rows_that_may_have_moved_are_not_cut_equally(function):
    with pytest.raises(RuntimeError, match="equal rows"):
        function(njt.as_nested_tensor(sequences()))
    equal = sequences((4, 4, 4))
    assert_close(function(njt.as_nested_tensor(equal)), function(torch.stack(equal)))


@pytest.mark.parametrize("function", [*JAGGED_AGAIN[:4], REFUSED[2]])
def test_a_graph_checks_that_the_lengths_are_equal(function):
    torch.compiler.reset()
    compiled, equal = torch.compile(function, backend="aot_eager"), sequences((4, 4, 4))
    assert_close(compiled(njt.as_nested_tensor(equal)), function(torch.stack(equal)))
    with pytest.raises(RuntimeError, match="equal rows"):
        compiled(njt.as_nested_tensor(sequences()))


@pytest.mark.parametrize(
    "flatten",
    [
        torch.compile(lambda x: x.flatten(0, 1).sin(), backend="aot_eager"),
        njt.vectorize(lambda x: x.flatten(0, 1).cos().acos().sin() * (x.shape[1] > 0)),
    ],
)
def test_tokens_that_a_graph_or_a_scope_returns_remember_too(flatten):
    try:
        result = flatten(njt.as_nested_tensor(sequences())).view(B, -1)
    except RuntimeError as error:
        assert "equal rows" in str(error)
    else:
        assert result.lengths().tolist() == [4 * n for n in LENGTHS]


def test_to_its_user_it_is_a_dense_tensor():
    given = [x.detach() for x in sequences()]
    flat, wanted = njt.nested_tensor(given).flatten(0, 1), torch.cat(given)
    assert_close(
        [flat.view(-1, 16), flat.view(2, 6, 4)], [wanted.view(-1, 16), wanted.view(2, 6, 4)]
    )
    assert (
        repr(flat) == repr(wanted) and flat.shape == wanted.shape and flat.numpy().flags.writeable
    )
    for again in copy.deepcopy(flat), pickle.loads(pickle.dumps(flat)):
        assert type(again) is torch.Tensor and torch.equal(again, wanted)
