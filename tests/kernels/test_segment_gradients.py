"""The ragged kernels have the dense ops' derivatives, under autograd and under torch.func."""

import pytest
import torch
from torch.autograd import forward_ad

from njt.kernels.common import native
from tests.kernels.segment_cases import (
    BACKENDS,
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


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def derivatives(function, inputs, order):
    """The gradients of a random projection of the result, then those of the gradients."""
    generator = torch.Generator().manual_seed(1)
    inputs = [x.detach().requires_grad_(is_inexact(x)) for x in inputs]
    leaves = [x for x in inputs if x.requires_grad]
    outputs, found = [function(*inputs)], []
    for _ in range(order):
        # Quarters are exact in every dtype.
        seeds = [torch.randint(1, 9, y.shape, generator=generator).to(y.dtype) / 4 for y in outputs]
        wanted = leaves + [seed.requires_grad_() for seed in seeds]
        outputs = torch.autograd.grad(
            outputs, leaves, seeds, create_graph=True, materialize_grads=True
        )
        found += outputs
        leaves = wanted
    return found


def assert_derivatives_match(case, inputs, order, **tolerances):
    expected = derivatives(case.dense, [in_double(x) for x in inputs], order)
    expected = [x.to(inputs[0].dtype) for x in expected]
    for backend in BACKENDS:
        with native.use(backend):
            actual = derivatives(case.kernel, inputs, order)
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_backward_and_double_backward(case):
    inputs = small_inputs(case, lengths=[3, 1, 9, 2, 18])
    assert_derivatives_match(case, inputs, order=2)
    assert_derivatives_match(case, small_inputs(case, lengths=[0, 3, 2, 0]), order=1)


@pytest.mark.parametrize("case", [c for c in CASES if torch.complex128 in c.dtypes], ids=str)
def test_complex_derivatives(case):
    values = small_inputs(case, torch.complex128, lengths=[2, 1, 3])
    inputs = [x.requires_grad_(is_inexact(x)) for x in values]
    assert torch.autograd.gradcheck(case.kernel, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(case.kernel, inputs, fast_mode=True)


@pytest.mark.parametrize("case", [c for c in SEGMENT_CASES if c.differentiable], ids=str)
@pytest.mark.parametrize("features", [(), (77,)])
def test_single_and_half_precision(case, features):
    for dtype, tolerance in [(torch.float32, 2e-5), (torch.float16, 2e-2), (torch.bfloat16, 0.15)]:
        # The gradient is computed from a result that was rounded to `dtype`, as in dense.
        inputs = case.inputs([1, 7, 0, 19], features, dtype)
        assert_derivatives_match(case, inputs, order=1, atol=tolerance, rtol=tolerance / 4)


@pytest.mark.parametrize("name", ["amax", "amin", "softmax", "log_softmax"])
@pytest.mark.parametrize("features", [(), (9,)])
def test_gradients_of_long_sequences(name, features):
    values, offsets = NAMED[name].inputs([3, 70_000], features, torch.float64)
    assert_derivatives_match(NAMED[name], [values.round(), offsets], order=1)


@pytest.mark.parametrize("name", ["amax", "amin", "prod", "scan_prod", "scan_prod_reversed"])
def test_ties_and_zeros(name):
    values = torch.randint(-1, 3, (30, 9)).double()
    assert_derivatives_match(NAMED[name], [values, offsets_of([2, 3, 5, 4, 7, 9])], order=2)


@pytest.mark.parametrize("name", ["amax", "softmax", "log_softmax", "scan_logsumexp", "scan_sum"])
def test_nan_and_infinity_stay_in_their_sequence(name):
    values = torch.randn(12, dtype=torch.float64)
    values[[3, 7]] = torch.tensor([torch.nan, -torch.inf], dtype=torch.float64)
    assert_derivatives_match(NAMED[name], [values, offsets_of([3, 3, 3, 3])], order=1)


def test_the_mean_of_more_rows_than_half_precision_can_count():
    values = torch.ones(70_000, dtype=torch.float16, requires_grad=True)
    NAMED["mean"].kernel(values, offsets_of([70_000])).backward(torch.tensor([700.0]).half())
    assert torch.equal(values.grad, torch.full_like(values, 0.01))


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
@pytest.mark.parametrize("wanted", [0, 1])
def test_a_product_saves_only_the_other_operand(case, wanted):
    inputs, saved = small_inputs(case), []
    inputs[wanted].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = case.kernel(*inputs)
    assert [x.data_ptr() for x in saved if is_inexact(x)] == [inputs[1 - wanted].data_ptr()]
    gradients = [
        torch.autograd.grad(y.sum(), inputs[wanted]) for y in (result, case.dense(*inputs))
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["sum", "mean", "scan_sum", "broadcast", "to_padded"])
def test_a_linear_kernel_saves_only_the_offsets(name):
    (first, *rest), saved = small_inputs(NAMED[name]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        NAMED[name].kernel(first.requires_grad_(), *rest)
    assert [x.dtype for x in saved] == [torch.int64]


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_result_may_be_changed_in_place(case, backend):
    first, *rest = small_inputs(case, lengths=[1])
    before = first.clone()
    with native.use(backend):
        case.kernel(first.requires_grad_(), *rest).add_(1)
    assert torch.equal(first, before)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_vmap_of_grad(case):
    first, *rest = small_inputs(case, lengths=[3, 1, 5, 2])
    stacked = torch.stack([first, first.flip(0), first * 0.5], 1)

    def gradient(function):
        return torch.func.grad(lambda x: function(x, *rest).sin().sum())

    actual = torch.func.vmap(gradient(case.kernel), in_dims=1)(stacked)
    expected = torch.stack([gradient(case.dense)(x) for x in stacked.unbind(1)])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_jacobians(case):
    first, *rest = small_inputs(case, lengths=[3, 1, 2])
    expected = torch.autograd.functional.jacobian(lambda x: case.dense(x, *rest), first)
    torch.testing.assert_close(torch.func.jacrev(case.kernel)(first, *rest), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vmap(case):
    first, *rest = small_inputs(case, lengths=[3, 1, 5, 2])
    stacked = torch.stack([first, -first])
    expected = torch.stack([case.dense(x, *rest) for x in stacked])
    torch.testing.assert_close(torch.vmap(lambda x: case.kernel(x, *rest))(stacked), expected)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_forward_mode_is_refused(case):
    first, *rest = small_inputs(case)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        case.kernel(forward_ad.make_dual(first, first), *rest)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: case.kernel(x, *rest), (first,), (first,))
