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
_CLIPS_OR_IMAGES = ("input_values", "input_features", "pixel_values")
_HOLD_SIZES = ("mask", "sizes", "grid_thw", "lengths")  # how the names of such fields end
_OF_EACH_OBJECT = ("mask_labels", "class_labels")


def take_media(samples: list[Arguments]) -> Arguments:
    """Joins the fields that `njt.data.collate` would get wrong, and takes them out of `samples`."""
    if not any(kind in name for x in samples for name in x for kind in _CLIPS_OR_IMAGES):
        return {}
    first, batch = samples[0], dict[str, Any]()
    names = dict.fromkeys(name for sample in samples for name in sample)
    has_sizes = any(name.startswith(MEDIA_NAMES) and name.endswith(_HOLD_SIZES) for name in names)
    is_a_prompt = "input_ids" in first and "pixel_mask" not in first
    has_channels = "padding_mask" in first  # as a codec's clips do
    for name in names:
        values = [sample[name] for sample in samples if name in sample]
        is_of_media = is_a_prompt and name.startswith(MEDIA_NAMES) and _has_dims(values[0])
        parts = [_with_a_batch_dim(name, _as_tensor(x)) for x in values] if is_of_media else []
        # Unless the model is told their sizes, it would take the filling for a part of them.
        if parts and (has_sizes or name not in _RANKS or _can_be_filled(name, parts)):
            batch[name] = _concatenated(parts)  # some prompts may have none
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
    if type(batch.get("input_features")) is Tensor and not is_a_prompt:
        batch |= _masks_of_stacked_features(batch, samples)
    for sample in samples:
        for name in batch:
            sample.pop(name, None)
    return batch


def _masks_of_stacked_features(batch: Arguments, samples: list[Arguments]) -> Arguments:
    """They are stacked too. Beside `input_values`, the usual ones belong to those."""
    names = ["input_features_mask", "feature_attention_mask"]
    names += [] if "input_values" in batch else ["attention_mask", "padding_mask"]
    return {
        name: torch.stack([_one_sample(_as_tensor(x[name]), 1) for x in samples])
        for name in names
        if all(name in x for x in samples)
    }


def _has_dims(value: Any) -> bool:
    """A number such as `image_id`, or a list of names, is no part of the media."""
    if isinstance(value, (list, tuple)):
        return not any(isinstance(x, (str, Mapping)) for x in value)
    return getattr(value, "ndim", 0) > 0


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


def _with_a_batch_dim(name: str, x: Tensor) -> Tensor:
    has_a_rank = name in _RANKS or name.endswith(("mask", "image_sizes", "grid_thw"))
    return x[None] if has_a_rank and x.ndim == _RANKS.get(name, 1) else x


def _can_be_filled(name: str, parts: list[Tensor]) -> bool:
    """They differ at most in their count of tiles, of which a model skips the empty ones."""
    first = 2 if name == "pixel_values" and parts[0].ndim > 4 else 1
    return len({x.shape[first:] for x in parts}) == 1


def _concatenated(parts: list[Tensor]) -> Tensor:
    """A processor fills the smaller ones with zeros, and the model knows that."""
    sizes = [max(each) for each in zip(*(x.shape[1:] for x in parts), strict=True)]

    def filled(x: Tensor) -> Tensor:
        missing = [size - own for size, own in zip(sizes, x.shape[1:])]
        return F.pad(x, [n for size in reversed(missing) for n in (0, size)])

    return torch.cat(list(map(filled, parts)))
