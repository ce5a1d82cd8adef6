"""Exported kernels decompose to core ATen ops, and hold for sizes other than those traced."""

import operator

import pytest
import torch

import njt
from njt.kernels.define import DEFINITIONS
from tests.kernels.segment_cases import (
    CASES,
    DIFFERENTIABLE,
    NAMED,
    PRODUCT_CASES,
    SEGMENT_CASES,
    in_double,
    is_inexact,
    offsets_of,
    small_inputs,
)
from tests.kernels.test_segment_tracing import Recorder, leaves, with_gradients
from tests.saved.objects import kernel_schemas

LENGTHS = [0, 1, 70, 32, 0, 33, 5, 64, 0]
# Each of these traces the same code as a case that remains, and a scan's graph is slow to trace.
REPEATS = {"amin", "arg_amin", "cummin", "scan_sum", "scan_prod_reversed"}
REPEATS |= {"scan_logsumexp_reversed"}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Decomposing(Recorder):
    """Runs njt's ops by their decompositions."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (DEFINITIONS[op].decomposition if op in DEFINITIONS else op)(*args, **kwargs or {})


def exported(function, inputs, ragged_dims):
    class Module(torch.nn.Module):
        def forward(self, inputs):
            return function(*inputs)

    shapes = [{dim: torch.export.Dim.DYNAMIC} for dim in ragged_dims[: len(inputs)]]
    program = torch.export.export(Module(), (list(inputs),), dynamic_shapes=(shapes,))
    return program.run_decompositions(njt.decomposition_table())


def foreign_ops(program):
    """What the graph calls beyond core ATen and Python's arithmetic on sizes."""
    checks = (torch.ops.aten._assert_scalar.default, torch.ops.aten._assert_tensor_metadata.default)
    return {
        str(node.target)
        for node in program.graph.nodes
        if node.op == "call_function"
        and torch.Tag.core not in getattr(node.target, "tags", ())
        and getattr(operator, node.target.__name__, None) is not node.target
        and node.target not in checks  # Export adds these itself.
    }


def test_every_op_that_a_program_can_name_is_in_the_table():
    names = {schema.name for schema in map(torch._C.parse_schema, kernel_schemas())}
    table = njt.decomposition_table()
    assert names == {op.name() for op in DEFINITIONS} and all(op in table for op in DEFINITIONS)


@pytest.mark.parametrize("case", [c for c in CASES if c.name not in REPEATS], ids=str)
def test_one_core_graph_serves_every_batch(case):
    dims = [1 if case.name.startswith("pair_apply") else 0, 0, 0, 0, 0]
    program = exported(case.kernel, small_inputs(case, lengths=[4, 6, 2, 7, 5]), dims)
    assert not foreign_ops(program)
    run = program.module()
    for lengths in (LENGTHS, [3, 200], [1] * 40):
        inputs = small_inputs(case, lengths=lengths)
        actual = run(list(inputs))
        torch.testing.assert_close(actual, case.dense(*inputs), equal_nan=True)
        assert actual.stride() == case.kernel(*inputs).stride()


@pytest.mark.parametrize("name", ["segment_extremum_backward", "segment_softmax_backward"])
def test_backward_ops_are_core_too(name):
    op, offsets = getattr(torch.ops.njt, name), offsets_of([3, 2, 4])
    values = torch.randn(9, 2, requires_grad=True)
    case = NAMED["amax" if "extremum" in name else "softmax"]
    result = case.dense(values, offsets)
    grad = torch.randn_like(result)
    if "extremum" in name:
        function, inputs = op, [grad, values.detach(), result.detach(), offsets]
    else:
        function, inputs = lambda *args: op(*args, False), [grad, result.detach(), offsets]
    program = exported(function, inputs, [0] * 4)
    assert not foreign_ops(program)
    expected = torch.autograd.grad(result, values, grad)[0]
    torch.testing.assert_close(program.module()(inputs), expected)


def assert_decomposition_matches(case, inputs):
    expected = case.dense(*map(in_double, inputs))
    with Decomposing():
        actual = case.kernel(*inputs)
    expected = expected.to(inputs[0].dtype) if is_inexact(expected) else expected
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_dtype_and_empty_batches(case):
    for dtype in case.dtypes:
        inputs = small_inputs(case, dtype, lengths=[3, 0, 9, 1])
        assert_decomposition_matches(case, inputs)
    for lengths in ([0], [0, 0], [1]):
        assert_decomposition_matches(case, small_inputs(case, lengths=lengths))
    with Decomposing():
        assert case.kernel(*small_inputs(case, lengths=[])).numel() == 0


@pytest.mark.parametrize("case", SEGMENT_CASES, ids=str)
def test_ties_nan_and_infinity(case):
    choices = torch.tensor([-1.0, -0.0, 0.0, 2.0] * 4 + [-torch.inf] * 2 + [torch.inf, torch.nan])
    first, *rest = case.inputs([1, 2, 3, 5, 9] * 12 + [40, 300], (3,), torch.float32)
    assert_decomposition_matches(case, [choices[torch.randint(len(choices), first.shape)], *rest])


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
@pytest.mark.parametrize("operand", [0, 1])
def test_nan_stays_in_its_own_product(case, operand):
    inputs = case.inputs([5, 7, 6, 8, 5], (2, 3, 5), torch.float32)
    inputs[operand].view(-1)[[0, 41, -1]] = torch.tensor([torch.nan, torch.inf, torch.nan])
    assert_decomposition_matches(case, inputs)


def test_a_zero_keeps_a_running_product_from_overflowing():
    values = torch.tensor([0.0] + [1e30] * 100)
    assert_decomposition_matches(NAMED["scan_prod"], [values, offsets_of([101])])


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_the_ops_of_backward(case):
    inputs = leaves(case, [3, 40, 1])
    with Decomposing():
        actual = with_gradients(case.kernel, inputs)
    torch.testing.assert_close(actual, with_gradients(case.dense, inputs))
