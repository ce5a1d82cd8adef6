"""The architectures that take images alone, on images of several heights and widths."""

import functools
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from tests.integrations.architectures import SMALL
from tests.integrations.modalities.tiny import tiny_model
from tests.integrations.modalities.verdicts import Case

STAGES = {
    (8, 16, 24, 32): "hidden_sizes embed_dims",
    (8, 16, 32): "hidden_sizes embed_dim",
    (1, 2, 1, 1): "depths",
    (1, 2, 1): "depths depth",
    (1, 2, 2, 4): "num_heads num_attention_heads",
    (1, 2, 2): "num_heads num_attention_heads",
    8: "embed_dim",
    5: "num_queries",
}
OWN = {}
SIDES = ((64, 96), (96, 32), (128, 64))


def architectures():
    return sorted(kind for kind in auto.MODEL_MAPPING_NAMES if _takes_only_images(kind))


def _takes_only_images(kind):
    names = auto.MODEL_MAPPING_NAMES[kind]
    model = getattr(transformers, names if isinstance(names, str) else names[0], None)
    takes = inspect.signature(model.forward).parameters if hasattr(model, "forward") else ()
    return "pixel_values" in takes and "input_ids" not in takes


def _case(kind, tables):
    model = tiny_model(kind, tables, OWN.get(kind))
    takes = inspect.signature(model.forward).parameters
    options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
    return Case(model, [{"pixel_values": torch.randn(1, 3, *each), **options} for each in SIDES])


def attempts(kind):
    return [functools.partial(_case, kind, tables) for tables in ((SMALL, STAGES), (STAGES,))]
