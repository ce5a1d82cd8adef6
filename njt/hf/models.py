"""What njt needs to know of a transformers model."""

import sys
from typing import Any

from torch import nn

from njt._torch.versions import parse_version

_OLDEST = (5, 4)  # before it, some GPT-2 models would get wrong answers


def within(module: nn.Module) -> list[Any]:
    """The transformers models in `module`, and the rotary embeddings that follow the length."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError('njt.hf needs transformers: pip install "njt[hf]"') from error
    if parse_version(transformers.__version__) < _OLDEST:
        raise ImportError(f"njt.hf needs transformers 5.4 or later, not {transformers.__version__}")

    parts = list(module.modules()) if isinstance(module, nn.Module) else []
    found = [part for part in parts if isinstance(part, transformers.PreTrainedModel)]
    if not found:
        raise TypeError(f"njt.hf.unpad: {type(module).__name__} holds no transformers model")
    return found + [part for part in parts if follows_the_length(part)]


def follows_the_length(module: nn.Module) -> bool:
    """Dynamic and long RoPE choose their frequencies by the largest position in the batch."""
    kinds = getattr(module, "rope_type", None) if hasattr(module, "max_seq_len_cached") else None
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds or ""]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)


def has_alora(model: Any) -> bool:
    """PEFT's activated LoRA counts its offsets from the end of the padded batch."""
    if "peft" not in sys.modules:
        return False
    layers = (vars(part).get("lora_variant") for part in model.modules())
    return any(
        "ALora" in type(kind).__name__ for layer in layers if layer for kind in layer.values()
    )


def is_decoder(config: Any) -> bool:
    return bool(getattr(config, "is_decoder", hasattr(config, "use_cache")))


def has_standard_attention(model: Any) -> bool:
    """Whether it calls the function that its config names, and tells that function all it does."""
    kinds = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"
    return any(getattr(model, kind) for kind in kinds) and model._can_set_attn_implementation()


def labels_whole_sequences(model: Any) -> bool:
    """Its labels may have a column for each class, and as many classes as tokens."""
    heads = "SequenceClassification", "NextSentencePrediction", "MultipleChoice"
    return any(kind.__name__.endswith(heads) for kind in type(model).__mro__)


def refusal(model: Any, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"an unpadded {type(model).__name__} does not support {what}. "
        "njt.hf.restore(model) gives back the stock model"
    )
