"""What autograd would skip on two levels raises instead."""

import contextlib
import cProfile
import functools
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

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


USES = {
    "op": lambda docs: docs * 2,
    "shape": lambda docs: docs.shape[-1],
    "isinstance": lambda docs: isinstance(docs, int),
    "is None": lambda docs: docs is None,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_that_function_raises_on_an_input_that_the_graph_has_used(use):
    def step(docs):
        return use(docs), Reverse.apply(docs).sum()

    with pytest.raises(RuntimeError, match=r"custom autograd\.Function"):
        runners()[1](step)(documents())


def test_a_graph_with_two_levels_runs_a_function_on_other_tensors():
    def step(docs, weight):
        return (docs * Reverse.apply(weight * 1)).sum() + Reverse.apply(docs.values() * 3).sum()

    docs, weight = documents(), torch.ones((), requires_grad=True)
    torch.compiler.reset()
    torch.compile(step, backend="aot_eager", fullgraph=True)(docs, weight).backward()
    assert_close(weight.grad, torch.tensor(-12.0))
    assert_close(docs.grad.values().values(), torch.full((6, 2), -2.0))


class ReverseFirst(torch.autograd.Function):
    forward = staticmethod(lambda x, other=None: x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: (-gradient, None))


SPELLINGS = {
    "alias": Reverse.apply,
    "partial": functools.partial(Reverse.apply),
    "map": lambda docs: list(map(Reverse.apply, [docs])),
    "no context": ReverseFirst.apply,
    "keyword": lambda docs: ReverseFirst.apply(x=docs),
    "beside one without grad": lambda docs: ReverseFirst.apply(docs, documents(False)),
    "reentrant checkpoint": lambda docs: checkpoint(lambda x: x, docs, use_reentrant=True),
}


@contextlib.contextmanager
def traced():
    def tracer(frame, event, arg):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def traced_and_profiled():
    with traced(), cProfile.Profile():
        yield


TOOLS = [contextlib.nullcontext, traced, cProfile.Profile, traced_and_profiled]


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("apply", SPELLINGS.values(), ids=SPELLINGS)
def test_that_function_raises_however_it_is_called(apply, tool):
    with tool(), pytest.raises(RuntimeError, match=r"custom autograd\.Function"):
        apply(documents())


@pytest.mark.parametrize("apply", SPELLINGS.values(), ids=SPELLINGS)
def test_that_function_raises_on_a_batch_that_the_graph_made(apply):
    with pytest.raises(RuntimeError, match=r"custom autograd\.Function"):
        runners()[1](lambda docs: apply(docs * 2))(documents())


@pytest.mark.parametrize("tool", TOOLS)
def test_asking_for_the_class_is_no_function_and_leaves_no_trace(tool):
    docs, weight = documents(), torch.ones((), requires_grad=True)
    with tool():
        before = sys.gettrace(), sys.getprofile()
        for _ in range(2):
            assert not isinstance(docs, torch.Tensor)
            Reverse.apply(weight)
            assert not torch.is_tensor(docs)
            Reverse.apply(torch.add(docs, docs).values())
        assert (sys.gettrace(), sys.getprofile()) == before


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
