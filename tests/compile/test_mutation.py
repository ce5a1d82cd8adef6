"""Changes in place, custom Functions, checkpoints and autocast, traced with their backward."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt._torch.dynamo import COMPILES_TRACKED_CHANGES_TO_INPUTS
from tests.support import (
    LAYOUTS,
    Block,
    Reversed,
    Square,
    assert_like_dense,
    assert_sequences,
    on_each,
    packed,
    sequences,
    strided,
)

WHOLE = COMPILES_TRACKED_CHANGES_TO_INPUTS  # or such a change breaks the graph


def compiled(fn, backend="aot_eager", fullgraph=True):
    return torch.compile(fn, backend=backend, fullgraph=fullgraph)


CHANGES = {
    "mul_": lambda y, x: y.mul_(3),
    "view": lambda y, x: y.unflatten(-1, (2, 4)).mT.mul_(3),
    "fill_": lambda y, x: y[..., ::2].fill_(1),
    "copy_": lambda y, x: y.mT.copy_(x.sin().mT),
    "slice": lambda y, x: y[:, 1:].add_(x[:, :-1]),
    "index_put_": lambda y, x: y.index_put_(
        (torch.tensor([0]), torch.tensor([1])), y.new_tensor(5.0)
    ),
}


def on_each_sequence(name):
    """`index_put_` names sequence 0 of the batch, which is the one of length 2."""
    return lambda y, x: CHANGES[name](y, x) if name != "index_put_" or y.shape[1] == 2 else None


@pytest.fixture(autouse=True)
def scalar_outputs():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield


@pytest.mark.parametrize("name", CHANGES)
def test_change_to_an_intermediate(name):
    def run(change):
        def fn(x):
            y = x * 2
            change(y, x)
            return y.sin()

        return fn

    assert_like_dense(compiled(run(CHANGES[name])), run(on_each_sequence(name)))


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("build", LAYOUTS)
def test_change_to_an_input(name, build):
    y, expected = build(sequences()), sequences()
    compiled(lambda y, x: CHANGES[name](y, x).sum())(y, packed(sequences(seed=1)))
    for part, other in zip(expected, sequences(seed=1)):
        on_each_sequence(name)(part[None], other[None])
    assert_sequences(y, expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "aot_eager") for name in CHANGES), ("mul_", "inductor")],
)
def test_change_to_an_input_that_requires_grad(name, backend):
    def run(change, wrapper):
        inner = wrapper(lambda y, x: (change(y, x), y.sin())[1])

        def fn(x):
            y = x * 2
            view = y.mT
            return inner(y, x) + y * view.mT

        return fn

    assert_like_dense(
        run(
            CHANGES[name],
            lambda fn: compiled(fn, backend, fullgraph=WHOLE and backend != "inductor"),
        ),
        run(on_each_sequence(name), lambda fn: fn),
    )


@pytest.mark.parametrize("inner", [lambda y: y.mul_(2), lambda y: y.mul_(2).sin()])
def test_change_to_an_input_with_gaps_that_requires_grad(inner):
    def run(inner):
        def fn(x):
            y = x * 2
            return inner(y[:, 1:]).sum(1, keepdim=True) * y

        return fn

    assert_like_dense(run(compiled(inner, fullgraph=WHOLE)), run(inner))


def rows(y):
    return y.values() if isinstance(y, njt.JaggedTensor) else y[0]


# Out of place, masked_fill gives a contiguous result whatever the strides of its input.
FILLS = {
    "itself": lambda y: y.masked_fill_(y > 0, 1),
    "transposed": lambda y: y.mT.masked_fill_(y.mT > 0, 1),
    "values": lambda y: rows(y).masked_fill_(rows(y) > 0, 1),
    "transposed values": lambda y: rows(y).T.masked_fill_(rows(y).T > 0, 1),
}


@pytest.mark.parametrize("name", FILLS)
@pytest.mark.parametrize("build", [packed, strided])
@pytest.mark.parametrize("target", ["input", "result"])
def test_a_change_that_a_graph_makes_with_other_strides(name, build, target):
    def inner(y):
        y = y if target == "input" else y.clone()
        FILLS[name](y)
        return y

    graph = compiled(inner, fullgraph=WHOLE or target == "result")
    check = partial(assert_like_dense, lambda x: graph(x * 2), lambda x: inner(x * 2), build=build)
    unseen = (name, build) in (("values", strided), ("transposed values", packed))
    if unseen and target == "input" and WHOLE and torch.__version__ >= "2.14":
        with pytest.raises(AssertionError, match="wrapped outputs"):  # see docs/limits.md
            check()
    elif "values" in name and target == "input" and not WHOLE:
        with pytest.raises(Exception, match="Use the out-of-place op"):
            check()
    else:
        check()
        check(lengths=(4,))


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="cannot copy into a dense slice of data-dependent size"
)
def test_assigning_the_only_sequence_of_a_strided_batch():
    value = sequences((4,), seed=1)[0]

    def fn(x):
        y = x.clone()
        y[-1] = value
        return y

    assert_like_dense(compiled(fn), fn, build=strided, lengths=(4,))


def test_inductor_says_what_to_do_about_that_in_a_full_graph():
    y = packed(sequences()).requires_grad_() * 1
    with pytest.raises(Exception, match="Use the out-of-place op"):
        compiled(lambda y: y.mul_(2).sin(), "inductor")(y)
    assert_sequences(y, sequences())


@pytest.mark.parametrize("view", [lambda y: y.values(), lambda y: y[0]])
@pytest.mark.parametrize("tracked", ["the input", "the operand"])
def test_inductor_says_what_to_do_about_a_change_through_a_dense_view(view, tracked):
    y = packed(sequences()).requires_grad_(tracked == "the input") * 1
    operand = torch.ones(8, dtype=y.dtype, requires_grad=tracked == "the operand")
    with pytest.raises(Exception, match=r"through a dense view.*Use the out-of-place op"):
        compiled(lambda y: view(y).add_(operand).sum(), "inductor")(y)
    assert_sequences(y, sequences())


def test_inductor_takes_such_a_change_if_it_is_untracked():
    y = packed(sequences()).requires_grad_() * 1
    compiled(torch.no_grad(lambda y: y.values().mul_(2).sum()), "inductor")(y)
    assert_sequences(y, [2 * part for part in sequences()])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_result_that_is_a_view_shares_memory(backend):
    x = packed(sequences())
    compiled(lambda x: x.unflatten(-1, (2, 4)), backend)(x).mul_(2)
    assert_sequences(x, [2 * part for part in sequences()])


@pytest.mark.parametrize("change_the_view", [True, False])
@pytest.mark.parametrize("source", ["jagged", "values"])
def test_changing_such_a_view_or_its_base(change_the_view, source):
    of_batch = compiled(lambda y: y.mT)
    of_values = compiled(lambda v, o: njt.nested_tensor_from_jagged(v, o).mT)

    def run(transpose):
        def fn(x):
            y = x * 2
            view = transpose(y)
            (view if change_the_view else y).mul_(3)
            return y * view.mT

        return fn

    transpose = of_batch if source == "jagged" else lambda y: of_values(y.values(), y.offsets())
    assert_like_dense(run(transpose), run(lambda y: y.mT))


SIBLINGS = {
    "slices": lambda y: (y[:, 1:], y[:, :-1]),
    "a view and its base": lambda y: (y, y[..., 2:]),
    "values": lambda y: (y.mT, rows(y)),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_results_that_share_memory(name):
    def run(inner):
        return lambda x: sum(t.square().sum() for t in inner(x))

    def inner(x):
        return SIBLINGS[name](x.cumsum(1))

    parts = [part.requires_grad_() for part in sequences()]
    got, wanted = run(compiled(inner))(packed(parts)), sum(run(inner)(p[None]) for p in parts)
    assert_close([got, *grad(got, parts)], [wanted, *grad(wanted, parts)])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_untracked_change_to_one_of_them(backend):
    graph = compiled(lambda x: SIBLINGS["a view and its base"](x * 2), backend)
    base, view = graph(njt.nested_tensor(sequences(), requires_grad=True))
    with torch.no_grad():
        base.mul_(2)
    assert_sequences(view, [4 * part[:, 2:] for part in sequences()])


def test_inputs_that_share_memory():
    def fn(y, view):
        y.mul_(2)
        return view.sin()

    for pair in (lambda x: (x, x.mT), lambda x: (x, x.values()), lambda x: (x.values(), x)):
        x = packed(sequences())
        assert_close(compiled(fn)(*pair(x)).sum(), (2 * torch.cat(sequences())).sin().sum())
        assert_sequences(x, [2 * part for part in sequences()])
    for pair in (lambda x, y: (x, y.mT), lambda x, y: (x, y.values())):
        x, graph = packed(sequences()), compiled(fn)
        graph(*pair(x.clone(), x.clone()))  # traced on separate ones
        assert_close(graph(*pair(x, x)).sum(), (2 * torch.cat(sequences())).sin().sum())
    x = packed(sequences())
    read_only = compiled(lambda x, view, values: x * view.mT + values.sum() * 0)
    assert_sequences(read_only(x, x.mT, x.values()), [part * part for part in sequences()])


@pytest.mark.parametrize("function", [Square, Reversed])
def test_a_custom_function_keeps_its_backward(function):
    def fn(x):
        return function.apply(x.sin()) * x

    assert_like_dense(compiled(fn), fn)


def test_checkpoint():
    block = Block()
    graph = compiled(lambda x: checkpoint(block, x.sin(), use_reentrant=False).softmax(1))
    assert_like_dense(graph, lambda x: block(x.sin()).softmax(1), parameters=block.parameters())


def test_autocast():
    layer, parts = nn.Linear(8, 8), sequences(dtype=torch.float32)

    def fn(x):
        with torch.autocast("cpu"):
            return layer(x).relu()

    x = njt.nested_tensor(parts, requires_grad=True)
    result = compiled(fn)(x)
    assert_sequences(result, [fn(part) for part in parts])
    result.sum().backward()
    assert_sequences(x.grad, [torch.func.grad(lambda t: fn(t).sum())(part) for part in parts])


def add_the_previous(x):
    y = x * 3
    y[:, 1:] += x[:, :-1]
    return y


def scale_a_flattened_slice(x):
    y = x * 3
    y[:, 1:].flatten(1).mul_(2)
    return y


def scale_it_after_a_break(x):
    y = x * 3
    flat = y[:, 1:].flatten(1)
    torch._dynamo.graph_break()
    flat.mul_(2)
    torch._dynamo.graph_break()
    return y * 1


@pytest.mark.parametrize("fn", [add_the_previous, scale_a_flattened_slice, scale_it_after_a_break])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("captures", [False, True])
def test_a_change_to_a_slice_of_an_intermediate(fn, backend, captures):
    graph = torch.compile(fn, backend=backend)
    with torch._dynamo.config.patch(capture_scalar_outputs=captures):
        assert_like_dense(graph, fn)
        assert_sequences(graph(packed(sequences())), on_each(fn, sequences()))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_untracked_change_in_a_graph_is_noticed(backend):
    double = compiled(lambda x: x.mul_(2).sum(), backend)
    x, weight = packed(sequences()), torch.ones(8, dtype=torch.float64, requires_grad=True)
    product = x * weight
    double(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.filterwarnings("ignore:.*so it runs eagerly")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_backward_does_not_repeat_a_change_to_an_untracked_input(backend):
    x, weight = packed(sequences()), torch.ones(8, dtype=torch.float64, requires_grad=True)
    compiled(lambda x: (x.mul_(2) * weight).sum(), backend)(x).backward()
    assert_close(weight.grad, 2 * torch.cat(sequences()).sum(0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_that_stands_for_a_view_follows_a_graph(mode):
    def fn(x, double):
        y = x * 1
        flat = y[:, 1:].flatten(1)
        double(flat)
        double(y)
        return torch.cat([flat, y.flatten(1)], 1)

    def double(x):
        x.mul_(2)

    with mode():
        expected = on_each(lambda x: fn(x, double), sequences())
        assert_sequences(fn(packed(sequences()), compiled(double, "inductor")), expected)


def test_a_returned_copy_has_followed_its_base():
    def fn(x):
        y = x * 1
        flat = y[:, 1:].flatten(1)
        y.mul_(2)
        return flat

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_like_dense(compiled(fn), fn)
