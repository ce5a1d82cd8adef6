"""What njt needs to know of a transformers model."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from njt._torch.modules import HOOKS
from njt._torch.versions import parse_version

# Transformers is optional, so its classes cannot be named.
Model: TypeAlias = Any
Output: TypeAlias = Any
Arguments: TypeAlias = dict[str, Any]

# How the names of the arguments that hold images or audio, or their sizes and masks, begin.
MEDIA_NAMES = ("pixel_", "image_", "video_", "audio_", "input_values", "input_features", "feature_")
# A jagged batch has its batch dim first, so positions along several axes are kept as (B, T, axes).
AXES_ARE_LAST = "njt_axes_are_last"
_OLDEST = (5, 4)  # before it, some GPT-2 models would get wrong answers
_KEEP_MEANINGS = ("accelerate.", "transformers.", "njt.")
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")
_LABEL_SEQUENCES = re.compile(
    r"((Sequence|Entity\w*)Classification|NextSentencePrediction|Choice)$"
)
_COUNTS_WORDS = "create_position_ids_from_input_ids"  # from the position of padding on
_PASSES_POSITIONS = r"\((?:[^()]|\([^()]*\))*position_ids=(?!None)"
_HAS_THEM_IN_KEYWORDS = r'"position_ids": \w*position'


def parts_of(owner: object) -> list[nn.Module]:
    """All modules of a model, or of the models that a pipeline or a trainer holds."""
    held = [owner] if isinstance(owner, nn.Module) else getattr(owner, "__dict__", {}).values()
    parts = (part for x in held if isinstance(x, nn.Module) for part in x.modules())
    return list(dict.fromkeys(parts))


def require_transformers_in(owner: object, parts: list[nn.Module]) -> None:
    try:
        import transformers
    except ImportError as error:
        raise ImportError('njt.hf needs transformers: pip install "njt[hf]"') from error
    if parse_version(transformers.__version__) < _OLDEST:
        raise ImportError(f"njt.hf needs transformers 5.4 or later, not {transformers.__version__}")
    if not any(map(is_a_model, parts)):
        raise TypeError(f"njt.hf.unpad: {type(owner).__name__} holds no transformers model")


def is_a_model(module: nn.Module) -> bool:
    return isinstance(module, sys.modules["transformers"].PreTrainedModel)


def backbone_of(model: Model) -> Model | None:
    """The first transformers model inside this one."""
    child = next(filter(is_a_model, model.children()), None)
    return child or next((x for x in model.modules() if x is not model and is_a_model(x)), None)


def passes_on_text(model: Model) -> bool:
    """Whether a model inside it may take its tokens. One that only encodes images does not."""
    inner = (part for part in model.modules() if part is not model and is_a_model(part))
    return any(
        not hasattr(part, "njt_options") or "attention_mask" in part.njt_options.positional
        for part in inner
    )


def has_stock_class_forward(model: Model) -> bool:
    home = getattr(model.njt_options.parent.forward, "__globals__", {}).get("__name__", "")
    return home.startswith("transformers.")


def has_stock_forward(model: Model) -> bool:
    """Whether `forward` is stock. Accelerate's wrappers are allowed: they only move and convert."""
    state = vars(model)
    if "njt_stock_forward" not in state:
        return has_stock_class_forward(model)
    wrapped = [state[name] for name in ("_old_forward", "_original_forward") if name in state]
    homes = map(_home_of, (state["njt_stock_forward"], *wrapped))
    return has_stock_class_forward(model) and all(home.startswith(_KEEP_MEANINGS) for home in homes)


def _home_of(call: object) -> str:
    while hasattr(call, "__func__") or isinstance(call, functools.partial):
        call = call.func if isinstance(call, functools.partial) else call.__func__
    return getattr(call, "__globals__", {}).get("__name__") or type(call).__module__


def tokens_in(given: Arguments, prefix: str = "") -> Output:
    ids = given.get(f"{prefix}input_ids")
    return given.get(f"{prefix}inputs_embeds") if ids is None else ids


def call_stock(model: Model, arguments: Arguments) -> Output:
    """The stock forward, on arguments that njt has packed."""
    if AXES_ARE_LAST in arguments:
        arguments = arguments | {"position_ids": arguments["position_ids"].permute(2, 0, 1)}
        del arguments[AXES_ARE_LAST]
    return model.njt_stock_forward(**arguments)


def cache_in(arguments: Mapping[str, object]) -> str | None:
    return next((name for name, x in arguments.items() if name in _CACHES and x is not None), None)


def cache_name(model: Model) -> str:
    return "cache" if "cache" in model.njt_options.positional else "past_key_values"


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def position_of_padding(model: Model) -> int | None:
    """The position that RoBERTa and similar models give to padding.

    Words are counted on from it.
    """
    embeddings: Model = getattr(model.base_model, "embeddings", None)
    counts_words = hasattr(embeddings, _COUNTS_WORDS)
    return embeddings.padding_idx if counts_words else None


