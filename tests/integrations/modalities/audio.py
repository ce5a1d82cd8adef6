"""The architectures that take sound, or its features, on clips of several lengths."""

import functools
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import njt
from tests.integrations.architectures import SMALL
from tests.integrations.modalities.tiny import tiny_model
from tests.integrations.modalities.verdicts import Case

BINS = 16
SIZES = {
    BINS: "num_mel_bins feature_projection_input_dim input_feat_per_channel codebook_size",
    32: "output_hidden_size decoder_hidden_size codebook_dim vector_quantization_hidden_dimension "
    "upsample_groups conv_channels out_hidden_size output_proj_dims output_dim audio_hidden_size "
    "upsample_initial_channel",
    48: "speech_encoder_intermediate_size decoder_intermediate_size prompt_intermediate_size",
    8: "subsampling_conv_channels num_conv_pos_embeddings downsample_hidden_size",
    4: "encoder_hidden_size num_filters num_conv_pos_embedding_groups num_key_value_heads "
    "encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads "
    "decoder_num_key_value_heads speech_encoder_attention_heads decoder_attention_num_groups",
    2: "encoder_num_hidden_layers decoder_num_hidden_layers speech_encoder_layers n_codebooks "
    "decoder_num_layers num_timestamp_prediction_layers",
    1: "pad_token_id bos_token_id eos_token_id decoder_start_token_id blank_token_id",
    512: "max_position_embeddings",
    (8,) * 7: "conv_dim",
    (5, 2, 2, 2, 1, 1, 1): "conv_stride",
    (1,) * 7: "depths",
    (8, 8): "subsampling_conv_channels",
}
_LIQUID = {"n_fft": 8, "codebook_dim": 4, "layer_types": ["conv", "full_attention"]}
_MIMI = {"upsampling_ratios": [4, 3, 2, 2]}  # or a clip would have fewer frames than its window
_STRIDES_OF_320 = {"conv_stride": [5, 2, 2, 2, 2, 2, 2]}
OWN = {
    "cohere_asr_v2": {
        "alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1}
    },
    "fun_asr_nano_encoder": {"num_stacked_frames": 1},
    "gemma4_audio": {"subsampling_conv_channels": [BINS, 8]},
    "granite_speech5_ctc": {"encoder_config": {"num_mel_bins": BINS // 4, "context_size": 8}},
    "granite_speech5_encoder": {"num_mel_bins": BINS // 4, "context_size": 8},
    "liquid_codec": {
        "encoder_config": _LIQUID,
        "decoder_config": _LIQUID | {"hop_length": 2, "layer_types": ["conv", "sliding_attention"]},
    },
    "liquid_codec_encoder": _LIQUID,
    "mimi": _MIMI,
    "mimi_encoder": _MIMI,
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_spark_audio": {"hidden_sizes": [8] * 4, "num_hidden_layers": 4, "depths": [1] * 4}
    | {"patch_sizes": [2, 2, 2, 1]},
    "neucodec": {"quantization_dim": 64},
    "qwen3_asr_encoder": {"n_window_infer": 200},
    "univnet": {
        "model_hidden_channels": 4,
        "model_in_channels": BINS,
        "resblock_stride_sizes": [2, 2, 2],
    }
    | {"kernel_predictor_hidden_channels": BINS},
    "vibevoice_acoustic_tokenizer": {"downsampling_ratios": [2, 2, 2, 2, 2, 3]},
    "xcodec": {"semantic_model_config": _STRIDES_OF_320, "codebook_dim": 64},
    "xcodec2": {"quantization_dim": 64},
}
_FIRST_INPUTS = ("input_values", "input_features")
_WITH_HEADS = ("seamless_m4t", "seamless_m4t_v2", "speecht5")
SAMPLES, FRAMES, TOKENS = (1930, 4100, 2880), (50, 231, 112), (3, 7, 5)


def _auto_class(kind):
    return transformers.AutoModelForSpeechSeq2Seq if kind in _WITH_HEADS else transformers.AutoModel


def _takes_only_sound(kind):
    names = auto.MODEL_MAPPING_NAMES[kind]
    model = getattr(transformers, names if isinstance(names, str) else names[0], None)
    is_usable = isinstance(model, type) and issubclass(model, torch.nn.Module)  # with its packages
    takes = inspect.signature(model.forward).parameters if is_usable else ()
    has_others = any(name == "input_ids" or name.startswith("pixel_values") for name in takes)
    return any(name in takes for name in _FIRST_INPUTS) and not has_others


def architectures():
    return sorted({*filter(_takes_only_sound, auto.MODEL_MAPPING_NAMES), *_WITH_HEADS})


def _floating_outputs(result):
    """Codes are left out, since a near tie may round either way. The decoded sound shows them."""
    for name in "audio_values", "audio", "waveforms", "logits", "last_hidden_state":
        if getattr(result, name, None) is not None:
            return [result[name]]
    return [result if isinstance(result, torch.Tensor) else result[0]]


def _tokens_of_each_clip(lengths, result):
    """The result has no batch dim: the clips lie end to end, with 13 tokens for 100 frames."""
    counts, tokens = [n // 100 * 13 for n in lengths], result.last_hidden_state
    is_alone = len(tokens) in counts
    return [tokens[None] if is_alone else njt.as_nested_tensor(list(tokens.split(counts)))]


def _sample(model, shape, length, tokens):
    """The arguments for one clip. Nothing is left to chance, since a batch draws other numbers."""
    takes = inspect.signature(model.forward).parameters
    name = next(name for name in takes if name in _FIRST_INPUTS)
    sample = {name: torch.randn(1, *(size or length for size in shape))}
    others = {
        "input_features": torch.randn(1, length // 320, BINS),  # of a codec that takes both
        "input_features_mask": torch.ones(1, length, dtype=torch.long),
        "decoder_input_ids": torch.randint(4, 99, (1, tokens)),
        "noise_sequence": torch.randn(1, length, BINS),
        "sample": False,
    }
    if name != "input_features":
        del others["input_features_mask"]
    return {key: x for key, x in others.items() if key in takes} | sample


def _case(kind, shape, multiple):
    """`shape` is that of one clip, with None for its length."""
    model = tiny_model(kind, (SMALL, SIZES), OWN.get(kind), _auto_class(kind))
    for name, buffer in model.named_buffers():
        if name.endswith(("codebook.embed", "codebook.embed_sum")):  # which start as zeros
            buffer.normal_(std=0.1)
    is_sound = "input_values" in inspect.signature(model.forward).parameters
    lengths = [-(-n // multiple) * multiple for n in (SAMPLES if is_sound else FRAMES)]
    samples = [_sample(model, shape, *sizes) for sizes in zip(lengths, TOKENS)]
    if kind == "qwen3_asr_encoder":
        return Case(model, samples, outputs=functools.partial(_tokens_of_each_clip, lengths))
    return Case(model, samples, outputs=_floating_outputs)


def attempts(kind):
    """Some take only whole frames."""
    shapes = (None,), (1, None), (None, BINS), (BINS, None), (15, None)
    multiples = 1, 8, 320 if "codec" in kind else 100
    return [functools.partial(_case, kind, shape, n) for n in multiples for shape in shapes]
