"""Stock Hugging Face models, run without padding."""

import functools
from collections.abc import Callable
from typing import TypeVar

from njt.hf import attention, classes, explanation, models, packed
from njt.hf.explanation import Explanation
from njt.hf.trainer import collate
from njt.migrations import keep_old_names

__all__ = ["collate", "explain", "restore", "unpad"]

_M = TypeVar("_M")


def unpad(model: _M, *, share_prefixes: bool = True) -> _M:
    """Make a transformers model skip its padding. The model is changed in place, and returned.

    Given padded inputs and an `attention_mask`, it returns outputs of the usual shapes, with zeros
    at the padding. Given jagged inputs, it returns jagged outputs. Each sequence gets the result
    that it would get alone, or the call raises. Audio and images work in the same way, with the
    masks that their processors give.

    Args:
        model: A transformers model, or an object that holds such models: a `SentenceTransformer`,
            a PEFT model, a pipeline or a trainer.
        share_prefixes: If several sequences begin with the same tokens, a causal model computes
            those tokens once.

    Examples:
        >>> from transformers import BertConfig, BertModel
        >>> model = njt.hf.unpad(BertModel(BertConfig(hidden_size=12, num_hidden_layers=1)))
        >>> model(njt.nested_tensor([[5, 6, 7], [8]])).last_hidden_state.lengths()
        tensor([3, 1])
    """
    parts = models.parts_of(model)
    models.require_transformers_in(model, parts)
    attention.register()
    for part in parts:
        classes.install(part)
        vars(part).pop(packed.KEEPS_PREFIXES_APART, None)
        if not share_prefixes and models.is_a_model(part):
            vars(part)[packed.KEEPS_PREFIXES_APART] = True
    return model


def restore(model: _M) -> _M:
    """Undo `unpad`, in place, and return the model.

    Examples:
        >>> from transformers import BertConfig, BertModel
        >>> model = njt.hf.unpad(BertModel(BertConfig(hidden_size=12, num_hidden_layers=1)))
        >>> type(njt.hf.restore(model)) is BertModel
        True
    """
    for part in models.parts_of(model):
        if classes.is_unpadded(part):
            classes.remove(part)
            vars(part).pop(packed.KEEPS_PREFIXES_APART, None)
    return model


def explain(model: Callable[..., object], /, *args: object, **inputs: object) -> Explanation:
    """Call an unpadded model, and say which route the call took and how much padding it skipped.

    Print the result, or read its fields. `route` is "packed", "vectorized", "grouped" or "padded",
    and `reason` says why the call could not take a faster route.

    Examples:
        >>> from transformers import BertConfig, BertModel
        >>> model = njt.hf.unpad(BertModel(BertConfig(hidden_size=12, num_hidden_layers=1)))
        >>> ids = torch.tensor([[5, 6, 7], [8, 0, 0]])
        >>> print(njt.hf.explain(model, input_ids=ids, attention_mask=ids != 0))
        BertModel runs on packed tokens, with njt only in attention
        2 of 6 slots are skipped
    """
    if not any(map(classes.is_unpadded, models.parts_of(model))):
        raise ValueError(f"njt.hf.explain: pass this {type(model).__name__} to njt.hf.unpad first")
    return explanation.listen_to(functools.partial(model, *args, **inputs))


keep_old_names(__name__)
