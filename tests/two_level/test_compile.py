"""Two levels under `torch.compile` and `torch.export`."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import njt
from tests.two_level.documents import (
    FULL,
    WITH_EMPTY,
    assert_documents,
    batch_of,
    documents,
    leaves_of,
    on_each_sequence,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # the comparisons keep the graph
        yield


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(4).double(), nn.Linear(4, 4).double()

    def forward(self, x):
        q = self.linear(self.norm(x))
        x = x + F.scaled_dot_product_attention(q, q, x)
        return x, (x * x.softmax(2)).sum(2)


def test_one_graph_serves_all_lengths():
    model, counter = Encoder(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for lengths in (FULL, WITH_EMPTY):
        docs = documents(lengths)
        for at, result in enumerate(compiled(batch_of(docs))):
            expected = on_each_sequence(lambda part, at=at: model(part)[at], docs)
            assert_documents(result, expected, [*leaves_of(docs), *model.parameters()])
    assert counter.frame_count == 1


def test_operators_keep_the_order_of_their_operands():
    """Dynamo swaps them if the left one is no tensor."""

    def calls(x, w):
        y = x.clone()
        alias = y
        y -= w
        y /= w
        y += w
        results = [x @ w, w @ x, x - w, w - x, x / w, x < w, x % w, operator.pow(w.abs(), x)]
        return [alias, *results]

    docs, w = documents(tail=(2, 2)), torch.randn(2, 2, dtype=torch.float64)
    results = torch.compile(calls, backend="eager", fullgraph=True)(batch_of(docs), w)
    for at, result in enumerate(results):
        assert_documents(result, on_each_sequence(lambda part, at=at: calls(part, w)[at], docs))


def test_other_documents_raise_when_the_graph_runs():
    inner = njt.nested_tensor([[1], [2, 3], [4]])
    x, same, other = (njt.nested_tensor_from_jagged(inner, [0, n, 3]) for n in (1, 1, 2))
    add = torch.compile(lambda a, b: a + b, backend="aot_eager", fullgraph=True)
    assert add(x, same).tolist() == [[[2]], [[4, 6], [8]]]
    with pytest.raises(RuntimeError, match="lengths of the batches differ"):
        add(x, other)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_custom_function_is_refused(requires_grad):
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, scale: x * scale)
        backward = staticmethod(lambda ctx, gradient: (-gradient, None))

    compiled = torch.compile(lambda x, scale: Reversal.apply(x, scale), backend="eager")
    with pytest.raises(RuntimeError, match="would lose their gradients"):
        compiled(batch_of(documents()), torch.ones((), requires_grad=requires_grad))


def test_a_shape_makes_no_batch():
    with pytest.raises(RuntimeError, match="cannot make two levels"):
        torch.compile(lambda x: torch.ones(x.shape), backend="eager")(
            batch_of(documents([[1, 2], []]))
        )


def test_picking_and_merging_across_a_graph_break():
    def pick(x, order):
        picked = x[order].sin()
        torch._dynamo.graph_break()
        return picked.flatten(1, 2).sum(1)

    docs, order = documents(), [3, 0, 3]
    result = torch.compile(pick, backend="aot_eager")(batch_of(docs), torch.tensor(order))
    expected = [torch.cat(docs[at]).sin().sum(0) for at in order]
    assert_documents(result[None], [expected], leaves_of(docs))


def test_export_takes_the_dense_parts():
    class Pooler(nn.Module):
        def forward(self, values, inner, outer):
            sequences = njt.nested_tensor_from_jagged(values, inner)
            return njt.nested_tensor_from_jagged(sequences, outer).sum(2).square().sum(1)

    def parts(docs):
        x = batch_of(docs).detach()
        return *x.values().packed(), x.offsets()

    dynamic = ({0: torch.export.Dim.DYNAMIC},) * 3
    program = torch.export.export(Pooler(), parts(documents()), dynamic_shapes=dynamic)
    docs = documents(WITH_EMPTY)
    expected = [sum((p.sum(0).square() for p in doc), torch.zeros(4).double()) for doc in docs]
    assert_close(program.module()(*parts(docs)), torch.stack(expected))
