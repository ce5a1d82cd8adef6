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
    """Make a transformers model skip its padding, in place, and return it.

    Given padded inputs and an `attention_mask`, it returns outputs of the usual shapes, with zeros
    at the padding. Given jagged inputs, it returns jagged outputs. Each sequence gets the result
    that it would get alone, or the call is refused. `model` may also hold such models, as a
    `SentenceTransformer`, a PEFT model, a pipeline or a trainer does.

    A causal model computes a prefix that several sequences have in common only once, unless
    `share_prefixes` is False.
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
    """Undo `unpad`, in place, and return the model."""
    for part in models.parts_of(model):
        if classes.is_unpadded(part):
            classes.remove(part)
            vars(part).pop(packed.KEEPS_PREFIXES_APART, None)
    return model


def explain(model: Callable[..., object], /, *args: object, **inputs: object) -> Explanation:
    """Call an unpadded model, and say which route that took, why, and how many slots it skipped.

    Print the result, or read its `route` and `reason`.
    """
    if not any(map(classes.is_unpadded, models.parts_of(model))):
        raise ValueError(f"njt.hf.explain: pass this {type(model).__name__} to njt.hf.unpad first")
    return explanation.listen_to(functools.partial(model, *args, **inputs))


keep_old_names(__name__)
