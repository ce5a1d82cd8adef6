"""njt.flex_attention under torch.compile."""

import gc

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import njt
from njt.attention.flex import compiled
from tests.attention.dense import Operands
from tests.attention.test_flex import (
    ARRAY_READERS,
    INTERVALS,
    MODS,
    check,
    check_an_array_that_is_refilled,
    reference,
)


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def doubled_queries(q, k, v, *mods, **options):
    return njt.flex_attention(q * 2, k, v, *mods, **options | {"scale": 8**-0.5 / 2})


@pytest.mark.parametrize("name", MODS)
def test_it_compiles_whole(name):
    operands = Operands([5, 0, 17], [9, 2, 16], heads=(4, 2))
    check(operands, *MODS[name], flex=whole(doubled_queries))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_serves_all_lengths_and_reaches_captured_tensors(backend):
    table = torch.randn(2, 40, dtype=torch.float64, requires_grad=True)
    gain = torch.randn(2, dtype=torch.float64, requires_grad=True)
    counter = CompileCounterWithBackend(backend)
    flex = whole(doubled_queries, counter, dynamic=True)

    def score_mod(s, b, h, i, j):
        return s + table[h, i - j] * gain.exp()[h] + table[0, 0]

    for lengths in [4, 9, 3], [12, 0, 5, 7]:
        check(Operands(lengths), score_mod, INTERVALS["documents"], [table, gain], flex)
    assert counter.frame_count == 1


def test_numbers_that_the_functions_close_over_may_change():
    @whole
    def flex(q, k, v, width, gain):
        mods = lambda s, b, h, i, j: s * gain, lambda b, h, i, j: (i - j).abs() < width
        return njt.flex_attention(q, k, v, *mods)

    operands = Operands([9, 6])
    for width, gain in (2, 0.5), (3, 1.5), (5, 0.1):
        mods = lambda s, b, h, i, j: s * gain, lambda b, h, i, j: (i - j).abs() < width  # noqa: B023
        operands.check([flex(*operands.jagged, width, gain)], reference(operands, *mods))


def test_each_layer_keeps_its_own_functions_also_under_checkpointing():
    gains = torch.rand(2, 2, dtype=torch.float64, requires_grad=True)

    def mod(layer):
        return lambda s, b, h, i, j: s * gains[layer][h] * (layer + 1)

    def layers(q, k, v):
        first = njt.flex_attention(q, k, v, mod(0))
        return first, checkpoint(
            lambda q: njt.flex_attention(q, k, v, mod(1)), q, use_reentrant=False
        )

    operands = Operands([4, 7])
    want = [[row[0] for row in reference(operands, mod(layer))] for layer in range(2)]
    operands.check(whole(layers)(*operands.jagged), list(zip(*want)), gains)


@pytest.mark.parametrize(
    "flex", [njt.flex_attention, whole(doubled_queries)], ids=["eager", "whole"]
)
def test_a_function_may_turn_gradients_off(flex):
    table = torch.randn(9, dtype=torch.float64, requires_grad=True)

    def score_mod(s, b, h, i, j):
        with torch.no_grad():
            fixed = table[j] * 2
        return s + fixed * table[i]

    check(Operands([9, 6]), score_mod, leaves=[table], flex=flex)


@pytest.mark.parametrize("reader", ARRAY_READERS)
def test_backward_reads_an_array_as_it_was(reader):
    check_an_array_that_is_refilled(reader, whole(doubled_queries, fullgraph=False))


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize("on", ["the score", "a lookup", "a captured tensor"])
@pytest.mark.parametrize(
    "flex", [njt.flex_attention, whole(doubled_queries, fullgraph=False)], ids=["eager", "compiled"]
)
def test_a_custom_function_keeps_its_backward(flex, on):
    table = torch.randn(9, dtype=torch.float64, requires_grad=True)
    score_mod = {
        "the score": lambda s, b, h, i, j: Reversed.apply(s) + table[j],
        "a lookup": lambda s, b, h, i, j: s + Reversed.apply(table[j]),
        "a captured tensor": lambda s, b, h, i, j: s + Reversed.apply(table)[j],
    }[on]
    check(Operands([9, 6]), score_mod, leaves=[table], flex=flex)


def test_only_a_captured_tensor_needs_a_gradient():
    table, x = torch.randn(5, requires_grad=True), torch.randn(2, 5, 4)
    batch = njt.nested_tensor([x, x[:, :3]])
    flex = whole(lambda x: njt.flex_attention(x, x, x, lambda s, b, h, i, j: s + table[j]))
    (got,) = torch.autograd.grad(flex(batch).values().sin().sum(), table)
    outs = [(y @ y.mT / 2 + table[: y.shape[1]]).softmax(-1) @ y for y in (x, x[:, :3])]
    torch.testing.assert_close(got, torch.autograd.grad(sum(o.sin().sum() for o in outs), table)[0])


def test_a_function_that_cannot_be_traced_breaks_the_graph_and_is_right():
    def score_mod(s, b, h, i, j):
        torch._dynamo.graph_break()
        return s + float(np.sqrt(2)) * (i - j) / 8

    check(Operands([4, 9]), score_mod, flex=whole(doubled_queries, fullgraph=False))


@pytest.mark.parametrize(
    ("mods", "message"),
    [
        ((None, lambda b, h, i, j: i - j), "mask_mod must give bool"),
        ((lambda s, b, h, i, j: s + torch.ones(2), None), "must return a scalar"),
        ((lambda s, b, h, i, j: s if i > j else -s, None), "control flow"),
    ],
)
def test_bad_functions_are_refused_as_in_eager_code(mods, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        whole(doubled_queries, fullgraph=False)(*Operands([2, 3]).jagged, *mods)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_functions_live_as_long_as_their_graph_or_its_backward(backend):
    operands, mods = Operands([4, 7]), MODS["causal"]
    before = set(compiled._mods_by_key)
    out = whole(doubled_queries, backend)(*operands.jagged, *mods)
    (key,) = set(compiled._mods_by_key) - before
    torch._dynamo.reset()
    gc.collect()
    operands.check([out], reference(operands, *mods))
    del out
    for _ in range(2):  # the graph goes first
        gc.collect()
    assert key not in compiled._mods_by_key
