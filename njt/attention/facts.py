"""All that the choice of backend depends on, as two hashable records."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from njt._torch.attention import sdpa_priority_order
from njt._torch.functorch import forward_ad_is_active, functorch_is_active
from njt._torch.versions import TORCH_VERSION
from njt.attention.call import Call
from njt.core.structure.sizes import guard_or_false
from njt.kernels.attention.cuda_launch import MAX_ROWS
from njt.kernels.attention.ops import needs_grad
from njt.kernels.attention.regimes import MOST_TOKENS, regime_of
from njt.kernels.common import native, triton_switch
from njt.kernels.common.streams import is_capturing

CUDNN_FLAG = "TORCH_CUDNN_SDPA_NESTED_TENSOR_ENABLED"
TRANSFORMS = "rules for torch.func and forward AD"

# A backward pass may allocate this many times its own input, or else this many floats.
_MOST_WASTE, _FREE_WASTE = 8, 1 << 26
_MAX_SEQUENCES = 65535  # the kernels give each sequence a place on a 16-bit axis of the grid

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
    torch_version: tuple[int, ...] = TORCH_VERSION
    matrix_units: bool = False  # this is a CPU with AMX
    triton: triton_switch.Outcome = triton_switch.NOTHING
    has_flex: bool = False
    is_capturing: bool = False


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
    sinks: bool = False
    positive_scale: bool = True
    drops_all: bool = False
    traced: bool = False
    regime: str = "long"  # see `regime_of`
    many_tiny: bool = False  # in training, 128 more rows for each sequence would be far too many
    skewed: bool = False  # the same for padding every sequence to the longest


@functools.cache
def _cuda_capability(device: torch.device) -> tuple[int, int] | None:
    if torch.version.hip is not None or not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability(device)


def gpu_capability(device: torch.device) -> tuple[int, int] | None:
    """The GPU's compute capability. Tests replace this, to send CPU tensors down the CUDA route."""
    return _cuda_capability(device) if device.type == "cuda" else None


@functools.cache
def has_matrix_units() -> bool:
    """Whether the CPU has AMX for bfloat16. Tests replace this."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def current_environment(device: torch.device) -> Environment:
    switches = [_SWITCHES[code] for code in sdpa_priority_order() if code in _SWITCHES]
    enabled = tuple([name for name, is_on in switches if is_on()])
    capability = gpu_capability(device)
    if capability is None:
        if device.type != "cpu":
            return Environment(
                device.type, enabled, native=False, is_capturing=is_capturing(device)
            )
        is_interpreted = triton_switch.IS_INTERPRETED
        triton = triton_switch.current_outcome(device) if is_interpreted else triton_switch.NOTHING
        return Environment(
            "cpu", enabled, None, native.available(), matrix_units=has_matrix_units(), triton=triton
        )
    return Environment(
        "cuda",
        enabled,
        capability,
        False,
        os.environ.get(CUDNN_FLAG) == "1",
        torch.nn.attention.current_flash_attention_impl(),
        torch.are_deterministic_algorithms_enabled(),
        TORCH_VERSION,
        triton=triton_switch.current_outcome(device),
        has_flex=device.type == "cuda" and capability >= (8, 0) and _has_triton(),
        is_capturing=is_capturing(device),
    )


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def trains(call: Call) -> bool:
    return needs_grad(call.q, call.k, call.v, call.sinks)


def _regime(call: Call) -> str:
    """A graph goes by its first batch. Only speed depends on this, so it adds no guard."""
    keys = call.keys.total if call.key_starts is None else call.k.shape[0]
    sizes = call.q.shape[0], keys, call.queries.count, call.q.shape[1], call.k.shape[1]
    queries, keys, count, heads, key_heads = (
        size if isinstance(size, int) else size.node.hint or 0 for size in sizes
    )
    return regime_of(queries, keys, count, heads // max(key_heads, 1), call.key_starts is not None)


def _wastes_memory(call: Call, rows_each: Callable[[], int]) -> bool:
    """Whether a backward pass that takes so many rows for each sequence should be avoided."""
    if call.queries.traced or not trains(call):
        return False
    (total, heads, size), rows = call.q.shape, call.queries.count * rows_each()
    return rows > _MOST_WASTE * total and rows * heads * size > _FREE_WASTE


def _common_length(call: Call) -> int:
    queries = call.queries
    if queries is not call.keys or not queries.is_on_host or call.key_starts is not None:
        return 0
    return queries.max_length if queries.max_length * queries.count == queries.total else 0


def _unfused(call: Call) -> tuple[str, ...]:
    is_used = {
        "softcap": bool(call.options.softcap),
        "alibi_slopes": call.alibi_slopes is not None,
        "attn_mask": call.pair_bias is not None or call.key_bias is not None,
        "max_scores": call.options.want_max_scores,
        TRANSFORMS: functorch_is_active() or forward_ad_is_active(),
    }
    return tuple([name for name, used in is_used.items() if used])


def describe(call: Call, environment: Environment) -> CallFacts:
    slopes = call.alibi_slopes
    pair_mask = call.pair_bias is not None
    learns_slopes = slopes is not None and slopes.requires_grad and torch.is_grad_enabled()
    common_length = _common_length(call) if environment.matrix_units else 0
    if environment.device_type == "cpu" and not (common_length or environment.triton.passed):
        facts = CallFacts(pair_mask, learns_slopes, call.q.dtype)
        if not pair_mask:
            return facts
        has_sinks = call.sinks is not None
        return facts._replace(lse=call.options.want_lse, unfused=_unfused(call), sinks=has_sinks)
    q, k, v, queries, keys, options, *_ = call
    same_lengths = queries is keys
    either_corner = same_lengths or (options.left < 0 and options.right < 0)
    padded_size = max(q.shape[2], v.shape[2]) + 7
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
        unfused=_unfused(call),
        too_many_rows=any(guard_or_false(t.shape[0] > MOST_TOKENS) for t in (q, k)),
        too_many_elements=environment.cudnn_requested
        and any(guard_or_false(t.shape[0] * q.shape[1] * padded_size > MAX_ROWS) for t in (q, k)),
        too_many_sequences=guard_or_false(queries.count > _MAX_SEQUENCES),
        common_length=common_length,
        sinks=call.sinks is not None,
        positive_scale=options.scale is None or bool(options.scale > 0),
        drops_all=bool(options.dropout_p == 1),
        traced=queries.traced,
        regime=_regime(call) if environment.triton.passed else "long",
        many_tiny=_wastes_memory(call, lambda: 128),
        skewed=_wastes_memory(call, lambda: max(64, queries.max_length_bound)),
    )
