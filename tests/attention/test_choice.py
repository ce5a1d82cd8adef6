"""The choice of backend, which needs no GPU to test."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import njt
from njt.attention import facts
from njt.attention.choice import choose
from njt.attention.facts import CallFacts, Environment
from njt.kernels.common import native
from njt.kernels.common.triton_switch import EVERYTHING
from tests.attention import dense
from tests.attention.dense import Operands

HALF = CallFacts(dtype=torch.float16, trains=True)
H100 = Environment("cuda", capability=(9, 0), native=False, torch_version=(2, 14, 1))
CUDNN = {"cudnn_requested": True}
SLOW_TRITON = EVERYTHING._replace(lost=frozenset(["attention long 2"]))


@pytest.mark.parametrize(
    ("call", "environment", "backend"),
    [
        ({}, {}, "flash"),
        ({"dtype": torch.float32}, {}, "efficient"),
        ({"dtype": torch.float64}, {}, "tiled"),
        ({}, {"capability": (7, 5)}, "efficient"),
        ({"dtype": torch.bfloat16}, {"capability": (7, 5)}, "padded"),
        ({}, {"capability": (13, 0)}, "padded"),
        ({"head_size": 250}, {}, "flash"),
        ({"value_size": 257}, {}, "efficient"),
        ({"head_size": 200}, {"capability": (8, 6)}, "efficient"),
        ({"head_size": 200, "trains": False}, {"capability": (8, 6)}, "flash"),
        ({"head_size": 256}, {"capability": (8, 9)}, "flash"),
        ({"head_size": 256, "dropout": True}, {"capability": (8, 9)}, "padded"),
        ({"fits_bottom_right": False}, {}, "efficient"),
        ({"dtype": torch.float32, "fits_top_left": False}, {}, "padded"),
        ({"dtype": torch.float32, "dropout": True}, {}, "padded"),
        ({"dtype": torch.float32, "windowed": True}, {}, "padded"),
        ({"dtype": torch.float32, "windowed": True, "causal": True}, {}, "efficient"),
        ({"unfused": ("softcap",)}, CUDNN, "tiled"),
        ({"unfused": ("softcap",)}, {"has_flex": True}, "flex"),
        ({"unfused": ("softcap",), "dropout": True}, {"has_flex": True}, "tiled"),
        ({"unfused": ("alibi_slopes", "attn_mask")}, {}, "padded"),
        ({}, {"triton": EVERYTHING}, "triton"),
        ({}, {"triton": EVERYTHING, "enabled": ("cudnn", "flash", "efficient", "math")}, "triton"),
        ({}, {"triton": EVERYTHING, "enabled": ("flash",)}, "flash"),
        ({}, {"triton": SLOW_TRITON}, "flash"),
        ({"regime": "short"}, {"triton": SLOW_TRITON}, "triton"),
        ({"unfused": ("softcap",)}, {"triton": SLOW_TRITON}, "triton"),
        ({"head_size": 264}, {"triton": EVERYTHING}, "efficient"),
        ({"unfused": ("attn_mask",), "pair_mask": True}, {}, "padded"),
        ({"unfused": ("attn_mask", "softcap"), "pair_mask": True}, {"has_flex": True}, "math"),
        ({"too_many_rows": True}, CUDNN, "padded"),
        ({"too_many_sequences": True}, CUDNN, "padded"),
        ({"dropout": True}, {"flash_implementation": "FA3"}, "padded"),
        ({"windowed": True}, {"flash_implementation": "FA4"}, "flash"),
        (
            {"windowed": True},
            {"flash_implementation": "FA4", "torch_version": (2, 11, 0)},
            "padded",
        ),
        ({}, CUDNN, "cudnn"),
        ({}, {**CUDNN, "capability": (8, 0)}, "flash"),
        ({}, {**CUDNN, "torch_version": (2, 14, 0)}, "flash"),
        ({"trains": False}, {**CUDNN, "torch_version": (2, 11, 0)}, "cudnn"),
        ({}, {**CUDNN, "deterministic": True}, "flash"),
        ({"too_many_elements": True}, CUDNN, "flash"),
        ({"head_size": 136}, CUDNN, "flash"),
        ({}, {"enabled": ("cudnn",)}, None),
        ({}, {"enabled": ("efficient", "flash")}, "efficient"),
        ({}, {**CUDNN, "enabled": ("flash", "cudnn")}, "flash"),
        ({}, {"enabled": ("math", "flash")}, "math"),
        ({"dtype": torch.float32}, {"enabled": ("flash",)}, None),
        ({"dtype": torch.float32}, {"enabled": ("flash", "math")}, "padded"),
        ({}, {"enabled": ()}, None),
        ({}, {"capability": None, "device_type": "mps"}, "padded"),
    ],
)
def test_the_first_backend_that_can_give_the_meaning_is_chosen(call, environment, backend):
    assert choose(HALF._replace(**call), H100._replace(**environment)).backend == backend


@pytest.mark.parametrize(
    ("lengths", "dtype", "options", "backend"),
    [
        ([130, 130], torch.bfloat16, {}, "dense"),
        ([130, 130], torch.bfloat16, {"causal": True, "scale": 0.2}, "dense"),
        ([130, 130], torch.bfloat16, {"causal": "bottom_right"}, "dense"),
        ([130, 130], torch.bfloat16, {"window": (3, 0)}, "native"),
        ([130, 130], torch.float32, {}, "native"),
        ([129, 131], torch.bfloat16, {}, "native"),
        ([4, 4], torch.bfloat16, {}, "native"),
    ],
)
def test_matrix_units_get_equal_lengths(monkeypatch, lengths, dtype, options, backend):
    monkeypatch.setattr(facts, "has_matrix_units", lambda: True)
    operands = Operands(lengths, heads=(4, 2), dtype=dtype)
    assert njt.explain_attention(*operands.jagged, **options).backend == backend
    want = [dense.varlen(*row, b, **options)[:1] for b, row in enumerate(operands.each)]
    operands.check([njt.varlen_attention(*operands.jagged, **options)], want)


def test_explanations_on_the_cpu():
    q, k, v = Operands([2, 3]).jagged
    assert njt.explain_attention(q, k, v, softcap=1.0).backend == "native"
    with native.use("reference"):
        assert "not native: njt's C++ kernels" in str(njt.explain_attention(q, k, v))
    with sdpa_kernel(SDPBackend.MATH):
        assert njt.explain_attention(q, k, v).backend == "math"
    assert njt.explain_attention(q, k, v, attn_mask=q @ k.mT).backend == "native"


def test_the_order_given_to_sdpa_kernel_is_followed(monkeypatch):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (8, 0))
    q, k, v = Operands([2, 3], dtype=torch.float16).jagged
    both = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(both):
        assert njt.explain_attention(q, k, v).backend == "flash"
    with sdpa_kernel(both, set_priority=True):
        assert njt.explain_attention(q, k, v).backend == "efficient"


def test_a_call_that_no_allowed_backend_can_run_says_why(monkeypatch):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (8, 0))
    reason = "not flash: it takes float16 and bfloat16, not torch.float64"
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match=reason):
        njt.varlen_attention(*Operands([2, 3]).jagged)


def test_more_rows_than_int32_holds_stay_off_the_kernels(monkeypatch):
    monkeypatch.setattr(facts, "gpu_capability", lambda device: (8, 0))
    values = torch.zeros(1, 1, 8, dtype=torch.float16).expand(2**31, 1, 8)
    x = njt.nested_tensor_from_jagged(values, torch.tensor([0, 5, 2**31])).transpose(1, 2)
    found = njt.explain_attention(x, x, x)
    assert found.backend == "padded" and "2^30 rows" in dict(found.declined)["flash"]


def test_an_explanation_names_the_self_test():
    assert "python -m njt.selftest" in str(choose(HALF, H100))
