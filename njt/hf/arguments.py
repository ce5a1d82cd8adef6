"""Which arguments of a forward are made jagged, and how its results get their shapes back.

An argument or a result is known by its name, never by its shape.
"""

import dataclasses
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.hf import cache, models
from njt.hf.models import Arguments, Model, Output, cache_in, tokens_in
from njt.hf.packing import Rows
from njt.kernels.common.streams import upload
from njt.vectorize import zipped

OF_EACH_TOKEN = frozenset(
    """
    input_ids inputs_embeds token_type_ids position_ids task_type_ids langs bbox xpath_tags_seq
    xpath_subs_seq global_attention_mask input_shape_ids input_pronunciation_ids per_layer_inputs
    ple_input_ids question_type_ids visual_pos_masks
    """.split()
)
LABELS = ("labels", "shift_labels")
# They have a row for each sequence, and count the columns of the padded batch.
_COLUMNS = frozenset(
    """
    start_positions end_positions mc_token_ids cls_index entity_position_ids entity_start_positions
    entity_end_positions
    """.split()
)
OF_EACH_SEQUENCE = _COLUMNS | frozenset(
    """
    labels next_sentence_label sentence_order_label mc_labels is_impossible lang_ids entity_ids
    entity_attention_mask entity_token_type_ids entity_labels
    """.split()
)
# What DataCollatorWithFlattening adds for kernels that are told of documents.
OF_DOCUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_COLUMNS_OF_RESULTS = ("start_top_index", "end_top_index")
_STATES = re.compile("hidden_states?$|logits$")


class UnknownResult(Exception):
    """njt cannot give a result of the model its padded form."""


def place_of(x: JaggedTensor) -> tuple:
    """The same for a view of all of `x` in its own shape."""
    return x._data.data_ptr(), x._data.shape, x._data.stride()[1:]


class PackedCall:
    """One call: its jagged `arguments`, and how to `finish` its output."""

    def __init__(self, model: Model, given: Arguments, rows: Rows | None) -> None:
        """No value of `given` is None, but those that the model needs to be told."""
        self.model, self.arguments, config = model, dict(given), model.config
        self.rows = self.output_rows = rows
        self.last_columns, self.is_tuple, self.keeps_hidden_states = 0, False, False
        self.padded_states: dict[tuple, tuple[Tensor, Tensor]] = {}
        self.prefill: cache.Prefill | None = None
        if rows is None:
            return
        given = {name: value for name, value in given.items() if value is not None}
        options = model.njt_options
        if "decoder_input_ids" in options.positional:
            tokens = tokens_in(given, "decoder_")
            if tokens is None and self._labels_tokens(given):
                tokens = given["labels"]
            if tokens is not None:
                name = "decoder_attention_mask"
                self.output_rows = Rows(tokens, given.get(name), name)
        for name, value in given.items():
            self._pack(name, value, given)

        size = given.get("logits_to_keep", 0)
        if not isinstance(size, int) or size < 0 or (size and rows.sequences is not rows.ragged):
            raise models.refusal(model, "logits_to_keep as a tensor, or with packed documents")
        self.last_columns = size if rows.width is not None else 0
        self.is_stock = models.has_stock_forward(model)
        if (self.is_stock and options.takes_any) or "return_dict" in options.positional:
            self.is_tuple = not given.get("return_dict", config.return_dict)
            self.arguments["return_dict"] = True
        wants_states = given.get("output_hidden_states", config.output_hidden_states)
        is_repacked = rows.width is not None or rows.sequences is not rows.ragged
        self.keeps_hidden_states = bool(wants_states) and is_repacked and torch.is_grad_enabled()

    def keep_keys_in(self, stock_cache: object) -> None:
        assert self.rows is not None
        self.prefill = cache.Prefill(self.model, stock_cache, self.rows)
        self.arguments[models.cache_name(self.model)] = self.prefill.cache

    def with_padding_unlabelled(self, arguments: Arguments) -> Arguments:
        """The caller's own arguments, if the stock forward is to take this call after all."""
        rows = self.output_rows
        if not isinstance(self.arguments.get("labels"), JaggedTensor) or rows is None:
            return arguments
        labels, counts = arguments["labels"], rows.is_real
        if models.shifts_labels(self.model) and not self.model.config.is_encoder_decoder:
            counts = counts & counts.roll(1, 1)  # padding predicts no first token
        return arguments | {"labels": labels.masked_fill(upload(~counts, labels.device), -100)}

    def _labels_tokens(self, given: Arguments) -> bool:
        labels = given.get("labels")
        if isinstance(labels, JaggedTensor):
            return True
        has_columns = getattr(labels, "ndim", 0) > 1 and models.has_stock_forward(self.model)
        return has_columns and not models.labels_whole_sequences(self.model)

    def _pack(self, name: str, value: Tensor, given: Arguments) -> None:
        own = name.removeprefix("decoder_")
        rows = self.output_rows if own != name or name in LABELS else self.rows
        assert rows is not None
        if name in OF_DOCUMENTS:
            del self.arguments[name]
        elif own == "attention_mask":
            # It stands for ones, which are made where they are known to be.
            has_tokens = tokens_in(given, name.removesuffix(own)) is not None
            self.arguments[name] = True if has_tokens else None
        elif name in _COLUMNS and rows.starts is not None:
            self.arguments[name] = torch.where(value < 0, value, value - _like(rows.starts, value))
        elif name == "labels":
            if self._labels_tokens(given):
                self.arguments[name] = rows.pack(name, value)
        elif name == "position_ids" and rows.width is not None and value.ndim == 3:
            self.arguments[name] = rows.pack(name, value.permute(1, 2, 0))
            self.arguments[models.AXES_ARE_LAST] = True
        elif own in OF_EACH_TOKEN or name in LABELS:
            self.arguments[name] = rows.pack(name, value)

    def finish(self, output: Output) -> Output:
        if self.rows is None:
            return output
        if not isinstance(output, Mapping):
            return self._unpacked("", output)
        kept = cache_in(output)
        if kept and self.prefill is None and dataclasses.is_dataclass(output):
            output = type(output)(**{name: x for name, x in output.items() if name != kept})
        results = {name: self._unpacked(name, x) for name, x in output.items() if name != kept}
        if self.prefill is not None:
            results |= {kept: self.prefill.filled()} if kept else {}
        for name, value in results.items():
            output[name] = value  # type: ignore[index]
        return output.to_tuple() if self.is_tuple and hasattr(output, "to_tuple") else output

    def _unpacked(self, name: str, value: Output) -> Output:
        rows = self.rows if name.startswith("encoder_") else self.output_rows
        assert rows is not None
        is_padded = rows.width is not None

        def unpack(x: Output) -> Output:
            if not isinstance(x, JaggedTensor):
                return self._with_columns(name, x, rows) if is_padded and x is not None else x
            if name.startswith("entity_"):
                return torch.stack(x.unbind())
            if is_padded and not (self.is_stock or (_STATES.search(name) and x.ndim > 2)):
                raise UnknownResult(f"njt does not know what `{name or 'its result'}` means")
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

        return unpack(value) if isinstance(value, Tensor) else zipped(unpack, [value])

    def _with_columns(self, name: str, x: Output, rows: Rows) -> Output:
        """A dense result that speaks of the tokens."""
        if name in _COLUMNS_OF_RESULTS and rows.starts is not None:
            return x + _like(rows.starts, x)
        if name.endswith("router_logits") and x.ndim == 2:
            return rows.to_slots(x)
        return x


def _like(starts: Tensor, columns: Tensor) -> Tensor:
    return upload(starts, columns.device).view(-1, *[1] * (columns.ndim - 1))
