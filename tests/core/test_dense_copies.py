"""A view of each sequence that is a dense copy for the batch passes a write on."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt._torch.versions import TORCH_VERSION

VIEWS = [
    lambda x: x[:, 0],
    lambda x: x[:, -1][:, 1:],
    lambda x: x[:, 1:][:, 0, None],
    lambda x: x.select(1, 2),
    lambda x: x.narrow(1, 1, 2),
    lambda x: x[:, :3].unbind(1)[1],
    lambda x: x[:, :3].split([1, 2], 1)[1],
    lambda x: x[:, :1].squeeze(1),
    lambda x: x[:, 1:].flatten(0, 1),
    lambda x: x[:, 1:].reshape(-1),
    lambda x: x[:, 1:].flatten(1).flatten(),
]
MODES = [contextlib.nullcontext, torch.inference_mode]


def sequences():
    return [torch.randn(n, 2) for n in (3, 5, 4)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_change_to_either_side_reaches_the_other(view, mode):
    def run(x):
        part = view(x)
        part.mul_(2)
        x.add_(1)
        return part + 0

    with mode():
        wanted = sequences()
        x = njt.nested_tensor(wanted)
        assert_close(run(x), torch.cat([run(each[None]) for each in wanted]))
        assert_close(list(x), wanted)


@pytest.mark.parametrize("view", VIEWS[:5] + VIEWS[8:])  # autograd refuses a write to a piece
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_follows_the_write(view, compiled):
    def run(x):
        y = x * 1
        view(y).sin_()
        return y * y

    given = [x.requires_grad_() for x in sequences()]
    torch.compiler.reset()
    got = (torch.compile(run, backend="aot_eager") if compiled else run)(
        njt.as_nested_tensor(given)
    )
    wanted = torch.cat([run(x[None])[0] for x in given])
    assert_close(got.values(), wanted)
    assert_close(*(torch.autograd.grad(y.sum(), given) for y in (got, wanted)))


@pytest.mark.parametrize("mode", [*MODES, "grad"])
@pytest.mark.parametrize("crop", [lambda cache: cache, lambda cache: cache[:, :, :5]])
def test_windows_of_a_heads_first_cache_are_views(mode, crop):
    with contextlib.nullcontext() if mode == "grad" else mode():
        leaf = torch.randn(2, 3, 6, 2, requires_grad=mode == "grad")
        cache, wanted = crop(leaf * 1), crop(leaf * 1)
        windows = njt.narrow(cache, 2, [1, 3], [3, 2])
        parts = [wanted[0].narrow(1, 1, 3), wanted[1].narrow(1, 3, 2)]
        for each in windows, *parts:
            each.mul_(3)
        cache[:, :, 3] += 1
        wanted[:, :, 3] += 1
        assert_close([cache, *(windows + 0)], [wanted, *parts])
        if mode == "grad":
            sums = windows.square().sum(), sum(part.square().sum() for part in parts)
            assert_close(*(torch.autograd.grad(each, leaf) for each in sums))


def test_a_view_that_a_graph_returns_passes_a_write_on():
    wanted = sequences()
    x = njt.nested_tensor(wanted)
    torch.compile(lambda x: x[:, 0][:, 1:], backend="aot_eager")(x).zero_()
    for each in wanted:
        each[0, 1:] = 0
    assert_close(list(x), wanted)


def against_dense(function, requires_grad=False):
    """`function` on a batch whose lengths are equal, and on the dense tensor with its values."""
    given = [torch.randn(3, 2, dtype=torch.float64, requires_grad=requires_grad) for _ in range(4)]
    assert_close(function(njt.as_nested_tensor(given)), function(torch.stack(given)))


def first_token(x):
    return x[:, 0]


DENSE_VIEWS = [first_token, lambda x: x.flatten(0, 1), lambda x: x[:, 1:].flatten(0, 1)]


def by_backward(v):
    (v * v).sum().backward(inputs=[v])
    return v.grad


def by_method(v):
    (v * v).backward(torch.ones_like(v), inputs=[v])
    return v.grad


def twice(v):
    (gradient,) = torch.autograd.grad(v.sin().sum(), v, create_graph=True)
    return torch.autograd.grad(gradient, v, v)


@pytest.mark.parametrize("view", DENSE_VIEWS)
@pytest.mark.parametrize(
    "differentiate",
    [
        lambda v: torch.autograd.grad((v * v).sum(), v),
        lambda v: torch.autograd.grad(v.sum(), [v, v * 2], materialize_grads=True),
        lambda v: torch.autograd.functional.jacobian(torch.sin, v),
        lambda v: torch.autograd.functional.jacobian(torch.sin, v, vectorize=True),
        lambda v: torch.autograd.functional.hessian(lambda a: a.sin().sum(), v),
        lambda v: torch.func.grad(lambda a: (a * v.detach()).sum())(v),
        lambda v: torch.vmap(lambda a: a * v)(torch.ones(2)),
        lambda v: torch.autograd.gradcheck(torch.sin, v),
        lambda v: by_backward(v.detach().clone().requires_grad_()),
        by_backward,
        by_method,
        twice,
    ],
)
def test_a_dense_view_can_be_the_input_of_autograd(view, differentiate):
    against_dense(lambda x: differentiate(view(x * 1)), requires_grad=True)


def test_backward_from_a_dense_view_can_run_a_checkpoint_of_the_batch():
    def run(x):
        v = checkpoint(lambda x: x.softmax(1).sin(), x, use_reentrant=False).flatten(0, 1)
        by_view, by_batch = torch.autograd.grad(v * v, [v, x], torch.ones(12, 2).double())
        return by_view, list(by_batch)

    against_dense(run, requires_grad=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_again_on_the_view_that_it_saved(reentrant):
    given, weight = sequences(), torch.ones(2, requires_grad=True)
    x = njt.nested_tensor(given)
    loss = checkpoint(lambda v, w: (v[:] * w).sum(), x[:, 0], weight, use_reentrant=reentrant)
    x.fill_(3)  # dense PyTorch raises in backward
    loss.backward()
    assert_close(weight.grad, sum(each[0] for each in given))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_write_to_its_own_views(reentrant):
    def layer(x):
        y = x * 2
        y[:, 0] *= 3
        return y[:, 1].relu_().sum() + y.sum()

    def run(x):
        x = x.detach().requires_grad_()
        checkpoint(layer, x, use_reentrant=reentrant).backward()
        return list(x.grad)

    against_dense(run)


def write_then_read(x):
    y = x * 2
    y[:, 0].mul_(3)
    return y.square().sum(1)


def read_after_a_write(x):
    y = x * 2
    first, second = y[:, 0], y[:, 1]
    first.add_(1)
    y.mul_(3)
    return first * second


@pytest.mark.parametrize("function", [write_then_read, read_after_a_write])
@pytest.mark.parametrize("transform", ["export", "strict export", "grad", "compiled grad", "vmap"])
def test_a_transform_follows_the_write(function, transform):
    class Model(torch.nn.Module):
        def forward(self, values, offsets):
            return function(njt.nested_tensor_from_jagged(values, offsets))

    def alone(values):
        return torch.cat([function(each[None]) for each in values.split([3, 5, 4])])

    values, offsets = njt.nested_tensor(sequences()).packed()
    if transform.endswith("export"):
        program = torch.export.export(Model(), (values, offsets), strict=transform != "export")
        assert_close(program.module()(values, offsets), alone(values))
    elif transform.endswith("grad"):
        model = Model()
        grad = torch.func.grad(lambda values: model(values, offsets).sum())
        torch.compiler.reset()
        got = (grad if transform == "grad" else torch.compile(grad, backend="aot_eager"))(values)
        assert_close(got, torch.func.grad(lambda values: alone(values).sum())(values))
    else:
        many = torch.stack([values, values.cos()])
        assert_close(torch.vmap(Model(), (0, None))(many, offsets), torch.vmap(alone)(many))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "write",
    [
        lambda x, v: x[0].zero_(),
        lambda x, v: (x[0].zero_(), v.add_(1)),
        lambda x, v: x.flatten(0, 1).mul_(2),
        lambda x, v: v.apply_(abs),
        lambda x, v: v.data.mul_(2),
        lambda x, v: v.data[1:].zero_(),
        lambda x, v: njt.as_nested_tensor(v[:1]).zero_(),
        lambda x, v: njt.narrow(v, 1, 0, [1, 2, 0, 1]).zero_(),
        lambda x, v: setattr(v, "data", v.data * 2),
    ],
)
def test_every_route_of_a_write_reaches_both_sides(write, mode):
    def run(x):
        v = x[:, 0]
        write(x, v)
        return v + 0, list(x)

    with mode():
        against_dense(run)


@pytest.mark.parametrize("view", [first_token, lambda x: x[:, 1:].flatten(1)[:, 0]])
@pytest.mark.parametrize("detach", [torch.detach, lambda v: v.data])
def test_a_detached_view_follows_the_batch_and_frees_the_graph(view, detach):
    def run(x):
        y = x * 2
        v = view(y)
        kept = detach(v)
        kept.add_(1)
        y.mul_(3)
        return kept + 0, v + 0, list(y), list(torch.autograd.grad(v.sum(), x)[0])

    against_dense(run, requires_grad=True)
    scale = torch.ones(2, requires_grad=True) * 2
    alive = weakref.ref(scale)
    kept = detach(view(njt.nested_tensor(sequences(), requires_grad=True) * scale)).cpu()
    del scale
    gc.collect()
    assert alive() is None and not kept.requires_grad


@pytest.mark.parametrize("mode", MODES)
def test_values_of_the_windows_of_a_cache_hold_each_element_once(mode):
    with mode():
        cache, wanted = torch.zeros(2, 3, 5, 4), torch.zeros(2, 3, 5, 4)
        njt.narrow(cache, 2, 0, [2, 4]).values().add_(1)
        wanted[0, :, :2] = wanted[1, :, :4] = 1
        assert_close(cache, wanted)


@pytest.mark.parametrize("view", DENSE_VIEWS)
@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_a_transformed_function_may_return_a_dense_view(view, jacobian):
    dense = torch.randn(4, 3, 2)
    got = jacobian(lambda x: view(njt.as_nested_tensor(x.sin())))(dense)
    assert_close(got, jacobian(lambda x: view(x.sin()))(dense))


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(tmp_path / "s"), 1), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


TRANSFERS = {
    "scatter": lambda to, sent, **options: dist.scatter(to, [sent], **options),
    "gather": lambda to, sent, **options: dist.gather(sent, [to], **options),
    "all_gather": lambda to, sent, **options: dist.all_gather([to], sent, **options),
    "all_gather_into_tensor": dist.all_gather_into_tensor,
    "all_to_all_single": dist.all_to_all_single,
    "reduce_scatter": lambda to, sent, **options: dist.reduce_scatter(to, [sent], **options),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", TRANSFERS)
def test_a_collective_writes_through_or_raises(one_rank, name, is_async):
    x = njt.nested_tensor([torch.zeros(3), torch.zeros(2)])
    if TORCH_VERSION < (2, 13) or name not in ("scatter", "reduce_scatter"):
        with pytest.raises(RuntimeError, match=r"dist\.\w+: .* shape \[2\] is a view"):
            TRANSFERS[name](x[:, 0], torch.tensor([1.0, 2.0]), async_op=is_async)
        assert x.tolist() == [[0, 0, 0], [0, 0]]
    else:
        TRANSFERS[name](x[:, 0], torch.tensor([1.0, 2.0]), async_op=is_async)
        assert x.tolist() == [[1, 0, 0], [2, 0]]


@pytest.mark.parametrize("transfer", TRANSFERS.values(), ids=TRANSFERS)
def test_a_collective_sends_what_the_batch_holds_now(one_rank, transfer):
    x, received = njt.nested_tensor([[1.0, 0, 0], [2, 0]]), torch.zeros(2)
    first = x[:, 0]
    x.mul_(3)
    transfer(received, first)
    assert received.tolist() == [3, 6]
