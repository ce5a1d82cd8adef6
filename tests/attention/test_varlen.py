"""njt.varlen_attention and its packed form, on each backend that a CPU has."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import njt
from njt.kernels.common import native
from tests.attention import dense
from tests.attention.dense import Operands

Q_LENGTHS, K_LENGTHS = [5, 0, 1, 37, 3], [9, 2, 6, 20, 0]
OPTIONS = [
    {},
    {"causal": True},
    {"causal": "bottom_right"},
    {"scale": 0.7},
    {"window": (2, 1)},
    {"window": (4, None), "causal": "bottom_right"},
    {"softcap": 0.8},
    {"alibi_slopes": torch.tensor([0.5, 0.125])},
    {"alibi_slopes": torch.arange(10.0).view(5, 2) / 8, "causal": "bottom_right"},
    {"lse": True},
    {"sinks": torch.tensor([0.5, -1.0], dtype=torch.float64, requires_grad=True)},
    {"sinks": torch.tensor([2.0, 0.0], dtype=torch.float64, requires_grad=True), "lse": True},
    {"max_scores": True},
]


@pytest.fixture(params=["default", "tiled", "math"])
def backend(request):
    contexts = {
        "default": contextlib.nullcontext,
        "tiled": lambda: native.use("reference"),
        "math": lambda: sdpa_kernel(SDPBackend.MATH),
    }
    with contexts[request.param]():
        yield request.param


@pytest.mark.parametrize("options", OPTIONS, ids="+".join)
def test_each_option_alone(backend, options):
    Operands(Q_LENGTHS, K_LENGTHS).check_varlen(**options)


@pytest.mark.parametrize("seed", range(20))
def test_random_combinations_of_options(backend, seed):
    operands, options = dense.random_case(seed, list(dense.TOLERANCE))
    operands.check_varlen(**options)


def test_without_a_request_only_the_output_is_returned():
    operands = Operands(Q_LENGTHS)
    want = [dense.attention(*row) for row in operands.each]
    operands.check([njt.varlen_attention(*operands.jagged)], want)


def test_aux_outputs_are_wide_and_max_scores_has_no_gradient():
    q, k, v = Operands(Q_LENGTHS, dtype=torch.bfloat16).jagged
    _, aux = njt.varlen_attention(q, k, v, return_aux=njt.AuxRequest(True, True))
    assert aux.lse.shape == aux.max_scores.shape == q.shape[:3]
    assert aux.lse.dtype == aux.max_scores.dtype == torch.float32
    assert aux.lse.requires_grad and not aux.max_scores.requires_grad


def test_slopes_can_be_learned():
    operands, slopes = Operands(Q_LENGTHS), torch.rand(2).double().requires_grad_()
    want = [dense.varlen(*row, 0, alibi_slopes=slopes) for row in operands.each]
    operands.check([njt.varlen_attention(*operands.jagged, alibi_slopes=slopes)], want, slopes)


def test_a_batch_of_no_sequences(backend):
    values = torch.zeros(0, 2, 8, requires_grad=True)
    x = njt.nested_tensor_from_jagged(values, torch.zeros(1, dtype=torch.int64)).transpose(1, 2)
    out = njt.varlen_attention(x, x, x, causal=True)
    assert out.shape == x.shape
    assert torch.autograd.grad(out.sum(), values)[0].shape == values.shape


def check_decoding_from_a_cache(dtype=torch.float64, device="cpu", heads=(4, 2), **options):
    lengths = [3, 12, 0, 7]
    cache = torch.randn(2, 4, 12, heads[1], 8).to(device, dtype)
    for b, n in enumerate(lengths):
        cache[:, b, n:] = torch.nan
    cache.requires_grad_()
    q = torch.randn(4, heads[0], 1, 8).to(device, dtype).requires_grad_()
    filled = torch.tensor(lengths, device=device)
    k, v = (njt.narrow(part, 1, 0, filled).transpose(1, 2) for part in cache)
    out = njt.varlen_attention(q, k, v, causal="bottom_right", **options)
    want = [
        dense.varlen(q[b], *cache[:, b, :n].transpose(1, 2), b, "bottom_right", **options)[0]
        for b, n in enumerate(lengths)
    ]
    assert type(out) is torch.Tensor
    dense.assert_matches(list(out), want, [q, cache] if torch.is_grad_enabled() else [], dtype)


@pytest.mark.parametrize("grad", [False, True])
def test_decoding_ignores_the_unfilled_part_of_a_cache(backend, grad):
    with torch.set_grad_enabled(grad):
        check_decoding_from_a_cache(window=(4, 0))


class OpLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.overloadpacket, args))
        return func(*args, **(kwargs or {}))

    def arguments_of(self, op):
        return [args for func, args in self.calls if func is op]


def test_a_cache_is_read_in_place():
    cache = torch.randn(2, 3, 50, 2, 8)
    k, v = (njt.narrow(part, 1, 0, torch.tensor([4, 9, 2])).transpose(1, 2) for part in cache)
    with OpLog() as log:
        njt.varlen_attention(torch.randn(3, 2, 1, 8), k, v)
    ((_, keys, values, *_),) = log.arguments_of(torch.ops.njt.attention)
    assert (keys.data_ptr(), values.data_ptr()) == (cache[0].data_ptr(), cache[1].data_ptr())


def check_dropout(dtype=torch.float64, device="cpu"):
    """With one-hot values the output is the weights, which shows the mask that was drawn."""
    lengths, p = [16, 3, 0, 12], 0.25
    qs, ks = (dense.sequences(lengths, 2, 16, dtype=dtype, device=device) for _ in "qk")
    eyes = [torch.eye(n, 16, dtype=dtype, device=device)[:, None].repeat(1, 2, 1) for n in lengths]
    q, k, v = dense.heads_first(qs, ks, eyes)
    torch.manual_seed(1)
    got = njt.varlen_attention(q, k, v, dropout_p=p, scale=0.1).unbind()
    weights = [
        dense.attention(*(t.transpose(0, 1) for t in row), scale=0.1)[0]
        for row in zip(qs, ks, eyes)
    ]
    dense.assert_matches(
        got, [w * (g != 0) / (1 - p) for w, g in zip(weights, got)], qs + ks, dtype
    )
    kept = sum(int(g.count_nonzero()) for g in got) / (2 * sum(n * n for n in lengths))
    assert abs(kept - (1 - p)) < 0.06  # four standard deviations
    other = njt.varlen_attention(q, k, v, dropout_p=p, scale=0.1).unbind()
    torch.manual_seed(1)
    again = njt.varlen_attention(q, k, v, dropout_p=p, scale=0.1).unbind()
    assert torch.equal(again[0], got[0]) and not torch.equal(other[0], got[0])


def test_dropout_follows_the_seed_and_backward_uses_the_same_mask(backend):
    check_dropout()


def packed(q, k, v, **options):
    qkv = torch.stack([t.transpose(1, 2) for t in (q, k, v)], 2)
    result = njt.varlen_attention_qkvpacked(qkv, **options)
    return result[0].transpose(1, 2), result[1]


@pytest.mark.parametrize("options", OPTIONS, ids="+".join)
def test_packed_qkv_has_every_option(options):
    Operands(Q_LENGTHS).check_varlen(packed, **options)


def test_packed_qkv_gets_its_gradient_without_a_concatenation():
    values = torch.randn(9, 3, 2, 8, requires_grad=True)
    qkv = njt.nested_tensor_from_jagged(values, torch.tensor([0, 4, 9]))
    loss = njt.varlen_attention_qkvpacked(qkv).values().sum()
    with OpLog() as log:
        loss.backward()
    assert len(log.arguments_of(torch.ops.njt.attention_qkvpacked_backward)) == 1
    assert not log.arguments_of(torch.ops.aten.cat) and not log.arguments_of(torch.ops.aten.stack)


@pytest.mark.parametrize("function", [njt.varlen_attention, packed])
def test_compiles_whole_and_twice_at_most(function):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(function, backend=counting, fullgraph=True)
    options = {"causal": True, "window": (6, 0), "softcap": 2.0, "alibi_slopes": torch.rand(2)}
    for lengths in [3, 9], [20, 0, 4], [2, 2, 30, 5], [40, 7, 6]:
        Operands(lengths).check_varlen(compiled, lse=True, max_scores=True, **options)
    assert len(graphs) <= 2


def test_compiled_cross_attention():
    compiled = torch.compile(njt.varlen_attention, backend="aot_eager", fullgraph=True)
    Operands(Q_LENGTHS, K_LENGTHS, heads=(4, 2)).check_varlen(compiled, causal="bottom_right")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": "bottom"}, "causal must be"),
        ({"window": 3}, "window must be"),
        ({"window": (-2, 0)}, "window must be"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"dropout_p": 1.5}, "dropout_p must be"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes must be"),
        ({"return_aux": True}, "return_aux must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        njt.varlen_attention(*Operands([2, 3]).jagged, **options)


def test_operands_in_the_wrong_order_of_dims_are_refused():
    q, k, v = (t.transpose(1, 2) for t in Operands([2, 3]).jagged)
    with pytest.raises(RuntimeError, match=r"varlen_attention.*\(B, H, j, D\)"):
        njt.varlen_attention(q, k, v)
    with pytest.raises(RuntimeError, match=r"\(B, j, 3, H, D\)"):
        njt.varlen_attention_qkvpacked(q)


def test_compiled_decoding_follows_a_growing_cache():
    def step(q, filled):
        k, v = (part.transpose(1, 2) for part in filled.unbind(2))
        return njt.varlen_attention(q, k, v, causal="bottom_right", window=(5, 0))

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    cache, q = torch.randn(3, 20, 2, 2, 8).double(), torch.randn(3, 4, 1, 8).double()
    for lengths in [3, 9, 1], [4, 10, 2]:
        got = compiled(q, njt.narrow(cache, 1, 0, torch.tensor(lengths)))
        want = [
            dense.varlen(q[b], *cache[b, :n].permute(1, 2, 0, 3), b, "bottom_right", window=(5, 0))
            for b, n in enumerate(lengths)
        ]
        dense.assert_matches(list(got), [row[0] for row in want])


def test_a_reordered_cache_is_read_correctly():
    cache, q = torch.randn(3, 9, 2, 8).double(), torch.randn(3, 2, 1, 8).double()
    lengths, order = [3, 9, 5], [2, 0, 1]
    k = njt.narrow(cache, 1, 0, torch.tensor(lengths))[order].transpose(1, 2)
    each = [cache[b, : lengths[b]].transpose(0, 1) for b in order]
    want = [dense.attention(a, x, x)[0] for a, x in zip(q, each)]
    dense.assert_matches(list(njt.varlen_attention(q, k, k)), want)
