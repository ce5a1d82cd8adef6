"""The architectures that take text with images or audio. The prompts are jagged.

The media are dense, and joined along dim 0 as a processor joins them. Where a model takes images of
several sizes, each prompt has another, and so another number of placeholders.
"""

import functools
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import njt
from tests.integrations.architectures import RARER, SMALL
from tests.integrations.modalities.multimodal_sizes import OWN, TOWERS
from tests.integrations.modalities.tiny import tiny_settings
from tests.integrations.modalities.verdicts import Case

_MEDIA = {"pixel_values", "input_features", "input_values"}
_EMBEDDINGS = ("text_embeds", "text_audio_embeds", "image_embeds", "audio_embeds")
# It numbers the images through the batch and takes that as a position, also on a dense batch.
# `unpad` gives it each prompt's own numbers, but `vectorize` runs the stock code.
_MIX_ON_PURPOSE = {"hunyuan_vl"}
WORDS, GRIDS = (4, 9, 6), ((1, 4, 4), (1, 4, 8), (1, 8, 6))
# Words lie below the first of these, so no word passes for a special token.
FIRST_MARKER = 50


def architectures():
    return sorted(filter(_takes_text_and_media, auto.MODEL_MAPPING_NAMES.keys() - _MIX_ON_PURPOSE))


def _arguments_of(kind):
    names = auto.MODEL_MAPPING_NAMES[kind]
    model = getattr(transformers, names if isinstance(names, str) else names[0], None)
    is_a_model = isinstance(model, type) and issubclass(model, torch.nn.Module)  # no stand-in
    return _takes(model.forward) if is_a_model else ()


def _takes_text_and_media(kind):
    takes = _arguments_of(kind)
    return "input_ids" in takes and not _MEDIA.isdisjoint(takes)


def _takes(function):
    return inspect.signature(function).parameters


def _settings(config, tables):
    """Besides the sizes: special tokens within the vocabulary, and rotary sections that fit."""
    settings, default = tiny_settings(config, tables), config.to_dict()
    is_special = ("_token_id", "_token_index")
    special = [key for key in default if key.endswith(is_special) and type(default[key]) is int]
    for at, key in enumerate(special):
        is_usual = key.startswith(("pad", "bos", "eos", "decoder_start"))
        settings[key] = min(default[key], 2) if is_usual else FIRST_MARKER + at
    for name in config.sub_configs:
        if name in settings:
            settings[name] |= _settings(getattr(config, name), tables)
    layers = default.get("layer_types")
    if isinstance(layers, list) and "num_hidden_layers" in settings:
        settings["layer_types"] = (list(dict.fromkeys(layers)) * 2)[:2]  # one of each kind
    if (
        "kv_lora_rank" in settings
        or "vision" in config.model_type
        or "encoder" in config.model_type
    ):
        settings |= {"num_key_value_heads": 4} if "num_key_value_heads" in settings else {}
    return settings


def _merged(settings, own):
    return settings | {
        key: _merged(settings[key], value)
        if isinstance(value, dict) and key in settings and "model_type" not in value
        else value
        for key, value in own.items()
    }


