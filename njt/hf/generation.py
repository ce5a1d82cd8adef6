"""`generate()`: transformers' own loop, whose forward passes skip the padding.

The loop sees prompts that are padded on the left, and a stock cache that stays empty. Whenever a
step cannot be served, that cache is filled in and the stock forward takes over.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from njt.core.construction import as_nested_tensor
from njt.core.structure.ragged import Ragged
from njt.core.tensor import JaggedTensor
from njt.hf import attention, cache, models
from njt.hf.cache import Places
from njt.hf.forward import generating, run_in_a_scope, unless_refused
from njt.hf.models import cache_in, tokens_in
from njt.hf.packing import Rows
from njt.hf.planning import Stock
from njt.ops.common.fallback import allow_loop

# With any of these the loop reads or reorders the cache itself, or wants padded results.
_NEED_THE_STOCK_CACHE = """
    assistant_model assistant_early_exit prompt_lookup_num_tokens custom_generate penalty_alpha
    dola_layers prefill_chunk_size output_attentions output_hidden_states cache past_key_values
""".split()
# These read the whole of a padded prompt, or its width.
_SEE_THE_PADDING = """
    no_repeat_ngram_size encoder_no_repeat_ngram_size min_length bad_words_ids sequence_bias
    exponential_decay_length_penalty prompt_lookup_num_tokens assistant_model watermarking_config
    prefix_allowed_tokens_fn forced_bos_token_id logits_processor stopping_criteria
