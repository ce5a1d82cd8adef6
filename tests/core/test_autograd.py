import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import njt
from njt.ops.autograd import STRIDES_WARNING
from tests.support import (
    LAYOUTS,
    LENGTHS,
    Block,
    Reversed,
    Square,
    assert_like_dense,
    assert_sequences,
    gapped,
    offsets_of,
    packed,
    sequences,
)

every_layout = pytest.mark.parametrize("build", LAYOUTS)


def leaf(build=packed):
    return build(sequences()).detach().requires_grad_()


@every_layout
@pytest.mark.parametrize("is_leaf", [False, True])
def test_block_trains(build, is_leaf):
    block = Block()
    assert_like_dense(block, build=build, parameters=block.parameters(), leaf=is_leaf)


@every_layout
def test_gradients_accumulate_in_a_leaf_without_warnings(build):
    x = leaf(build)
    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.filterwarnings("ignore", STRIDES_WARNING)  # pytest drops njt's own filter
            for _ in range(3):
                (x * x).backward(torch.ones_like(x))
    finally:
        torch.set_warn_always(warned_always)
    assert_sequences(x.grad, [6 * part for part in sequences()])


def test_gaps_get_zero_gradient():
    values = torch.tensor([torch.nan, 1.0, 2.0, torch.nan, 3.0], requires_grad=True)
    x = njt.nested_tensor_from_jagged(values, [1, 4, 5], [2, 1])
    (x.sqrt() * Square.apply(x)).sum().backward()
    assert_close(values.grad, (2.5 * values.detach() ** 1.5).nan_to_num(0))


def test_gradient_of_other_lengths_is_refused():
    with pytest.raises(RuntimeError, match="sequence 0 has length 2 in one batch and 5"):
        (leaf() * 2).backward(packed(sequences((5, 2, 0, 3))))


@every_layout
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: Square.apply(Square.apply(x.sin())).cos(),
        lambda x: Reversed.apply(x) * x,
        lambda x: Square.apply(x.transpose(1, 2)).transpose(1, 2) + x,
        lambda x: Square.apply((x @ x.mT).mT).softmax(-1) @ x,
    ],
)
def test_custom_functions(build, fn):
    assert_like_dense(fn, build=build)


def test_custom_function_with_an_unused_output():
    class Two(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first * 2 + second * 3

    assert_like_dense(lambda x: Two.apply(x)[0])


def test_custom_function_that_modifies_its_input_and_saves_its_output():
    class ExpInPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.exp_())
            ctx.save_for_backward(x)
            return x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    def fn(x):
        y = x * 2
        return ExpInPlace.apply(y) + y

    assert_like_dense(fn)


def changes_itself(x):
    y = x * 2
    y.mul_(3)
    y += x
    return Square.apply(y.relu_())


def changes_through_a_view(x):
    y = x * 2
    y.unflatten(-1, (2, 4)).transpose(-1, -2).mul_(3)
    return y.sin() + Square.apply(y)


def changes_under_a_view(x):
    y = Square.apply(x)
    view = y.unflatten(-1, (2, 4))
    y.mul_(3)
    return Square.apply(view).flatten(-2) + y


def changes_through_a_slice(x):
    y = x * 2
    y[:, 1::2].mul_(x[:, 1::2])
    return Square.apply(y)


def comes_to_require_grad(x):
    y = torch.zeros_like(x)
    view = y.mT
    y.add_(x)
    return Square.apply(view).mT


@every_layout
@pytest.mark.parametrize(
    "fn",
    [
        changes_itself,
        changes_through_a_view,
        changes_under_a_view,
        changes_through_a_slice,
        comes_to_require_grad,
    ],
)
def test_changes_in_place(build, fn):
    assert_like_dense(fn, build=build)


def test_change_in_place_leaves_the_gaps_alone():
    values = torch.arange(5.0)
    njt.nested_tensor_from_jagged(values, [1, 4, 5], [2, 1]).mul_(10)
    assert values.tolist() == [0, 10, 20, 3, 40]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT, lambda x: x.values()])
def test_leaf_cannot_change_in_place(view):
    x = leaf()
    with pytest.raises(RuntimeError, match=r"leaf|view"):
        view(x).add_(1)
    assert_sequences(x, sequences())


@pytest.mark.parametrize("use", [torch.sin, Square.apply])
@pytest.mark.parametrize("view", [lambda y: y, torch.detach, lambda y: y.mT, lambda y: y.values()])
@pytest.mark.parametrize("make", [lambda x: x * 2, Square.apply])
def test_change_to_a_saved_tensor_is_detected(use, view, make):
    y = make(leaf())
    result = use(y)
    with torch.no_grad():
        view(y).add_(1)
    with pytest.raises(RuntimeError, match=r"inplace|in place"):
        result.sum().backward()


