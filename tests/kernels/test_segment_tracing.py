"""The ragged kernels are well-formed ops, and compile with sizes that are not known."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from njt.kernels.common import native
from njt.kernels.define import DEFINITIONS
from tests.kernels.segment_cases import (
    CASES,
    NAMED,
    is_inexact,
    small_inputs,
)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "njt":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


def leaves(case, lengths):
    return [x.requires_grad_(is_inexact(x)) for x in small_inputs(case, lengths=lengths)]


def with_gradients(function, inputs):
    result = function(*inputs)
    if not result.requires_grad:
        return [result]
    return [result, *torch.autograd.grad(result.sin().sum(), [x for x in inputs if is_inexact(x)])]


def test_every_op_passes_opcheck():
    with Recorder() as recorder:
        for case in CASES:
            with_gradients(case.kernel, leaves(case, [3, 2, 4]))
    tested_elsewhere = re.compile("attention|image_|_runs|_moves|group_norm")
    assert set(recorder.calls) == {
        op for op in DEFINITIONS if not tested_elsewhere.search(op.name())
    }
    for op, args in recorder.calls.items():
        args = [
            x.detach().requires_grad_(is_inexact(x)) if isinstance(x, torch.Tensor) else x
            for x in args
        ]
        torch.library.opcheck(op, args)
        with native.use("reference"):
            torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_graph_serves_sizes_that_depend_on_data(case):
    """The leading size of every input is read from a tensor, so the compiler has no hint."""
    dims = [1 if case.name.startswith("pair_apply") else 0, 0, 0, 0, 0]

    def function(sizes, *inputs):
        narrowed = []
        for tensor, dim, size in zip(inputs, dims, sizes.tolist()):
            narrowed.append(tensor.index_select(dim, torch.arange(size)))
        return case.kernel(*narrowed)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths, stance in [
        ([4, 6, 1, 7, 5], "default"),
        ([1, 9, 2, 2, 8, 3], "fail_on_recompile"),
    ]:
        inputs = leaves(case, lengths)
        sizes = torch.tensor([x.shape[dim] for x, dim in zip(inputs, dims)])
        with torch.compiler.set_stance(stance):
            actual = with_gradients(compiled, [sizes, *inputs])
        torch.testing.assert_close(actual, with_gradients(case.dense, inputs))


@pytest.mark.parametrize("name", ["softmax", "broadcast", "matmul"])
def test_compiled_grad_transform(name):
    case = NAMED[name]
    first, *rest = small_inputs(case)

    def gradient(function):
        return torch.func.grad(lambda x: function(x, *rest).sin().sum())

    compiled = torch.compile(gradient(case.kernel), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(first), gradient(case.dense)(first))


def test_a_traced_broadcast_is_plain_ops():
    case = NAMED["broadcast"]
    inputs = leaves(case, [3, 0, 2])
    graph = make_fx(case.kernel, tracing_mode="symbolic")(*inputs)
    with Recorder() as recorder:
        torch.testing.assert_close(graph(*inputs), case.dense(*inputs))
    assert not recorder.calls
