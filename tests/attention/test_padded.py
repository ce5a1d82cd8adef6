"""The backend for what no varlen kernel takes: dense fused attention on classes of length."""

import pytest
import torch
import torch.nn.functional as F

import njt
from njt.attention import choice, facts
from njt.kernels.attention import blocks
from njt.kernels.common import launch_classes
from tests.attention import dense
from tests.attention.dense import Operands
from tests.attention.test_varlen import check_dropout
from tests.kernels.test_decompositions import Decomposing

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=no_gpu, id="gpu")])
def device(request, monkeypatch):
    """As on an accelerator that has no varlen kernels. No other backend may run."""
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (13, 0))
    monkeypatch.setenv("NJT_TRITON", "0")
    for name in "flex", "tiled", "math":
        monkeypatch.setattr(choice.BACKENDS[name], "run", None)
    return request.param


@pytest.mark.parametrize("seed", range(40))
def test_random_combinations_of_options(device, seed, monkeypatch):
    if seed % 2:  # so that classes are cut into many blocks
        monkeypatch.setattr(blocks, "_MOST_ELEMENTS", 1000)
        monkeypatch.setattr(blocks, "_LEAST_ROWS", 8)
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    operands, options = dense.random_case(seed, dtypes, device)
    operands.check_varlen(**options | {"lse": False, "max_scores": False, "softcap": None})


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_of_zero_or_less(device, scale):
    Operands([5, 70], dtype=torch.float32, device=device).check_varlen(causal=True, scale=scale)


def test_backward_drops_the_weights_that_forward_did(device):
    check_dropout(torch.float32, device)


def test_dropout_leaves_the_generator_as_a_call_that_draws_one_number_does(device):
    operands = Operands([5, 9], dtype=torch.float32, device=device)
    first, second = (njt.varlen_attention(*operands.jagged, dropout_p=0.5) for _ in range(2))
    assert not torch.equal(first.values(), second.values())
    draws = []
    for runs_backward in False, True:
        torch.manual_seed(0)
        out = njt.varlen_attention(*operands.jagged, dropout_p=0.5)
        if runs_backward:
            out.sum().backward()
        draws.append(torch.rand(3, device=device))
    assert torch.equal(*draws)


@pytest.mark.parametrize("how", ["eager", "compiled", "decomposed"])
def test_a_key_bias_is_learned_and_may_hide_every_key(device, how):
    operands = Operands([4, 2, 9], [3, 5, 8], dtype=torch.float32, device=device)
    biases = [torch.randn(2, 1, n, device=device) for n in operands.k_lengths]
    biases[0][:] = biases[2][..., :3] = -torch.inf
    mask = njt.as_nested_tensor([bias.requires_grad_() for bias in biases])
    attend = F.scaled_dot_product_attention
    if how == "compiled":
        attend = torch.compile(
            lambda *args: F.scaled_dot_product_attention(*args), backend="aot_eager", fullgraph=True
        )
    want = [
        dense.attention(*row, lambda s, *_, b=b: s + b) for row, b in zip(operands.each, biases)
    ]
    with Decomposing() if how == "decomposed" else torch.enable_grad():
        operands.check([attend(*operands.jagged, mask)], want, *biases)


@pytest.mark.parametrize("how", ["eager", "many classes", "compiled", "decomposed"])
@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_pair_bias_is_learned_and_may_hide_every_key(device, how, heads, is_causal, monkeypatch):
    if how == "many classes":
        monkeypatch.setattr(launch_classes, "_BYTES_WORTH_A_GROUP", 0)
    kind = {"dtype": torch.float32, "device": device}
    operands = Operands([4, 2, 0, 9, 3], [3, 5, 2, 8, 0], heads=(4, 2), **kind)
    sizes = zip(operands.q_lengths, operands.k_lengths)
    biases = [torch.randn(heads, *size, device=device) for size in sizes]
    biases[0][:, 1] = biases[3][..., :3] = -torch.inf
    mask = njt.as_nested_tensor([bias.requires_grad_() for bias in biases])

    def attend(*args):
        return F.scaled_dot_product_attention(*args, is_causal=is_causal, enable_gqa=True)

    def biased(bias):
        return lambda s, h, i, j: (s + bias).masked_fill((j > i) & is_causal, -torch.inf)

    if how == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    want = [dense.attention(*row, biased(bias)) for row, bias in zip(operands.each, biases)]
    with Decomposing() if how == "decomposed" else torch.enable_grad():
        operands.check([attend(*operands.jagged, mask)], want, *biases)


def test_a_nan_stays_in_its_sequence(device):
    xs = [torch.randn(2, n, 8, device=device) for n in (7, 6, 5)]
    xs[1][:] = torch.nan
    x = njt.nested_tensor(xs, requires_grad=True)
    out = njt.varlen_attention(x, x, x)
    out.sum().backward()
    for at in 0, 2:
        dense.assert_close(out[at], dense.attention(*[xs[at]] * 3)[0], torch.float32)
        assert x.grad[at].isfinite().all()
