"""The mask and attention functions that transformers calls during an unpadded forward."""

import contextlib
import dataclasses
import functools
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from njt.attention.masks import BandMask
from njt.attention.varlen import varlen_attention
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.hf import linear_layers, models
from njt.hf.models import Arguments, Model, Output
from njt.vectorize import Length, band_of, constant_in

NAME = "njt"  # with "flash" in the name, transformers would prepare its inputs differently

SETTING = "_attn_implementation_internal"
_replaced: dict[int, list[Any]] = {}  # for a config in use, its own setting for each call on it
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Window:
    """The mask of a packed call: how far a query sees, or -1. Other uses of it fail."""

    left: int
    right: int


class Server(Protocol):
    """What takes the place of the scope in a packed call, and in the proof of one."""

    def mask(self, options: Arguments) -> Window | None: ...

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Arguments
    ) -> Tensor: ...

    def run_inner(self, backbone: Model, arguments: Arguments) -> Output: ...


class _Serving(threading.local):
    server: Server | None = None
    config: object = None
    model: Model = None  # the innermost one that runs in a scope
    optional_masks: list[tuple[Tensor, float]] | None = None  # for `length_that_needs`


serving = _Serving()


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)


@contextlib.contextmanager
def in_use(config: Any) -> Iterator[None]:
    """Names njt's attention in the config for one call.

    Other models may share the config, and the stock path needs its own attention.
    """
    with _lock:
        calls = _replaced.setdefault(id(config), [])
        calls.append(calls[0] if calls else config._attn_implementation)
        vars(config)[SETTING] = NAME
    try:
        yield
    finally:
        with _lock:
            own = calls.pop()
            if not calls:
                vars(config)[SETTING] = own
                del _replaced[id(config)]


@contextlib.contextmanager
def in_use_by(model: Model) -> Iterator[None]:
    """The same, for a call in a scope."""
    outer, serving.model = serving.model, model
    try:
        with in_use(model.config):
            yield
    finally:
        serving.model = outer


@contextlib.contextmanager
def noting_optional_masks(model: Model) -> Iterator[None]:
    """Notes the causal masks that a head makes for this model only because of the padding.

    A prompt alone has none, and two-way layers then see its later tokens.
    """
    if own_setting(model.config) != "sdpa" or not models.has_two_way_layers(model):
        yield
        return
    outer, serving.optional_masks = serving.optional_masks, []
    try:
        with in_use(model.config):
            yield
    finally:
        serving.optional_masks = outer


def length_that_needs(mask: Tensor) -> float:
    """From which length on a prompt alone has this mask too."""
    return next((least for noted, least in serving.optional_masks or () if noted is mask), 0)


@contextlib.contextmanager
def served_by(server: Server, config: object) -> Iterator[None]:
    outer, serving.server, serving.config = (serving.server, serving.config), server, config
    try:
        with in_use(config):
            yield
    finally:
        serving.server, serving.config = outer


def can_serve(model: Model) -> bool:
    """Whether njt's attention computes what the model's own would."""
    return models.has_standard_attention(model) and has_stock_attention(model)


def has_stock_attention(model: Model) -> bool:
    """Whether attention is stock. A user may register a function under a new or a stock name."""
    own = own_setting(model.config)
    functions = [table.get(own) for table in _tables()]
    if own == "eager":
        home = sys.modules.get(model.njt_options.parent.__module__)
        functions.append(getattr(home, "eager_attention_forward", None))
    functions = [each.func if isinstance(each, functools.partial) else each for each in functions]
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in functions if each]
    return all(home.startswith("transformers.") for home in homes)


@functools.cache
def _tables() -> tuple[Output, Output]:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS


def own_setting(config: Any) -> str:
    with _lock:
        own = _replaced.get(id(config), [config._attn_implementation])[0]
    return "sdpa" if own == NAME else own or "eager"


class LastQuery(NamedTuple):
    """The mask of a step of decoding. It is not a tensor, so other uses of it fail."""

    band: BandMask


