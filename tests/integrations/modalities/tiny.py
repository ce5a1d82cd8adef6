"""Builds a tiny model from tables of sizes, also where its config is made of other configs."""

import copy

import torch
import transformers


def tiny_settings(config, tables):
    """The sizes from `tables` that `config` and its parts have. A table maps a size to its keys."""
    default = config.to_dict()
    settings = {
        key: list(size) if isinstance(size, tuple) else size
        for table in tables
        for size, keys in table.items()
        for key in keys.split()
        if key in default and _are_alike(size, default[key])
    }
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = {"model_type": part.model_type} | tiny_settings(part, tables)
    return settings


def _are_alike(size, default):
    """A tuple in a table has a size for each stage, and replaces only a list of its length."""
    if isinstance(default, list | tuple):
        return isinstance(size, tuple) and len(size) == len(default)
    return not isinstance(size, tuple)


def merged(settings, own):
    """`settings` with `own` on top. A part that names another model type is replaced whole."""
    result = dict(settings)
    for key, value in copy.deepcopy(own).items():
        is_part = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if is_part and "model_type" not in value else value
    return result


def tiny_model(kind, tables, own=None, auto=transformers.AutoModel, max_parameters=1e7):
    """`own` has what this architecture needs besides the tables, and `auto` chooses its head."""
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**merged(tiny_settings(config_class(), tables), own or {}))
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > max_parameters:
            raise ValueError(f"{count} parameters are too many")
    torch.manual_seed(0)
    return auto.from_config(config).eval()
