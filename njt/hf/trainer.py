"""What transformers' `Trainer` needs of jagged batches."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from njt import data
from njt.core.tensor import JaggedTensor
from njt.ops.conversions import to_padded_tensor
from njt.vectorize.containers import zipped


def collate(samples: Sequence[Any]) -> dict[str, Any]:
    """`njt.data.collate`, by the conventions of transformers' collators.

    `label` and `label_ids` become `labels`. Text and None are left out. `label`, and `labels` that
    are floats, belong to a whole sequence and are stacked.
    """
    renamed = [
        {
            "labels" if name in ("label", "label_ids") else name: value
            for name, value in (sample if isinstance(sample, Mapping) else vars(sample)).items()
            if value is not None and not isinstance(value, str)
        }
        for sample in samples
    ]
    batch = data.collate(renamed)
    labels = batch.get("labels")
    if isinstance(labels, JaggedTensor):
        first = samples[0] if isinstance(samples[0], Mapping) else vars(samples[0])
        if first.get("label") is not None or labels.is_floating_point():
            labels = torch.stack(labels.unbind())
    if labels is not None:  # Python's floats would be float64, which no loss takes
        batch["labels"] = labels.float() if labels.dtype is torch.float64 else labels
    return {name: value for name, value in batch.items() if not isinstance(value, list)}


def prepare_for_evaluation() -> None:
    """`Trainer` gathers predictions and labels as arrays that are padded with -100.

    It has no hook between its model and that, so its step is wrapped. Dense results pass unchanged.
    """
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer is None or hasattr(trainer.prediction_step, "njt_pads"):
        return
    stock = trainer.prediction_step

    @functools.wraps(stock)
    def prediction_step(*args: Any, **kwargs: Any) -> Any:
        return zipped(_padded, [stock(*args, **kwargs)])

    prediction_step.njt_pads = True  # type: ignore[attr-defined]
    trainer.prediction_step = prediction_step


def _padded(x: Any) -> Any:
    return to_padded_tensor(x, -100) if isinstance(x, JaggedTensor) else x
