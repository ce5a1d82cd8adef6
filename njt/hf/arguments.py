"""Which arguments of a forward are made jagged, and how its results get their shapes back."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.hf import models
from njt.hf.packing import Rows
from njt.kernels.common.streams import upload
from njt.vectorize import zipped

_OF_EACH_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_LABELS = ("labels", "shift_labels")
_SPAN = ("start_positions", "end_positions")
# What DataCollatorWithFlattening adds for kernels that are told of documents.
_OF_DOCUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# They have sequences of their own, with padding that njt knows nothing of.
_OF_OTHER_INPUTS = re.compile(
    "pixel|image|video|audio|visual|input_features|input_values|^encoder_"
)


def cache_in(arguments: dict[str, Any]) -> str | None:
    names = "cache", "past_key_values", "cache_params", "state", "mems"
    return next((name for name, x in arguments.items() if name in names and x is not None), None)


def tokens_in(given: dict[str, Any], prefix: str = "") -> Any:
    ids = given.get(f"{prefix}input_ids")
    return given.get(f"{prefix}inputs_embeds") if ids is None else ids


def plan_for(model: Any, arguments: dict[str, Any]) -> "PackedCall | None":
    """None if the stock forward is to run."""
    given = {name: value for name, value in arguments.items() if value is not None}
    tokens, mask, config = tokens_in(given), given.get("attention_mask"), model.config
    wants_cache = cache_in(given) or (given.get("use_cache") and models.is_decoder(config))
    wants_cache = wants_cache or (given.get("use_cache") and config.is_encoder_decoder)
    if not isinstance(tokens, Tensor):
        is_jagged = any(isinstance(value, JaggedTensor) for value in given.values())
        return PackedCall(model, arguments, None) if is_jagged else None
    if isinstance(tokens, JaggedTensor):
        if wants_cache:
            raise models.refusal(model, "a cache with jagged inputs")
    elif _needs_its_padding(model, given, bool(wants_cache)):
        return None
    if tokens.ndim != (2 if "input_ids" in given else 3):
        raise models.refusal(model, f"tokens of shape {list(tokens.shape)}")

    rows = Rows(tokens, mask)
    rows.find_documents(given.get("position_ids"), given.get("cu_seq_lens_q"))
    if wants_cache and rows.sequences is not rows.ragged:
        raise models.refusal(model, "a cache with packed documents")
    if rows.width is not None and rows.sequences is rows.ragged:
        decoder_mask = given.get("decoder_attention_mask")
        has_padding = rows.has_padding or (decoder_mask is not None and not decoder_mask.all())
        if not has_padding or _reads_its_padding(config, given, rows):
            return None
    if rows.ragged.total == 0:
        raise ValueError(f"an unpadded {type(model).__name__} needs at least one token")
    return PackedCall(model, arguments, rows)


def _needs_its_padding(model: Any, given: dict[str, Any], wants_cache: bool) -> bool:
    if cache_in(given) or not _is_a_batch_of_texts(tokens_in(given), given):
        return True
    may_hold_documents = "attention_mask" not in given and "position_ids" in given
    return (wants_cache and not may_hold_documents) or models.has_alora(model)


def _is_a_batch_of_texts(tokens: Tensor, given: dict[str, Any]) -> bool:
    masks = [given[name] for name in ("attention_mask", "decoder_attention_mask") if name in given]
    if not (masks or "position_ids" in given or "cu_seq_lens_q" in given):
        return False
    others = [*masks, *([given["position_ids"]] if "position_ids" in given else [])]
    if any(not isinstance(x, Tensor) or x.ndim != 2 for x in others):
        return False
    is_text = not any(_OF_OTHER_INPUTS.search(name) for name in given)
    return is_text and tokens.ndim == (2 if "input_ids" in given else 3)


def _reads_its_padding(config: Any, given: dict[str, Any], rows: Rows) -> bool:
    """ColBERT fills a query with masked tokens that are no padding, and uses their outputs."""
    padding = getattr(config, "pad_token_id", None)
    if (
        padding is None
        or models.is_decoder(config)
        or "input_ids" not in given
        or rows.starts.any()
    ):
        return False
    ids = given["input_ids"]
    is_a_word = (ids != padding) & (ids != 0)  # pad_sequence fills in 0
    return "labels" not in given and bool((is_a_word & (given.get("attention_mask", 1) == 0)).any())


def place_of(x: JaggedTensor) -> tuple:
    """The same for a view of all of `x` in its own shape."""
    return x._data.data_ptr(), x._data.shape, x._data.stride()[1:]


class PackedCall:
    """One call: its jagged `arguments`, and how to `finish` its output."""

    def __init__(self, model: Any, arguments: dict[str, Any], rows: Rows | None) -> None:
        self.model, self.arguments, config = model, dict(arguments), model.config
        self.rows = self.output_rows = rows
        self.last_columns, self.is_tuple, self.keeps_hidden_states = 0, False, False
        self.padded_states: dict[tuple, tuple[Tensor, Tensor]] = {}
        if rows is None:
            return
        given = {name: value for name, value in arguments.items() if value is not None}
        if "decoder_input_ids" in model.njt_options.positional:
            tokens = tokens_in(given, "decoder_")
            tokens = (
                given.get("labels") if tokens is None and self._labels_tokens(given) else tokens
            )
            if tokens is not None:
                name = "decoder_attention_mask"
                self.output_rows = Rows(tokens, given.get(name), name)
        for name, value in given.items():
            self._pack(name, value, given)

        size = given.get("logits_to_keep", 0)
        if not isinstance(size, int) or size < 0 or (size and rows.sequences is not rows.ragged):
            raise models.refusal(model, "logits_to_keep as a tensor, or with packed documents")
        self.last_columns = size if rows.width is not None else 0
        if (
            type(model).forward.__module__.startswith("transformers.")
            and model.njt_options.takes_any
        ):
            self.is_tuple = not given.get("return_dict", config.return_dict)
            self.arguments["return_dict"] = True
        wants_states = given.get("output_hidden_states", config.output_hidden_states)
        is_repacked = rows.width is not None or rows.sequences is not rows.ragged
        self.keeps_hidden_states = bool(wants_states) and is_repacked and torch.is_grad_enabled()

    def _labels_tokens(self, given: dict[str, Any]) -> bool:
        labels = given.get("labels")
        return getattr(labels, "ndim", 0) > 1 and not models.labels_whole_sequences(self.model)

    def _pack(self, name: str, value: Any, given: dict[str, Any]) -> None:
        own = name.removeprefix("decoder_")
        rows = self.output_rows if own != name or name in _LABELS else self.rows
        assert rows is not None
        if name in _OF_DOCUMENTS:
            del self.arguments[name]
        elif own == "attention_mask":
            # It stands for ones, which are made where they are known to be.
            has_tokens = tokens_in(given, name.removesuffix(own)) is not None
            self.arguments[name] = True if has_tokens else None
        elif name in _SPAN and rows.width is not None:
            self.arguments[name] = value - upload(rows.starts, value.device).view_as(value)
        elif name == "labels":
            if self._labels_tokens(given):
                self.arguments[name] = rows.pack(name, value)
        elif (
            own in _OF_EACH_TOKEN
            or name in _LABELS
            or (rows.width is not None and rows.fits(value))
        ):
            self.arguments[name] = rows.pack(name, value)

    def finish(self, output: Any) -> Any:
        if self.rows is None:
            return output
        if isinstance(output, Mapping):
            if (cache := cache_in(output)) and dataclasses.is_dataclass(output):  # type: ignore[arg-type]
                output = type(output)(**{name: x for name, x in output.items() if name != cache})
            for name, value in list(output.items()):
                output[name] = self._unpacked(name, value)  # type: ignore[index]
            return output.to_tuple() if self.is_tuple else output  # type: ignore[attr-defined]
        return self._unpacked("", output)

    def _unpacked(self, name: str, value: Any) -> Any:
        rows = self.rows if name.startswith("encoder_") else self.output_rows
        assert rows is not None

        def unpack(x: Any) -> Any:
            if not isinstance(x, JaggedTensor):
                return x
            if self.padded_states and place_of(x) in self.padded_states:
                return self.padded_states[place_of(x)][1]
            if name == "logits" and self.last_columns:
                return rows.unpack_last(x, self.last_columns)
            is_span = name in ("start_logits", "end_logits")  # padding is never the answer
            try:
                return rows.unpack(x, torch.finfo(x.dtype).min if is_span else 0)
            except RuntimeError:
                what = f"padded inputs, since `{name}` is not as long as they are. Pass jagged ones"
                raise models.refusal(self.model, what) from None

        return zipped(unpack, [value])