def _mask(*, config: Any, **options: Any) -> Any:
    if serving.server is not None:
        return serving.server.mask(options)
    if thread.active is None:
        return _stock_mask(config, options)
    return mask_in_a_scope(thread.active, serving.model, own_setting(config), options)


@torch.compiler.disable
def _stock_mask(config: Any, options: Arguments) -> Output:
    """For a head on padded prompts, or another thread's call on the same config."""
    mask = _tables()[1][own_setting(config)](config=config, **options)
    if serving.optional_masks is not None and options.get("allow_is_causal_skip"):
        serving.optional_masks.append((mask, options.get("local_size") or math.inf))
    return mask


def mask_in_a_scope(scope: Any, model: Model, own: str, options: Arguments) -> Output:
    """What the stock function gives, but lazy, and without its questions about the length."""
    from transformers import masking_utils

    options = dict(options)
    padding = options.get("attention_mask")
    with scope.reopened():
        if padding is not None and constant_in(padding) == 1:
            options["attention_mask"] = padding = None
    sees_all = options.get("mask_function") is masking_utils.bidirectional_mask_function
    if sees_all and padding is None and options.get("allow_is_bidirectional_skip"):
        return None
    is_in_doubt = shows_a_missing_mask(model, own, options)
    if (
        is_in_doubt
        and (padding is None or padding[0].all())
        and _has_no_mask_alone(model, own, options)
    ):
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


def shows_a_missing_mask(model: Model, own: str, options: Arguments) -> bool:
    """Without padding, SDPA and FlashAttention get no causal mask, and go by the layer's flag.

    That gives another result only in two-way layers, so other models may as well have the mask.
    """
    may_be_missing = options.get("allow_is_causal_skip") and (own == "sdpa" or "flash" in own)
    return bool(may_be_missing) and model is not None and models.has_two_way_layers(model)


def _has_no_mask_alone(model: Model, own: str, options: Arguments) -> bool:
    keys, window = options["kv_length"], options.get("local_size")
    if options["q_length"] != keys:
        return False
    if window is None or keys < window:
        return True
    if own != "sdpa":
        raise models.refusal(model, "two-way FlashAttention on texts that fill its sliding window")
    return False


def _attend(
    module: nn.Module,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    if serving.server is not None and not args:
        with linear_layers.left_alone():
            return serving.server.attend(module, query, key, value, attention_mask, options), None
    own, scope = own_setting(getattr(module, "config", None) or _AnySetting), thread.active
    stock_arguments = module, query, key, value, attention_mask, *args
    if scope is None or args:
        return stock_attention(module, own)(*stock_arguments, **options)
    bias, softcap = options.get("position_bias"), options.get("softcap")
    sinks = sinks_in(options)
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")

    mask, band = attention_mask, None
    if type(mask) is LastQuery:
        band = mask.band
    elif mask is None:
        band = BandMask(-1, 0 if is_causal(module, options, own) else -1)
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
        return stock_attention(module, "eager")(*stock_arguments, **options)
    hides_the_future = mask is None and band is not None and band.right == 0
    if bias is not None:
        if hides_the_future:
            mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
            mask, hides_the_future = mask.tril(), False
        mask = bias if mask is None else _with_bias(mask, bias)
    out = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, hides_the_future, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous(), None


def sinks_in(options: Arguments) -> Tensor | None:
    sinks = options.get("s_aux")
    return options.get("sinks") if sinks is None else sinks


def is_causal(module: nn.Module, options: Arguments, own: str) -> bool:
    """Whether attention is causal, in a call without a mask."""
    causal = options.get("is_causal")
    return own != "eager" and (getattr(module, "is_causal", True) if causal is None else causal)


class _AnySetting:
    _attn_implementation = "sdpa"


def _with_bias(mask: Tensor, bias: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return bias + mask


def stock_attention(module: nn.Module, name: str) -> Any:
    if name != "eager":
        return _tables()[0][name]
    return sys.modules[type(module).forward.__module__].eager_attention_forward
