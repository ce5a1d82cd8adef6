import random

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import njt
from tests.support import dense_models
from tests.support.alone import alone, gradients_of


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_compiled_as_alone(compiled, function, sequences, leaves=()):
    outputs = list(compiled(njt.nested_tensor(sequences)).unbind())
    got = [*outputs, *gradients_of(outputs, leaves)]
    assert_close(got, alone(function, sequences, leaves), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: dense_models.StoredMask(fused=True),
        dense_models.Sinusoidal,
        dense_models.WindowAndSlopes,
    ],
)
def test_twenty_batches_compile_at_most_twice(build):
    model, counter, sizes = build(), CompileCounterWithBackend("aot_eager"), random.Random(0)
    compiled = torch.compile(njt.vectorize(model), fullgraph=True, backend=counter)
    for _ in range(20):
        ids = [torch.randint(50, (sizes.randint(2, 20),)) for _ in range(sizes.randint(2, 6))]
        assert_compiled_as_alone(compiled, model, ids, list(model.parameters()))
    assert counter.frame_count <= 2


def test_a_graph_follows_what_the_function_holds():
    layer, table, factor = nn.Linear(4, 4), torch.randn(9, 4), 2

    def forward(x):
        y = layer(x + table[: x.shape[1]]) * factor
        return {"y": -y if layer.training else y, "nothing": None}

    vectorized = njt.vectorize(forward)
    compiled = torch.compile(
        lambda x: vectorized(x.sin())["y"], fullgraph=True, backend="aot_eager"
    )
    sequences = [torch.randn(n, 4) for n in (3, 5)]
    for step in range(5):
        assert_compiled_as_alone(compiled, lambda x: forward(x.sin())["y"], sequences, [layer.bias])
        table, factor = table + (step == 0), factor + (step == 1)
        layer = layer.eval() if step == 2 else nn.Linear(4, 4) if step == 3 else layer


def test_a_branch_on_the_length_is_asserted():
    forward = njt.vectorize(lambda x: x * 2 if x.shape[1] > 1 else x)
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert compiled(njt.nested_tensor([torch.ones(2), torch.ones(3)])).sum() == 10
    with pytest.raises(RuntimeError, match="compiled for `T > 1` being True"):
        compiled(njt.nested_tensor([torch.ones(1), torch.ones(4)]))


def test_a_function_that_keeps_count_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    model = Counting()
    with pytest.raises(Exception, match="assigns to 'steps'"):
        torch.compile(njt.vectorize(model), fullgraph=True, backend="aot_eager")(
            njt.nested_tensor([[1.0]])
        )
    assert model.steps == 0


def test_compiled_layers_inside_are_right():
    model = dense_models.StoredMask()
    model.qkv.compile(backend="aot_eager")
    add = torch.compile(lambda x: x + torch.arange(x.shape[1])[:, None], backend="aot_eager")
    ids = [torch.randint(50, (n,)) for n in (3, 5)]
    assert_compiled_as_alone(njt.vectorize(lambda x: add(model(x))), lambda x: add(model(x)), ids)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers.append(nn.Linear(4, 4)),
        lambda model: setattr(model, "activation", torch.cos),
        lambda model: model.layers[0].register_forward_hook(lambda *call: -call[2]),
    ],
)
def test_a_graph_follows_new_layers_functions_and_hooks(change):
    class Model(nn.Module):
        def forward(self, x):
            return self.activation(self.layers(x)) / x.shape[1]

    model, sequences = Model(), [torch.randn(n, 4) for n in (3, 5)]
    model.layers, model.activation = nn.Sequential(nn.Linear(4, 4)), torch.sin
    compiled = torch.compile(njt.vectorize(model), fullgraph=True, backend="aot_eager")
    assert_compiled_as_alone(compiled, model, sequences)
    change(model)
    assert_compiled_as_alone(compiled, model, sequences)