def counts_columns(model: Model) -> bool:
    """Whether it is a decoder's backbone, whose positions are the columns' numbers unless given."""
    if model.config.is_encoder_decoder or "position_ids" not in model.njt_options.positional:
        return False
    if backbone_of(model) is not None or not is_decoder(model):
        return False
    return not any(hasattr(part, _COUNTS_WORDS) for part in model.base_model.children())


def innermost(model: Model) -> Model:
    while (inner := backbone_of(model)) is not None:
        model = inner
    return model


def shifts_labels(model: Model) -> bool:
    """Whether it may be a causal language model. A proof shows if it takes `shift_labels`."""
    return getattr(model, "loss_type", None) in (None, "ForCausalLM") and is_decoder(model)


def pooled(model: Model, first_tokens: Tensor) -> Tensor:
    if hasattr(model, "pooler_activation"):  # as in ALBERT
        return model.pooler_activation(model.pooler(first_tokens))
    return model.pooler(first_tokens.unsqueeze(1))


def finds_documents(model: Model) -> bool:
    """Whether the stock model, given no mask, keeps apart the runs of its `position_ids`."""
    model = innermost(model)
    if "flash" in (model.config._attn_implementation or ""):
        return True
    is_causal = getattr(model.config, "is_causal", is_decoder(model))
    return _masks_by_positions(model.__class__, bool(is_causal))


@functools.cache
def _masks_by_positions(kind: type, is_causal: bool) -> bool:
    """Its methods must hand the positions to the function that makes its kind of mask."""
    maker = r"\b(?!\w*bidirectional)\w*mask\w*" if is_causal else r"\b(?!\w*causal)\w*mask\w*"
    maker = rf"(?<![.\w]){maker}"  # a method of its own may or may not hand them on
    pattern = re.compile(f"{maker}{_PASSES_POSITIONS}|{_HAS_THEM_IN_KEYWORDS}")
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        if "forward" in vars(base) and "njt_options" not in vars(base):
            # A class from a notebook has no source, and is taken to call its parent.
            with contextlib.suppress(OSError, TypeError):
                if pattern.search(inspect.getsource(base)):
                    return True
    return False


def follows_the_length(module: nn.Module) -> bool:
    """Whether RoPE chooses its frequencies by the largest position in the batch."""
    kinds = getattr(module, "rope_type", None) if hasattr(module, "max_seq_len_cached") else None
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds or ""]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)


def has_alora(model: Any) -> bool:
    """Whether it has PEFT's activated LoRA, which counts from the end of the padded batch."""
    if "peft" not in sys.modules:
        return False
    layers = (vars(part).get("lora_variant") for part in model.modules())
    return any(
        "ALora" in type(kind).__name__ for layer in layers if layer for kind in layer.values()
    )


def has_a_pre_hook(module: nn.Module) -> bool:
    return bool(vars(module)[HOOKS[0]])


def has_an_adapter_for_each_row(model: Model) -> bool:
    """PEFT hands `adapter_names` to its layers by hooks."""
    hooks = (hook for part in model.modules() for hook in vars(part)[HOOKS[0]].values())
    return any(_home_of(hook).startswith("peft.") for hook in hooks)


def is_decoder(model: Model) -> bool:
    config = model.config.get_text_config() if model.config.sub_configs else model.config
    if not hasattr(config, "use_cache"):
        return bool(getattr(config, "is_decoder", False))
    if getattr(config, "is_decoder", getattr(type(config), "use_cache", True)):
        return True
    # GPT-NeoX and others leave the first flag False, and some encoders have the second.
    kinds = (vars(part)["is_causal"] for part in model.modules() if "is_causal" in vars(part))
    return next(kinds, not hasattr(config, "is_decoder")) is True


def has_two_way_layers(model: Model) -> bool:
    """Whether some of its layers see later tokens unless a mask hides them."""
    states = (vars(part) for part in model.modules())
    kinds = {x.get("is_causal") for x in states if x.get("config", model.config) is model.config}
    has_cross_attention = True in kinds and "encoder_hidden_states" in model.njt_options.positional
    return False in kinds and not has_cross_attention


def has_standard_attention(model: Any) -> bool:
    """Whether it calls the function that its config names, and tells that function all it does."""
    kinds = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"
    return any(getattr(model, kind) for kind in kinds) and model._can_set_attn_implementation()


def unmasked_configs(model: Model) -> list[Any]:
    """Those of its own two-way layers that name no attention function, and so get no mask."""
    parts = (x for child in model.children() if not is_a_model(child) for x in child.modules())
    configs = [vars(x).get("config") for x in parts if vars(x).get("is_causal") is False]
    return [each for each in configs if getattr(each, "_attn_implementation", "") is None]


def labels_whole_sequences(model: Any) -> bool:
    """Whether labels belong to whole sequences.

    They may have as many classes as there are tokens.
    """
    return any(_LABEL_SEQUENCES.search(kind.__name__) for kind in type(model).__mro__)


def refusal(model: Any, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"an unpadded {type(model).__name__} does not support {what}. "
        "njt.hf.restore(model) gives back the stock model"
    )
