"""`generate()` on jagged prompts. Each result is a prompt and its new tokens, up to its end."""

import copy
import functools

import torch
from torch import Tensor

from njt.core.construction import as_nested_tensor
from njt.core.tensor import JaggedTensor
from njt.hf import cache, history, media, models, multimodal
from njt.hf.generation import Loop, Settings, is_blind_to_left_padding
from njt.hf.models import Arguments, Model, Output, cache_in
from njt.hf.packing import Rows
from njt.ops.common.fallback import allow_loop

# These read the whole of a padded prompt, or its width.
_SEE_THE_PADDING = """
    no_repeat_ngram_size encoder_no_repeat_ngram_size min_length bad_words_ids sequence_bias
    exponential_decay_length_penalty prompt_lookup_num_tokens assistant_model watermarking_config
    prefix_allowed_tokens_fn forced_bos_token_id logits_processor stopping_criteria
""".split()
_SEE_THE_SOURCE = (
    "encoder_no_repeat_ngram_size encoder_repetition_penalty stopping_criteria".split()
)
_TYPES_OF_TOKENS = {"token_type_ids", "mm_token_type_ids"}


def generate(model: Model, args: tuple, kwargs: Arguments) -> Output:
    kwargs = {k: x for k, x in kwargs.items() if k != "labels" or type(x) is not JaggedTensor}
    args, kwargs = _with_padded_clips(model, args, kwargs)
    prompts = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    if not isinstance(prompts, JaggedTensor):
        if any(isinstance(value, JaggedTensor) for value in kwargs.values()):
            raise models.refusal(model, "generate() with jagged arguments but for input_ids")
        return Loop(model, Settings(model, args, kwargs), is_trimmed=False).run(args, kwargs)

    kwargs = {name: x for name, x in kwargs.items() if name not in ("inputs", "input_ids")}
    Rows(prompts, kwargs.pop("attention_mask", None))
    jagged = {name for name, value in kwargs.items() if isinstance(value, JaggedTensor)}
    if prompts.ndim != 2 or not jagged <= _TYPES_OF_TOKENS:
        raise models.refusal(model, "generate() with jagged arguments but for input_ids")
    prompts._layout.ragged.require_at_least(1, "generate() needs a token in each prompt")
    settings, is_seq2seq = Settings(model, args, kwargs), model.config.is_encoder_decoder
    if (name := cache_in(kwargs)) and (is_seq2seq or not cache.has_plain_layers(kwargs[name])):
        raise models.refusal(model, "jagged prompts with any cache but a DynamicCache")
    if is_seq2seq:
        sees_the_padding = settings.has_any(_SEE_THE_SOURCE)
    else:
        sees_the_padding = settings["max_new_tokens"] is None or settings.has_any(_SEE_THE_PADDING)
        sees_the_padding = sees_the_padding or not is_blind_to_left_padding(model)
        sees_the_padding = sees_the_padding or _may_stop_in_the_padding(prompts, settings)
    if sees_the_padding or len(args) > 2:
        return _one_by_one(model, prompts, args[1:], kwargs, settings)
    return _together(model, prompts, args[1:], kwargs, settings)


def _with_padded_clips(model: Model, args: tuple, kwargs: Arguments) -> tuple[tuple, Arguments]:
    """The stock loop gets jagged clips padded, with a mask by which the encoder unpads them."""
    name = model.main_input_name
    clips = args[0] if args else kwargs.get(name)
    if name not in ("input_values", "input_features") or not isinstance(clips, JaggedTensor):
        return args, kwargs
    mask_name = media.mask_name_for(model, name)
    if mask_name is None or len(args) > 1 or len(clips._layout.dims) > 1:
        raise models.refusal(model, f"generate() with jagged {name}")
    mask = kwargs.get(mask_name)
    mask = mask.to_padded_tensor(0) if isinstance(mask, JaggedTensor) else mask
    mask = clips.padding_mask().long() if mask is None else mask
    return (), kwargs | {name: clips.to_padded_tensor(0), mask_name: mask}


def _may_stop_in_the_padding(prompts: JaggedTensor, settings: Settings) -> bool:
    """A stop string may reach back past the first token of a short prompt."""
    ragged, strings = prompts._layout.ragged, settings["stop_strings"] or ()
    sizes = [len(text.encode()) for text in ([strings] if isinstance(strings, str) else strings)]
    return ragged.min_length < min(max(sizes, default=0) - 1, ragged.max_length)