""".split()
_SEE_THE_SOURCE = [
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "stopping_criteria",
]


def generate(model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    kwargs = {
        name: x for name, x in kwargs.items() if name != "labels" or type(x) is not JaggedTensor
    }
    options = _Options(model, args, kwargs)
    prompts = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    if isinstance(prompts, JaggedTensor):
        rest = {name: x for name, x in kwargs.items() if name not in ("inputs", "input_ids")}
        return _generate_jagged(model, prompts, args[1:], rest, options)
    if any(isinstance(value, JaggedTensor) for value in kwargs.values()):
        raise models.refusal(model, "generate() with jagged arguments but for input_ids")
    return _generate_padded(model, args, kwargs, options)


class _Options:
    def __init__(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        given = args[1] if len(args) > 1 else kwargs.get("generation_config")
        self.kwargs, self.configs = kwargs, [given, model.generation_config]

    def __getitem__(self, name: str) -> Any:
        if name in self.kwargs:
            return self.kwargs[name]
        values = (getattr(config, name, None) for config in self.configs)
        return next((value for value in values if value is not None), None)

    def has_any(self, names: list[str]) -> bool:
        values = [self[name] for name in names]
        return any(x is not None and (torch.is_tensor(x) or x not in (0, [])) for x in values)


def _is_blind_to_left_padding(model: Any) -> bool:
    """Whether the stock loop gives each sequence what it gives it alone."""
    from transformers import GenerationMixin

    prepare = type(model).prepare_inputs_for_generation
    is_stock = prepare is GenerationMixin.prepare_inputs_for_generation
    # PEFT puts its own on the model. That of prompt learning adds tokens before the padding.
    peft = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model)
    config = getattr(peft, "active_peft_config", None)
    is_stock = is_stock and (peft is model or not getattr(config, "is_prompt_learning", True))
    has_fixed_rope = not any(map(models.follows_the_length, model.modules()))
    return is_stock and "position_ids" in model.njt_options.positional and has_fixed_rope


def _generate_padded(model: Any, args: tuple, kwargs: dict[str, Any], options: _Options) -> Any:
    is_served = (
        not models.has_alora(model)
        and attention.can_serve(model)
        and _is_blind_to_left_padding(model)
        and (options["num_beams"] or 1) == 1
        and not options.has_any(_NEED_THE_STOCK_CACHE)
    )
    decoding = _Decoding(model, options["max_new_tokens"] or 32, is_served)
    with _taking_steps(None if model.config.is_encoder_decoder else decoding):
        result = model.njt_stock_generate(*args, **kwargs)
    if not isinstance(result, Tensor) and decoding.places is not None:  # it holds the cache
        width = decoding.width if "inputs_embeds" in kwargs else result.sequences.shape[1] - 1
        decoding.hand_over(min(width, decoding.width))
    return result


@contextlib.contextmanager
def _taking_steps(step: Any) -> Iterator[None]:
    outer, generating.step = getattr(generating, "step", None), step
    try:
        yield
    finally:
        generating.step = outer


class _Decoding:
    def __init__(self, model: Any, new_tokens: int, is_served: bool) -> None:
        self.model, self.room, self.is_served = model, min(new_tokens, 64), is_served
        self.places: Places | None = None
        self.stock_cache: Any = None
        self.width = 0

    def __call__(self, model: Any, arguments: dict[str, Any]) -> tuple[Any] | Stock:
        """The result of a forward, unless the stock one is to run."""
        name, tokens = cache_in(arguments), tokens_in(arguments)
        is_a_step = name is not None and tokens is not None and tokens.shape[1] == 1
        stock = Stock(None if is_a_step else "njt does not serve these options of generate()")
        if model is not self.model or not self.is_served or name is None:
            return stock
        if self.places is not None and arguments[name] is not self.stock_cache:
            return stock  # guidance keeps a cache of its own
        if (output := unless_refused(lambda: self._step(name, arguments))) is not None:
            return (output,)
        self.hand_over(self.width)
        return stock

    def _step(self, cache_name: str, arguments: dict[str, Any]) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        tokens = tokens_in(given)
        mask = given.pop("attention_mask", None)
        if mask is None or mask.ndim != 2 or mask.shape[1] != self.width + tokens.shape[1]:
            return None
        if self.places is None and not self._start(given[cache_name], mask):
            return None
        rows = Rows(tokens, mask if self.places is None else None)
        for name, value in given.items():
            if isinstance(value, Tensor):
                if value.ndim < 2 or value.shape[1] != tokens.shape[1]:
                    return None
                given[name] = rows.pack(name, value)
        places = Places(self.places, rows.ragged, self.room)
        for layer in self.cache.layers:
            layer.coming = places
        given[cache_name] = self.cache
        output = run_in_a_scope(self.model, given, may_split=False)
        output["logits"], output[cache_name] = output.logits[:, -1].unsqueeze(1), self.stock_cache
        self.places, self.width = places, mask.shape[1]
        return output

    def _start(self, stock_cache: Any, mask: Tensor) -> bool:
        if not cache.can_fill(stock_cache) or not stock_cache.layers:
            return False
        mask = mask.cpu()
        if mask.all() or not mask[:, -1].all() or (mask.diff() < 0).any():
            return False
        self.stock_cache = stock_cache
        self.cache = cache.with_packed_layers(stock_cache, len(stock_cache.layers))
        return True

    def hand_over(self, width: int) -> None:
        """Fills the stock cache with the first `width` columns."""
        if self.places is not None:
            lengths = self.places.ragged.host_lengths - (self.width - width)
            for ours, stock in zip(self.cache.layers, self.stock_cache.layers):
                if ours.held is not None:
                    stock.update(*ours.padded(lengths, width))
        self.is_served, self.places = False, None


def _generate_jagged(
    model: Any, prompts: JaggedTensor, args: tuple, kwargs: dict[str, Any], options: _Options
) -> Any:
    """Each result is its prompt, and the new tokens up to the first that ends it."""
    Rows(prompts, kwargs.pop("attention_mask", None))
    if prompts.ndim != 2 or any(isinstance(value, JaggedTensor) for value in kwargs.values()):
        raise models.refusal(model, "generate() with jagged arguments but for input_ids")
    ragged: Ragged = prompts._layout.ragged
    ragged.require_at_least(1, "generate() needs a token in each prompt")
    is_seq2seq, width = model.config.is_encoder_decoder, ragged.max_length
    counts_the_prompt = options["max_new_tokens"] is None and not is_seq2seq
    is_blind = is_seq2seq or _is_blind_to_left_padding(model)
    sees = _SEE_THE_SOURCE if is_seq2seq else _SEE_THE_PADDING
    if counts_the_prompt or not is_blind or options.has_any(sees) or len(args) > 1:
        return _generate_one_by_one(model, prompts, args, kwargs, options)

    # Padding repeats a token of the prompt, so that a repetition penalty sees no other.
    columns = torch.arange(width, device=prompts.device).expand(len(prompts), -1)
    columns = columns if is_seq2seq else columns - (width - ragged.lengths)[:, None]
    mask = (columns >= 0) & (columns < ragged.lengths[:, None])
    ids = prompts.packed()[0][ragged.starts[:, None] + columns * mask]
    if is_seq2seq and model.config.pad_token_id is not None:
        ids = ids.masked_fill(~mask, model.config.pad_token_id)
    result = _generate_padded(
        model, (ids, *args), kwargs | {"attention_mask": mask.long()}, options
    )
    padded = result if isinstance(result, Tensor) else result.sequences
    starts = 0 * ragged.host_lengths if is_seq2seq else width - ragged.host_lengths
    starts = starts.repeat_interleave(len(padded) // len(prompts)).tolist()
    ends = _ends(padded, 1 if is_seq2seq else width, options)
    sequences = as_nested_tensor([row[start:end] for row, start, end in zip(padded, starts, ends)])
    if isinstance(result, Tensor):
        return sequences
    result["sequences"] = sequences
    return result


def _ends(padded: Tensor, first_new: int, options: _Options) -> list[int]:
    """Past the first end token. The loop pads a row that anything else has stopped."""
    new, stops = padded[:, first_new:].cpu(), options["eos_token_id"]
    stops = torch.as_tensor([] if stops is None else stops, dtype=new.dtype, device="cpu")
    is_end = torch.isin(new, stops)
    is_kept = (is_end.cumsum(1) - is_end.long()) == 0
    if options["stop_strings"]:
        padding = options["pad_token_id"]
        padding = stops.flatten()[:1] if padding is None else torch.tensor([padding], device="cpu")
        is_kept &= (~torch.isin(new, padding)).flip(1).cumsum(1).flip(1) > 0
    return (first_new + is_kept.sum(1)).tolist()


def _generate_one_by_one(
    model: Any, prompts: JaggedTensor, args: tuple, kwargs: dict[str, Any], options: _Options
) -> JaggedTensor:
    if options["return_dict_in_generate"] or any(map(torch.is_tensor, kwargs.values())):
        what = (
            "these options of generate() on jagged prompts with return_dict_in_generate or tensors"
        )
        raise models.refusal(model, what)
    allow_loop("generate()")
    sequences = []
    for prompt in prompts.unbind():
        mask = torch.ones_like(prompt[None])
        with _taking_steps(None):
            padded = model.njt_stock_generate(prompt[None], *args, attention_mask=mask, **kwargs)
        ends = _ends(padded, 1 if model.config.is_encoder_decoder else len(prompt), options)
        sequences += [row[:end] for row, end in zip(padded, ends)]
    return as_nested_tensor(sequences)