def test_change_through_values_reaches_rules():
    def fn(x):
        y = x * 2
        y.values().mul_(3)
        return y * y

    assert_like_dense(fn, lambda x: (x * 6) ** 2)


def test_change_through_values_is_loud_in_a_custom_function():
    y = leaf() * 2
    y.values().mul_(3)
    with pytest.raises(RuntimeError, match="through a dense view"):
        Square.apply(y).sum().backward()

    y = packed(sequences())
    y.values().mul_(torch.ones((), requires_grad=True))
    with pytest.raises(RuntimeError, match="through a dense view"):
        Square.apply(y)


def test_a_view_of_a_parameter_outlives_optimizer_steps():
    values = nn.Parameter(torch.ones(3))
    x = njt.nested_tensor_from_jagged(values, [0, 1, 3])
    optimizer = torch.optim.SGD([values], 0.25)
    for _ in range(2):
        optimizer.zero_grad()
        Square.apply(x).sum().backward()
        optimizer.step()
    assert values.tolist() == [0.25] * 3


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_checkpoint(reentrant, is_leaf):
    block = Block()
    assert_like_dense(
        lambda x: checkpoint(block, x, use_reentrant=reentrant),
        block,
        parameters=block.parameters(),
        leaf=is_leaf,
    )


def test_autocast():
    layer, parts = nn.Linear(8, 8), sequences(dtype=torch.float32)
    x = njt.nested_tensor(parts, requires_grad=True)
    with torch.autocast("cpu"):
        y = layer(x)
        assert_sequences(y, [layer(part) for part in parts])
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)


def test_what_inference_mode_builds_can_be_trained_on_later():
    block = Block()
    with torch.inference_mode():
        x = packed(sequences())
        y = block(x).add_(1) * x.positions().unsqueeze(-1)
    expected = [(block(p[None])[0] + 1) * torch.arange(len(p))[:, None] for p in sequences()]
    assert_sequences(y, expected)
    assert_like_dense(
        lambda t: block(t * x.clone()).cumsum(1), lambda t: block(t * t.detach()).cumsum(1)
    )


@every_layout
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 1, Square.apply, lambda x: x.mT])
def test_hooks_see_and_replace_jagged_gradients(build, make):
    def fn(x):
        y = make(x)
        y.register_hook(lambda gradient: gradient.cumsum(1))
        return y.sin()

    assert_like_dense(fn, build=build)


def test_hook_on_a_slice_sees_only_the_slice():
    def fn(x):
        y = x * 1
        tail = y[:, 1:]
        tail.register_hook(lambda gradient: gradient * 10)
        return y + tail.sum(1, keepdim=True)

    assert_like_dense(fn)


@pytest.mark.parametrize("make", [lambda x: x * 2, Square.apply])
def test_retain_grad(make):
    y = make(leaf())
    y.retain_grad()
    (y * y).sum().backward()
    assert_sequences(y.grad, [2 * make(part) for part in sequences()])


def test_module_backward_hooks():
    layer, seen = nn.Linear(8, 8).double(), []
    layer.register_full_backward_hook(lambda _, inputs, outputs: seen.extend([*inputs, *outputs]))
    layer(leaf()).sum().backward()
    assert_sequences(seen[0], [layer.weight.sum(0).expand(n, 8) for n in LENGTHS])
    assert_sequences(seen[1], [torch.ones(n, 8, dtype=torch.float64) for n in LENGTHS])


@every_layout
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 2, Square.apply])
def test_double_backward(build, make):
    def penalty(x):
        y = make(x)
        loss = (y.softmax(1) * Square.apply(y)).sum()
        return torch.autograd.grad(loss, y, create_graph=True)[0]

    assert_like_dense(penalty, build=build, leaf=True)


def test_grad_with_unused_inputs():
    x, unused = leaf(), leaf(gapped)
    assert torch.autograd.grad(x.sum(), [x, unused], allow_unused=True)[1] is None
    zeros = torch.autograd.grad(x.sum(), [x, unused], materialize_grads=True)[1]
    assert_sequences(zeros, [part * 0 for part in sequences()])


def test_backward_into_chosen_inputs():
    x, other = leaf(), leaf()
    y = x * 2
    (y * other).sum().backward(inputs=[y, x])
    assert other.grad is None
    assert_sequences(y.grad, sequences())
    assert_sequences(x.grad, [2 * part for part in sequences()])


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_jagged_parameter(optimizer):
    modules = [nn.ParameterList([packed(sequences())]), nn.ParameterList(sequences())]
    for module in modules:
        steps = optimizer(module.float().parameters(), 0.1)
        for _ in range(2):
            steps.zero_grad()
            sum(parameter.sin().sum() for parameter in module).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            steps.step()
    assert_sequences(modules[0][0], list(modules[1]))