def _together(
    model: Model, prompts: JaggedTensor, args: tuple, kwargs: Arguments, settings: Settings
) -> Output:
    ragged, is_seq2seq = prompts._layout.ragged, model.config.is_encoder_decoder
    width, name = ragged.max_length, cache_in(kwargs)
    # Padding repeats a token of the prompt, so that a repetition penalty sees no other.
    columns = torch.arange(width, device=prompts.device).expand(len(prompts), -1)
    columns = columns if is_seq2seq else columns - (width - ragged.lengths)[:, None]
    mask = (columns >= 0) & (columns < ragged.lengths[:, None])
    columns = columns * mask
    if multimodal.language_model_of(model) is not None:
        columns = torch.where(mask, columns, multimodal.first_words(model, prompts)[:, None])
    places, rows = ragged.starts[:, None] + columns, Rows(prompts, None)
    ids = prompts.packed()[0][places]
    kwargs = kwargs | {
        key: rows.pack(key, x).packed()[0][places] * mask
        for key, x in kwargs.items()
        if isinstance(x, JaggedTensor)
    }
    if is_seq2seq and model.config.pad_token_id is not None:
        ids = ids.masked_fill(~mask, model.config.pad_token_id)
    if name is not None:
        copies = torch.arange(len(prompts), device="cpu").repeat_interleave(_copies(settings))
        history.realign(kwargs[name], list(prompts.cpu().unbind()), copies)
    loop = Loop(model, settings, is_trimmed=True)
    result = loop.run((ids, *args), kwargs | {"attention_mask": mask.long()})
    padded = result if isinstance(result, Tensor) else result.sequences
    starts = 0 * ragged.host_lengths if is_seq2seq else width - ragged.host_lengths
    starts = starts.repeat_interleave(len(padded) // len(prompts))
    ends = _ends(loop, padded, 1 if is_seq2seq else width)
    spans = zip(padded, starts.tolist(), ends.tolist())
    sequences = as_nested_tensor([row[start:end] for row, start, end in spans])
    if isinstance(result, Tensor):
        return sequences
    result["sequences"] = sequences
    return result


def _copies(settings: Settings) -> int:
    """How many rows the loop makes of each prompt."""
    return max(settings["num_beams"] or 1, settings["num_return_sequences"] or 1)


def _ends(loop: Loop, padded: Tensor, first_new: int) -> Tensor:
    width, settings = padded.shape[1], loop.settings
    if loop.ends is not None:
        return loop.ends.masked_fill(loop.ends == 0, width).clamp(max=width)
    # A search with beams has chosen among its rows at the end, and padded those.
    new, stops = padded[:, first_new:].cpu(), settings["eos_token_id"]
    stops = torch.as_tensor([] if stops is None else stops, dtype=new.dtype, device="cpu")
    if settings["stop_strings"] and len(padded) > 1:
        raise models.refusal(loop.model, "stop_strings with several beams of jagged prompts")
    is_end = torch.isin(new, stops)
    return first_new + ((is_end.cumsum(1) - is_end.long()) == 0).sum(1)


def _one_by_one(
    model: Model, prompts: JaggedTensor, args: tuple, kwargs: Arguments, settings: Settings
) -> JaggedTensor:
    if settings["return_dict_in_generate"] or any(map(torch.is_tensor, kwargs.values())):
        what = "these options of generate() on jagged prompts"
        raise models.refusal(model, f"{what} with return_dict_in_generate or tensors")
    if len(prompts) > 1 and (kwargs.get("streamer") is not None or len(args) > 1):
        what = "a streamer or positional options, when jagged prompts must run one by one"
        raise models.refusal(model, what)
    allow_loop("generate()")
    sequences, name = [], cache_in(kwargs)
    on_the_host = list(prompts.cpu().unbind()) if name is not None else []
    for at, prompt in enumerate(prompts.unbind()):
        own = _for_one_prompt(kwargs, at) | {"attention_mask": torch.ones_like(prompt[None])}
        if name is not None:  # the caller's stays as it is, since it cannot hold these results
            own[name], rows = copy.copy(kwargs[name]), torch.full((_copies(settings),), at)
            history.realign(own[name], on_the_host, rows)
        loop = Loop(model, settings, is_trimmed=True)
        padded = loop.run((prompt[None], *args), own)
        ends = _ends(loop, padded, 1 if model.config.is_encoder_decoder else len(prompt))
        sequences += [row[:end] for row, end in zip(padded, ends.tolist())]
    return as_nested_tensor(sequences)


def _for_one_prompt(kwargs: Arguments, at: int) -> Arguments:
    """A constraint is told which prompt it is asked about."""
    from transformers import PrefixConstrainedLogitsProcessor

    def for_this_one(allowed: Output) -> Output:
        return functools.wraps(allowed)(lambda _, ids: allowed(at, ids))

    def own(processor: Output) -> Output:
        if isinstance(processor, PrefixConstrainedLogitsProcessor):
            processor = copy.copy(processor)
            processor._prefix_allowed_tokens_fn = for_this_one(processor._prefix_allowed_tokens_fn)
        return processor

    kwargs = dict(kwargs)
    if (allowed := kwargs.get("prefix_allowed_tokens_fn")) is not None:
        kwargs["prefix_allowed_tokens_fn"] = for_this_one(allowed)
    if (processors := kwargs.get("logits_processor")) is not None:
        kwargs["logits_processor"] = type(processors)(map(own, processors))
    return kwargs
