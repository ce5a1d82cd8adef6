"""All that the choice of backend depends on, as two hashable records."""

import functools
import os
import re
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from njt._torch.attention import sdpa_priority_order
from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt.attention.call import Call
from njt.core.structure.sizes import guard_or_false
from njt.kernels import native
from njt.kernels.attention.cuda_launch import MAX_ROWS

CUDNN_FLAG = "TORCH_CUDNN_SDPA_NESTED_TENSOR_ENABLED"

_MAX_SEQUENCES = 65535  # the kernels give each sequence a place on a 16-bit axis of the grid
_TORCH_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:3]))
_SWITCHES = {
    SDPBackend.FLASH_ATTENTION.value: ("flash", torch.backends.cuda.flash_sdp_enabled),
    SDPBackend.EFFICIENT_ATTENTION.value: (
        "efficient",
        torch.backends.cuda.mem_efficient_sdp_enabled,
    ),
    SDPBackend.MATH.value: ("math", torch.backends.cuda.math_sdp_enabled),
    SDPBackend.CUDNN_ATTENTION.value: ("cudnn", torch.backends.cuda.cudnn_sdp_enabled),
}


class Environment(NamedTuple):
    """The machine and the process-wide settings."""

    device_type: str
    enabled: tuple[str, ...] = ("flash", "efficient", "math", "cudnn")  # in `sdpa_kernel`'s order
    capability: tuple[int, int] | None = None  # None if this is not an NVIDIA GPU
    native: bool = True
    cudnn_requested: bool = False
    flash_implementation: str | None = None  # "FA3" or "FA4", if one replaces the built-in kernel
    deterministic: bool = False
    torch_version: tuple[int, ...] = _TORCH_VERSION
    matrix_units: bool = False  # this is a CPU with AMX


class CallFacts(NamedTuple):
    """A call without its data. Most calls on a CPU fill in only the first three fields."""

    pair_mask: bool = False
    learns_slopes: bool = False
    dtype: torch.dtype = torch.float32
    head_size: int = 64
    value_size: int = 64
    grouped: bool = False
    trains: bool = False
    causal: bool = False
    windowed: bool = False  # there is a limit beyond the causal one
    fits_top_left: bool = True  # the mask is the one that a top-left kernel would make
    fits_bottom_right: bool = True
    same_lengths: bool = True
    may_have_empty: bool = False
    dropout: bool = False
    lse: bool = False
    unfused: tuple[str, ...] = ()  # options that none of PyTorch's varlen kernels has
    too_many_rows: bool = False
    too_many_elements: bool = False
    too_many_sequences: bool = False
    common_length: int = 0  # of all queries and keys, on a CPU; 0 if there is none


@functools.cache
def _cuda_capability(device: torch.device) -> tuple[int, int] | None:
    if torch.version.hip is not None or not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability(device)


def gpu_capability(device: torch.device) -> tuple[int, int] | None:
    """Tests replace this, to send CPU tensors down the CUDA route."""
    return _cuda_capability(device) if device.type == "cuda" else None


@functools.cache
def has_matrix_units() -> bool:
    """Tests replace this too."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def current_environment(device: torch.device) -> Environment:
    switches = [_SWITCHES[code] for code in sdpa_priority_order() if code in _SWITCHES]
    enabled = tuple([name for name, is_on in switches if is_on()])
    capability = gpu_capability(device)
    if capability is None:
        if device.type != "cpu":
            return Environment(device.type, enabled, native=False)
        return Environment(
            "cpu", enabled, None, native.available(), matrix_units=has_matrix_units()
        )
    return Environment(
        "cuda",
        enabled,
        capability,
        False,
        os.environ.get(CUDNN_FLAG) == "1",
        torch.nn.attention.current_flash_attention_impl(),
        torch.are_deterministic_algorithms_enabled(),
        _TORCH_VERSION,
    )


def trains(call: Call) -> bool:
    return torch.is_grad_enabled() and (
        call.q.requires_grad or call.k.requires_grad or call.v.requires_grad
    )


def _common_length(call: Call) -> int:
    queries = call.queries
    if queries is not call.keys or not queries.is_on_host or call.key_starts is not None:
        return 0
    return queries.max_length if queries.max_length * queries.count == queries.total else 0


def describe(call: Call, environment: Environment) -> CallFacts:
    slopes = call.alibi_slopes
    pair_mask = call.pair_bias is not None
    learns_slopes = slopes is not None and slopes.requires_grad and torch.is_grad_enabled()
    common_length = _common_length(call) if environment.matrix_units else 0
    if environment.capability is None and not common_length:
        return CallFacts(pair_mask, learns_slopes, call.q.dtype)
    q, k, v, queries, keys, options, *_ = call
    same_lengths = queries is keys
    either_corner = same_lengths or (options.left < 0 and options.right < 0)
    padded_size = max(q.shape[2], v.shape[2]) + 7
    unfused = {
        "softcap": bool(options.softcap),
        "alibi_slopes": slopes is not None,
        "attn_mask": pair_mask or call.key_bias is not None,
        "max_scores": options.want_max_scores,
        "rules for torch.func and forward AD": functorch_is_active() or forward_ad_is_active(),
    }
    return CallFacts(
        pair_mask,
        learns_slopes,
        q.dtype,
        head_size=int(q.shape[2]),
        value_size=int(v.shape[2]),
        grouped=bool(q.shape[1] != k.shape[1]),
        trains=trains(call),
        causal=bool(options.right == 0),
        windowed=bool(options.left >= 0 or options.right > 0),
        fits_top_left=bool(either_corner or not options.bottom_right),
        fits_bottom_right=bool(either_corner or options.bottom_right),
        same_lengths=same_lengths,
        # A graph cannot tell, so its op looks when it runs.
        may_have_empty=not queries.traced and (queries.may_have_empty or keys.may_have_empty),
        dropout=bool(options.dropout_p),
        lse=options.want_lse,
        unfused=tuple([name for name, used in unfused.items() if used]),
        too_many_rows=guard_or_false(q.shape[0] > MAX_ROWS)
        or guard_or_false(k.shape[0] > MAX_ROWS),
        too_many_elements=environment.cudnn_requested
        and any(guard_or_false(t.shape[0] * q.shape[1] * padded_size > MAX_ROWS) for t in (q, k)),
        too_many_sequences=guard_or_false(queries.count > _MAX_SEQUENCES),
        common_length=common_length,
    )
