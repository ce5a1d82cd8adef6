"""FlopCounterMode counts for a ragged op what it counts for the dense op on each sequence."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import njt
from njt.kernels.attention import attention, attention_qkvpacked
from tests.kernels.segment_cases import PRODUCT_CASES, is_inexact, offsets_of, small_inputs


def flops(function, *inputs):
    """The counts of forward, and of forward with backward."""
    inputs = [x.detach().requires_grad_(is_inexact(x)) for x in inputs]
    with FlopCounterMode(display=False) as counter:
        result = function(*inputs)
        forward = counter.get_total_flops()
        result.sum().backward()
    return forward, counter.get_total_flops()


def dense_attention_flops(q_lengths, k_lengths, heads, size, value_size):
    forward = backward = 0
    for rows, cols in zip(q_lengths, k_lengths):
        shapes = (1, heads, rows, size), (1, heads, cols, size), (1, heads, cols, value_size)
        forward += sdpa_flop_count(*shapes)
        backward += sdpa_backward_flop_count((1, heads, rows, value_size), *shapes)
    return forward, forward + backward


@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_products(case, device):
    inputs = small_inputs(case)
    expected = flops(case.dense, *inputs)
    assert flops(case.kernel, *(x.to(device) for x in inputs)) == expected
    assert expected[0] > 0


def test_attention_counts_the_real_lengths():
    q, k, v = torch.randn(9, 4, 8), torch.randn(12, 2, 8), torch.randn(12, 2, 5)
    offsets = offsets_of([2, 0, 7]), offsets_of([5, 3, 4])
    actual = flops(lambda *args: attention(*args)[0], q, k, v, *offsets)
    assert actual == dense_attention_flops([2, 0, 7], [5, 3, 4], 4, 8, 5)
    lengths = torch.tensor([1, 3, 2])
    actual = flops(lambda *args: attention(*args, k_lengths=lengths)[0], q, k, v, *offsets)
    assert actual == dense_attention_flops([2, 0, 7], [1, 3, 2], 4, 8, 5)


@pytest.mark.parametrize(("device", "counted"), [("cpu", [2, 7]), ("meta", [9])])
def test_packed_attention_counts_one_long_sequence_if_lengths_are_unknown(device, counted):
    inputs = torch.randn(9, 3, 4, 8, device=device), offsets_of([2, 7]).to(device)
    actual = flops(lambda *args: attention_qkvpacked(*args)[0], *inputs)
    assert actual == dense_attention_flops(counted, counted, 4, 8, 8)


def test_importing_njt_leaves_no_import_hook():
    script = "import sys, torch; was = [*sys.meta_path]; import njt; assert sys.meta_path == was"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("where", "max_seqlen", "pairs"), [("cpu", None, 53), ("meta", 7, 63), ("meta", None, 81)]
)
def test_attention_on_the_meta_device_counts_what_the_host_knows(where, max_seqlen, pairs):
    def attend(values):
        offsets = offsets_of([2, 7]).to(where)
        x = njt.nested_tensor_from_jagged(values, offsets, max_seqlen=max_seqlen).transpose(1, 2)
        return njt.varlen_attention(x, x, x).values()

    expected = dense_attention_flops([1], [pairs], 4, 8, 8)
    assert flops(attend, torch.randn(9, 4, 8, device="meta")) == expected
