"""`generate()`: transformers' own loop, whose forward passes skip the padding.

The loop sees prompts that are padded on the left, and a stock cache that stays empty. If a step
cannot be served, that cache is filled in and the stock forward takes over.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.hf import cache, explanation, linear_layers, models, multimodal
from njt.hf.arguments import OF_EACH_TOKEN
from njt.hf.decoding import Decoder
from njt.hf.forward import forward, generating
from njt.hf.history import History, note_call
from njt.hf.models import Arguments, Model, Output, cache_in, tokens_in
from njt.hf.packing import Rows
from njt.hf.planning import Stock
from njt.vectorize import zipped

# With any of these the loop reads the cache itself, or wants padded results.
_NEED_THE_STOCK_CACHE = """
    assistant_model assistant_early_exit prompt_lookup_num_tokens custom_generate penalty_alpha
    dola_layers prefill_chunk_size output_attentions output_hidden_states
""".split()
_THE_LOOP = "transformers.generation.utils"
_OF_THE_LOOP = ("attention_mask", "use_cache", "logits_to_keep", "return_dict", "cache_position")


class Settings:
    """The options of one call, wherever they were given."""

    def __init__(self, model: Model, args: tuple, kwargs: Arguments) -> None:
        given = args[1] if len(args) > 1 else kwargs.get("generation_config")
        self.kwargs, self.configs = kwargs, [given, model.generation_config]

    def __getitem__(self, name: str) -> Output:
        if name in self.kwargs:
            return self.kwargs[name]
        values = (getattr(config, name, None) for config in self.configs)
        return next((value for value in values if value is not None), None)

    def has_any(self, names: list[str]) -> bool:
        """Whether any of these options is on.

        A size of 0 means off, but a token id of 0 does not.
        """
        given = [(name, x) for name in names if (x := self[name]) is not None]
        return any(
            name.endswith("_id") or torch.is_tensor(x) or x not in (0, []) for name, x in given
        )

    @property
    def has_beams(self) -> bool:
        return (self["num_beams"] or 1) > 1


def is_blind_to_left_padding(model: Model) -> bool:
    """Whether the stock loop gives each sequence what it gives it alone."""
    from transformers import GenerationMixin

    prepare = type(model).prepare_inputs_for_generation
    is_stock = prepare is GenerationMixin.prepare_inputs_for_generation
    if multimodal.language_model_of(model) is not None:  # its own only drops the media after a step
        is_stock = prepare.__module__.startswith("transformers.")
        is_stock = is_stock and model.njt_options.parent.generate is GenerationMixin.generate
    # PEFT puts its own on the model. That of prompt learning adds tokens before the padding.
    peft = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model)
    config = getattr(peft, "active_peft_config", None)
    is_stock = is_stock and (peft is model or not getattr(config, "is_prompt_learning", True))
    has_fixed_rope = not any(map(models.follows_the_length, model.modules()))
    return is_stock and "position_ids" in model.njt_options.positional and has_fixed_rope


@contextlib.contextmanager
def taking_steps(loop: "Loop | None") -> Iterator[None]:
    outer, generating.step = getattr(generating, "step", None), loop
    try:
        yield
    finally:
        generating.step = outer


class Loop:
    """One run of the stock loop. It is given the backbone's calls, and sees which rows finish.

    Attributes:
        is_trimmed: Whether the caller cuts each row where it has finished.
        ends: For each row, how wide the batch was when it finished, or 0.
    """

    def __init__(self, model: Model, settings: Settings, is_trimmed: bool) -> None:
        self.model, self.settings, self.is_trimmed = model, settings, is_trimmed
        self.is_served = not (settings.has_any(_NEED_THE_STOCK_CACHE) or models.has_alora(model))
        self.language_model = multimodal.language_model_of(model)
        is_a_decoder = not model.config.is_encoder_decoder and not model.config.sub_configs
        is_a_decoder = is_a_decoder or self.language_model is not None
        self.is_served = self.is_served and is_a_decoder and is_blind_to_left_padding(model)
        self.returns_a_cache = bool(
            settings["return_dict_in_generate"] or cache_in(settings.kwargs)
        )
        self.backbone = model
        if self.is_served:
            self.backbone = self.language_model or models.innermost(model)
        self.ends: Tensor | None = None
        self.decoder: Decoder | None = None
        self.stock_cache: Output = None
        self.width, self.may_skip_rows, self.history = 0, False, History()

    def takes(self, model: Model) -> bool:
        """Whether a call belongs to this loop. A logits processor may call another model."""
        if self.model.config.is_encoder_decoder:
            return False
        return model is self.backbone or any(model is part for part in self.model.modules())

    def run(self, args: tuple, kwargs: Arguments) -> Output:
        # The backbone would choose by itself, but the output layer is outside it.
        is_faster = self.is_served and linear_layers.gain_on(self.model, 1)
        try:
            with taking_steps(self), linear_layers.made_faster(is_faster):
                result = self.model.njt_stock_generate(*args, **kwargs)
        finally:
            self._stop_watching_the_cache()
        if self.decoder is not None and self.returns_a_cache:
            sequences = result if isinstance(result, Tensor) else result.sequences
            width = self.width if "inputs_embeds" in kwargs else sequences.shape[1] - 1
            self._hand_over(min(width, self.width))
        return result

    def watching(self, criteria: Output) -> Output:
        """The loop's stopping criteria, which then also tell this object what they find."""
        from transformers import MaxLengthCriteria

        if self.settings.has_beams or self.settings.has_any(_NEED_THE_STOCK_CACHE[:6]):
            return criteria
        if all(isinstance(each, MaxLengthCriteria) for each in criteria):  # all rows end together
            return criteria
        # Without an end token, the stock loop goes on writing to rows that have finished.
        is_unused = any(hasattr(each, "eos_token_id") for each in criteria)
        is_unused = is_unused and not self.returns_a_cache and not self.settings["synced_gpus"]
        self.may_skip_rows = self.is_trimmed or is_unused
        watched = _watched_class(criteria.__class__)(criteria)
        watched.loop = self
        return watched

    def note_finished(self, is_done: Tensor, width: int) -> None:
        is_done = is_done.cpu()
        if self.ends is None:
            self.ends = torch.zeros(len(is_done), dtype=torch.int64, device="cpu")
        if is_done.any():
            self.ends.masked_fill_(is_done & (self.ends == 0), width)
            active = (self.ends == 0).nonzero().flatten()
            if self.decoder is not None and self.may_skip_rows and len(active):
                self.decoder.keep(active, self.decoder.one_each.device)

    def __call__(self, model: Model, arguments: Arguments) -> tuple[Output] | Stock:
        """The result of a forward pass, unless the stock one is to run."""
        name, tokens = cache_in(arguments), tokens_in(arguments)
        is_first = model is self.backbone and self.stock_cache is None
        if is_first and name is not None:
            self.stock_cache = arguments[name]
        if model is not self.backbone or name is None or arguments[name] is not self.stock_cache:
            is_a_step = name is not None and tokens is not None and tokens.shape[1] == 1
            if self.language_model is not None and model is not self.language_model:
                return Stock(None if is_a_step else multimodal.MERGES_THE_MEDIA)
            return Stock(None if is_a_step else "njt does not serve these options of generate()")
        if is_first:
            output = self._prefill(arguments, name)
        else:
            output = None if self.decoder is None else self._step(arguments)
        if output is not None:
            output[name], self.width = self.stock_cache, self.width + tokens.shape[1]
            if self.decoder is not None:
                self.history.add(tokens, arguments["position_ids"], None)
            if self.decoder is not None and self.settings.has_beams:  # it reorders the cache
                self._hand_over(self.width)
            return (output,)
        if self.decoder is not None:
            self._hand_over(self.width)
        if self.is_trimmed and self.ends is not None and arguments.get("position_ids") is not None:
            is_over = (self.ends > 0).to(tokens.device)[:, None]  # it may pass the last position
            arguments["position_ids"] = arguments["position_ids"].masked_fill(is_over, 0)
        return Stock("njt does not serve these options of generate()" if is_first else None)

    def _inputs_in(self, arguments: Arguments) -> dict[str, Tensor] | None:
        """The inputs that each token has, or None if the call has any others."""
        shape, skipped = tokens_in(arguments).shape[:2], (*_OF_THE_LOOP, cache_in(arguments))
        given = {name: x for name, x in arguments.items() if x is not None and name not in skipped}
        given = {name: x for name, x in given.items() if x is not False or "output_" not in name}
        if "position_ids" not in given or not given.keys() <= OF_EACH_TOKEN:
            return None
        if self.language_model is not None and given["position_ids"].ndim == 3:
            given["position_ids"] = given["position_ids"].permute(1, 2, 0)
        if any(x.shape[:2] not in (shape, (1, shape[1])) for x in given.values()):
            return None
        return {name: x.expand(*shape, *x.shape[2:]) for name, x in given.items()}

    def _prefill(self, arguments: Arguments, name: str) -> Output:
        tokens, mask = tokens_in(arguments), arguments.get("attention_mask")
        if not self.is_served or tokens is None or not cache.can_fill(self.stock_cache):
            return None
        if self.language_model is not None and not self._is_like_text(arguments):
            with taking_steps(None):  # it fills the stock cache, and the steps are stock
                return forward(self.backbone, (), arguments)
        if mask is not None:
            is_padded_on_the_left = (
                mask.shape == tokens.shape[:2] and (mask := mask.cpu())[:, -1].all()
            )
            if not is_padded_on_the_left or (mask.long().diff() < 0).any():
                return None
        if arguments.get("return_dict") is False or not self.backbone.config.return_dict:
            return None
        if (inputs := self._inputs_in(arguments)) is None or (len(tokens) == 1 and mask is None):
            return None
        rows = Rows(tokens, mask)
        if len(tokens) == 1 and not rows.has_padding:
            return None
        room = min(self.settings["max_new_tokens"] or 32, 64)
        decoder = Decoder(self.backbone, room, self.returns_a_cache, self.stock_cache.layers)
        if (output := decoder.prefill(inputs, rows)) is not None:
            self.decoder, self.prompt_mask = decoder, rows.is_real
            self.stock_cache.layers = _WatchedLayers(self.stock_cache.layers, self)
            explanation.note(self.backbone, "packed")
            explanation.note_slots(rows.is_real.numel(), rows.ragged.total)
        else:
            output = self._prefill_in_a_scope(arguments, inputs)
        return output

    def _is_like_text(self, arguments: Arguments) -> bool:
        """Whether the code that merged the media has left only tokens and a plain mask."""
        mask = arguments.get("attention_mask")
        is_plain = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        return is_plain and self._inputs_in(arguments) is not None

    def _prefill_in_a_scope(self, arguments: Arguments, inputs: dict[str, Tensor]) -> Output:
        """It fills the stock cache, and the steps are stock."""
        copies = self.settings["num_beams" if self.settings.has_beams else "num_return_sequences"]
        if arguments.get("attention_mask") is not None:
            inputs = inputs | {"attention_mask": arguments["attention_mask"]}
        copies = copies if (copies or 1) > 1 and self._are_copies(inputs, copies) else 1
        first_of_each = {name: x[::copies] for name, x in inputs.items()}
        if first_of_each["position_ids"].ndim == 3:
            first_of_each["position_ids"] = first_of_each["position_ids"].permute(2, 0, 1)
        with taking_steps(None):
            output = forward(self.backbone, (), arguments | first_of_each)
        if copies > 1:
            self.stock_cache.batch_repeat_interleave(copies)
            for name in output.keys() - {cache_in(output)}:
                output[name] = zipped(lambda x: x.repeat_interleave(copies, 0), [output[name]])
        return output

    def _are_copies(self, inputs: dict[str, Tensor], copies: int) -> bool:
        if any(part.training for part in self.model.modules()):
            return False
        are_equal = (x[::copies].repeat_interleave(copies, 0).equal(x) for x in inputs.values())
        return all(are_equal) and not models.has_an_adapter_for_each_row(self.model)

    def _step(self, arguments: Arguments) -> Output:
        assert self.decoder is not None
        inputs, mask = self._inputs_in(arguments), arguments.get("attention_mask")
        if inputs is None or tokens_in(inputs).shape[:2] != (len(self.decoder.counts), 1):
            return None
        if mask is not None and not self._is_the_loop_s_own(mask):
            return None
        return self.decoder.step(inputs)

    def _is_the_loop_s_own(self, mask: Tensor) -> bool:
        if not isinstance(mask, Tensor) or mask.shape[1:] != (self.width + 1,):
            return False
        is_passed_on = self.language_model is None and models.has_stock_forward(self.model)
        if is_passed_on and not models.has_a_pre_hook(self.model):
            return True  # nobody else has seen it
        new = mask.shape[1] - self.prompt_mask.shape[1]
        return mask.cpu().bool().equal(F.pad(self.prompt_mask, (0, new), value=True))

    def _stop_watching_the_cache(self) -> None:
        if type(layers := getattr(self.stock_cache, "layers", None)) is _WatchedLayers:
            self.stock_cache.layers, layers.loop = list.copy(layers), None

    def _hand_over(self, width: int) -> None:
        decoder, self.decoder = self.decoder, None
        assert decoder is not None
        self._stop_watching_the_cache()
        decoder.hand_over(self.stock_cache, width)
        columns = torch.arange(self.width, device="cpu") - decoder.first_columns[:, None]
        self.history.mask = (columns >= 0) & (columns < decoder.counts[:, None])
        are_ids = all(tokens.ndim == 2 for tokens, _ in self.history.calls)
        if are_ids:
            self.history.seal(self.stock_cache)
        else:
            note_call(self.stock_cache, None, None, None, None)

    def fill_the_cache(self) -> None:
        self._hand_over(self.width)


