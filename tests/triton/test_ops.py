"""The Triton kernels through the public ops, against dense PyTorch on each sequence."""

import pytest
import torch

import njt
from njt.kernels.common.triton_switch import DTYPES, IS_INTERPRETED
from opinfo import OPS
from opinfo.modes import failure_report, modes_of, run_some
from tests.attention import dense
from tests.attention.dense import Operands
from tests.attention.test_pages import check_pages
from tests.attention.test_varlen import OpLog, check_decoding_from_a_cache, check_dropout, packed

HALF = DTYPES["attention"][0]
on_gpu = pytest.mark.skipif(IS_INTERPRETED, reason="needs a GPU")


@pytest.mark.parametrize("seed", range(4 if IS_INTERPRETED else 24))
def test_random_combinations_of_options(device, launches, seed):
    operands, options = dense.random_case(seed, DTYPES["attention"], device)
    assert njt.explain_attention(*operands.jagged).backend == "triton"
    operands.check_varlen(**options)
    assert launches


def test_long_sequences(device, launches):
    Operands([280, 0, 130], heads=(1, 1), dtype=HALF, device=device).check_varlen(causal=True)
    assert launches


def test_dropout(device):
    check_dropout(HALF, device)


def test_decoding_from_a_cache_and_from_pages(device, launches):
    check_decoding_from_a_cache(HALF, device)
    with torch.no_grad():
        check_pages(5, [1, 1, 1, 1], HALF, device)
    assert len(launches) == 3


def test_packed_qkv_gets_one_gradient_buffer(device, launches):
    with OpLog() as log:
        Operands([5, 1, 9], dtype=HALF, device=device).check_varlen(packed, causal=True)
    assert log.arguments_of(torch.ops.njt.attention_qkvpacked_backward) and len(launches) == 2


def test_compiled_attention(device, launches):
    backend = "aot_eager" if IS_INTERPRETED else "inductor"
    compiled = torch.compile(njt.varlen_attention, backend=backend, fullgraph=True)
    for lengths in [5, 1, 9], [30, 0, 2]:
        Operands(lengths, dtype=HALF, device=device).check_varlen(compiled, softcap=2.0)
    assert len(launches) == 4


@on_gpu
def test_one_captured_graph_serves_any_lengths_with_the_same_totals(device):
    values = torch.randn(300, 2, 64, dtype=HALF, device=device)
    offsets = torch.tensor([0, 100, 200, 300], device=device)

    def step():
        x = njt.nested_tensor_from_jagged(values, offsets, max_seqlen=300).transpose(1, 2)
        return njt.varlen_attention(x, x, x, causal=True).softmax(2).amax(2)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    offsets.copy_(torch.tensor([0, 3, 290, 300]))
    graph.replay()
    for got, x in zip(out, values.transpose(0, 1).split([3, 287, 10], 1)):
        dense.assert_close(got, dense.varlen(x, x, x, 0, causal=True)[0].softmax(1).amax(1), HALF)


FAMILIES = ("reductions", "scans", "nn.softmax", "linalg.matmul", "conversions", "attention")
QUICK = ("sum", "amax", "softmax", "cumsum", "cumprod", "matmul", "to_padded_tensor")


@pytest.mark.parametrize("mode", ["backward", "compile"])
@pytest.mark.parametrize("op", [op for op in OPS if op.family in FAMILIES], ids=lambda op: op.name)
def test_the_op_database(request, device, op, mode):
    everything = request.config.getoption("--triton-all")
    if not everything and op.name not in QUICK:
        pytest.skip("needs --triton-all")
    if mode == "backward" and mode not in modes_of(op):
        mode = "forward"
    count = (2 if mode == "compile" else 8) if everything else 1 if mode == "compile" else 3
    assert failure_report(run_some(op, mode, count, device)) == ""
