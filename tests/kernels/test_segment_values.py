"""Each ragged kernel gives what the dense op gives on each sequence, on every backend."""

import pytest
import torch

from njt.kernels.common import native
from njt.kernels.common.indices import segment_ids
from njt.kernels.padding import to_padded
from njt.kernels.scans import segment_scan
from njt.kernels.segments import segment_reduce
from tests.kernels.segment_cases import (
    BACKENDS,
    CASES,
    FLOATS,
    NAMED,
    PRODUCT_CASES,
    SEGMENT_CASES,
    assert_matches_dense,
    is_inexact,
    offsets_of,
    small_inputs,
)

LENGTHS = [0, 1, 2, 7, 0, 8, 9, 16, 17, 33, 70, 3, 0]
PRODUCT_SIZES = [(1, 1, 1), (2, 5, 3), (3, 16, 37), (1, 37, 1), (2, 19, 1)]
PRODUCT_SIZES += [(1, 0, 2), (1, 2, 0), (0, 2, 2)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def scattered(tensor):
    """The same values with reversed, spread-out strides."""
    dims = tuple(reversed(range(tensor.ndim)))
    return torch.stack([tensor.permute(dims)] * 2, -1)[..., 1].permute(dims)


def with_row_gaps(tensor):
    return torch.stack([tensor, tensor], 1)[:, 1]


@pytest.mark.parametrize("case", SEGMENT_CASES, ids=str)
def test_every_dtype_and_width(case):
    for dtype in case.dtypes:
        for features in [(), (0,), (3,), (4,), (2, 8), (235,)]:
            assert_matches_dense(case, case.inputs(LENGTHS, features, dtype))


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
def test_products_of_every_dtype_and_size(case):
    for dtype in case.dtypes:
        for features in PRODUCT_SIZES:
            inputs = case.inputs(LENGTHS, features, dtype)
            # Small whole numbers make every order of summation exact.
            inputs = [x.mul(2).round() if x.is_floating_point() else x for x in inputs]
            assert_matches_dense(case, inputs)


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
def test_products_that_span_several_blocks(case):
    assert_matches_dense(case, case.inputs([700, 530, 3], (2, 300, 270), torch.float64))


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("layout", [scattered, with_row_gaps])
def test_any_strides(case, layout):
    assert_matches_dense(case, [layout(x) for x in small_inputs(case, lengths=LENGTHS)])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_expanded_and_negated_views(case):
    first, *rest = small_inputs(case)
    assert_matches_dense(case, [first[:1].expand_as(first), *rest])
    assert_matches_dense(case, [first[..., :1].expand_as(first), *rest])
    assert_matches_dense(case, [torch.complex(first, first).conj().imag, *rest])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_empty_batches(case):
    for lengths in ([0], [0, 0], [1]):
        assert_matches_dense(case, small_inputs(case, lengths=lengths))
    for backend in BACKENDS:
        with native.use(backend):
            assert case.kernel(*small_inputs(case, lengths=[])).numel() == 0


@pytest.mark.parametrize("case", SEGMENT_CASES, ids=str)
def test_ties_nan_and_infinity(case):
    choices = torch.tensor([-1.0, -0.0, 0.0, 2.0] * 4 + [-torch.inf] * 2 + [torch.inf, torch.nan])
    for dtype in FLOATS:
        for features in [(), (19,)]:
            first, *rest = case.inputs([1, 2, 3, 5, 9] * 12 + [40, 300], features, dtype)
            first = choices[torch.randint(len(choices), first.shape)].to(dtype)
            assert_matches_dense(case, [first, *rest])


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
@pytest.mark.parametrize("operand", [0, 1])
def test_nan_stays_in_its_own_product(case, operand):
    inputs = case.inputs([5, 7, 6, 8, 5], (2, 3, 5), torch.float32)
    inputs[operand].view(-1)[[0, 41, -1]] = torch.tensor([torch.nan, torch.inf, torch.nan])
    assert_matches_dense(case, inputs)


@pytest.mark.parametrize("name", ["sum", "mean", "softmax", "log_softmax", "scan_sum", "amax"])
@pytest.mark.parametrize("features", [(), (2,)])
def test_a_million_rows_lose_no_accuracy(name, features):
    values = torch.full((1_000_003, *features), 0.1)
    values[::7] = 0.7
    assert_matches_dense(NAMED[name], [values, offsets_of([1, 1_000_000, 2])], atol=0, rtol=2e-6)


def test_long_sums_in_the_narrowest_and_widest_floats():
    offsets = offsets_of([1_000_000])
    doubles = torch.full((1_000_000, 2), 0.1, dtype=torch.float64)
    assert_matches_dense(NAMED["sum"], [doubles, offsets], atol=0, rtol=1e-13)
    assert_matches_dense(NAMED["mean"], [torch.full((1_000_000,), 3.0).half(), offsets])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_long_sequences_give_the_same_bits_on_any_number_of_threads(case):
    lengths = [600, 2, 90] * 2 if case in PRODUCT_CASES else [5, 20_000, 0, *[11] * 300]
    inputs = case.inputs(lengths, (2, 40, 24) if case in PRODUCT_CASES else (9,), torch.float64)
    assert_matches_dense(case, inputs)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(case.kernel(*inputs))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*(result.nan_to_num() for result in results))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_autocast_changes_nothing(case):
    inputs = small_inputs(case, torch.float32)
    with native.use("reference"), torch.autocast("cpu"):
        actual = case.kernel(*inputs)
    torch.testing.assert_close(actual, case.dense(*inputs), equal_nan=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_meta_tensors(case):
    inputs = small_inputs(case)
    actual, expected = case.kernel(*(x.to("meta") for x in inputs)), case.dense(*inputs)
    assert (actual.is_meta, actual.shape, actual.dtype) == (True, expected.shape, expected.dtype)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_scan_restarts_exactly(backend):
    values, offsets = torch.tensor([1e30, 1e30, 1e-3, 1e-3]), offsets_of([2, 2])
    with native.use(backend):
        assert torch.equal(segment_scan(values, offsets, "sum")[2:], values[2:].cumsum(0))


def test_a_zero_keeps_a_running_product_from_overflowing():
    values = torch.tensor([0.0] + [1e30] * 100)
    assert_matches_dense(NAMED["scan_prod"], [values, offsets_of([101])])


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_keeps_every_bit_of_a_large_fill(backend):
    with native.use(backend):
        padded = to_padded(torch.tensor([5]), offsets_of([1, 0]), 2, 2**62 + 1)
    assert padded.tolist() == [[5, 2**62 + 1], [2**62 + 1] * 2]


def test_segment_ids():
    assert segment_ids(offsets_of([0, 2, 0, 0, 1, 0]), 3).tolist() == [1, 1, 4]
    assert segment_ids(offsets_of([]), 0).tolist() == []


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_offsets_are_refused(case, backend):
    inputs = small_inputs(case)
    for place, good in enumerate(inputs):
        if good.dtype != torch.int64:
            continue
        changes = [(0, -1), (0, 1), (2, 10**12), (3, -(2**63)), (-1, 12), (-1, 10)]
        bad = [good.index_fill(0, torch.tensor(index), value) for index, value in changes]
        for offsets in [*bad, good.int(), good[None], good[:0], good[:-1], good.to("meta")]:
            with native.use(backend), pytest.raises((ValueError, RuntimeError)):
                case.kernel(*inputs[:place], offsets, *inputs[place + 1 :])


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_mismatched_operands_are_refused(case, backend):
    first, second, *rest = small_inputs(case)
    assert is_inexact(second)
    pairs = [(first, second.float()), (first, second[1:]), (first, second[:, 1:])]
    for pair in [*pairs, (first[1:], second), (first[:, 1:], second), (first[0], second)]:
        with native.use(backend), pytest.raises((ValueError, RuntimeError)):
            case.kernel(*pair, *rest)


def test_unknown_reductions_and_dtypes_are_refused():
    offsets = offsets_of([2])
    with pytest.raises(ValueError, match="how must be one of sum, mean, prod, amax, amin"):
        segment_reduce(torch.ones(2), offsets, "max")
    with pytest.raises(RuntimeError, match=r"mean is not defined for torch\.int64"):
        segment_reduce(torch.arange(2), offsets, "mean")