class _WatchedLayers(list):
    """The empty layers of the stock cache. If any code but the loop's looks, they are filled."""

    def __init__(self, layers: list, loop: Loop) -> None:
        super().__init__(layers)
        self.loop: Loop | None = loop

    def _filled(self) -> list:
        frame = sys._getframe(2)
        while frame.f_globals.get("__name__") == "transformers.cache_utils" and frame.f_back:
            frame = frame.f_back
        loop = self.loop
        if loop is not None and not frame.f_globals.get("__name__", "").startswith(_THE_LOOP):
            loop.fill_the_cache()
            self[:] = loop.stock_cache.layers
        return self.copy()

    def __iter__(self) -> Iterator:
        return iter(self._filled())

    def __len__(self) -> int:
        return len(self._filled())

    def __getitem__(self, at: Output) -> Output:
        return self._filled()[at]

    def __reduce_ex__(self, protocol: object) -> tuple:
        return list, (self._filled(),)


@functools.cache
def _watched_class(stock: Output) -> type:
    def call(self: Output, input_ids: Tensor, *args: object, **kwargs: object) -> Tensor:
        is_done = stock.__call__(self, input_ids, *args, **kwargs)
        self.loop.note_finished(is_done, input_ids.shape[1])
        return is_done

    return type(stock.__name__, (stock,), {"__call__": call})


def watched_criteria(model: Model, criteria: Output) -> Output:
    loop = getattr(generating, "step", None)
    return loop.watching(criteria) if loop is not None and loop.model is model else criteria
