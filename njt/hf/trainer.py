"""What transformers' `Trainer` needs of jagged batches."""

import functools
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from njt import data
from njt.core.tensor import JaggedTensor
from njt.hf.collation import take_media
from njt.ops.conversions import to_padded_tensor
from njt.vectorize import zipped


def collate(samples: Sequence[Any]) -> dict[str, Any]:
    """Join samples into a jagged batch, as the `data_collator` of transformers' `Trainer`.

    This is `njt.data.collate` with the conventions of transformers. The fields `label` and
    `label_ids` are renamed `labels`. Text and None are left out. A `label`, or `labels` that are
    floats, describe a whole sequence, so they are stacked into a dense tensor.

    Clips become jagged in time, and images in their height and width. A detector's targets stay
    in a list. The images or clips of prompts are concatenated, as a processor does.

    Examples:
        >>> samples = [{"input_ids": [5, 6, 7], "label": 1}, {"input_ids": [8], "label": 0}]
        >>> batch = njt.hf.collate(samples)
        >>> batch["input_ids"].tolist(), batch["labels"]
        ([[5, 6, 7], [8]], tensor([1, 0]))
    """
    renamed = [
        {
            "labels" if name in ("label", "label_ids") else name: value
            for name, value in (sample if isinstance(sample, Mapping) else vars(sample)).items()
            if value is not None and not isinstance(value, str)
        }
        for sample in samples
    ]
    media = take_media(renamed)
    batch = data.collate(renamed)
    labels = batch.get("labels")
    if isinstance(labels, JaggedTensor):
        first = samples[0] if isinstance(samples[0], Mapping) else vars(samples[0])
        if first.get("label") is not None or labels.is_floating_point():
            labels = torch.stack(labels.unbind())
    if labels is not None:  # Python's floats would be float64, which no loss takes
        batch["labels"] = labels.float() if labels.dtype is torch.float64 else labels
    return media | {name: value for name, value in batch.items() if not isinstance(value, list)}


def prepare_for_evaluation() -> None:
    """`Trainer` gathers predictions and labels as arrays that are padded with -100.

    It has no hook between its model and that, so its step is wrapped. Dense batches pass unchanged.
    """
    for module, name in ("trainer", "Trainer"), ("trainer_seq2seq", "Seq2SeqTrainer"):
        trainer = getattr(sys.modules.get(f"transformers.{module}"), name, None)
        if trainer is not None and not hasattr(trainer.prediction_step, "njt_pads"):
            trainer.prediction_step = _padding(trainer.prediction_step)


def _padding(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def prediction_step(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        name = getattr(trainer.model, "main_input_name", "input_ids")
        tokens = inputs.get(name) if isinstance(inputs, MutableMapping) else None
        has_a_batch = tokens is not None and JaggedTensor in map(type, inputs.values())
        if has_a_batch and getattr(trainer.args, "predict_with_generate", False):
            inputs.update(_padded_inputs(trainer.model, inputs))  # it reads their shapes
        results = zipped(_padded, [step(trainer, model, inputs, *args, **kwargs)])
        if isinstance(tokens, JaggedTensor):
            inputs[name] = _padded(tokens)  # for `include_for_metrics`
        return results

    prediction_step.njt_pads = True  # type: ignore[attr-defined]
    return prediction_step


def _padded_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    config, main = model.config, inputs[model.main_input_name]
    if not config.is_encoder_decoder:
        raise NotImplementedError(
            "predict_with_generate on jagged batches needs an encoder-decoder"
        )
    fills = {"labels": -100, "input_ids": getattr(config, "pad_token_id", None) or 0}
    jagged = {name: x for name, x in inputs.items() if isinstance(x, JaggedTensor)}
    padded = {name: to_padded_tensor(x, fills.get(name, 0)) for name, x in jagged.items()}
    if not isinstance(main, JaggedTensor) or "attention_mask" in jagged:
        return padded
    if model.main_input_name != "pixel_values":
        return padded | {"attention_mask": main.padding_mask().long()}
    if padded["pixel_values"].numel() != main.values().numel():  # no mask could tell the model
        raise NotImplementedError("predict_with_generate needs images of one size in each batch")
    return padded


def _padded(x: Any) -> Any:
    return to_padded_tensor(x, -100) if isinstance(x, JaggedTensor) else x
