"""Attention within the surroundings of a real program, on every backend that can take the call."""

import contextlib
import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import njt
from njt.attention import choice, facts
from opinfo import OPS, surroundings
from opinfo.modes import failure_report, run_op
from tests.attention import dense, stand_ins

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_A_GPU = ["flash", "efficient", "cudnn", "padded", "tiled", "math"]
PLACES = [
    *(pytest.param(name, "cpu", id=f"{name}-stand-ins") for name in ["native", *ON_A_GPU]),
    *(pytest.param(name, "cuda", id=f"{name}-gpu", marks=no_gpu) for name in ON_A_GPU),
]


pytestmark = pytest.mark.parametrize(("backend", "device"), PLACES)


@pytest.fixture
def place(backend, device, monkeypatch):
    """The device, on which `backend` goes first. What that declines falls to `math`."""
    monkeypatch.setattr(choice, "_candidates", lambda *_: [backend, "math"])
    monkeypatch.setattr(choice, "choose", choice.choose.__wrapped__)
    monkeypatch.setattr(choice, "warn_once", lambda message: None)
    monkeypatch.setenv(facts.CUDNN_FLAG, "1")
    monkeypatch.setenv("NJT_TRITON", "0")
    with contextlib.ExitStack() as stack:
        if device == "cpu" and backend != "native":
            monkeypatch.setattr(facts, "gpu_capability", lambda device: (9, 0))
            monkeypatch.setattr(facts, "TORCH_VERSION", (2, 14, 1))
            stack.enter_context(stand_ins.installed((2, 14, 1)))
        yield device


@pytest.mark.parametrize("mode", surroundings.MODES)
def test_the_op_database(place, backend, mode):
    if mode == "memory" and backend not in ("native", "padded"):
        pytest.skip("the stand-ins, and the backends of last resort, hold scores")
    (op,) = (op for op in OPS if op.name == "scaled_dot_product_attention")
    dtype = torch.float16 if backend in ("flash", "cudnn") else torch.float32
    outcomes = list(run_op(dataclasses.replace(op, dtypes=(dtype,)), mode, place))
    if report := failure_report(outcomes):
        pytest.fail(report, pytrace=False)


def within(context):
    def step(layer, x):
        with context():
            layer(x).sin().sum().backward()

    return step


def through(wrap):
    return lambda layer, x: wrap(layer)(x).sin().sum().backward()


def checkpointed(is_reentrant):
    return through(lambda layer: functools.partial(checkpoint, layer, use_reentrant=is_reentrant))


STEPS = {
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "compile": through(functools.partial(torch.compile, backend="aot_eager", fullgraph=True)),
    "FLOP counter": within(lambda: FlopCounterMode(display=False)),
    "save_on_cpu": within(torch.autograd.graph.save_on_cpu),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_an_encoder_layer_trains(place, name, dtype, dropout):
    """No dense layer drops alike, so with dropout the truth is a plain step from one seed."""
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True, device=place, dtype=dtype)
    layer.self_attn.dropout = dropout
    parts = [torch.randn(n, 16, device=place, dtype=dtype, requires_grad=True) for n in (7, 1, 4)]
    leaves = [*parts, *layer.parameters()]
    x = njt.as_nested_tensor(parts)
    torch.manual_seed(1)
    outputs = layer(x).unbind() if dropout else [layer(part[None])[0] for part in parts]
    expected = torch.autograd.grad(torch.cat(outputs).sin().sum(), leaves, retain_graph=True)
    torch.manual_seed(1)
    STEPS[name](layer, x)
    for leaf, gradient in zip(leaves, expected):
        if dropout and name == "compile":  # a graph may draw other numbers
            assert leaf.grad.isfinite().all()
        else:
            dense.assert_close(leaf.grad, gradient, dtype)


def test_dropout_in_inference_mode(place):
    x = njt.nested_tensor([torch.ones(2, n, 8, device=place) for n in (40, 60)])
    with torch.inference_mode():
        assert 0.8 < njt.varlen_attention(x, x, x, dropout_p=0.5).values().mean() < 1.2
