"""Prompts with images or audio. The stock code merges them, and the language model is unpadded.

That model may then be given more than tokens: masks of four dims, or positions along several axes.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from njt.core.construction import from_padded
from njt.core.tensor import JaggedTensor
from njt.hf import attention, models
from njt.hf.arguments import LABELS, OF_EACH_TOKEN
from njt.hf.models import MEDIA_NAMES, Arguments, Model, Output, tokens_in
from njt.hf.packing import Rows
from njt.vectorize import leaves_of, zipped

MERGES_THE_MEDIA = "it only puts the media into the prompts"
OF_PROMPTS = OF_EACH_TOKEN | {"mm_token_type_ids", *LABELS}
_PLACEHOLDERS = ("image_token", "video_token", "audio_token", "vision_start_token")
_OF_EACH_TOKEN_IN_RESULTS = ("logits", "last_hidden_state", "hidden_states")


def language_model_of(model: Model) -> Model | None:
    """The decoder of a stock model that puts media in the place of some of its tokens."""
    config = model.config
    if config.is_encoder_decoder or not config.sub_configs or not placeholders_of(model):
        return None
    if not models.has_stock_forward(model) or not models.is_a_model(inner := model.get_decoder()):
        return None
    inner = models.innermost(inner)
    is_ready = inner is not model and hasattr(inner, "njt_options")
    return inner if is_ready and models.counts_columns(inner) else None


def placeholders_of(model: Model) -> list[int]:
    names = (f"{kind}_{end}" for kind in _PLACEHOLDERS for end in ("id", "index"))
    return [x for name in names if type(x := getattr(model.config, name, None)) is int]


def has_media(given: Arguments) -> bool:
    return any(name.startswith(MEDIA_NAMES) and x is not None for name, x in given.items())


def is_prepared(mask: object, tokens: Tensor) -> bool:
    """Whether it says for each pair of these tokens if they attend, or is a table of such masks."""
    count, width = tokens.shape[:2]
    masks = list(mask.values()) if type(mask) is dict else [mask]
    return bool(masks) and all(
        type(x) is Tensor and x.ndim == 4 and x.shape[2:] == (width, width) and len(x) in (1, count)
        for x in masks
    )


def is_needed_only_by_some(mask: Output, rows: Rows) -> bool:
    """Whether some of the prompts would have a prepared mask alone, and others would have none."""
    lengths = map(attention.length_that_needs, leaves_of(mask))
    return any(rows.ragged.min_length < least <= rows.ragged.max_length for least in lengths)


def without_padding(mask: Output, rows: Rows) -> Output:
    """The rows and columns of a prepared mask that belong to real tokens, if they need it alone."""
    pairs = rows.is_real[:, :, None] & rows.is_real[:, None, :]

    def cut(x: Tensor) -> Tensor | None:
        if rows.ragged.max_length < attention.length_that_needs(x):
            return None
        return from_padded(x.expand(len(pairs), -1, -1, -1), mask=pairs, jagged_dim=(2, 3))

    masks = zipped(cut, [mask])
    return True if masks is None else masks  # which stands for ones


def with_padding_unlabelled(arguments: Arguments) -> Arguments:
    """Padding is not predicted, and predicts no first token."""
    labels, mask = arguments.get("labels"), arguments.get("attention_mask")
    if type(labels) is not Tensor or type(mask) is not Tensor or labels.shape != mask.shape:
        return arguments
    is_real = (mask != 0).to(labels.device)
    return arguments | {"labels": labels.masked_fill(~(is_real & is_real.roll(1, 1)), -100)}


def on_padded_prompts(model: Model, arguments: Arguments) -> Output:
    """A call with jagged prompts. They are padded only while the media are put in."""
    tokens = tokens_in(arguments)
    Rows(tokens, arguments.get("attention_mask"))
    if models.cache_in(arguments) or arguments.get("use_cache"):
        raise models.refusal(model, "a cache with jagged inputs")
    filler = next(n for n in range(len(_PLACEHOLDERS) * 2 + 1) if n not in placeholders_of(model))
    fills = {"input_ids": filler, **dict.fromkeys(LABELS, -100)}
    padded = {
        name: x.to_padded_tensor(fills.get(name, 0)) if isinstance(x, JaggedTensor) else x
        for name, x in arguments.items()
    }
    padded |= {"attention_mask": tokens.padding_mask().long(), "use_cache": False}
    output = model.__class__.forward(model, **padded | {"return_dict": True})
    lengths = tokens._layout.ragged.host_lengths
    for name in filter(output.__contains__, _OF_EACH_TOKEN_IN_RESULTS):
        if name != "logits" or not models.labels_whole_sequences(model):
            output[name] = zipped(lambda x: from_padded(x, lengths), [output[name]])
    is_named = arguments.get("return_dict")
    return (
        output
        if (model.config.return_dict if is_named is None else is_named)
        else output.to_tuple()
    )


def can_pad_its_prompts(model: Model, given: Mapping[str, object]) -> bool:
    jagged = {name for name, x in given.items() if isinstance(x, JaggedTensor)}
    size = given.get("logits_to_keep", 0)
    if "input_ids" not in jagged or not jagged <= {*OF_PROMPTS, "attention_mask"}:
        return False
    wants_all = type(size) is int and not size and not given.get("output_attentions")
    return wants_all and has_media(dict(given)) and language_model_of(model) is not None


def first_words(model: Model, prompts: JaggedTensor) -> Tensor:
    """For each prompt, the place of a token that stands for no image or clip."""
    marks = torch.tensor(placeholders_of(model), device=prompts.device)
    return torch.isin(prompts.to_padded_tensor(int(marks[0])), marks).int().argmin(1)
