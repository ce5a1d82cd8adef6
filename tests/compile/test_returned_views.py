"""Results of a graph that share memory with an input or each other, and are changed afterwards."""

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt._torch.dynamo import COMPILES_TRACKED_CHANGES_TO_INPUTS
from tests.support import LENGTHS, Reversed, assert_sequences, offsets_of, packed, sequences

from_jagged = njt.nested_tensor_from_jagged
OFFSETS = offsets_of(LENGTHS)


def compiled(fn, backend="aot_eager"):
    return torch.compile(fn, backend=backend, fullgraph=True)


@pytest.fixture(autouse=True)
def compiler_flags():
    with (
        torch._dynamo.config.patch(capture_scalar_outputs=True),
        torch._functorch.config.patch(donated_buffer=False),  # backward runs several times
    ):
        yield


def rows(tensor):
    return tensor.values() if isinstance(tensor, njt.JaggedTensor) else tensor


def jagged(values):
    return from_jagged(values, OFFSETS)


def untracked(view):
    with torch.no_grad():
        return view()


FIRST = slice(0, LENGTHS[0])
LAST = slice(sum(LENGTHS[:-1]), None)

# What the graph takes, the graph, and the same on the dense rows of all the sequences.
VIEWS = {
    "values": (jagged, lambda x: [x.values()], lambda v: [v[:]]),
    "sequences": (jagged, lambda x: [x[0], x[-1]], lambda v: [v[FIRST], v[LAST]]),
    "columns": (jagged, lambda x: [x.mT[:, 2:].mT], lambda v: [v[:, 2:]]),
    "properties": (jagged, lambda x: [x.mH.mH.values().T.H], lambda v: [v[:]]),
    "by sizes": (
        jagged,
        lambda x: [x.view(x.size(0), x.size(1), 2, 4).view(x.shape)],
        lambda v: [v[:]],
    ),
    "built inside": (lambda v: v, lambda v: [jagged(v[:, 1:])], lambda v: [v[:, 1:]]),
    "a result and its values": (
        jagged,
        lambda x: [y := x * 2, y.values()],
        lambda v: [y := v * 2, y[:]],
    ),
    "values and their batch": (
        lambda v: v,
        lambda v: [y := v * 2, jagged(y)],
        lambda v: [y := v * 2, y[:]],
    ),
    "two that overlap": (
        jagged,
        lambda x: [(y := x * 2)[..., 2:], y[..., :5]],
        lambda v: [(y := v * 2)[:, 2:], y[:, :5]],
    ),
    "changed inside": (
        jagged,
        lambda x: [(y := x * 2).values(), y.add_(1)[..., 1:].mul_(2)],
        lambda v: [(y := v * 2)[:], y.add_(1)[:, 1:].mul_(2)],
    ),
}


def after_a_change(take, graph, changed, source_requires_grad=True):
    """All the tensors and gradients, once the input (0) or a result has been scaled in place."""
    source = torch.cat(sequences()).requires_grad_(source_requires_grad)
    scale = torch.tensor(3.0, dtype=source.dtype, requires_grad=True)
    tensors = [x := take(source + 1), *graph(x)]
    tensors[changed].mul_(scale)
    leaves = [source, scale] if source_requires_grad else [scale]
    gradients = [
        grad(rows(t).sin().sum(), leaves, retain_graph=True, materialize_grads=True)
        for t in tensors
        if t.requires_grad
    ]
    return [rows(t) for t in tensors], gradients


@pytest.mark.parametrize("source_requires_grad", [True, False])
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in VIEWS),
        ("values", "inductor"),
        ("two that overlap", "inductor"),
    ],
)
def test_a_change_reaches_every_value_and_gradient(name, backend, source_requires_grad):
    take, fn, dense = VIEWS[name]
    graph = compiled(fn, backend)
    for changed in (0, 1, -1):
        assert_close(
            after_a_change(take, graph, changed, source_requires_grad),
            after_a_change(lambda v: v, dense, changed, source_requires_grad),
        )


@pytest.mark.skipif(
    not COMPILES_TRACKED_CHANGES_TO_INPUTS, reason="it breaks the graph at such a change"
)
def test_a_changed_input_and_its_views_are_no_copies():
    graph = compiled(lambda x: [x.mul_(2), x.values()[:, 1:]])
    for changed in (0, 1, 2):
        assert_close(
            after_a_change(jagged, graph, changed),
            after_a_change(lambda v: v, lambda v: [v.mul_(2), v[:, 1:]], changed),
        )
    x = jagged(torch.cat(sequences()).requires_grad_() * 1)
    assert graph(x)[0] is x


def test_a_slice_of_each_sequence():
    x = packed(sequences())
    compiled(lambda x: x[:, 1:])(x).zero_()
    assert_sequences(x, [torch.cat([part[:1], 0 * part[1:]]) for part in sequences()])


