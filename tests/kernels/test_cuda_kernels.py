"""The default route of a GPU, which is built from PyTorch's kernels. A CPU has the same ones."""

import pytest
import torch

from njt.core.structure.ragged import HostCopy
from njt.kernels import define
from njt.kernels.common import host_lengths, launch_classes
from njt.kernels.scans import cuda as scans
from njt.kernels.segments import cuda as segments
from tests.kernels.segment_cases import (
    CASES,
    PRODUCT_CASES,
    SEGMENT_CASES,
    assert_matches_dense,
    small_inputs,
)


@pytest.fixture(params=[False, True], ids=["unknown lengths", "known lengths"])
def as_on_a_gpu(request, monkeypatch):
    torch.manual_seed(0)
    for op, definition in define.DEFINITIONS.items():
        if "cuda" in definition.kernels and "attention" not in op.name():
            monkeypatch.setitem(definition.kernels, "cpu", definition.kernels["cuda"])
    monkeypatch.setenv("NJT_TRITON", "0")
    monkeypatch.setattr(segments, "_LONGEST_WALK", 40)
    monkeypatch.setattr(segments, "_BLOCK", 8)
    monkeypatch.setattr("tests.kernels.segment_cases.BACKENDS", ("reference",))
    if request.param:
        monkeypatch.setattr(host_lengths, "attached_to", lambda offsets: HostCopy(offsets, None))


@pytest.mark.parametrize("case", SEGMENT_CASES, ids=str)
def test_every_dtype(as_on_a_gpu, case):
    for dtype in case.dtypes:
        for features in [(), (0,), (2, 3)]:
            assert_matches_dense(
                case, case.inputs([0, 1, 7, 0, 0, 8, 16, 33, 3, 0], features, dtype)
            )


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
@pytest.mark.parametrize("worth", [0, 2**40], ids=["many classes", "few classes"])
def test_products(as_on_a_gpu, case, worth, monkeypatch):
    monkeypatch.setattr(launch_classes, "_BYTES_WORTH_A_GROUP", worth)
    for lengths in [0, 1, 7, 0, 0, 8, 16, 33, 3, 0], [5, 3, 4], [4, 4], [0, 0]:
        for features in (2, 3, 2), (1, 1, 1), (0, 3, 2), (2, 0, 2), (2, 3, 0):
            assert_matches_dense(case, case.inputs(lengths, features, torch.float64))


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
@pytest.mark.parametrize("operand", [0, 1])
def test_padding_makes_no_nan_of_an_infinity(as_on_a_gpu, case, operand):
    inputs = list(case.inputs([2, 5, 3], (2, 3, 2), torch.float64))
    inputs[operand] = inputs[operand].clone()
    inputs[operand][(0,) * inputs[operand].ndim] = torch.inf
    assert_matches_dense(case, inputs)


@pytest.mark.parametrize("seed", range(5))
def test_classes_are_few_and_follow_the_real_elements(seed):
    torch.manual_seed(seed)
    usual = (48 * (0.8 * torch.randn(2, 512)).exp()).long()
    one_long = torch.randint(1, 9, (2, 512)).index_fill(1, torch.tensor([7]), 4000)
    crossed = torch.tensor([[1, 3000] * 20, [3000, 1] * 20])
    footprint = launch_classes.Footprint.about(768 * 2, 12 * 2)
    for heights, widths in usual[[0, 0]], usual, one_long, crossed:
        groups = list(launch_classes.launch_classes(heights, widths, footprint))
        padded = sum(len(g) * footprint.of(heights[g].max(), widths[g].max()) for g in groups)
        assert len(groups) <= 8 and padded <= 5 * footprint.of(heights, widths).sum()
        assert torch.equal(torch.cat(groups).sort().values, (heights * widths).nonzero()[:, 0])


def test_half_precision_is_added_in_float32_with_no_atomics(as_on_a_gpu):
    values, offsets = torch.full((30, 4), 6e4, dtype=torch.float16), torch.tensor([0, 30])
    with torch.profiler.profile(record_shapes=True) as profile:
        assert torch.equal(torch.ops.njt.segment_reduce(values, offsets, "mean"), values[:1])
    assert not [event for event in profile.events() if "scatter" in event.name]


def test_one_sort_orders_signed_zeros_nan_and_extremes():
    values = torch.tensor(
        [0.0, torch.nan, -0.0, -torch.inf, 1e-45, torch.inf, -1.0, torch.nan, 2.0]
    )
    for descending in False, True:
        got = scans.argsort(None, values, torch.tensor([0, 7, 9]), descending)
        want = [part.argsort(descending=descending, stable=True) for part in values.split([7, 2])]
        assert torch.equal(got, torch.cat(want))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_captured_graph_gets_the_form_that_plans_nothing(monkeypatch, case):
    monkeypatch.setattr("tests.kernels.segment_cases.BACKENDS", ("reference",))
    monkeypatch.setattr(define, "is_capturing", lambda device: True)
    monkeypatch.setattr("njt.kernels.products.reference.read_lengths", None)
    monkeypatch.setattr("njt.kernels.scans.reference.read_lengths", None)
    assert_matches_dense(case, small_inputs(case))
