"""Decides whether a call can do without its padding."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.hf import cache, models
from njt.hf.arguments import LABELS, OF_DOCUMENTS, OF_EACH_SEQUENCE, OF_EACH_TOKEN, PackedCall
from njt.hf.models import Arguments, Model, cache_in, tokens_in
from njt.hf.packing import Rows

# They have sequences of their own, with padding that njt knows nothing of.
_OF_OTHER_INPUTS = re.compile(
    "pixel|image|video|audio|visual|input_features|input_values|^encoder_"
)
_KNOWN = OF_EACH_TOKEN | OF_EACH_SEQUENCE
_KNOWN |= {*LABELS, *OF_DOCUMENTS, "attention_mask", "num_items_in_batch", "logits_to_keep"}


class Stock(NamedTuple):
    """The stock forward is to run. With no `reason`, there is no padding to skip."""

    reason: str | None = None


def plan_for(model: Model, arguments: Arguments) -> PackedCall | Stock:
    given = {name: value for name, value in arguments.items() if value is not None}
    tokens, mask = tokens_in(given), given.get("attention_mask")
    if not isinstance(tokens, Tensor):
        is_jagged = any(isinstance(value, JaggedTensor) for value in given.values())
        return PackedCall(model, arguments, None) if is_jagged else Stock("its input is not text")
    wants_cache, stock_cache = _wants_a_cache(model, given), None
    if isinstance(tokens, JaggedTensor):
        if wants_cache:
            raise models.refusal(model, "a cache with jagged inputs")
    elif not _may_have_padding(given, wants_cache):
        return Stock()
    elif reason := _why_it_needs_its_padding(model, given):
        return Stock(reason)
    elif wants_cache and "cu_seq_lens_q" not in given:
        stock_cache = cache.empty_stock_cache(model, given.get(cache_in(given) or ""))
        if stock_cache is None:
            return Stock("njt cannot fill its cache, or the cache already holds tokens")
    if tokens.ndim != (2 if "input_ids" in given else 3):
        raise models.refusal(model, f"tokens of shape {list(tokens.shape)}")

    rows = Rows(tokens, mask)
    _find_documents(model, given, rows)
    if wants_cache and rows.sequences is not rows.ragged:
        raise models.refusal(model, "a cache with packed documents")
    if rows.width is not None and rows.sequences is rows.ragged:
        decoder_mask = given.get("decoder_attention_mask")
        if not rows.has_padding and (decoder_mask is None or decoder_mask.all()):
            return Stock()
        if _reads_its_padding(model, given, rows):
            return Stock("its masked tokens are words, whose outputs may be used")
    if rows.ragged.total == 0:
        raise ValueError(f"an unpadded {type(model).__name__} needs at least one token")
    if stock_cache is None:
        return PackedCall(model, arguments, rows)
    plan = PackedCall(model, {k: x for k, x in arguments.items() if k != cache_in(given)}, rows)
    plan.keep_keys_in(stock_cache)
    return plan


def _wants_a_cache(model: Model, given: Arguments) -> bool:
    has_one = models.is_decoder(model.config) or model.config.is_encoder_decoder
    return bool(cache_in(given) or (given.get("use_cache") and has_one))


def _may_have_padding(given: Arguments, wants_cache: bool) -> bool:
    if "attention_mask" in given or "decoder_attention_mask" in given:
        return not (cache_in(given) and tokens_in(given).shape[1] == 1)  # a step of decoding
    return "cu_seq_lens_q" in given or ("position_ids" in given and not wants_cache)


def _why_it_needs_its_padding(model: Model, given: Arguments) -> str | None:
    is_stock = models.has_stock_forward(model)
    if not is_stock and models.backbone_of(model) is not None:
        return "its head is not stock"
    for name in "attention_mask", "decoder_attention_mask", "position_ids":
        if name in given and not (isinstance(given[name], Tensor) and given[name].ndim == 2):
            return f"`{name}` is not a tensor of two dims"
    if tokens_in(given).ndim != (2 if "input_ids" in given else 3):
        return "its tokens are not a batch of texts"
    for name, value in given.items():
        if _OF_OTHER_INPUTS.search(name):
            return f"`{name}` has sequences of its own"
        is_read = not is_stock or name in model.njt_options.positional
        if is_read and isinstance(value, Tensor) and value.ndim:
            is_known = name.removeprefix("decoder_") in _KNOWN
            if not is_known or (name in LABELS and value.ndim > 1 and not is_stock):
                return f"njt does not know what `{name}` means"
    return "activated LoRA counts from the end of the batch" if models.has_alora(model) else None


def _find_documents(model: Model, given: Arguments, rows: Rows) -> None:
    """A row holds several where the stock model, without a cache, would keep them apart."""
    if "cu_seq_lens_q" in given:
        rows.cut_at(given["cu_seq_lens_q"].cpu().long())
    elif "position_ids" in given and "attention_mask" not in given:
        if not models.finds_documents(model):
            return
        positions = rows.pack("position_ids", given["position_ids"]).packed()[0].cpu()
        steps = positions.diff(prepend=positions[:1])
        steps[rows.ragged.host_offsets[:-1][rows.ragged.host_lengths > 0]] = 1
        # By default the stock model makes a cache, and then takes no jump for a boundary.
        has_a_cache = given.get("use_cache", getattr(model.config, "use_cache", False))
        if not has_a_cache or (steps < 0).any():
            rows.cut_at((steps != 1).nonzero().flatten())


def _reads_its_padding(model: Model, given: Arguments, rows: Rows) -> bool:
    """ColBERT fills a query with masked tokens that are no padding, and uses their outputs."""
    config = model.config
    if "labels" in given or "input_ids" not in given or rows.starts is not None:
        return False
    if getattr(config, "pad_token_id", None) is None or models.is_decoder(config):
        return False
    ids = given["input_ids"].cpu()
    if torch.equal(ids != config.pad_token_id, rows.is_real):
        return False
    fills = ids.masked_select(~rows.is_real).unique().tolist()
    special = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos", "sep"))
    usual = [0, 1, *special]  # a tokenizer's padding may differ from the config's
    return any(fill not in usual for fill in fills)


def with_positions_from_the_mask(model: Model, arguments: Arguments) -> Arguments:
    """For the stock forward, which would count the padding. A cache must agree with its prompt."""
    tokens, mask = tokens_in(arguments), arguments.get("attention_mask")
    if arguments.get("position_ids") is not None or not isinstance(mask, Tensor) or tokens is None:
        return arguments
    if mask.ndim != 2 or tokens.ndim < 2 or not _wants_a_cache(model, arguments):
        return arguments
    if not cache.grows(arguments.get(cache_in(arguments) or "")) or not models.counts_columns(
        model
    ):
        return arguments
    if mask.shape[1] < tokens.shape[1]:
        return arguments
    positions = (mask != 0).cumsum(1)[:, mask.shape[1] - tokens.shape[1] :] - 1
    return arguments | {"position_ids": torch.clamp(positions, min=0)}
