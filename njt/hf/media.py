"""Finds the clips or images of a call, and decides whether they can do without their padding."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from njt.core.construction import from_padded
from njt.core.tensor import JaggedTensor
from njt.hf import models
from njt.hf.arguments import OF_EACH_SEQUENCE
from njt.hf.models import Arguments, Model, Output, cache_in, tokens_in

_MASKS = {
    "input_values": ("input_values_mask", "padding_mask", "attention_mask"),
    "input_features": (
        "input_features_mask",
        "feature_attention_mask",
        "padding_mask",
        "attention_mask",
    ),
    "pixel_values": ("pixel_mask",),
}
# They have a row for each sample, and no size that follows its length.
OF_EACH_SAMPLE = OF_EACH_SEQUENCE | frozenset(
    """
    input_ids token_type_ids attention_mask decoder_input_ids decoder_attention_mask
    decoder_inputs_embeds task_inputs text_inputs speaker_embeddings mask_time_indices
    """.split()
)
_KNOWN = OF_EACH_SAMPLE.union(_MASKS, *_MASKS.values(), ["num_items_in_batch"])
# Their processors fill up even a single sample, and their configs do not show it.
_PAD_A_SAMPLE_ALONE = ("aria", "glmasr_encoder", "qwen3_asr_encoder")
_MASKS_FRAMES = "_get_feature_vector_attention_mask"
_MATCHES = "its loss matches objects over the whole batch"
_LEAST_PADDING = 16  # equal samples at the end of a clip, to suspect padding


class Media(NamedTuple):
    """Attributes:
    dims: Those of the values that the mask runs along.
    sizes: For a padded batch, each sample's own size in each of those dims, on the host.
    other: A second form of the same samples, such as the features of a codec's clips.
    """

    name: str
    mask_name: str | None
    dims: tuple[int, ...] = ()
    sizes: Tensor | None = None
    other: "Media | None" = None


class Kept(NamedTuple):
    """The stock forward is to get the media as they are.

    Attributes:
        reason: What it has in parentheses may differ from call to call.
        is_meant: The model pads a sample alone in the same way, so the result is right.
        is_final: No model inside could do better.
    """

    reason: str
    is_meant: bool = False
    is_final: bool = False


class _Thread(threading.local):
    is_decided = False  # a model further out has dealt with the padding
    settled = 0  # how many calls have unpadded their media, or said why not


calls = _Thread()


def name_in(arguments: Arguments) -> str | None:
    return next((name for name in _MASKS if isinstance(arguments.get(name), Tensor)), None)


def mask_name_for(model: Model, name: str) -> str | None:
    return next((each for each in _MASKS[name] if each in model.njt_options.positional), None)


def find(model: Model, given: Arguments) -> Media | Kept | None:
    """None if the call has no media, or dense ones without padding."""
    found = [each for name in _MASKS if (each := _find(model, given, name)) is not None]
    first, second = (*found, None, None)[:2]
    if not isinstance(first, Media):
        return first
    return second if isinstance(second, Kept) else first._replace(other=second)


def _find(model: Model, given: Arguments, name: str) -> Media | Kept | None:
    if calls.is_decided or not isinstance(values := given.get(name), Tensor):
        return None
    has_text = tokens_in(given) is not None
    names = [each for each in _MASKS[name] if each != "attention_mask" or not has_text]
    if name == "input_features" and "input_values" in given:  # the other masks are theirs
        names = names[:1]
    mask_name = next((each for each in names if each in given), None)
    if isinstance(values, JaggedTensor):
        return Kept(_MATCHES) if _matches_objects(model, given) else Media(name, mask_name)
    if mask_name is None:
        mask_name = next((each for each in names if each in model.njt_options.positional), None)
        if (
            mask_name is None
            or _has_a_fixed_length(model.config)
            or not _seems_padded(name, values)
        ):
            return None
        reason = f"`{name}` seems to be padded, and has no `{mask_name}`. Ask the processor for it"
        return Kept(reason, is_final=True)
    if type(mask := given[mask_name]) is not Tensor:
        return Kept(f"`{name}` is dense, and `{mask_name}` is not a dense tensor", is_final=True)
    if (mask := mask.cpu() != 0).all():
        return None
    if _has_a_fixed_length(model.config):
        return Kept("it is meant to see a fixed length, padding included", is_meant=True)
    if why := _why_it_is_left_to_a_backbone(model, given, name):
        return Kept(why)
    if why := _why_it_needs_its_padding(model, given):
        return Kept(why, is_final=tokens_in(given) is None)
    if (dims := _dims_of(name, values, mask_name, mask)) is None:
        shapes = f"{list(mask.shape)} and {list(values.shape)}"
        return Kept(f"`{mask_name}` does not fit `{name}` ({shapes})", is_final=True)
    if (sizes := _sizes_in(mask)) is None:
        return Kept(f"`{mask_name}` has holes, or an empty sample", is_final=True)
    return Media(name, mask_name, dims, sizes)


def _has_a_fixed_length(config: Output) -> bool:
    """Whisper's encoder and its kin, and AST, have a position for each frame of a fixed window."""
    settings = vars(config)
    has_a_window = "max_source_positions" in settings or "time_stride" in settings
    if (has_a_window and "num_mel_bins" in settings) or config.model_type in _PAD_A_SAMPLE_ALONE:
        return True
    parts = (settings.get(name) for name in config.sub_configs)
    return any(_has_a_fixed_length(part) for part in parts if hasattr(part, "sub_configs"))


