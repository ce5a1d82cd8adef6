"""Which models can be unpadded. A model that mixes tokens outside attention could not be."""

import enum
from typing import Any

from torch import nn


class Head(enum.Enum):
    """What a model does with the hidden states of its base model."""

    NONE = enum.auto()
    EACH_TOKEN = enum.auto()
    NEXT_TOKEN = enum.auto()
    SPAN = enum.auto()
    FIRST_TOKEN = enum.auto()
    LAST_TOKEN = enum.auto()


_ENCODERS = ("Bert", "Roberta", "XLMRoberta", "DistilBert")
_DECODERS = ("GPT2", "Llama")
_SHARED_HEADS = {
    "Model": Head.NONE,
    "ForMaskedLM": Head.EACH_TOKEN,
    "ForPreTraining": Head.EACH_TOKEN,
    "ForTokenClassification": Head.EACH_TOKEN,
    "ForCausalLM": Head.NEXT_TOKEN,
    "LMHeadModel": Head.NEXT_TOKEN,
    "ForQuestionAnswering": Head.SPAN,
    "ForNextSentencePrediction": Head.FIRST_TOKEN,
}
_HEADS = {
    f"{family}{suffix}": head
    for families, pooled in ((_ENCODERS, Head.FIRST_TOKEN), (_DECODERS, Head.LAST_TOKEN))
    for family in families
    for suffix, head in {**_SHARED_HEADS, "ForSequenceClassification": pooled}.items()
}


def outermost(module: nn.Module) -> list[Any]:
    """`module` if it is a transformers model, or else those inside it."""
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise ImportError('njt.hf needs transformers: pip install "njt[hf]"') from error

    def within(parent: nn.Module) -> list[Any]:
        if isinstance(parent, PreTrainedModel):
            return [parent]
        return [model for child in parent.children() for model in within(child)]

    found = within(module) if isinstance(module, nn.Module) else []
    if not found:
        raise TypeError(f"njt.hf.unpad: {type(module).__name__} holds no transformers model")
    return found


def head_of(model: Any) -> Head:
    """Raises for a model that cannot be served."""
    head, base_is_known = _known_head(model), _known_head(model.base_model) is Head.NONE
    refusal = f"njt.hf.unpad does not support {type(model).__name__}"
    if not base_is_known:
        raise NotImplementedError(f"{refusal}, only {', '.join(_ENCODERS + _DECODERS)} models")
    if head is None:
        raise NotImplementedError(f"{refusal}, but it can unpad the base_model inside it")
    if getattr(model.config, "add_cross_attention", False):
        raise NotImplementedError(f"{refusal} with add_cross_attention")
    return head


def _known_head(model: Any) -> Head | None:
    """A subclass counts as its parent, unless it has a forward of its own."""
    for kind in type(model).__mro__:
        if kind.__module__.startswith("transformers.models.") and kind.__name__ in _HEADS:
            return _HEADS[kind.__name__] if type(model).forward is kind.forward else None  # type: ignore[attr-defined]
    return None
