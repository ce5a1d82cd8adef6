"""Decides whether a call can do without its padding."""

import re
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.hf import cache, media, mixers, models, multimodal
from njt.hf.arguments import LABELS, OF_DOCUMENTS, OF_EACH_SEQUENCE, OF_EACH_TOKEN, PackedCall
from njt.hf.models import Arguments, Model, cache_in, tokens_in
from njt.hf.packing import Rows

# They have sequences of their own, with padding that njt knows nothing of.
_OF_OTHER_INPUTS = re.compile(
    "pixel|image|video|audio|visual|input_features|input_values|^encoder_"
)
_OF_MERGED_MEDIA = ("visual_pos_masks", "deepstack_visual_embeds")  # as in Qwen3-VL
_KNOWN = OF_EACH_TOKEN | OF_EACH_SEQUENCE
_KNOWN |= {*LABELS, *OF_DOCUMENTS, "attention_mask", "num_items_in_batch", "logits_to_keep"}


class Stock(NamedTuple):
    """The stock forward is to run. With no `reason`, there is no padding to skip."""

    reason: str | None = None


class _Heads(threading.local):
    see_padding = False  # a head further out has taken the stock path
    prompt_mask: Tensor | None = None  # that head's own, if it puts media into prompts


heads = _Heads()


def plan_for(model: Model, arguments: Arguments) -> PackedCall | Stock:
    given = {name: value for name, value in arguments.items() if value is not None}
    tokens, mask = tokens_in(given), given.get("attention_mask")
    if not isinstance(tokens, Tensor):
        is_jagged = any(isinstance(value, JaggedTensor) for value in given.values())
        return PackedCall(model, arguments, None) if is_jagged else Stock("its input is not text")
    wants_cache, stock_cache = _wants_a_cache(model, given), None
    prepared = None
    if has_masks_for_prompts(given):
        prepared, mask = mask, heads.prompt_mask
        given["attention_mask"] = mask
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
    knows_documents = _find_documents(model, given, rows)
    if wants_cache and rows.sequences is not rows.ragged:
        raise models.refusal(model, "a cache with packed documents")
    if rows.width is not None and rows.sequences is rows.ragged:
        decoder_mask = given.get("decoder_attention_mask")
        if not rows.has_padding and (decoder_mask is None or decoder_mask.all()):
            return Stock()
        if _reads_its_padding(model, given, rows):
            return Stock("its masked tokens are words, whose outputs may be used")
        if rows.starts is not None and heads.see_padding and not models.is_decoder(model):
            return Stock("its head may pool the first column, which is padding")
    if prepared is not None and multimodal.is_needed_only_by_some(prepared, rows):
        return Stock("its prompts alone attend both ways only if they are shorter than its window")
    if rows.ragged.total == 0:
        raise ValueError(f"an unpadded {type(model).__name__} needs at least one token")
    if prepared is not None and wants_cache and "position_ids" not in given:
        # The steps that follow have prepared masks too, and so can only count columns.
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        arguments = arguments | {"position_ids": columns[None]}
    plan = PackedCall(model, {k: x for k, x in arguments.items() if k != cache_in(given)}, rows)
    if prepared is not None:
        plan.arguments["attention_mask"] = multimodal.without_padding(prepared, rows)
    elif (
        "position_ids" in given
        and knows_documents
        and "attention_mask" in model.njt_options.positional
    ):
        plan.arguments["attention_mask"] = True  # or it would look for them again
    if stock_cache is not None:
        plan.keep_keys_in(stock_cache)
    return plan


def has_masks_for_prompts(arguments: Arguments) -> bool:
    """Whether a stock head further out has turned its own mask into masks of four dims."""
    tokens, mask = tokens_in(arguments), arguments.get("attention_mask")
    return _is_given_prompts(tokens) and multimodal.is_prepared(mask, tokens)


def _is_given_prompts(tokens: Tensor) -> bool:
    """Whether a stock head further out has put media into these very tokens."""
    mask = heads.prompt_mask
    return mask is not None and type(tokens) is Tensor and mask.shape == tokens.shape[:2]


def _wants_a_cache(model: Model, given: Arguments) -> bool:
    if cache_in(given) or not given.get("use_cache"):
        return bool(cache_in(given))
    return model.config.is_encoder_decoder or models.is_decoder(model)


