"""Jagged tensors going into graphs, coming out of them, and built inside them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import njt
from tests.support import (
    LAYOUTS,
    LENGTHS,
    Block,
    assert_like_dense,
    assert_sequences,
    gapped,
    offsets_of,
    packed,
    random_lengths,
    sequences,
    weighted_sum,
)

from_jagged = njt.nested_tensor_from_jagged
OTHER_LENGTHS = (5, 2, 0, 3)
ROOT = Path(__file__).parents[2]


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, backend=backend, **{"fullgraph": True, **options})


@pytest.fixture
def scalar_outputs():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield


@pytest.mark.parametrize("build", LAYOUTS)
@pytest.mark.parametrize("leaf", [False, True])
def test_in_and_out(build, leaf):
    def fn(x):
        return (x.sin() * x).softmax(1).mT

    assert_like_dense(compiled(fn), fn, build=build, leaf=leaf)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.mT,
        lambda x: x[:, 1:],
        lambda x: x[:, ::2],
        lambda x: x @ x[:, 1:].mT,
        lambda x: (x @ x[:, 1:].mT).mT,
    ],
)
@pytest.mark.parametrize("fn", [lambda x: x.sin().softmax(1), lambda x: x.unsqueeze(1)])
def test_every_form_of_input(form, fn):
    counter = CompileCounterWithBackend("aot_eager")
    graph = compiled(fn, counter)
    for lengths in ((4, 6, 3), (7, 3, 5, 9, 4), (3, 8)):
        assert_like_dense(lambda x: graph(form(x)), lambda x: fn(form(x)), lengths=lengths)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("fn", [lambda x: x[:, 1:], lambda x: (x @ x.mT).mT, lambda x: x[1:3]])
def test_results_whose_size_depends_on_data(scalar_outputs, fn):
    graph, parts = compiled(lambda x: fn(x * 2)), [p.requires_grad_() for p in sequences()]
    result, expected = graph(packed(parts)), fn(packed(parts) * 2)
    if len(result) == len(parts):
        assert_like_dense(graph, lambda x: fn(x * 2))
    else:
        expected = [2 * part for part in parts[1:3]]
        assert_sequences(result, expected)
        assert_close(
            torch.autograd.grad(result.square().sum(), parts[1]),
            torch.autograd.grad(expected[0].square().sum(), parts[1]),
        )


def test_inside_containers():
    def fn(batch):
        return {"sum": [batch["a"] + batch["rest"][0]], "pooled": (batch["a"].sum(1),)}

    for key, expected in (("sum", lambda x: x + x.sin()), ("pooled", lambda x: x.sum(1))):
        assert_like_dense(
            lambda x, k=key: compiled(fn)({"a": x, "rest": [x.sin()]})[k][0], expected
        )


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("built_inside", [False, True])
def test_a_block_compiles_at_most_twice_over_100_batches(built_inside, dynamic):
    block, counter = Block(), CompileCounterWithBackend("aot_eager")
    fn = graph = compiled(block, counter, dynamic=dynamic)
    if built_inside:
        graph = compiled(lambda v, o: block(from_jagged(v, o)), counter, dynamic=dynamic)

        def fn(x):
            return graph(x.values().clone(), x.offsets())

    for lengths in random_lengths(100):
        assert_like_dense(fn, block, lengths=lengths, parameters=block.parameters())
    assert counter.frame_count <= 2
    compiles = counter.frame_count
    for lengths in ([5], [7], [1, 0], [0, 1, 0], [4, 0, 3]):
        assert_like_dense(fn, block, lengths=lengths, parameters=block.parameters())
    assert counter.frame_count <= compiles + 2


def test_the_backward_of_sgn_leaves_the_token_count_dynamic():
    def fn(x):
        return x.sgn() * x + (x * 2).sgn_()

    counter = CompileCounterWithBackend("aot_eager")
    graph = compiled(fn, counter)
    for lengths in random_lengths(3):
        assert_like_dense(graph, fn, lengths=lengths)
    assert counter.frame_count == 1


def test_a_block_on_inductor():
    block, counter = Block(), CompileCounterWithBackend("inductor")
    graph = compiled(lambda x: block(x) - x.mean(1, True), counter)
    for lengths in random_lengths(3):
        assert_like_dense(
            graph,
            lambda x: block(x) - x.mean(1, True),
            lengths=lengths,
            parameters=block.parameters(),
        )
    assert counter.frame_count == 1


CONSTRUCTORS = {
    "offsets": lambda padded, values, n: from_jagged(values, F.pad(n.cumsum(0), (1, 0))),
    "lengths": lambda padded, values, n: from_jagged(values, lengths=n, max_seqlen=9),
    "gaps": lambda padded, values, n: from_jagged(
        padded.flatten(0, 1), torch.arange(len(n) + 1) * padded.shape[1], n
    ),
    "narrow": lambda padded, values, n: njt.narrow(padded, 1, 0, n),
    "padded": lambda padded, values, n: njt.from_padded(padded, n),
    "mask": lambda padded, values, n: njt.from_padded(
        padded, mask=torch.arange(padded.shape[1]) < n[:, None]
    ),
    "list": lambda padded, values, n: njt.as_nested_tensor(list(values.split(LENGTHS))),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
@pytest.mark.parametrize("fullgraph", [True, False])
def test_built_inside(name, fullgraph):
    graph = compiled(lambda *args: CONSTRUCTORS[name](*args).softmax(1), fullgraph=fullgraph)
    needs_flag = fullgraph and name not in ("offsets", "lengths", "list")
    with torch._dynamo.config.patch(capture_scalar_outputs=needs_flag):
        assert_like_dense(
            lambda x: graph(x.to_padded_tensor(), x.values(), x.lengths()), lambda x: x.softmax(1)
        )


def test_built_from_a_dense_batch_and_from_python_lists():
    dense = torch.randn(2, 3, 4)
    assert_sequences(compiled(lambda t: njt.as_nested_tensor(t).sin())(dense), dense.sin())
    graph = compiled(lambda t: njt.nested_tensor([[1.0, 2.0], [3.0]]) * t)
    assert graph(torch.tensor(2.0)).tolist() == [[2, 4], [6]]


def test_structure_methods():
    def fn(x):
        return x.offsets(), x.lengths(), x.positions(), njt.reduce(x, "amax", empty=0.0)

    offsets, lengths, positions, largest = compiled(fn)(packed(sequences()))
    assert (offsets.tolist(), lengths.tolist()) == (offsets_of(LENGTHS).tolist(), list(LENGTHS))
    assert positions.tolist() == [list(range(n)) for n in LENGTHS]
    assert_sequences(largest, [p.amax(0) if len(p) else p.new_zeros(8) for p in sequences()])


def test_inference_mode():
    block, x = Block(), packed(sequences())
    expected = [block(part[None])[0] for part in sequences()]
    with torch.inference_mode():
        assert_sequences(compiled(block)(x), expected)
        graph = compiled(lambda v, o: block(from_jagged(v, o)))
        assert_sequences(graph(x.values(), x.offsets()), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_unequal_lengths_raise(backend):
    graph, x = compiled(torch.add, backend), packed(sequences())
    assert_sequences(graph(x, x * 2), [3 * part for part in sequences()])
    assert_sequences(graph(x, packed(sequences())), [2 * part for part in sequences()])
    with pytest.raises(RuntimeError, match="differ"):
        graph(x, packed(sequences(OTHER_LENGTHS)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_bad_offsets_raise(backend):
    graph, values = compiled(lambda v, o: from_jagged(v, o) * 2, backend), torch.arange(6.0)
    assert graph(values, torch.tensor([0, 2, 2, 6])).tolist() == [[0, 2], [], [4, 6, 8, 10]]
    for offsets in ([0, 4, 3, 6], [-1, 2, 2, 6], [0, 2, 2, 7], [0, 2, 2, 5]):
        with pytest.raises(RuntimeError, match="offsets must"):
            graph(values, torch.tensor(offsets))


def test_changing_offsets_afterwards_changes_nothing():
    offsets = torch.tensor([0, 2, 3])
    x = compiled(lambda v, o: from_jagged(v * 2, o), "inductor")(torch.ones(3), offsets)
    returned = compiled(lambda x: x.offsets(), "inductor")(x)
    offsets[1] = returned[1] = 1
    assert x.tolist() == [[2, 2], [2]]


def test_comparing_shapes_is_guarded():
    graph, x = compiled(lambda a, b: a * (2 if a.shape == b.shape else 3)), packed(sequences())
    for other, factor in ((packed(sequences()), 2), (packed(sequences(OTHER_LENGTHS)), 3), (x, 2)):
        assert_sequences(graph(x, other), [factor * part for part in sequences()])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + torch.ones(x.shape),
        lambda x: x + torch.ones(x.size(0), x.size(1), 1),
        lambda x: x.sum(1, True).expand(x.shape) * x,
        lambda x: x.view(x.size(0) * x.size(1), 8).sin().view(x.shape),
        lambda x: x.view(x.size(0), x.size(1), -1, 2).reshape(x.size(0), -1, 8),
        lambda x: x.view(x.size(0), 2 * x.size(1), -1),
    ],
)
def test_ragged_sizes_in_shapes(fn):
    graph = compiled(fn)
    for lengths in random_lengths(2):
        assert_like_dense(graph, fn, lengths=lengths)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(1) / x.shape[1],
        lambda x: x / x.shape[1],
        lambda x: x.sum(1) * (x.shape[1] + 1),
        lambda x: x.sum() / (x.shape[0] * x.shape[1]),
        lambda x: torch.arange(x.shape[1]),
        lambda x: x * x.shape[1] ** -0.5,
    ],
)
@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_ragged_size_is_no_number(fn, fullgraph):
    with pytest.raises(Exception, match=r"not a number|sym_float"):
        compiled(fn, fullgraph=fullgraph)(packed(sequences()))


@pytest.mark.parametrize("built_inside", [False, True])
def test_tensors_and_sizes_cross_a_graph_break(built_inside):
    def fn(x):
        count, length, width = x.shape
        y = x.sin()
        torch._dynamo.graph_break()
        return y.view(count, length, 2, 4).cos().reshape(count, length, width) * x

    graph = compiled(fn, fullgraph=False)
    from_values = compiled(lambda v, o: fn(from_jagged(v, o)), fullgraph=False)
    for lengths in random_lengths(3):
        assert_like_dense(
            (lambda x: from_values(x.values().clone(), x.offsets())) if built_inside else graph,
            fn,
            lengths=lengths,
        )


def test_without_the_flag_sizes_from_data_break_the_graph():
    def fn(x):
        pooled = torch.stack([part.sum(0) for part in x.sin().unbind()])
        return pooled + (x @ x.mT @ x)[:, 1:].sum(1)

    graph = compiled(fn, fullgraph=False)
    for lengths in random_lengths(3):
        assert_like_dense(graph, fn, lengths=lengths)


def test_njt_itself_is_never_compiled():
    def fn(x):
        for _ in range(2):
            x = (x * 2).sin()
            torch._dynamo.graph_break()  # in a loop, so the whole frame runs eagerly
        return from_jagged(x.values(), x.offsets()).to_padded_tensor().sum(1) * x.shape[0] / len(x)

    graphs = []
    graph = compiled(fn, lambda module, _: graphs.append(module) or module, fullgraph=False)
    assert_like_dense(graph, lambda x: ((x * 2).sin() * 2).sin().sum(1))
    assert not graphs


def test_an_unused_jagged_result():
    graph = compiled(lambda x: (x.sin(), x.cos().sum(1)))
    assert_like_dense(lambda x: graph(x)[1], lambda x: x.cos().sum(1))


def test_a_gradient_with_gaps():
    x = packed(sequences()).requires_grad_()
    compiled(torch.sin)(x).backward(gapped(sequences(seed=1)))
    assert_sequences(x.grad, [a.cos() * b for a, b in zip(sequences(), sequences(seed=1))])


def test_stock_encoder_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).double()
    assert_like_dense(compiled(layer), layer, lengths=(2, 5, 3), parameters=layer.parameters())


def test_beside_torch_nested():
    nested = torch.nested.nested_tensor(sequences(), layout=torch.jagged)
    graph = compiled(lambda nested, x: njt.from_torch(nested.sin()) + x.sin())
    assert_sequences(graph(nested, packed(sequences())), [2 * part.sin() for part in sequences()])


def test_torch_func_in_a_graph():
    values, offsets = torch.cat(sequences()), offsets_of(LENGTHS)
    gradient = torch.func.grad(lambda v: from_jagged(v, offsets).sum(1).square().sum())
    expected = torch.cat([2 * part.sum(0).expand_as(part) for part in sequences()])
    assert_close(compiled(gradient)(values), expected)


CACHED_GRAPH = """
import pytest, torch, njt
from torch._dynamo.utils import counters