def test_a_view_keeps_the_grad_mode_that_it_was_taken_in():
    graph = compiled(lambda x: [x.values().detach(), untracked(lambda: x.values()), x.values()])
    source = torch.cat(sequences()).requires_grad_()
    detached, without_grad, tracked = graph(jagged(source * 2))
    assert not detached.requires_grad and without_grad.grad_fn is None
    assert_close(grad(tracked.sum(), source)[0], torch.full_like(source, 2))
    assert torch.is_grad_enabled()


def test_offsets_that_the_graph_changes_afterwards():
    def fn(values, offsets):
        x = from_jagged(values, offsets)
        offsets[1] = 1
        return x

    assert compiled(fn)(torch.arange(3.0), torch.tensor([0, 2, 3])).tolist() == [[0, 1], [2]]


def test_a_view_whose_shape_the_graph_changes_afterwards():
    def fn(x):
        y = x * 2
        return y, y.values().t_()

    y, transposed = compiled(fn)(packed(sequences()))
    assert_sequences(y, [2 * part for part in sequences()])
    assert_close(transposed, 2 * torch.cat(sequences()).T)


def test_a_torch_nested_view():
    source = torch.cat(sequences()).requires_grad_()
    x = jagged(source * 2)
    nested = compiled(lambda x: x.to_torch())(x)
    back = compiled(lambda nested: njt.from_torch(nested))(nested)
    x.mul_(3)
    assert_sequences(back, [6 * part for part in sequences()])
    assert_close(grad(back.sum(), source)[0], torch.full_like(source, 6))


# The graph, and the sign of its result's gradient.
OPAQUE_VIEWS = {
    "function": (lambda x: Reversed.apply(x), -1),
    "function on values": (lambda x: Reversed.apply(x.values()), -1),
    "values of a function": (lambda x: Reversed.apply(x).values(), -1),
    "checkpoint": (lambda x: checkpoint(lambda y: y.values(), x, use_reentrant=False), 1),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "aot_eager") for name in OPAQUE_VIEWS), ("function on values", "inductor")],
)
def test_a_view_that_cannot_be_taken_again_is_right_until_a_change_and_then_loud(name, backend):
    fn, sign = OPAQUE_VIEWS[name]
    graph, source = compiled(fn, backend), torch.cat(sequences()).requires_grad_()
    view = graph(jagged(source * 2))
    assert_close(rows(view), source * 2)
    assert_close(grad(view.sum(), source)[0], torch.full_like(source, 2 * sign))
    for changed in (0, 1):
        with pytest.raises(RuntimeError, match="view"):
            after_a_change(jagged, lambda x: [graph(x)], changed)


@pytest.mark.parametrize("changed", [0, 1])
def test_such_a_view_is_loud_too_if_the_change_brings_the_first_gradient(changed):
    graph = compiled(OPAQUE_VIEWS["checkpoint"][0])
    with pytest.raises(RuntimeError, match="view"):
        after_a_change(jagged, lambda x: [graph(x)], changed, source_requires_grad=False)


def test_such_a_view_of_a_changed_input_is_refused():
    x = packed(sequences())
    with pytest.raises(RuntimeError, match="Return a clone"):
        compiled(lambda x: OPAQUE_VIEWS["checkpoint"][0](x.mul_(2)))(x)
    assert_sequences(x, sequences())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot store these graphs")
def test_compiling_ahead_of_time_refuses_a_returned_view():
    x = packed(sequences())
    stored = compiled(lambda x: x.sin(), "inductor").aot_compile(((x,), {}))
    assert_sequences(stored(x), [part.sin() for part in sequences()])
    with pytest.raises(RuntimeError, match="Return a clone"):
        compiled(lambda x: x.values(), "inductor").aot_compile(((x,), {}))


WEIGHT = torch.eye(8, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("fn", "changed"),
    [
        (lambda x: x.softmax(1), 1),
        (lambda x: x.softmax(1).values(), 1),
        (lambda x: x @ WEIGHT, 0),
    ],
)
@pytest.mark.parametrize("tracked", [True, False])
def test_a_change_to_what_backward_needs_raises(fn, changed, backend, tracked):
    x = packed(sequences()).requires_grad_() * 1
    tensors = x, compiled(fn, backend)(x)
    with torch.set_grad_enabled(tracked):
        tensors[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        tensors[1].sum().backward()


def test_a_change_to_what_backward_does_not_need_is_fine():
    parts = [part.requires_grad_() for part in sequences()]
    x = packed(parts) * 1
    result = compiled(lambda x: x.softmax(1) + 1, "inductor")(x)
    x.zero_()
    wanted = sum((2 * (part.softmax(0) + 1)).sin().sum() for part in parts)
    assert_close(grad(result.mul_(2).sin().sum(), parts), grad(wanted, parts))
