"""Buffers of more than 2^31 elements, and memory that follows the real elements or runs out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from njt.kernels.attention import attention
from njt.kernels.common import native
from njt.kernels.padding import to_padded
from njt.kernels.segments import segment_broadcast, segment_reduce
from tests.kernels.segment_cases import CASES, assert_matches_dense, offsets_of, small_inputs

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not native.instruction_sets(),
    reason="needs the C++ kernels, and Linux's untouched pages and address-space limit",
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def far_apart(tensor):
    """A copy whose last row lies beyond element 2^31. The pages between are never touched."""
    strides = (2**31 // (len(tensor) - 1) + 1, *tensor.stride()[1:])
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rows_beyond_element_two_to_the_31(case):
    first, *rest = small_inputs(case, torch.float16)
    assert_matches_dense(case, [far_apart(first), *rest])


def test_attention_on_rows_beyond_element_two_to_the_31():
    q, k, v = torch.randn(3, 9, 2, 8).half()
    offsets = offsets_of([9])
    actual = attention(far_apart(q), far_apart(k), far_apart(v), offsets, offsets)[0]
    dense = [x.transpose(0, 1).double() for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*dense).transpose(0, 1)
    torch.testing.assert_close(actual, expected.half())


def test_a_sum_of_more_than_two_to_the_31_elements():
    rows = 2**23 + 5
    sums = segment_reduce(torch.arange(256).expand(rows + 2, 256), offsets_of([rows, 2]), "sum")
    assert torch.equal(sums, torch.tensor([[rows], [2]]) * torch.arange(256))


def test_results_of_more_than_two_to_the_31_elements():
    rows, length = torch.tensor([7, 9], dtype=torch.uint8), 2**31 + 3
    spread = segment_broadcast(rows, offsets_of([length, 2]), length + 2)
    assert spread[[0, 2**31 - 1, -3, -2, -1]].tolist() == [7, 7, 7, 9, 9]
    del spread
    padded = to_padded(rows, offsets_of([1, 1]), 2**30 + 99, 5)
    assert padded[:, [0, 1, -1]].tolist() == [[7, 5, 5], [9, 5, 5]]


LIMITED = """
import resource, torch
from njt.kernels.common import native
from tests.kernels.segment_cases import *

def allow(megabytes):
    pages = int(open("/proc/self/statm").read().split()[0])
    limit = pages * resource.getpagesize() + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
"""


def run_with_limited_memory(script):
    # More threads would reserve address space of their own.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    command, root = [sys.executable, "-c", LIMITED + script], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_one_long_sequence_among_many_short_ones():
    """Padded, one byte for each element would take 1,000 MB."""
    output = run_with_limited_memory("""
lengths = [100_000] + [10] * 10_000
torch.ones(2, requires_grad=True).backward(torch.ones(2))  # Imports what backward needs.
allow(600)
for backend in (BACKENDS[0], BACKENDS[-1]):
    for case in CASES:
        features = (1, 2, 2) if case in PRODUCT_CASES else ()
        inputs = case.inputs(lengths, features, torch.float32)
        with native.use(backend):
            result = case.kernel(*(x.requires_grad_(is_inexact(x)) for x in inputs))
            if case.differentiable:
                result.sum().backward()
        print(case)
""")
    assert output.split() == [case.name for case in CASES] * 2


def test_a_failed_allocation_raises_and_the_kernel_still_works():
    """The limit leaves room for the positions (80 MB), but not for the sort's own memory."""
    output = run_with_limited_memory("""
values = torch.zeros(1).expand(10_000_000)
allow(200)
try:
    segment_argsort(values, offsets_of([len(values)]))
except MemoryError as error:
    print(error)
print(segment_argsort(torch.tensor([2.0, 1.0]), offsets_of([2])).tolist())
""")
    assert output.splitlines() == ["njt could not allocate a kernel's working memory", "[1, 0]"]
