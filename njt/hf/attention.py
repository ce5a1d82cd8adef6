"""The mask and attention functions that transformers calls during an unpadded forward."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from njt.attention.masks import BandMask
from njt.attention.varlen import varlen_attention
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.vectorize import Length, band_of, constant_in

NAME = "njt"  # with "flash" in the name, transformers would prepare its inputs differently

_SETTING = "_attn_implementation_internal"
_replaced: dict[int, list[Any]] = {}  # for a config in use, its own setting for each call on it
_lock = threading.Lock()


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)


@contextlib.contextmanager
def in_use(config: Any) -> Iterator[None]:
    """Only for a call, since other models may share the config and the stock path needs its own."""
    with _lock:
        calls = _replaced.setdefault(id(config), [])
        calls.append(calls[0] if calls else config._attn_implementation)
        vars(config)[_SETTING] = NAME
    try:
        yield
    finally:
        with _lock:
            own = calls.pop()
            if not calls:
                vars(config)[_SETTING] = own
                del _replaced[id(config)]


def _own_setting(config: Any) -> str:
    with _lock:
        own = _replaced.get(id(config), [config._attn_implementation])[0]
    return "sdpa" if own == NAME else own or "eager"


class LastQuery(NamedTuple):
    """The mask of a step of decoding. It is no tensor, so other uses of it fail."""

    band: BandMask


def _mask(*, config: Any, **options: Any) -> Any:
    """What the stock function gives, but lazy, and without its questions about the length."""
    from transformers import masking_utils

    own, scope = _own_setting(config), thread.active
    if scope is None:  # another thread's call on the same config
        return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[own](config=config, **options)
    padding = options.get("attention_mask")
    with scope.reopened():
        if padding is not None and constant_in(padding) == 1:
            options["attention_mask"] = padding = None
    sees_all = options.get("mask_function") is masking_utils.bidirectional_mask_function
    if sees_all and padding is None and options.get("allow_is_bidirectional_skip"):
        return None
    make = masking_utils.eager_mask if own == "eager" else masking_utils.sdpa_mask
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    options["use_vmap"] = False
    keys, past = options["kv_length"], options.get("q_offset")
    if type(past) is Length and past.is_surely(keys - 1) and padding is None:
        square = make(**options | {"q_length": keys, "q_offset": 0})
        with scope.reopened():
            band = band_of(square, keys, keys, [1, 1], seen=True)
        if band is not None:
            return LastQuery(band)
    return make(**options)


def _attend(
    module: nn.Module,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    own, scope = _own_setting(getattr(module, "config", None) or _AnySetting), thread.active
    stock_arguments = module, query, key, value, attention_mask, *args
    if scope is None or args:
        return _stock_attention(module, own)(*stock_arguments, **options)
    bias, softcap = options.get("position_bias"), options.get("softcap")
    sinks = next(
        (options[name] for name in ("s_aux", "sinks") if options.get(name) is not None), None
    )
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")

    mask, band = attention_mask, None
    if type(mask) is LastQuery:
        band = mask.band
    elif mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        band = BandMask(-1, 0 if causal and own != "eager" else -1)
        if band.right == 0 and query.shape[2] is not key.shape[2] and query.shape[2] == 1:
            band = BandMask(-1, -1)
    else:
        lengths = query.shape[2], key.shape[2]
        with scope.reopened():
            band = band_of(mask, *lengths, [1, 1], seen=True)

    is_ordinary = all(type(x) in (JaggedTensor, Tensor) for x in (query, key, value))
    is_ordinary = is_ordinary and JaggedTensor in (type(query), type(key))
    if band is not None and band.alibi_slopes is None and bias is None and is_ordinary:
        out: Any = varlen_attention(
            query,
            key,
            value,
            causal="bottom_right" if type(mask) is LastQuery else band.right == 0,
            window=(band.left, band.right),
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            dropout_p=dropout,
        )
        return out.transpose(1, 2).contiguous(), None
    if softcap is not None or sinks is not None or (own == "eager" and bias is None):
        return _stock_attention(module, "eager")(*stock_arguments, **options)
    is_causal = mask is None and band is not None and band.right == 0
    if bias is not None:
        if is_causal:
            mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
            mask, is_causal = mask.tril(), False
        mask = bias if mask is None else _with_bias(mask, bias)
    out = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous(), None


class _AnySetting:
    _attn_implementation = "sdpa"


def _with_bias(mask: Tensor, bias: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return bias + mask


def _stock_attention(module: nn.Module, name: str) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if name != "eager":
        return ALL_ATTENTION_FUNCTIONS[name]
    return sys.modules[type(module).forward.__module__].eager_attention_forward