def _may_have_padding(given: Arguments, wants_cache: bool) -> bool:
    if "attention_mask" in given or "decoder_attention_mask" in given:
        return not (cache_in(given) and tokens_in(given).shape[1] == 1)  # a step of decoding
    has_marks = "position_ids" in given or "seq_idx" in given
    return "cu_seq_lens_q" in given or (has_marks and not wants_cache)


def _why_it_needs_its_padding(model: Model, given: Arguments) -> str | None:
    is_stock = models.has_stock_forward(model)
    if not is_stock and models.backbone_of(model) is not None:
        return "its head is not stock"
    if _is_given_prompts(tokens_in(given)) and models.backbone_of(model) is None:
        if given.get("output_attentions", getattr(model.config, "output_attentions", False)):
            return "it returns the weights of its attention"
        if heads.prompt_mask is not None and media.has_holes(heads.prompt_mask):
            return "`attention_mask` has holes"
        given = {name: x for name, x in given.items() if name not in _OF_MERGED_MEDIA}
        if (positions := given.get("position_ids")) is not None and positions.ndim == 3:
            if positions.shape[2] != tokens_in(given).shape[1]:
                return "`position_ids` does not have the tokens last"
            given["position_ids"] = positions[0]
    for name in "attention_mask", "decoder_attention_mask", "position_ids":
        if name in given and not (isinstance(given[name], Tensor) and given[name].ndim == 2):
            return f"`{name}` is not a tensor of two dims"
    if tokens_in(given).ndim != (2 if "input_ids" in given else 3):
        return "its tokens are not a batch of texts"
    for name, value in given.items():
        if _OF_OTHER_INPUTS.search(name):
            if multimodal.language_model_of(model) is not None:
                return multimodal.MERGES_THE_MEDIA
            return f"`{name}` has sequences of its own"
        is_read = not is_stock or name in model.njt_options.positional
        if is_read and isinstance(value, Tensor) and value.ndim:
            is_known = name.removeprefix("decoder_") in _KNOWN
            if not is_known or (name in LABELS and value.ndim > 1 and not is_stock):
                return f"njt does not know what `{name}` means"
    return "activated LoRA counts from the end of the batch" if models.has_alora(model) else None


def _find_documents(model: Model, given: Arguments, rows: Rows) -> bool:
    """Cuts the rows where the stock model would. False if that is left to the model's own code."""
    if "cu_seq_lens_q" in given:
        rows.cut_at(given["cu_seq_lens_q"].cpu().long())
    elif "seq_idx" in given and mixers.has_some(model):
        documents = rows.pack("seq_idx", given["seq_idx"]).packed()[0].cpu()
        rows.cut_at(documents.diff().nonzero().flatten() + 1)
        return True
    if "position_ids" not in given or "attention_mask" in given or "cu_seq_lens_q" in given:
        return True
    positions = rows.pack("position_ids", given["position_ids"]).packed()[0].cpu()
    steps = positions.diff(prepend=positions[:1])
    steps[rows.ragged.host_offsets[:-1][rows.ragged.host_lengths > 0]] = 1
    jumps = (steps != 1).nonzero().flatten()
    # With a cache the stock model takes no jump for a boundary. Flattened batches need that cut.
    if not len(jumps) or (_makes_a_cache_by_default(model, given) and (steps >= 0).all()):
        return True
    if "position_ids" not in model.njt_options.positional and mixers.has_some(model):
        rows.cut_at((steps <= 0).nonzero().flatten())  # to Mamba they can mean nothing else
        return True
    if finds_them := models.finds_documents(model):
        rows.cut_at(jumps)
    return finds_them


def _makes_a_cache_by_default(model: Model, given: Arguments) -> bool:
    is_on = given.get("use_cache", getattr(model.config, "use_cache", False))
    is_recomputed = model.training and torch.is_grad_enabled() and model.is_gradient_checkpointing
    return is_on and models.is_decoder(model) and not is_recomputed


def _reads_its_padding(model: Model, given: Arguments, rows: Rows) -> bool:
    """Whether the model uses its masked tokens. ColBERT does, for those that fill a query."""
    config = model.config
    if "labels" in given or "input_ids" not in given or rows.starts is not None:
        return False
    if getattr(config, "pad_token_id", None) is None or models.is_decoder(model):
        return False
    ids = given["input_ids"].cpu()
    if torch.equal(ids != config.pad_token_id, rows.is_real):
        return False
    fills = ids.masked_select(~rows.is_real).unique().tolist()
    special = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos", "sep"))
    usual = [0, 1, *special]  # a tokenizer's padding may differ from the config's
    return any(fill not in usual for fill in fills)
