"""The forward of an unpadded model: pack the arguments, run the stock code, unpack the results.

A model with a head hands the packed batch to its base model as the keyword `njt_batch`, which
transformers passes on to attention, under gradient checkpointing too.
"""

import inspect
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.tensor import JaggedTensor
from njt.hf import attention
from njt.hf.models import Head
from njt.hf.packing import PackedBatch
from njt.kernels.padding import to_padded

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_SPAN_LABELS = ("start_positions", "end_positions")
_UNSUPPORTED = ("encoder_hidden_states", "head_mask", "position_bias", "softcap", "cu_seq_lens_q")
_POOLED = (Head.FIRST_TOKEN, Head.LAST_TOKEN)

_thread = threading.local()


class UnpaddedForward:
    """Set on the model itself, because sentence-transformers calls `forward`, which skips hooks."""

    def __init__(self, model: Any, head: Head) -> None:
        self.model, self.head = model, head
        self.replaced_forward = vars(model).get("forward")
        self.replaced_generate = vars(model).get("generate")
        replaced = model.config._attn_implementation
        self.replaced_attention = None if replaced == attention.NAME else replaced
        # generate() and Trainer choose what to pass by the signature.
        self.__signature__ = inspect.signature(type(model).forward.__get__(model))
        self.parameters = tuple(self.__signature__.parameters)[:-1]
        self.__name__ = "forward"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        attention.register()  # this may be another process

    def install(self) -> None:
        self.model.forward = self
        if self.head is Head.NEXT_TOKEN:
            self.model.generate = self.generate

    def remove(self) -> None:
        del self.model.forward
        if self.replaced_forward is not None:
            self.model.forward = self.replaced_forward
        if vars(self.model).get("generate") == self.generate:
            del self.model.generate
            if self.replaced_generate is not None:
                self.model.generate = self.replaced_generate
        if self.model.config._attn_implementation == attention.NAME:
            self.model.config._attn_implementation = self.replaced_attention or "sdpa"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(self.parameters) or any(
            n in kwargs for n in self.parameters[: len(args)]
        ):
            return self._stock(*args, **kwargs)  # which words the TypeError
        arguments = {**dict(zip(self.parameters, args)), **kwargs}
        if "njt_batch" in arguments:
            return self._run_base(arguments)
        config = self.model.config
        if arguments.get("output_attentions", config.output_attentions):
            raise NotImplementedError(self._refusal("output_attentions"))
        tokens = _tokens(arguments)
        if self._takes_stock_path(tokens, arguments):
            return self._stock(**arguments)

        as_dict = arguments.get("return_dict")
        batch, arguments, finish = _prepare(self, tokens, arguments)
        output = self._run_base(arguments) if self.head is Head.NONE else self._stock(**arguments)
        _unpack_outputs(output, batch, self.head, **finish)
        return output if (config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The stock `generate`. Even without a cache, it may read logits at the padding."""
        if any(isinstance(value, JaggedTensor) for value in (*args, *kwargs.values())):
            raise NotImplementedError(self._refusal("generate() on jagged inputs"))
        stock = self.replaced_generate or type(self.model).generate.__get__(self.model)
        was_generating, _thread.is_generating = getattr(_thread, "is_generating", False), True
        try:
            return stock(*args, **kwargs)
        finally:
            _thread.is_generating = was_generating

    def _stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced_forward is not None:
            return self.replaced_forward(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def _refusal(self, what: str) -> str:
        return (
            f"an unpadded {type(self.model).__name__} does not support {what}. "
            "njt.hf.restore(model) gives back the stock model"
        )

    def _takes_stock_path(self, tokens: Any, arguments: dict[str, Any]) -> bool:
        config, mask = self.model.config, arguments.get("attention_mask")
        is_decoder = getattr(config, "is_decoder", False) or config.model_type in ("gpt2", "llama")
        has_cache = any(arguments.get(name) is not None for name in ("cache", "past_key_values"))
        needs_cache = has_cache or bool(is_decoder and arguments.get("use_cache"))
        if isinstance(tokens, JaggedTensor):
            if needs_cache:
                raise NotImplementedError(self._refusal("a cache with jagged inputs"))
            return False
        if (
            tokens is None
            or mask is None
            or needs_cache
            or getattr(_thread, "is_generating", False)
        ):
            return True
        # With nothing to skip, a decoder may as well return the cache that it does by default.
        fits = is_decoder and isinstance(mask, Tensor) and mask.shape == tokens.shape[:2]
        return fits and bool(mask.all())

    def _run_base(self, arguments: dict[str, Any]) -> Any:
        batch: PackedBatch = arguments["njt_batch"]
        output = self._stock(**{**arguments, **batch.inputs})
        hidden = output.last_hidden_state.squeeze(0)
        if getattr(self.model, "pooler", None) is not None:
            output["pooler_output"] = self.model.pooler(_one_token(hidden, batch.offsets[:-1]))
        if batch.pooled_rows is not None:
            output["last_hidden_state"] = _one_token(hidden, batch.pooled_rows)
        return output


def _tokens(arguments: dict[str, Any]) -> Any:
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def _one_token(hidden: Tensor, rows: Tensor) -> Tensor:
    """A `(B, 1, D)` batch, whose first and last token are the same."""
    return hidden.index_select(0, rows.to(hidden.device)).unsqueeze(1)


@torch.compiler.disable
def _prepare(
    forward: UnpaddedForward, tokens: Tensor, arguments: dict[str, Any]
) -> tuple[PackedBatch, dict[str, Any], dict[str, Any]]:
    """The batch, the arguments of the stock forward, and those of `_unpack_outputs`."""
    model, head = forward.model, forward.head
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in _UNSUPPORTED:
        if name in given:
            raise NotImplementedError(forward._refusal(name))
    if model.config._attn_implementation != attention.NAME:
        raise RuntimeError(
            f"the attention of this {type(model).__name__} was set to "
            f"{model.config._attn_implementation!r} after njt.hf.unpad: unpad or restore it"
        )
    if tokens.ndim != (2 if "input_ids" in given else 3):
        raise NotImplementedError(forward._refusal(f"tokens of shape {list(tokens.shape)}"))

    batch = PackedBatch.of(tokens, given.pop("attention_mask", None))
    if batch.ragged.total == 0:
        raise ValueError(f"an unpadded {type(model).__name__} needs at least one token")
    if head in (*_POOLED, Head.SPAN) or getattr(model.base_model, "pooler", None) is not None:
        batch.ragged.require_at_least(1, f"{type(model).__name__} needs a token in each sequence")
    inputs = {name: batch.pack(name, given.pop(name)) for name in _TOKEN_INPUTS if name in given}
    ids = inputs.get("input_ids")
    if "position_ids" not in inputs:
        inputs["position_ids"] = _positions(model, batch, ids)
    given.pop("use_cache", None)
    batch.inputs = {"input_ids": None, **inputs, "use_cache": False, "return_dict": True}
    batch.inputs["attention_mask"] = attention.no_mask(tokens.device)

    given |= {"njt_batch": batch, "return_dict": True}
    finish: dict[str, Any] = {}
    if head in _POOLED:
        batch.pooled_rows = _pooled_rows(model, head, batch, ids)
        given["input_ids"] = batch.offsets.new_zeros(batch.ragged.count, 1)  # read for its shape
    elif head is Head.SPAN:
        finish["span"] = [given.pop(name) for name in _SPAN_LABELS if name in given]
    elif head is not Head.NONE:
        _pack_labels(given, batch, head)
        size = given.get("logits_to_keep", 0) if head is Head.NEXT_TOKEN else 0
        if not isinstance(size, int) or size < 0 or (size and "labels" in given):
            raise NotImplementedError(
                forward._refusal("logits_to_keep as a tensor, or with labels")
            )
        if size:
            finish["kept"], given["logits_to_keep"] = batch.tail(size)
    return batch, given, finish


def _positions(model: Any, batch: PackedBatch, ids: Tensor | None) -> Tensor:
    ragged = batch.ragged
    if not model.config.model_type.endswith("roberta"):
        return ragged.positions.unsqueeze(0)
    # RoBERTa counts from after the padding id, and leaves tokens with that id out of the count.
    padding = model.config.pad_token_id
    if ids is None:
        return ragged.positions.unsqueeze(0) + padding + 1
    counted = ids.squeeze(0) != padding
    counts = F.pad(counted.cumsum(0), (1, 0))
    return ((counts[1:] - counts[ragged.starts][ragged.ids]) * counted + padding).unsqueeze(0)


def _pooled_rows(model: Any, head: Head, batch: PackedBatch, ids: Tensor | None) -> Tensor:
    ragged, padding = batch.ragged, model.config.pad_token_id
    if head is Head.FIRST_TOKEN:
        return ragged.starts
    if ids is None or padding is None:
        return ragged.offsets[1:] - 1
    # As the stock heads do, pass over a closing token that doubles as the padding.
    rows = torch.arange(ragged.total, device=ids.device) * (ids.squeeze(0) != padding)
    return ragged.starts.scatter_reduce(0, ragged.ids, rows, "amax")


def _pack_labels(arguments: dict[str, Any], batch: PackedBatch, head: Head) -> None:
    for name in ("labels", "shift_labels"):
        if name in arguments:
            arguments[name] = batch.pack(name, arguments[name])
    if head is Head.NEXT_TOKEN and "labels" in arguments:
        # The loss shifts the labels, which would set a first token after the sequence before it.
        labels, ignored = arguments["labels"], arguments.get("ignore_index", -100)
        is_first = batch.ragged.positions.to(labels.device) == 0
        arguments["labels"] = labels.masked_fill(is_first, ignored)


@torch.compiler.disable
def _unpack_outputs(
    output: Any, batch: PackedBatch, head: Head, kept: PackedBatch | None = None, span: Any = ()
) -> None:
    for name, value in list(output.items()):
        if name == "hidden_states":
            output[name] = tuple(None if layer is None else batch.unpack(layer) for layer in value)
        elif name in ("last_hidden_state", "logits", "prediction_logits") and head not in _POOLED:
            output[name] = (kept or batch).unpack(value)
    if head is Head.SPAN:
        both = output.start_logits, output.end_logits
        for name, logits in zip(("start_logits", "end_logits"), both):
            output[name] = batch.unpack(logits, torch.finfo(logits.dtype).min)  # never the answer
        if len(span) == 2:
            output["loss"] = sum(_span_loss(batch, *pair) for pair in zip(both, span)) / 2
            output.move_to_end("loss", last=False)


def _span_loss(batch: PackedBatch, logits: Tensor, columns: Tensor) -> Tensor:
    """Cross entropy over each sequence's own tokens. An answer beyond them is ignored."""
    ragged = batch.ragged.to(logits.device)
    targets = (columns.flatten() - batch.starts).clamp(min=0).to(logits.device)
    scores = to_padded(logits.squeeze(0), ragged.offsets, ragged.max_length, -torch.inf)
    return F.cross_entropy(scores, targets.masked_fill(targets >= ragged.lengths, -100))
