"""The architectures that take images alone, on images of several heights and widths."""

import functools
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from njt.vectorize.containers import leaves
from tests.integrations.architectures import SMALL
from tests.integrations.modalities.tiny import tiny_model
from tests.integrations.modalities.verdicts import Case

# A config with stages counts them in `num_layers`.
WIDTHS = {size: keys.replace(" num_layers ", " ") for size, keys in SMALL.items()}
STAGES = {
    (8, 16, 24, 32): "hidden_sizes embed_dims stage_out_channels",
    (8, 8, 16, 24): "stage_in_channels",
    (8, 8, 8, 8): "stage_mid_channels",
    (8, 16, 32): "hidden_sizes embed_dim",
    (16, 24, 32): "encoder_in_channels",
    (32, 32, 32): "decoder_in_channels",
    (3, 8, 8): "stem_channels",
    (1, 2, 1, 1): "depths stage_num_blocks stage_numb_of_layers",
    (1, 2, 1): "depths",
    (1, 2, 3): "depth",
    (1, 2, 2, 4): "num_heads num_attention_heads",
    (1, 2, 2): "num_heads num_attention_heads",
    32: "encoder_hidden_dim feature_size mask_feature_size fpn_hidden_size out_hidden_size "
    "encoder_feedforward_dim dim_feedforward projection_hidden_dim text_hidden_size",
    8: "embed_dim",
    5: "num_queries",
    2: "window_size group_detr",
}
_RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 32],
    "depths": [1, 1, 1],
    "out_features": ["stage2", "stage3"],
}
_HIERA = {
    "hidden_size": 8,
    "num_attention_heads": 1,
    "blocks_per_stage": [1, 2, 2, 1],
    "embed_dim_per_stage": [8, 16, 32, 64],
    "window_size_per_stage": [8, 4, 4, 2],
    "global_attention_blocks": [4],
}
_WINDOWED = {"out_features": ["stage1", "stage2"], "out_indices": [1, 2], "patch_size": 8}
_STAGES = ["stage1", "stage2", "stage3", "stage4"]
_REAL_TIME = {"encoder_layers": 1, "backbone_config": {"out_features": _STAGES[1:]}}
_SWIN = {"backbone_config": {"patch_size": 2, "out_features": _STAGES}}
_DETECTORS = "detr conditional_detr dab-detr deformable_detr table-transformer"
_REAL_TIME_DETECTORS = "rt_detr rt_detr_v2 d_fine deimv2 pp_doclayout_v4"
# What single architectures need besides.
OWN = {
    **{kind: {"backbone_config": _RESNET} for kind in _DETECTORS.split()},
    **dict.fromkeys(_REAL_TIME_DETECTORS.split(), _REAL_TIME),
    # Swin shrinks its window for good once an image is smaller, and then fails.
    **{kind: {"patch_size": 2} for kind in ("swin", "donut-swin", "swinv2", "maskformer-swin")},
    "maskformer": _SWIN,
    "mask2former": _SWIN | {"hidden_dim": 32},
    "aimv2_vision_model": {"is_native": True},
    "bit": {"num_groups": 2},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.3, "hidden_dim": 128},
    "granite_docling_vision": {"deepstack_visual_indexes": [0], "scale_factor": 2},
    "lw_detr": {
        "backbone_config": _WINDOWED | {"window_block_indices": [0], "num_windows": 4},
        "projector_scale_factors": [1.0],
    },
    "pp_doclayout_v3": _REAL_TIME
    | {"x4_feat_dim": 8, "backbone_config": {"out_features": _STAGES}},
    "rf_detr": {"backbone_config": _WINDOWED | {"num_windows": 2}},
    "sam2_hiera_det_model": _HIERA,
    "sam2_vision_model": {"backbone_config": _HIERA, "backbone_channel_list": [64, 32, 16, 8]},
    "swin2sr": {"depths": [2], "num_heads": [2], "window_size": 4},
    "textnet": {"stem_out_channels": 8, "hidden_sizes": [8, 8, 16, 24, 32]},
    "vit_mae": {"mask_ratio": 0.5},
}
# Some are wide and some are tall, and there are as many as channels.
SIDES = ((64, 96), (96, 64), (128, 64))
OWN_SIDES = {
    "mobilevitv2": ((64, 128), (128, 64), (192, 64)),
    "pp_ocrv5_mobile_rec": ((48, 64), (48, 96), (48, 160)),
    "pp_ocrv5_server_rec": ((96, 64), (96, 128), (96, 192)),
}


def architectures():
    return sorted(kind for kind in auto.MODEL_MAPPING_NAMES if _takes_only_images(kind))


def _takes_only_images(kind):
    names = auto.MODEL_MAPPING_NAMES[kind]
    model = getattr(transformers, names if isinstance(names, str) else names[0], None)
    is_installed = isinstance(model, type) and issubclass(model, torch.nn.Module)
    takes = inspect.signature(model.forward).parameters if is_installed else {}
    needs = [name for name, p in takes.items() if p.default is p.empty and p.kind < p.VAR_KEYWORD]
    is_packed = kind == "pixtral"  # it returns all images as one sequence
    is_plain = "pixel_values" in takes and set(needs) <= {"self", "pixel_values"}
    return is_plain and "input_ids" not in takes and not is_packed


def _sample(model, height, width):
    sample = {"pixel_values": torch.randn(1, 3, height, width)}
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        sample["interpolate_pos_encoding"] = True
    if model.config.model_type == "vit_mae":  # which otherwise hides patches at random
        sample["noise"] = torch.rand(1, height * width // model.config.patch_size**2)
    return sample


def _outputs(result):
    """The last hidden state, which not every model returns first, and what is pooled from it."""
    first = getattr(result, "last_hidden_state", None)
    found = [result[0] if first is None else first, getattr(result, "pooler_output", None)]
    return [x for x in leaves(found) if x is not None]


def _with_a_plain_gradient(module, args, result):
    """On the CPU, torch 2.13's batch norm misreads some strides of a batch of one in backward."""
    if type(result) is torch.Tensor and result.requires_grad:
        result.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))


def _case(kind, tables):
    model = tiny_model(kind, tables, OWN.get(kind))
    # Weights of 0 hide layers, and put deformable attention's points where its gradient jumps.
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    for module in model.modules() if kind == "cvt" else ():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(_with_a_plain_gradient)
    samples = [_sample(model, *sides) for sides in OWN_SIDES.get(kind, SIDES)]
    return Case(model, samples, outputs=_outputs)


def attempts(kind):
    return [functools.partial(_case, kind, tables) for tables in ((WIDTHS, STAGES), ())]
