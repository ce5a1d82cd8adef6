"""Joins the clips and images that transformers' processors give for single samples."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt import data
from njt.hf.models import MEDIA_NAMES, Arguments

# How many dims a sample has, without the batch dim of size 1 that a processor gives it.
_RANKS = {"input_values": 1, "input_features": 2, "pixel_values": 3, "pixel_mask": 2}
_RANKS |= dict.fromkeys(["input_ids", "attention_mask", "padding_mask", "labels"], 1)
_RANKS |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], 1)
_OF_EACH_OBJECT = ("mask_labels", "class_labels")


def take_media(samples: list[Arguments]) -> Arguments:
    """Joins the fields that `njt.data.collate` would get wrong, and takes them out of `samples`."""
    if not any(name.startswith(MEDIA_NAMES) for sample in samples for name in sample):
        return {}
    first, batch = samples[0], dict[str, Any]()
    is_a_prompt = "input_ids" in first and "pixel_mask" not in first
    has_channels = "padding_mask" in first  # as a codec's clips do
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values = [sample[name] for sample in samples if name in sample]
        if is_a_prompt and name.startswith(MEDIA_NAMES):  # some prompts may have none
            batch[name] = _concatenated(name, list(map(_as_tensor, values)))
        elif len(values) < len(samples):
            continue  # `njt.data.collate` names the sample
        elif name in _OF_EACH_OBJECT:
            batch[name] = list(map(_as_tensor, values))
        elif name == "labels" and isinstance(_only_item(values[0]), Mapping):
            targets = map(_only_item, values)
            batch[name] = [{key: _as_tensor(x) for key, x in own.items()} for own in targets]
        elif name in _RANKS and (name != "labels" or is_a_prompt):
            rank = _RANKS[name] + (name == "input_values" and has_channels)
            batch[name] = _joined(name, [_one_sample(_as_tensor(x), rank) for x in values], rank)
    for sample in samples:
        for name in batch:
            sample.pop(name, None)
    return batch


def _only_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, (list, tuple)) and value and hasattr(value[0], "ndim"):
        return torch.stack(list(map(_as_tensor, value)))
    x = value if isinstance(value, Tensor) else torch.tensor(value)
    return x.float() if x.dtype is torch.float64 else x


def _one_sample(x: Tensor, rank: int) -> Tensor:
    return x[0] if x.ndim > rank and len(x) == 1 else x


def _joined(name: str, samples: list[Tensor], rank: int) -> Tensor:
    dims: tuple[int, ...] | None = (rank - 1, rank) if name.startswith("pixel") else (rank,)
    if name == "input_features" or samples[0].ndim != rank:
        # Only their sizes tell which dim is time. Whisper's are all equal, and have it last.
        if len({x.shape for x in samples}) == 1:
            return torch.stack(samples)
        dims = None
    return data.collate([{name: x} for x in samples], jagged_dims=dims and {name: dims})[name]


def _concatenated(name: str, parts: list[Tensor]) -> Tensor:
    """A processor fills the smaller ones with zeros, and the model knows that."""
    if name in _RANKS or name.endswith("mask"):
        parts = [x[None] if x.ndim == _RANKS.get(name, 1) else x for x in parts]
    sizes = [max(each) for each in zip(*(x.shape[1:] for x in parts), strict=True)]

    def filled(x: Tensor) -> Tensor:
        missing = [size - own for size, own in zip(sizes, x.shape[1:])]
        return F.pad(x, [n for size in reversed(missing) for n in (0, size)])

    return torch.cat(list(map(filled, parts)))