@torch.compile(fullgraph=True, dynamic=True)
def graph(x, y, values, offsets):
    return x + y + njt.nested_tensor_from_jagged(values, offsets)

lists = [[1., 2.], [3.], [4., 5., 6., 7.]]
x, values = njt.nested_tensor(lists), torch.tensor(sum(lists, []))
assert graph(x, x * 2, values, x.offsets()).tolist() == [[4 * n for n in part] for part in lists]
print(counters["aot_autograd"]["autograd_cache_hit"])
with pytest.raises(RuntimeError, match="differ"):
    graph(x, njt.nested_tensor(lists[::-1]), values, x.offsets())
with pytest.raises(RuntimeError, match="offsets must|differ"):
    graph(x, x * 2, values, x.offsets().flip(0))
"""


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it caches no graph that builds a batch")
def test_a_graph_from_the_disk_cache_keeps_its_checks():
    # The same batch twice, since some versions of torch put its sizes into the key.
    command = [sys.executable, "-c", CACHED_GRAPH]
    hits = [subprocess.check_output(command, cwd=ROOT).strip() for _ in range(2)]
    assert hits[1] == b"1"


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("kind", ["parameter", "buffer", "attribute"])
def test_a_module_that_holds_a_batch(backend, kind):
    class Weighted(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight = {"parameter": nn.Parameter, "buffer": nn.Buffer}.get(kind, torch.clone)(
                weight
            )

        def forward(self, x):
            return (x.sin() * self.weight).softmax(1)

    module, weights = Weighted(njt.nested_tensor(sequences(seed=1))), sequences(seed=1)
    result = compiled(module, backend, fullgraph=False)(packed(sequences()))
    expected = [(x.sin() * w.requires_grad_()).softmax(0) for x, w in zip(sequences(), weights)]
    assert_sequences(result, expected)
    if kind == "parameter":
        for parts in result.unbind(), expected:
            weighted_sum(parts).backward()
        assert_sequences(module.weight.grad, [w.grad for w in weights])


def test_a_parameter_compiles_whole_if_its_shape_may_be_dynamic():
    module = nn.Module()
    module.weight = nn.Parameter(njt.nested_tensor(sequences(seed=1)))
    graph, x = compiled(lambda x: x * module.weight), packed(sequences())
    with pytest.raises(Exception, match="turn off force_parameter_static_shapes"):
        graph(x)
    with torch._dynamo.config.patch(
        force_parameter_static_shapes=False, force_nn_module_property_static_shapes=False
    ):
        assert_sequences(graph(x), [a * b for a, b in zip(sequences(), sequences(seed=1))])
