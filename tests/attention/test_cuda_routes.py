"""Attention through PyTorch's CUDA kernels: on stand-ins, and on the kernels if there is a GPU."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import njt
from njt._torch.versions import TORCH_VERSION
from njt.attention import facts, repeated
from njt.attention.call import Call
from njt.attention.choice import backend_for
from njt.core import errors
from njt.core.autograd.link import wrap
from njt.core.structure.layout import Layout
from njt.core.structure.ragged import Ragged
from njt.kernels.attention import Options, cuda_attention, cuda_launch
from njt.kernels.attention.cuda_adapters import Launch
from tests.attention import dense, stand_ins
from tests.attention.dense import Operands
from tests.attention.test_varlen import OpLog, check_decoding_from_a_cache, check_dropout, packed
from tests.kernels.test_decompositions import Decomposing, foreign_ops
from tests.kernels.test_flops import dense_attention_flops

SWITCHES = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
LENGTHS, OTHER_LENGTHS = [5, 1, 37, 3], [9, 6, 20, 2]
each_kernel = pytest.mark.parametrize("kernel", SWITCHES)
no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Machine:
    def __init__(self, device, monkeypatch, log=None):
        self.device, self.monkeypatch, self.log = device, monkeypatch, log

    def operands(self, *args, dtype=torch.float16, **kwargs):
        return Operands(*args, dtype=dtype, device=self.device, **kwargs)

    @contextlib.contextmanager
    def only(self, kernel):
        """With every other backend off, a call either runs on `kernel` or raises."""
        self.monkeypatch.setenv(facts.CUDNN_FLAG, "1")
        with sdpa_kernel(SWITCHES[kernel]):
            if self.log is None:
                found = njt.explain_attention(*self.operands(LENGTHS).jagged)
                if found.backend is None:
                    pytest.skip(str(found))
            yield
        if self.log is not None:
            assert {name.split("_")[0] for name in self.log.calls} == {kernel}


@contextlib.contextmanager
def pretend(monkeypatch, torch_version=(2, 14, 1)):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (9, 0))
    monkeypatch.setattr(facts, "TORCH_VERSION", torch_version)
    with stand_ins.installed(torch_version) as log:
        yield Machine("cpu", monkeypatch, log)


@pytest.fixture(params=["stand-ins", pytest.param("gpu", marks=no_gpu)])
def machine(request, monkeypatch):
    monkeypatch.delenv(facts.CUDNN_FLAG, raising=False)
    monkeypatch.setenv("NJT_TRITON", "0")
    monkeypatch.setattr(errors, "_warned", set())
    if request.param == "gpu":
        yield Machine("cuda", monkeypatch)
    else:
        with pretend(monkeypatch) as pretended:
            yield pretended


@each_kernel
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(8, 8), (5, 11), (24, 16)], ids=str)
def test_self_attention_with_any_head_sizes(machine, kernel, causal, sizes):
    with machine.only(kernel):
        machine.operands(LENGTHS, sizes=sizes).check_varlen(causal=causal, scale=0.3)


@pytest.mark.parametrize(
    ("kernel", "causal"), [("flash", "bottom_right"), ("efficient", True), ("cudnn", True)]
)
def test_causal_cross_attention_in_the_kernel_s_own_corner(machine, kernel, causal):
    with machine.only(kernel):
        machine.operands(LENGTHS, OTHER_LENGTHS).check_varlen(causal=causal)


def test_equal_totals_do_not_make_flash_causal_top_left(machine):
    operands = machine.operands([2, 6], [6, 2])
    assert njt.explain_attention(*operands.jagged, causal=True).backend == "efficient"
    out = F.scaled_dot_product_attention(*operands.jagged, is_causal=True)
    operands.check([out], [dense.varlen(*row, 0, causal=True) for row in operands.each])


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
class TestFlashAndEfficient:
    def test_backward_keeps_the_window(self, machine, kernel):
        with machine.only(kernel):
            machine.operands(LENGTHS).check_varlen(window=(3, 0))

    def test_lse_has_a_gradient(self, machine, kernel):
        with machine.only(kernel):
            machine.operands(LENGTHS, OTHER_LENGTHS, heads=(4, 2)).check_varlen(lse=True)

    def test_sequences_without_queries_or_keys(self, machine, kernel):
        with machine.only(kernel):
            machine.operands([3, 0, 4, 0], [0, 5, 2, 0]).check_varlen(lse=True)
            machine.operands([3, 4], [0, 0]).check_varlen(lse=True)
            machine.operands([0, 0], [3, 4]).check_varlen(lse=True)

    def test_at_most_one_query_each_with_grouped_heads(self, machine, kernel):
        with machine.only(kernel):
            for lengths in [1, 0, 1], [1, 1, 1]:
                machine.operands(lengths, [4, 3, 6], (4, 1)).check_varlen(causal="bottom_right")

    @pytest.mark.parametrize("grad", [False, True])
    @pytest.mark.parametrize("heads", [(2, 2), (4, 2)], ids=str)
    def test_keys_with_gaps(self, machine, kernel, grad, heads):
        with machine.only(kernel), torch.set_grad_enabled(grad):
            check_decoding_from_a_cache(torch.float16, machine.device, heads)

    def test_one_key_head(self, machine, kernel):
        with machine.only(kernel), torch.no_grad():
            machine.operands([1, 65, 7], heads=(4, 1)).check_varlen(causal=True)

    def test_a_window_beyond_int32(self, machine, kernel):
        with machine.only(kernel):
            for left in 2**31 - 1, 10**12:
                machine.operands(LENGTHS).check_varlen(causal=True, window=(left, 0))

    @pytest.mark.parametrize("lse", [False, True])
    def test_sinks(self, machine, kernel, lse):
        sinks = torch.randn(2, device=machine.device, requires_grad=True)
        with machine.only(kernel):
            machine.operands([3, 4, 0], [5, 0, 2]).check_varlen(sinks=sinks, lse=lse)

    @pytest.mark.parametrize("factor", [65536.0, 2.0**-22])
    def test_the_gradient_of_lse_is_not_rounded_to_float16(self, machine, kernel, factor):
        size = 1 / 64 if factor > 1 else 512
        q = torch.randn(2, 5, 8).mul(min(size, 1 / size)).to(machine.device, torch.float16)
        k = torch.randn(2, 5, 8).mul(size).to(q)
        batch = [
            njt.as_nested_tensor(x[None].transpose(1, 2)).transpose(1, 2)
            for x in (q.requires_grad_(), k)
        ]
        with machine.only(kernel):
            aux = njt.varlen_attention(*batch, batch[1], return_aux=njt.AuxRequest(lse=True))[1]
            (got,) = torch.autograd.grad(aux.lse.values().sum() * factor * 1.1, q)
        wide = q.detach().double().requires_grad_()
        (want,) = torch.autograd.grad(dense.attention(wide, k, k)[1].sum() * factor * 1.1, wide)
        assert (got - want).norm() < 1e-2 * want.norm()

    def test_packed_qkv(self, machine, kernel):
        with machine.only(kernel):
            machine.operands(LENGTHS).check_varlen(packed, causal=True)


def test_a_window_wider_than_the_keys_still_hides_them_from_early_queries(machine):
    with machine.only("flash"):
        for window in (None, 4), (2, None):
            operands = machine.operands([30, 2], [3, 4])
            operands.check_varlen(causal="bottom_right", window=window)


def test_what_flash_gets_wrong_goes_elsewhere(machine):
    operands = machine.operands(LENGTHS)
    assert not njt.varlen_attention(*operands.jagged, dropout_p=1.0).values().any()
    for scale in 0.0, -0.125:
        machine.operands(LENGTHS).check_varlen(causal=True, scale=scale)


@pytest.mark.parametrize(
    ("lengths", "dtype"), [([4] * 16384, torch.float16), ([8192] + [16] * 511, torch.float32)]
)
def test_training_avoids_a_kernel_whose_workspace_would_dwarf_the_batch(
    monkeypatch, lengths, dtype
):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (9, 0))
    values = torch.zeros(1, 8, 64, dtype=dtype, requires_grad=True).expand(sum(lengths), 8, 64)
    x = njt.nested_tensor_from_jagged(values, lengths=lengths).transpose(1, 2)
    assert njt.explain_attention(x, x, x).backend == "padded"
    with torch.no_grad():
        assert njt.explain_attention(x, x, x).backend in ("flash", "efficient")


def test_a_graph_that_makes_many_long_lengths_reads_the_longest(monkeypatch):
    def attend(values, offsets):
        x = njt.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
        return njt.varlen_attention(x, x, x).values()

    monkeypatch.setattr(cuda_launch, "_MOST_SLOTS", 1000)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with pretend(monkeypatch) as machine, machine.only("flash"):
        compiled(torch.randn(160, 2, 8).half(), torch.arange(21) * 8)
    assert machine.log.longest == [(8, 8)]


def test_a_cuda_graph_cannot_keep_the_longest_length():
    for op in torch.ops.njt.cuda_attention, torch.ops.njt.cuda_attention_backward:
        assert torch.Tag.cudagraph_unsafe in op.default.tags


def test_dropout_runs_on_flash(machine):
    with machine.only("flash"):
        check_dropout(torch.float16, machine.device)


def test_equal_calls_in_a_graph_drop_different_weights(machine):
    def difference(q, k, v):
        first, second = (njt.varlen_attention(q, k, v, dropout_p=0.5) for _ in range(2))
        return first - second

    compiled = torch.compile(difference, backend="aot_eager", fullgraph=True)
    with machine.only("flash"):
        assert compiled(*machine.operands(LENGTHS).jagged).values().any()


def test_cudnn_infers_but_does_not_train_before_its_fix(monkeypatch):
    with pretend(monkeypatch, (2, 13, 0)) as machine, machine.only("cudnn"):
        with torch.no_grad():
            machine.operands(LENGTHS).check_varlen(causal=True)
        with pytest.raises(RuntimeError, match=r"before torch 2\.14\.1"):
            machine.operands(LENGTHS).check_varlen(causal=True)


@pytest.mark.filterwarnings("ignore:Attention runs on the tiled")
@pytest.mark.parametrize("seed", range(40))
def test_random_combinations_on_whichever_kernel_is_chosen(machine, seed):
    machine.monkeypatch.setenv(facts.CUDNN_FLAG, str(seed % 2))
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    operands, options = dense.random_case(seed, dtypes, machine.device, fused_only=seed >= 5)
    operands.check_varlen(**options)


def test_the_last_resort_warns_once_with_each_kernel_s_reason(machine):
    operands = machine.operands(LENGTHS, dtype=torch.float64)
    reasons = "(?=.*not flash: [^\n]*float64)(?=.*not efficient: [^\n]*float64)(?=.*not cudnn)"
    with pytest.warns(UserWarning, match=f"(?s)tiled{reasons}"):  # in an order that the GPU decides
        operands.check_varlen()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        operands.check_varlen()


@each_kernel
def test_compiled_forward_and_backward(machine, kernel):
    compiled = torch.compile(njt.varlen_attention, backend="aot_eager", fullgraph=True)

    with machine.only(kernel):
        for lengths in LENGTHS, [50, 2, 7, 4]:
            machine.operands(lengths, sizes=(12, 12)).check_varlen(compiled, scale=0.3)


def compiled_self_attention():
    def attend(x):
        heads = x.transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads * 2, is_causal=True)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)

    def check(machine, lengths):
        xs = dense.sequences(lengths, 2, 8, dtype=torch.float16, device=machine.device)
        heads = [x.transpose(0, 1) for x in xs]
        want = [dense.varlen(x, x, x * 2, 0, causal=True)[0] for x in heads]
        dense.assert_matches(compiled(njt.as_nested_tensor(xs)).unbind(), want, xs, torch.float16)

    return check


def test_a_graph_tells_the_kernel_each_batch_s_own_longest_length(monkeypatch):
    check = compiled_self_attention()
    with pretend(monkeypatch) as machine, machine.only("flash"):
        check(machine, [4, 9, 2])
        with torch.compiler.set_stance("fail_on_recompile"):
            check(machine, [30, 0, 8, 41])
    assert machine.log.longest == [(9, 9)] * 2 + [(41, 41)] * 2


def test_a_graph_leaves_cudnn_for_a_batch_with_an_empty_sequence(monkeypatch):
    monkeypatch.setenv(facts.CUDNN_FLAG, "1")
    check = compiled_self_attention()
    with pretend(monkeypatch) as machine:
        check(machine, [4, 9, 2])
        check(machine, [4, 0, 2])
    kernels = [name.split("_")[0] for name in machine.log.calls]
    assert kernels == ["cudnn", "cudnn", "flash", "flash"]


READS = {
    torch.ops.aten._local_scalar_dense,
    torch.ops.aten.equal,
    torch.ops.aten.is_nonzero,
    torch.ops.aten.nonzero,
    torch.ops.aten.masked_select,
}


@each_kernel
def test_nothing_is_read_back_from_the_device(machine, kernel):
    k_lengths = OTHER_LENGTHS if kernel == "cudnn" else [9, 0, 20, 2]
    operands = machine.operands(LENGTHS, k_lengths, sizes=(5, 11))

    def step():
        out = njt.varlen_attention(*operands.jagged)
        torch.autograd.grad(out.values().sum(), operands.leaves)

    with machine.only(kernel):
        if machine.log is None:
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            return
        step()  # the first call reads the host's copy of the lengths, which here is the only copy
        with torch.profiler.profile() as profile:
            step()
    reads = {f"aten::{op.__name__}" for op in READS}
    names = [event.name for event in profile.events()]
    assert {f"aten::_{kernel}_attention_{way}" for way in ("forward", "backward")} <= set(names)
    for event in profile.events():
        if event.name in reads:  # only a stand-in may, since the real kernel is on the device
            assert any(name.startswith(f"aten::_{kernel}") for name in ancestors(event))


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_lengths_that_the_host_has_never_seen_are_not_fetched(monkeypatch, kernel):
    """The meta device has no data, so any read raises."""
    values = torch.empty(50, 2, 8, dtype=torch.float16, device="meta", requires_grad=True)
    offsets = torch.empty(5, dtype=torch.int64, device="meta")
    x = wrap(values[None], Layout(Ragged(offsets, 50, max_length_bound=20), 1)).transpose(1, 2)
    with pretend(monkeypatch), sdpa_kernel(SWITCHES[kernel]), OpLog() as log:
        out = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        assert torch.autograd.grad(out.values().sum(), values)[0].shape == values.shape
    ((*_, max_q, max_k, name),) = (a[:10] for a in log.arguments_of(torch.ops.njt.cuda_attention))
    assert (max_q, max_k, name) == (20, 20, kernel)


def ancestors(event):
    while event := event.cpu_parent:
        yield event.name


@each_kernel
def test_the_ops_pass_opcheck(machine, kernel):
    kind = {"dtype": torch.float16, "device": machine.device}
    q, k, v = (torch.randn(n, 2, 12, **kind, requires_grad=True) for n in (7, 9, 9))
    offsets = [torch.tensor(o, device=machine.device).int() for o in ([0, 3, 7], [0, 5, 9])]
    with machine.only(kernel):
        with OpLog() as log:
            launch = Launch(kernel, *offsets, None, 4, 5, True, Options(0.3, want_lse=True))
            out, lse, _ = cuda_attention(q, k, v, launch)
            (out.sum() + lse.sum()).backward()
        (forward,) = log.arguments_of(torch.ops.njt.cuda_attention)
        (backward,) = log.arguments_of(torch.ops.njt.cuda_attention_backward)
        torch.library.opcheck(torch.ops.njt.cuda_attention, (q, k, v, *forward[3:]))
        for op, args in (
            (torch.ops.njt.cuda_attention, (*forward[:-1], False)),
            (torch.ops.njt.cuda_attention_backward, backward),
        ):
            torch.library.opcheck(op, [a.detach() if torch.is_tensor(a) else a for a in args])


@each_kernel
def test_flops_are_those_of_dense_attention_on_each_sequence(machine, kernel):
    operands = machine.operands(LENGTHS, OTHER_LENGTHS, heads=(2, 2), sizes=(8, 16))
    with machine.only(kernel), FlopCounterMode(display=False) as counter:
        out = njt.varlen_attention(*operands.jagged)
        forward = counter.get_total_flops()
        out.values().sum().backward()
    expected = dense_attention_flops(LENGTHS, OTHER_LENGTHS, 2, 8, 16)
    assert (forward, counter.get_total_flops()) == expected


WITHOUT_THE_KERNELS = [
    ("flash", OTHER_LENGTHS, {"causal": "bottom_right", "window": (4, 0), "lse": True}),
    ("flash", [9, 0, 20, 2], {"scale": 0.3, "lse": True}),
    ("efficient", OTHER_LENGTHS, {"causal": True, "lse": True}),
    ("cudnn", OTHER_LENGTHS, {"causal": True}),
]


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(("kernel", "k_lengths", "options"), WITHOUT_THE_KERNELS, ids=str)
def test_the_ops_run_where_the_kernels_do_not(monkeypatch, kernel, k_lengths, options, decomposed):
    """As in a program that was exported on a GPU and moved, or decomposed."""
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (9, 0))
    monkeypatch.setattr(facts, "TORCH_VERSION", (2, 14, 1))
    monkeypatch.setenv(facts.CUDNN_FLAG, "1")
    with sdpa_kernel(SWITCHES[kernel]), Decomposing() if decomposed else contextlib.nullcontext():
        Operands(LENGTHS, k_lengths, dtype=torch.float16).check_varlen(**options)
        if kernel == "flash":
            check_dropout(torch.float16, "cpu")


def test_an_exported_program_decomposes_to_core_aten(machine):
    class Model(torch.nn.Module):
        def forward(self, values, offsets):
            x = njt.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
            return njt.varlen_attention(x, x, x, causal=True).values()

    def batch(lengths):
        xs = dense.sequences(lengths, 2, 8, dtype=torch.float16, device=machine.device)
        x = njt.nested_tensor(xs)
        return xs, (x.values(), x.offsets())

    dynamic = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(Model(), batch(LENGTHS)[1], dynamic_shapes=dynamic)
    assert "njt.cuda_attention" in str(program.graph)
    program = program.run_decompositions(njt.decomposition_table())
    assert foreign_ops(program) == {"aten._assert_async.msg"}  # the check of the offsets
    xs, inputs = batch([7, 0, 2])
    heads = [x.detach().transpose(0, 1) for x in xs]
    want = torch.cat([dense.varlen(x, x, x, 0, causal=True)[0] for x in heads], 1)
    dense.assert_close(program.module()(*inputs), want, torch.float16)


@pytest.mark.filterwarnings("ignore:Attention runs on the tiled")
def test_torch_func_takes_the_last_resort(machine):
    values = torch.randn(7, 2, 8).to(machine.device, torch.float16)
    offsets = torch.tensor([0, 3, 7], device=machine.device)

    def loss(values):
        x = njt.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
        return njt.varlen_attention(x, x, x).values().square().sum()

    def dense_loss(values):
        each = (x.transpose(0, 1) for x in values.split([3, 4]))
        return sum(dense.attention(x, x, x)[0].square().sum() for x in each)

    got, want = (torch.func.grad(f)(values) for f in (loss, dense_loss))
    dense.assert_close(got, want, torch.float16)


@pytest.mark.parametrize("queries", [[1, 1, 1], [9, 70, 0]], ids=str)
@pytest.mark.parametrize("page_size", [48, 256])
@pytest.mark.parametrize("window", [None, (300, 0)], ids=str)
def test_flash_reads_large_pages_in_place(machine, queries, page_size, window):
    if machine.log is not None and TORCH_VERSION < (2, 13):
        pytest.skip("a stand-in cannot take a block table that this torch's op lacks")
    table, lengths = (
        [[4, 1, 6, -1], [4, 1, 0, 2], [5, 99, 99, 99]],
        [2 * page_size + 1, 4 * page_size, 1],
    )
    kind = {"dtype": torch.float16, "device": machine.device}
    pools, qs = torch.randn(2, 7, page_size, 2, 8, **kind), dense.sequences(queries, 4, 8, **kind)
    pools[:, 3] = pools[:, 6, 1:] = pools[:, 5, 1:] = torch.nan
    pages = {"page_table": torch.tensor(table, device=machine.device), "key_lengths": lengths}
    options, want = {"causal": "bottom_right", "window": window}, []
    with machine.only("flash"), torch.no_grad():
        got = njt.varlen_attention(*dense.heads_first(qs), *pools, **pages, **options)
    for q, row, n in zip(qs, table, lengths):
        own = pools[:, [page for page in row if 0 <= page < 7]].flatten(1, 2)[:, :n]
        want.append(dense.varlen(q.transpose(0, 1), *own.transpose(1, 2), 0, **options)[0])
    dense.assert_matches(got.unbind(), want, dtype=torch.float16)
    if machine.log is not None:
        assert ("flash_forward_from_pages" in machine.log.calls) == (page_size == 256)


@pytest.mark.parametrize("causal", [False, True])
def test_later_layers_repeat_the_first_one_s_call(machine, causal):
    ragged = njt.nested_tensor(
        [torch.ones(n) for n in LENGTHS], device=machine.device
    )._layout.ragged
    q, k, v = operands = [
        torch.randn(1, heads, sum(LENGTHS), 8).to(machine.device, torch.float16).requires_grad_()
        for heads in (4, 2, 2)
    ]
    call = Call(*map(repeated.rows_first, operands), ragged, ragged, Options(right=causal - 1))
    with machine.only("flash"):
        first = repeated.attend_once(call, backend := backend_for(call))
        results = [first, repeated.repeater(call, backend)(q, k, v)]
    parts = zip(*(x.double().split(LENGTHS, 2) for x in operands))
    alone = [F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True) for x in parts]
    expected, upstream = torch.cat(alone, 2).transpose(1, 2).half(), torch.randn_like(first)
    wanted = expected, *torch.autograd.grad(expected, operands, upstream)
    for result in results:
        got = result, *torch.autograd.grad(result, operands, upstream)
        torch.testing.assert_close(got, wanted, rtol=1e-2, atol=1e-2)