def test_torch_func_over_values():
    values, offsets = torch.cat(sequences()), offsets_of(LENGTHS)

    def jagged(values):
        return (
            njt.nested_tensor_from_jagged(values, offsets)
            .softmax(1)
            .sum(1, True)
            .mul(values[0])
            .sum()
        )

    def dense(values):
        return sum(part.softmax(0).sum(0).mul(values[0]).sum() for part in values.split(LENGTHS))

    assert_close(torch.func.grad(jagged)(values), torch.func.grad(dense)(values))
    many = torch.stack([values, values.cos()])
    assert_close(*(torch.vmap(torch.func.grad(fn))(many) for fn in (jagged, dense)))
    assert_close(*(torch.func.vjp(fn, values)[1](values[0, 0]) for fn in (jagged, dense)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_over_the_batch_itself_is_right_or_refused():
    x = packed(sequences())
    with pytest.raises(NotImplementedError, match="pass packed"):
        torch.func.grad(torch.mean)(x)
    with pytest.raises(NotImplementedError, match="pass packed"):
        torch.func.vjp(torch.mean, x)
    with pytest.raises(RuntimeError):
        torch.func.jvp(torch.mean, (x,), (x,))
    # vmap has a loop of its own for tensors with the NestedTensor keys.
    assert_sequences(torch.vmap(torch.sum)(x), [part.sum() for part in sequences()])


def test_cpp_derivatives_never_see_the_cpp_sizes():
    assert_like_dense(lambda x: _without_torch_functions(lambda: torch.sin(x) * x))
    with pytest.raises(NotImplementedError, match="torch functions are disabled"):
        _without_torch_functions(leaf().mean)


def _without_torch_functions(fn):
    with torch._C.DisableTorchFunctionSubclass():
        return fn()


def test_threads_share_a_batch():
    block, x = Block(), packed(sequences())
    expected = torch.autograd.grad(sum(block(p[None]).sum() for p in sequences()), block.out.weight)

    def step(at):
        if at % 3 == 0:
            with torch.inference_mode():
                block(x).add_(1)
        return torch.autograd.grad(block(x + packed(sequences()) * 0).sum(), block.out.weight)

    with ThreadPoolExecutor(4) as pool:
        for gradient in pool.map(step, range(24)):
            assert_close(gradient, expected)


@every_layout
@pytest.mark.parametrize("backward", [False, True])
def test_no_reference_cycles(build, backward):
    def step():
        x = leaf(build)
        y = Square.apply(x * 2)
        view = y.mT.mul_(2)
        z = (view.mT @ view).softmax(1)
        assert z.shape == z.mT.shape
        if backward:
            z.sum().backward()
        held = (x, y, view, z, z._data, x._layout.ragged, z._layout.grid)
        return [weakref.ref(each) for each in held]

    gc.collect()
    gc.disable()
    try:
        assert [ref() is None for ref in step()] == [True] * 7
    finally:
        gc.enable()


KEEPING_NO_INPUT = {
    "sort": lambda x: x.sort(1).values,
    "topk": lambda x: x.topk(2, 1).values,
    "max": lambda x: x.max(1).values,
    "median": lambda x: x.median(1).values,
    "pad": lambda x: torch.nn.functional.pad(x, (0, 0, 2, 1)),
    "flatten": lambda x: x.mT.flatten(1).clone(),
}


@pytest.mark.parametrize(
    ("name", "compiled"),
    [*((name, False) for name in KEEPING_NO_INPUT), ("sort", True), ("pad", True)],
)
def test_an_input_may_change_later_if_the_dense_op_does_not_keep_it(name, compiled):
    def change_afterwards(x):
        x = x * 2
        result = KEEPING_NO_INPUT[name](x)
        x.mul_(3)
        return result

    graph = torch.compile(change_afterwards, backend="aot_eager", disable=not compiled)
    assert_like_dense(graph, change_afterwards, lengths=(2, 5, 3))


@pytest.mark.parametrize("op", ["add", "sub", "clamp_min", "cumsum", "index_select"])
@pytest.mark.parametrize("warm", [False, True])
def test_selective_checkpointing_of_slices(op, warm):
    def shifted(x):
        return (x[:, 1:] + x[:, :-1] - x[:, 1:].cumsum(1).clamp_min(0)).sin()

    parts = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (3, 5, 2)]
    x, packet = njt.as_nested_tensor(parts), getattr(torch.ops.aten, op)
    if warm:
        x[:, 1:], x[:, 2:]
    saved = [getattr(packet, name) for name in packet.overloads()]
    loss = torch.utils.checkpoint.checkpoint(
        shifted,
        x,
        use_reentrant=False,
        context_fn=lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts(saved),
    ).sum()
    expected = torch.autograd.grad(sum(shifted(part[None]).sum() for part in parts), parts)
    torch.testing.assert_close(torch.autograd.grad(loss, parts), expected)
