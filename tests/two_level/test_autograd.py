"""What autograd would skip on two levels raises instead."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import njt


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def documents(requires_grad=True):
    docs = [[torch.ones(2, 2), torch.ones(1, 2)], [torch.ones(3, 2)]]
    return njt.nested_tensor(docs, requires_grad=requires_grad)


def runners():
    torch.compiler.reset()
    return [lambda fn: fn, lambda fn: torch.compile(fn, backend="aot_eager")]


@pytest.mark.parametrize("runner", [0, 1], ids=["eager", "compiled"])
@pytest.mark.parametrize("before", [lambda docs: docs, lambda docs: docs * 2])
def test_a_function_that_hands_its_input_back_raises(runner, before):
    with pytest.raises(RuntimeError, match=r"custom autograd\.Function"):
        runners()[runner](lambda docs: Reverse.apply(before(docs)).sum())(documents())


def test_the_inner_batch_takes_that_function():
    docs = documents()
    Reverse.apply(docs.values()).sum().backward()
    assert_close(docs.grad.values().values(), -torch.ones(6, 2))
    with torch.no_grad():
        assert Reverse.apply(docs) is docs


@pytest.mark.parametrize("runner", [0, 1], ids=["eager", "compiled"])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_backward_hooks_of_a_module_raise(kind, requires_grad, runner):
    layer = nn.Linear(2, 2)
    getattr(layer, f"register_{kind}")(lambda *_: None)
    with pytest.raises(RuntimeError, match="backward hooks"):
        runners()[runner](lambda docs: layer(docs))(documents(requires_grad))
    with torch.no_grad():
        assert layer(documents()).shape[-1] == 2