def _model(kind, tables):
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**_merged(_settings(config_class(), tables), OWN.get(kind, {})))
    with torch.device("meta"):
        if (count := transformers.AutoModel.from_config(config).num_parameters()) > 1e7:
            raise ValueError(f"{count} parameters are too many")
    model = transformers.AutoModel.from_config(config).eval()
    for module in model.modules():  # their defaults are for heads of 128 features
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            rest, parts = len(module.inv_freq), len(module.mrope_section)
            module.mrope_section = [rest // parts] * (parts - 1) + [rest // parts + rest % parts]
    with torch.no_grad():  # a gate or a projection that starts at zero would hide the media
        for weight in model.parameters():
            if not weight.any():
                weight.normal_(std=0.1)
    return model


# The media of the sample at a place in the batch


def _first_of(config, names, default=None):
    found = (getattr(config, name, None) for name in names.split())
    value = next((each for each in found if each is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def _sides(model):
    """Of an image and of a patch."""
    config = _first_of(model.config, "encoder", model.config)
    vision = _first_of(config, "vision_config image_config backbone_config", config)
    return _first_of(vision, "image_size input_size", 64), _first_of(vision, "patch_size", 4)


def _image(model, at, tiles=()):
    (side, patch), takes = _sides(model), _takes(model.forward)
    if "spatial_shapes" in takes:
        return {
            "pixel_values": torch.randn(1, 48, 3 * patch * patch),
            "spatial_shapes": torch.tensor([GRIDS[at][1:]]),
            "pixel_attention_mask": (torch.arange(48) < GRIDS[at][1] * GRIDS[at][2]).long()[None],
        }
    if "image_position_ids" in takes:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
        return {"pixel_values": torch.rand(1, 36, 3 * patch * patch), "image_position_ids": places}
    media = {"pixel_values": torch.randn(1, *tiles, 3, side, side)}
    if "image_sizes" in takes and model.config.model_type != "llava":  # there only for Pixtral
        media["image_sizes"] = torch.tensor([[side, side]])
    if "aspect_ratio_ids" in takes:
        media["aspect_ratio_ids"] = torch.ones(1, 1).long()
        media["aspect_ratio_mask"] = torch.ones(1, *tiles).long()
    return media


def _patches(model, at, has_frames=True, is_flat=True):
    """As Qwen-VL takes them: the patches of all images end to end, and the grid of each."""
    vision, grid = model.config.vision_config, torch.tensor([GRIDS[at]])
    patch = _first_of(vision, "patch_size spatial_patch_size")
    frames = _first_of(vision, "temporal_patch_size patch_temporal", 1) if has_frames else 1
    patches = torch.randn(int(grid.prod()), 3 * frames, patch, patch)
    media = {"pixel_values": patches.flatten(1) if is_flat else patches, "image_grid_thw": grid}
    if "image_merge_sizes" in _takes(model.forward):
        media["image_merge_sizes"] = torch.tensor([2])
    return media


def _clip(model, at, is_time_last=True):
    audio = _first_of(model.config, "audio_config encoder_config", model.config)
    bins = _first_of(audio, "input_dim num_mel_bins", 8) * _first_of(audio, "num_stacked_frames", 1)
    frames = 100 if hasattr(audio, "n_window_infer") else 32
    features = torch.randn(1, bins, frames) if is_time_last else torch.randn(1, frames, bins)
    if "is_longer" in _takes(model.forward):
        return {"input_features": features[None]}
    names = {"input_features_mask", "feature_attention_mask"} & {*_takes(model.forward)}
    names = () if hasattr(model.config, "downsample_rate") else names  # there it masks the result
    mask = (torch.arange(frames) < frames - 8 * at).long()[None]
    return {"input_features": features, **dict.fromkeys(names, mask)}


def _waveform(model, at):
    mask = (torch.arange(7680) < 7680 - 1920 * at).long()[None]
    return {"input_values": torch.randn(1, 1, 7680), "padding_mask": mask}


def _forms_of_media(takes):
    if "image_grid_thw" in takes:
        forms = {}, {"has_frames": False}, {"is_flat": False}
        return [functools.partial(_patches, **form) for form in forms]
    if "aspect_ratio_ids" in takes:
        return [functools.partial(_image, tiles=(1, 4))]
    if "pixel_values" in takes:
        return [functools.partial(_image, tiles=tiles) for tiles in ((), (2,))]
    if "input_values" in takes:
        return [_waveform]
    return [_clip, functools.partial(_clip, is_time_last=False)]


# Prompts


def _count_of_features(model, media, kind):
    config = model.config
    if count := _first_of(config, "num_query_tokens latent_query_num"):
        return count
    if config.model_type in ("qwen2_audio", "musicflamingo"):
        return int(list(media.values())[-1].sum()) // 4  # of the frames in the mask
    encoder = model.get_encoder() if config.model_type == "t5gemma2" else model
    if (encode := getattr(encoder, f"get_{kind}_features", None)) is None:
        return 0
    given = {name: x for name, x in media.items() if name in _takes(encode)}
    features = encode(**given, return_dict=True).pooler_output
    return sum(x.numel() for x in features) // model.get_input_embeddings().embedding_dim


@torch.no_grad()
def _prompt(model, media, length):
    """Some words, and a placeholder for each feature of the media if the model has that token."""
    takes, words = _takes(model.forward), torch.randint(4, FIRST_MARKER, (length,))
    kind = "image" if "pixel_values" in media else "audio"
    marker = _first_of(model.config, f"{kind}_token_id {kind}_token_index latent_query_num")
    count = 0 if marker is None else _count_of_features(model, media, kind)
    if "use_audio_in_video" in takes:  # these models find an image by the token before it
        words[1] = model.config.vision_start_token_id
    ids = torch.cat([words[:2], torch.full((count,), marker or 0), words[2:]])[None]
    is_media = torch.zeros_like(ids)
    is_media[:, 2 : 2 + count] = 1
    known = {
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": is_media,
        "token_type_ids": is_media,
        "image_embeds_position_mask": is_media,
        "image_attention_mask": torch.ones(*ids.shape, 2)
        if "perceiver_embeddings" in takes
        else None,
        "cross_attention_mask": torch.ones(*ids.shape, 1, 4),
        "bbox": torch.randint(500, (*ids.shape, 4)).sort().values,
        "qformer_input_ids": words[None],
        "decoder_input_ids": words[None, 1:] if model.config.is_encoder_decoder else None,
    }
    return {"input_ids": ids} | {k: x for k, x in known.items() if k in takes and x is not None}


def _outputs(kind, result):
    if kind == "xclip":  # it embeds each text anew for each video
        return [result.text_model_output.pooler_output, result.video_embeds]
    if (
        "text_embeds" in result or "text_audio_embeds" in result
    ):  # its logits compare all texts with all images
        return [result[name] for name in _EMBEDDINGS if name in result]
    if kind == "vilt":  # it shuffles the patches
        return [result.pooler_output]
    result = result.get("language_model_outputs", result)
    return [result["last_hidden_state"] if "last_hidden_state" in result else result[0]]


def _case(kind, build, media_of):
    model = build()
    media = [media_of(model, at) for at in range(len(WORDS))]
    texts = [_prompt(model, each, length) for each, length in zip(media, WORDS)]
    batch = {name: njt.nested_tensor([text[name][0] for text in texts]) for name in texts[0]}
    batch |= {name: torch.cat([each[name] for each in media]) for name in media[0]}
    samples = [text | each for text, each in zip(texts, media)]
    return Case(model, samples, batch, functools.partial(_outputs, kind))


def attempts(kind):
    builders = [
        functools.cache(functools.partial(_model, kind, tables))
        for tables in ((SMALL, RARER, TOWERS), (SMALL, TOWERS))
    ]
    forms = _forms_of_media(_arguments_of(kind))
    return [functools.partial(_case, kind, build, form) for build in builders for form in forms]
