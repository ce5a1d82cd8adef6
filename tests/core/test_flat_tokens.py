"""Flattened tokens remember their batch, with no scope open."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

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


def in_a_buffer(x):
    buffer = torch.zeros(sum(LENGTHS))
    buffer += x.flatten(0, 1).sum(1)
    return buffer.view(B, -1)


def piece_by_piece(x):
    flat, buffer = x.flatten(0, 1), torch.zeros(sum(LENGTHS), 4)
    buffer[:5], buffer[5:] = flat[:5], flat[5:]
    return buffer.view(B, -1)


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


JAGGED_AGAIN = [
    losses,
    after_a_break,
    lambda x: F.linear(x.flatten(0, 1), WEIGHT).softmax(1).reshape(len(x), -1, 5),
    lambda x: x.flatten().tanh().view(x.shape[0], -1),
    lambda x: x[:, 1:].reshape(-1, 4).sum(-1).unflatten(0, (len(x), -1)),
    lambda x: x[x[..., 0] > -9].view(len(x), -1, 4),
    lambda x: x.flatten(0, 1).view(-1).view(-1, 4).view(len(x), -1, 4),
    lambda x: x.flatten().view(-1, 2).softmax(1).view(len(x), -1, 2),
    lambda x: x.mT.flatten(0, 1).flatten(0, 1).view(len(x), -1),
    lambda x: x.flatten(0, 1).view(np.int64(len(x)), -1),
    lambda x: x.flatten(0, 1).view(torch.tensor(len(x)), -1),
    lambda x: torch.reshape(input=x.flatten(0, 1), shape=(len(x), -1)),
    lambda x: x.flatten(0, 1).unflatten(sizes=(len(x), -1), dim=0),
]
REFUSED = [
    lambda x: x.flatten(0, 1).cumsum(0).view(B, -1),
    lambda x: torch.cat([part.tanh() for part in x.flatten(0, 1).split(5)]).view(B, -1, 4),
    lambda x: x.flatten(0, 1).T.reshape(4, B, -1),
    lambda x: x.flatten(0, 1).view(B, 4, 4),
    lambda x: x.flatten(0, 1).view_as(torch.empty(B, 16)),
    lambda x: torch.cdist(x.flatten(0, 1), WEIGHT).view(B, -1),
    lambda x: x.flatten(0, 1).repeat_interleave(2, 0).view(B, -1, 4),
    lambda x: x.flatten(0, 1).T.reshape(-1).view(4, B, -1),
    lambda x: x.flatten(0, 1).clone().t_().reshape(4, B, -1),
    lambda x: x.flatten().view(-1, 12).view(B, -1),
    in_a_buffer,
    piece_by_piece,
]
IN_A_GRAPH = [
    lambda x: x.flatten(0, 1).max(1).values.view(B, -1),
    lambda x: torch.cat([part.sum(1) for part in x.flatten(0, 1).chunk(2)]).view(B, -1),
    lambda x: x.flatten().view(-1, 4).view(B, -1),
    lambda x: checkpointed(torch.sin, x.flatten(0, 1)).view(B, -1),
    lambda x: checkpointed(lambda x: x.sin().flatten(0, 1), x).view(B, -1),
    lambda x: checkpointed(lambda x: x.sin().flatten(0, 1).view(B, -1), x),
    lambda x: checkpointed(lambda flat: flat.sin().view(B, -1), x.flatten(0, 1)),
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


@pytest.mark.parametrize("function", [*JAGGED_AGAIN[:4], REFUSED[2], *IN_A_GRAPH])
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
    again = pickle.loads(pickle.dumps(flat))
    assert type(again) is torch.Tensor and torch.equal(again, wanted)
    assert torch.equal(copy.deepcopy(flat), wanted)


def flat_and_dense(lengths=LENGTHS):
    given = [x.detach() for x in sequences(lengths)]
    return njt.nested_tensor(given).flatten(0, 1), torch.cat(given)


def reused_buffer(flat):
    buffer = torch.zeros(12, 4)
    buffer += flat
    return buffer.zero_().view(B, -1)


def assigned_data(flat):
    flat = flat.clone()
    flat.data = flat.data[:2] * 2
    return torch.nn.Parameter(flat)


@pytest.mark.parametrize(
    "function",
    [
        lambda flat: F.linear(flat[torch.tensor([0, 2, 8])], torch.ones(12, 4)).view(B, B, 4),
        lambda flat: F.linear(flat, torch.ones(12, 4)).sum(0).view(B, 4),
        lambda flat: F.linear(flat[0], torch.ones(12, 4)).view(B, 4),
        lambda flat: flat.view(-1, 16).view(B, 4, 4),
        lambda flat: flat.new_ones(12).view(B, 4),
        lambda flat: flat.view(torch.int32),
        lambda flat: torch.nn.Embedding.from_pretrained(flat[:4].clone()).double().weight,
        lambda flat: torch.nn.Parameter(flat.clone()).view(B, -1),
        reused_buffer,
        assigned_data,
    ],
)
def test_what_cuts_no_tokens_acts_as_on_a_dense_tensor(function):
    assert_close(*map(function, flat_and_dense()))


def test_its_sizes_are_plain_numbers():
    flat, dense = flat_and_dense()
    file = io.BytesIO()
    torch.save([flat.shape[0], flat.size(0)], file)
    file.seek(0)
    assert torch.load(file) == [len(dense)] * 2


def test_a_deep_copy_remembers():
    flat, dense = flat_and_dense()
    assert_close(list(copy.deepcopy(flat).view(B, -1, 4)), list(dense.split(LENGTHS)))


def test_documents_are_not_cut_equally():
    a, b, c = (x.detach() for x in sequences())
    flat = njt.nested_tensor([[a, b], [c]]).flatten(0, 2)
    assert_close(list(flat.view(2, -1, 4)), [torch.cat([a, b]), c])


def test_a_transform_of_torch_func_follows_them():
    def loss(values):
        flat = njt.nested_tensor_from_jagged(values, lengths=LENGTHS).flatten()
        return flat.view(B, -1).mean(1).sum()

    def alone(values):
        return sum(each.mean() for each in values.split(LENGTHS))

    assert_close(*(torch.func.grad(each)(torch.ones(12)) for each in (loss, alone)))


def test_a_compiled_layer_takes_any_number_of_tokens():
    torch.compiler.reset()
    layer = torch.nn.Linear(4, 2)
    compiled = torch.compile(layer, backend="aot_eager")
    for lengths in (1, 2), (3, 4), LENGTHS:
        flat, dense = flat_and_dense(lengths)
        assert_close(compiled(flat), layer(dense))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_checks_each_input_against_its_own_batch_size(dynamic):
    torch.compiler.reset()
    cut = torch.compile(lambda flat, n: flat.view(n, -1) * 2, backend="aot_eager", dynamic=dynamic)
    flat, dense = flat_and_dense((5, 7))
    assert_close(cut(flat, B), dense.view(B, -1) * 2)
    with pytest.raises(RuntimeError, match="equal rows"):
        cut(flat_and_dense()[0], B)
