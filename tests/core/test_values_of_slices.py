"""`values()`, `offsets()` and `to_torch()` of a slice describe the slice."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt

LENGTHS = 3, 5, 2
# Each with what it leaves of a list of dense sequences.
SLICES = {
    "the tails": (lambda x: x[:, 1:], lambda parts: [part[1:] for part in parts]),
    "the heads": (lambda x: x[:, :-1], lambda parts: [part[:-1] for part in parts]),
    "a step": (lambda x: x[:, ::2], lambda parts: [part[::2] for part in parts]),
    "some sequences": (lambda x: x[::2], lambda parts: parts[::2]),
    "twice": (lambda x: x[:, 1:][1:], lambda parts: [part[1:] for part in parts[1:]]),
}
each_slice = pytest.mark.parametrize(("cut", "cut_dense"), SLICES.values(), ids=SLICES)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def sequences(grad=False):
    return [torch.randn(n, 2, dtype=torch.float64, requires_grad=grad) for n in LENGTHS]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


@each_slice
@pytest.mark.parametrize("passed", [lambda x: x, through_a_file, copy.deepcopy, torch.detach])
def test_they_hold_the_slice_alone(cut, cut_dense, passed):
    parts = sequences()
    x, want = passed(cut(njt.nested_tensor(parts))), cut_dense(parts)
    assert_close(x.values(), torch.cat(want))
    assert_close(x.mT.values(), torch.cat(want).mT)
    assert x.offsets().tolist() == [sum(map(len, want[:n])) for n in range(len(want) + 1)]
    assert_close(x.to_torch().sum(), torch.cat(want).sum())
    assert_close(list(x.to_torch().unbind()), want)
    assert_close(list(njt.nested_tensor_from_jagged(x.values(), x.offsets())), want)
    for stored in through_a_file(x.values()), pickle.loads(pickle.dumps(x.values())):
        assert type(stored) is torch.Tensor and torch.equal(stored, torch.cat(want))


def test_gaps_that_the_user_built_stay():
    buffer = torch.arange(7.0)
    x = njt.nested_tensor_from_jagged(buffer, [1, 4, 7], [2, 3])
    for same in x, through_a_file(x), x[:, :]:
        assert_close(same.values(), buffer)
        assert same.offsets().tolist() == [1, 4, 7]
    assert x.values().data_ptr() == x.to_torch().values().data_ptr() == buffer.data_ptr()
    assert x[:, 1:].values().tolist() == [2, 5, 6] and x[:, 1:].offsets().tolist() == [0, 1, 3]


def test_a_saved_slice_still_views_its_base():
    x = njt.nested_tensor([[1, 2, 3], [4, 5]])
    base, tails = through_a_file((x, x[:, 1:]))
    tails.zero_()
    assert base.tolist() == [[1, 0, 0], [4, 0]]


WRITES = {
    "a method": lambda t: t.mul_(3),
    "a view": lambda t: t[:, 1].mul_(3),
    "a view of a view": lambda t: t.mT[0].neg_(),
    "assignment": lambda t: t.__setitem__((..., 0), 7),
}


@each_slice
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_reaches_the_base(cut, cut_dense, write, mode):
    leaves = sequences(grad=True)
    with mode():
        x, want = njt.as_nested_tensor(leaves) * 1, [leaf * 1 for leaf in leaves]
        write(cut(x).values())
        for part in cut_dense(want):
            write(part)
    assert_close(list(x), want)
    if mode is torch.enable_grad:
        got = torch.autograd.grad(x.sin().sum(), leaves)
        assert_close(got, torch.autograd.grad(torch.cat(want).sin().sum(), leaves))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_values_follow_the_base(mode):
    with mode():
        x = njt.nested_tensor([[1, 2, 3], [4, 5]])
        values = x[:, 1:].values()
        x.mul_(2)
        assert values.tolist() == [4, 6, 10]


def test_a_batch_that_is_built_on_the_values_is_a_view_too():
    x = njt.nested_tensor([[1, 2, 3], [4, 5]])
    tails = x[:, 1:]
    again = njt.nested_tensor_from_jagged(tails.values(), tails.offsets())
    again.mul_(2)
    assert x.tolist() == [[1, 4, 6], [4, 10]]
    x.add_(1)
    assert again.tolist() == [[5, 7], [11]]
    assert compiled(lambda y: y.sum(1))(again).tolist() == [12, 11]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("where", ["inside", "after", "before"])
def test_a_write_reaches_the_base_beside_a_compiled_graph(where, backend):
    x = njt.nested_tensor([[1.0, 2.0, 3.0], [4.0, 5.0]])
    if where == "inside":
        compiled(lambda tails: tails.values()[:2].mul_(2).sum(), backend)(x[:, 1:])
    elif where == "after":
        compiled(lambda tails: tails.values(), backend)(x[:, 1:])[:2].mul_(2)
    else:
        compiled(lambda values: values[:2].mul_(2).sum(), backend)(x[:, 1:].values())
    assert x.tolist() == [[1, 4, 6], [4, 5]]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_gradients_of_a_compiled_graph(backend):
    def loss(x, tails, values):
        return (tails.values().sin() * values).sum() + (x * values[0]).sum() + tails.offsets()[1]

    leaves = sequences(grad=True)
    x, flat = njt.as_nested_tensor(leaves), torch.cat([leaf[1:] for leaf in leaves])
    got = compiled(loss, backend)(x, x[:, 1:], x[:, 1:].values())
    want = (flat.sin() * flat).sum() + (torch.cat(leaves) * flat[0]).sum() + 2
    assert_close(got, want)
    assert_close(torch.autograd.grad(got, leaves), torch.autograd.grad(want, leaves))


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, t: t * 2)


@pytest.mark.parametrize("use", [Doubled.apply, lambda t: t * 2, compiled(lambda t: t * 2)])
def test_the_values_can_become_a_leaf(use):
    values = njt.nested_tensor(sequences())[:, 1:].values().requires_grad_()
    use(values).sum().backward()
    assert_close(values.grad, torch.full((7, 2), 2.0).double())
    assert repr(copy.deepcopy(values)).startswith("tensor(")


def test_under_torch_func_and_a_checkpoint():
    def loss(flat):
        return njt.nested_tensor_from_jagged(flat, [0, 3, 5])[:, 1:].values().square().sum()

    flat = torch.randn(5, requires_grad=True)
    want = 2 * flat * torch.tensor([0, 1, 1, 0, 1])
    assert_close(torch.func.grad(loss)(flat), want)
    assert_close(torch.autograd.grad(checkpoint(loss, flat, use_reentrant=False), flat)[0], want)
    values = njt.nested_tensor([[1, 2, 3], [4, 5]])[:, 1:].values()
    assert torch.vmap(lambda n: n * values)(torch.tensor([1, 2]))[1].tolist() == [4, 6, 10]


def test_a_write_that_pytorch_does_not_count_arrives_or_is_refused():
    x = njt.nested_tensor([[1, 2, 3], [4, 5]])
    values = x[:, 1:].values()
    values.data.neg_()
    assert x.tolist() == [[1, -2, -3], [4, -5]] and f"{values[0]:d}" == "-2"
    for array in values.numpy(), np.asarray(values):
        assert array.tolist() == [-2, -3, -5]
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
