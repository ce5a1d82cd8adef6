"""The attention ops in PyTorch's machinery: checks, tracing, transforms, export and memory."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from njt.kernels.common import native
from njt.kernels.define import DEFINITIONS
from tests.kernels.attention_cases import (
    KERNELS,
    OPTIONS,
    assert_close,
    attention,
    attention_qkvpacked,
    check,
    dense,
    differentiable_attention,
    offsets_of,
)

DECOMPOSITIONS = {op: definition.decomposition for op, definition in DEFINITIONS.items()}
OFFSETS = offsets_of([5, 0, 19, 2])
PLAIN = None, None, None, None, -1, -1, False, 0.0, 0.0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(packed, everything):
    name = "attention_qkvpacked" if packed else "attention"
    operands = leaf(26, 3, 4, 8), OFFSETS
    if not packed:
        lengths = torch.tensor([4, 0, 9, 2]) if everything else None
        operands = leaf(26, 4, 8), leaf(26, 2, 8), leaf(26, 2, 5), OFFSETS, OFFSETS, lengths
    full = torch.rand(4), leaf(26, 1), torch.tensor([5]), 0.3, 7, 0, True, 2.0, 0.2
    args = *operands, *(full if everything else PLAIN)
    forward = getattr(torch.ops.njt, name).default
    torch.library.opcheck(forward, (*args, everything, everything))
    args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
    out, lse, _ = forward(*args, True, False)
    incoming = torch.randn_like(out), torch.randn_like(lse) if everything else None
    backward = getattr(torch.ops.njt, name + "_backward").default
    torch.library.opcheck(backward, (*incoming, out, lse, *args, everything))


def loss(function, qkv, offsets, **options):
    out, lse, _ = function(
        *qkv.unbind(1), offsets, offsets, want_lse=True, window=(4, 0), **options
    )
    return out.square().sum() + lse.sum()


def packed(q, k, v, offsets, _, **options):
    return attention_qkvpacked(torch.stack([q, k, v], 1), offsets, **options)


def dense_gradient(qkv, offsets):
    return torch.func.grad(lambda x: loss(dense, x, offsets))(qkv.detach().double())


@pytest.mark.parametrize("function", [attention, packed, differentiable_attention])
def test_compiles_once_for_all_sizes(function):
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, lengths in enumerate(([5, 0, 19, 2], [40, 1], [3] * 9)):
        qkv, offsets = leaf(sum(lengths), 3, 2, 8), offsets_of(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            compiled(function, qkv, offsets).backward()
        assert_close(qkv.grad, dense_gradient(qkv, offsets), torch.float32)


@pytest.mark.parametrize("how", ["compile", "checkpoint"])
def test_dropout_keeps_its_mask_for_backward(how):
    def run(v):
        return attention(v.detach(), v.detach(), v, OFFSETS, OFFSETS, dropout_p=0.5)[0]

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    v = leaf(26, 2, 8)
    outs = [
        compiled(v) if how == "compile" else checkpoint(run, v, use_reentrant=False) for _ in "12"
    ]
    assert not torch.equal(*outs)
    # The output is linear in v, so this holds only if backward drops the same weights.
    torch.testing.assert_close((torch.autograd.grad(outs[0].sum(), v)[0] * v).sum(), outs[0].sum())


@pytest.mark.parametrize("function", [attention, packed])
def test_torch_func_matches_dense(function):
    batch = torch.randn(2, 26, 3, 2, 8)
    expected = torch.stack([dense_gradient(qkv, OFFSETS) for qkv in batch])

    def run(qkv):
        return loss(function, qkv, OFFSETS)

    assert_close(torch.func.grad(run)(batch[0]), expected[0], torch.float32)
    assert_close(torch.func.vjp(run, batch[0])[1](torch.tensor(1.0))[0], expected[0], torch.float32)
    assert_close(torch.vmap(torch.func.grad(run))(batch), expected, torch.float32)


def test_op_that_kept_no_lse_still_has_a_gradient():
    q = leaf(26, 2, 8)
    exact = q.detach().double().requires_grad_()
    out = torch.ops.njt.attention(q, q, q, OFFSETS, OFFSETS, None, *PLAIN, False, False)[0]
    expected = dense(exact, exact, exact, OFFSETS, OFFSETS)[0]
    assert_close(*torch.autograd.grad([out.sum(), expected.sum()], [q, exact]), torch.float32)


def test_derivatives_that_the_kernel_lacks_raise():
    qkv = leaf(26, 3, 2, 8)
    (grad,) = torch.autograd.grad(loss(attention, qkv, OFFSETS), qkv, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        grad.sum().backward()
    first = torch.func.grad(lambda x: loss(attention, x, OFFSETS))
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        torch.func.grad(lambda x: first(x).sum())(qkv)
    with pytest.raises(RuntimeError, match="no gradient for alibi_slopes"):
        loss(attention, qkv, OFFSETS, alibi_slopes=leaf(2))
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: loss(attention, x, OFFSETS), (qkv,), (qkv,))


REFUSALS = [
    ({"q": torch.zeros(26, 3, 8)}, "Hkv divides H"),
    ({"k": torch.zeros(26, 2, 7)}, r"\(26, 2, 7\)"),
    ({"v": torch.zeros(25, 2, 8)}, r"\(25, 2, 8\)"),
    ({"v": torch.zeros(26, 2, 8).double()}, "must all be"),
    ({"v": torch.zeros(26, 2, 8, device="meta")}, "v is on meta"),
    ({"q_offsets": OFFSETS.int()}, "int64"),
    ({"q_offsets": OFFSETS[1:]}, "3 sequences of q and 4 of k"),
    ({"q_offsets": torch.tensor([0, 5, 5, 24, 25])}, "from 0 to the"),
    ({"q_offsets": torch.tensor([0, 9, 5, 24, 26])}, "decrease|must rise"),
    ({"k_offsets": torch.tensor([0, 5, 5, 24, 27])}, "26 rows"),
    ({"k_offsets": torch.tensor([-1, 5, 5, 24, 26])}, "26 rows"),
    ({"k_lengths": torch.tensor([5, 1, 19, 2])}, "length"),
    ({"k_lengths": torch.tensor([5, 0, -1, 2])}, "length"),
    ({"k_lengths": torch.tensor([5, 0, 19])}, r"shape \(4,\)"),
    ({"window": (-2, 0)}, "window"),
    ({"softcap": -1.0}, "softcap"),
    ({"dropout_p": 1.5}, "dropout_p"),
    ({"alibi_slopes": torch.zeros(3, 2)}, "alibi_slopes"),
    ({"key_bias": torch.zeros(26, 3)}, "key_bias"),
    ({"key_bias": torch.zeros(26, 1, dtype=torch.bool)}, "key_bias must be floating"),
]


@pytest.mark.parametrize("backend", KERNELS[-2:])
@pytest.mark.parametrize(("change", "message"), REFUSALS)
def test_bad_arguments_are_refused(backend, change, message):
    good = dict.fromkeys("qkv", torch.zeros(26, 2, 8)) | {
        "q_offsets": OFFSETS,
        "k_offsets": OFFSETS,
    }
    with native.use(backend), pytest.raises((RuntimeError, ValueError), match=message):
        attention(**good | change)


def test_backward_op_refuses_results_of_the_wrong_shape():
    q = torch.zeros(26, 2, 8)
    operands = q, q, q, OFFSETS, OFFSETS, None, *PLAIN
    with pytest.raises(RuntimeError, match=r"shape \(26, 2\)"):
        torch.ops.njt.attention_backward(q, None, q, torch.zeros(0, 2), *operands, False)


def test_rows_beyond_two_to_the_31_elements():
    # Only the pages that are written take memory.
    spread = torch.empty(17, 1 << 27, dtype=torch.bfloat16)[:, :32].unflatten(1, (2, 16))
    spread.copy_(torch.randn(17, 2, 16)).requires_grad_()
    exact = spread.detach().double().requires_grad_()
    for offsets in (offsets_of([17]), offsets_of([15, 2])):
        out = attention(spread, spread, spread, offsets, offsets)[0]
        expected = dense(exact, exact, exact, offsets, offsets)[0]
        assert_close(out, expected, torch.bfloat16)
        grads = torch.autograd.grad([out.sum(), expected.sum()], [spread, exact])
        assert_close(*grads, torch.bfloat16)


def allocations(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    return [max(0, event.self_cpu_memory_usage) for event in profiler.events()]


def test_forward_allocates_little_more_than_its_output():
    qkv, offsets = leaf(1000, 3, 2, 16), offsets_of([900, 100])
    total = sum(allocations(lambda: attention(*qkv.unbind(1), offsets, offsets)))
    assert qkv.nbytes / 3 <= total <= 1.5 * qkv.nbytes / 3


def test_reference_never_holds_all_the_scores():
    q, offsets = leaf(4000, 1, 2), offsets_of([4000])
    with native.use("reference"):
        sizes = allocations(lambda: attention(q, q, q, offsets, offsets)[0].sum().backward())
    assert 0 < max(sizes) < 4000 * 4000


class Decomposed(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in DECOMPOSITIONS:
            return op(*args, **kwargs or {})
        results = DECOMPOSITIONS[op](*args)
        assert all(result.is_contiguous() for result in results)
        return results


CASES = OPTIONS | {"no rows": {"q_lengths": (0, 0)}, "bfloat16": {"dtype": torch.bfloat16}}


@pytest.mark.parametrize("name", [name for name in CASES if "long" not in name])
def test_decomposition_matches_dense(name):
    with Decomposed():
        check(attention, **CASES[name])


class Model(torch.nn.Module):
    def forward(self, qkv, offsets, bias):
        options = {"window": (6, 0), "softcap": 3.0, "alibi_slopes": torch.tensor([0.5, 0.25])}
        return self.function(
            *qkv.unbind(1), offsets, offsets, key_bias=bias, want_lse=True, **options
        )[:2]


def non_core_ops(graph):
    ops = {node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    return {str(op) for op in ops if torch.Tag.core not in op.tags and "assert" not in str(op)}


@pytest.mark.parametrize("function", [attention, packed])
def test_exports_to_core_aten_for_all_sizes(function):
    model, exact = Model(), Model()
    model.function, exact.function = function, dense
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 3
    example = torch.randn(26, 3, 2, 8), OFFSETS, torch.randn(26, 1)
    table = torch.export.default_decompositions()
    table.update(DECOMPOSITIONS)
    program = torch.export.export(model, example, dynamic_shapes=sizes).run_decompositions(table)
    assert not non_core_ops(program.graph)
    for lengths in ([40, 1, 0], [1] * 9, [7]):
        qkv, offsets, bias = (
            torch.randn(sum(lengths), 3, 2, 8),
            offsets_of(lengths),
            torch.randn(sum(lengths), 1),
        )
        for got, want in zip(
            program.module()(qkv, offsets, bias), exact(qkv.double(), offsets, bias.double())
        ):
            assert_close(got, want, torch.float32)


def test_training_step_decomposes_to_core_aten():
    def step(qkv, offsets):
        return torch.autograd.grad(loss(packed, qkv, offsets, dropout_p=1e-12), qkv)[0]

    table = torch._decomp.core_aten_decompositions()
    table.update(DECOMPOSITIONS)
    graph = make_fx(step, table.materialize(), tracing_mode="symbolic")(leaf(26, 3, 2, 8), OFFSETS)
    assert non_core_ops(graph.graph) <= {"aten.randint.default"}
    qkv, offsets = torch.randn(41, 3, 2, 8), offsets_of([40, 1])
    assert_close(graph(qkv, offsets), dense_gradient(qkv, offsets), torch.float32)