def _seems_padded(name: str, values: Tensor) -> bool:
    """Some samples end in a constant, and others do not."""
    if (
        len(values) < 2
        or values.is_meta
        or values.ndim != {"input_values": 2}.get(name, values.ndim)
    ):
        return False
    if name == "pixel_values" and values.ndim == 4:
        edges = torch.stack([values[:, :, -1].any((1, 2)), values[..., -1].any((1, 2))])
        return bool((edges.any(1) & ~edges.all(1)).any())
    ends = values[:, -_LEAST_PADDING:] if values.ndim == 2 else values[:, -1:].flatten(1)
    varies = (ends != ends[:, :1]).any(1)
    return bool(varies.any() & ~varies.all())


def _matches_objects(model: Model, given: Arguments) -> bool:
    has_a_list = any(name.endswith("labels") and type(x) is list for name, x in given.items())
    return has_a_list and models.backbone_of(model) is not None


def _why_it_is_left_to_a_backbone(model: Model, given: Arguments, name: str) -> str | None:
    """Such a head is written for padded states, and masks them by itself."""
    if models.backbone_of(model) is None:
        return None
    if not models.has_stock_forward(model):
        return "its head is not stock"
    has_a_decoder = {"decoder_input_ids", "decoder_input_values"} & {*model.njt_options.positional}
    is_a_prompt = tokens_in(given) is not None and (name != "pixel_values" or model.can_generate())
    if has_a_decoder or is_a_prompt:
        return "it hands padded states to a model of text"
    if getattr(given.get("labels"), "ndim", 0) > 2 or "mask_time_indices" in given:
        return "its loss has a target for each padded frame"
    return _MATCHES if _matches_objects(model, given) else None


def _why_it_needs_its_padding(model: Model, given: Arguments) -> str | None:
    if cache_in(given) or given.get("use_cache"):
        return "it keeps a cache"
    if given.get("output_attentions", getattr(model.config, "output_attentions", False)):
        return "it returns the weights of its attention"
    for name, value in given.items():
        if isinstance(value, Tensor) and value.ndim and name not in _KNOWN:
            return f"njt does not know where the padding of `{name}` is"
    return None


def _dims_of(name: str, values: Tensor, mask_name: str, mask: Tensor) -> tuple[int, ...] | None:
    """By the names. A mask of another resolution does not say where a sample ends."""
    last = values.ndim - 1
    choices: list[tuple[int, ...]]
    if name == "pixel_values":
        choices = [(last - 1, last)]
    elif name == "input_values" and mask_name != "attention_mask":  # a codec's channels come first
        choices = [(last,)]
    elif mask_name == "attention_mask" or values.shape[1] != values.shape[last]:
        choices = [(1,), (last,)]
    else:
        choices = []
    fits = (dims for dims in choices if mask.shape == tuple(values.shape[d] for d in (0, *dims)))
    return next(fits, None)


def has_holes(mask: Tensor) -> bool:
    """Whether a row is anything but one run of ones among zeros."""
    is_real = mask.cpu() != 0
    return bool(((is_real[:, 1:] & ~is_real[:, :-1]).sum(1) + is_real[:, 0] != 1).any())


def _sizes_in(mask: Tensor) -> Tensor | None:
    """`(B, dims)`. None unless each sample's mask is one run, or one rectangle."""
    sides = [mask] if mask.ndim == 2 else [mask.any(2), mask.any(1)]
    sizes = torch.stack([side.sum(1) for side in sides], 1)
    are_runs = not any(map(has_holes, sides))
    return sizes if are_runs and sizes.prod(1).equal(mask.flatten(1).sum(1)) else None


def without_padding(model: Model, arguments: Arguments, media: Media) -> Arguments:
    arguments = dict(arguments)
    if media.other is not None:
        arguments = without_padding(model, arguments, media.other)
    if media.mask_name is None:
        return arguments
    mask = arguments[media.mask_name]
    if media.sizes is not None:
        arguments[media.name] = from_padded(
            arguments[media.name], mask=mask != 0, jagged_dim=media.dims
        )
    elif not isinstance(mask, JaggedTensor) or not mask.all():
        return arguments
    if _only_undoes_padding(model) or media.mask_name not in model.njt_options.positional:
        del arguments[media.mask_name]
    else:
        dims = media.dims or arguments[media.name]._layout.dims
        arguments[media.mask_name] = Ones(media.name, dims, mask.dtype)
    return arguments


def _only_undoes_padding(model: Model) -> bool:
    """So wav2vec2 and its kin use their mask, and so does a decoder over such an encoder."""
    if model.config.is_encoder_decoder:
        return any(hasattr(type(part), _MASKS_FRAMES) for part in model.modules())
    return hasattr(model, _MASKS_FRAMES) and hasattr(model.config, "conv_stride")


class Ones:
    """Stands for a mask of ones, which is made where a scope can know that."""

    __slots__ = ("dims", "dtype", "name")

    def __init__(self, name: str, dims: tuple[int, ...], dtype: torch.dtype) -> None:
        self.name, self.dims, self.dtype = name, sorted(dims), dtype

    def for_those_in(self, arguments: Arguments) -> Tensor:
        values = arguments[self.name]
        sizes = [values.shape[dim] for dim in (0, *self.dims)]
        return torch.ones(sizes, dtype=self.dtype, device=values.device)
