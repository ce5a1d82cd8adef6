"""Stock Hugging Face models, run without padding."""

from typing import Any, TypeVar

from torch import nn

from njt.hf import attention, models
from njt.hf.forward import UnpaddedForward

__all__ = ["restore", "unpad"]

_M = TypeVar("_M", bound=nn.Module)


def unpad(model: _M) -> _M:
    """Make a transformers model skip its padding, in place, and return it.

    Given padded inputs and an `attention_mask`, it returns outputs of the usual shapes, with zeros
    at the padding. Given jagged inputs, it returns jagged outputs. Each sequence gets the result
    that it would get alone. `model` may also hold such models, as a `SentenceTransformer` does.
    """
    found = models.outermost(model)
    heads = [models.head_of(one) for one in found]  # refuses before anything has changed
    attention.register()
    for one, head in zip(found, heads):
        for part, part_head in {one: head, one.base_model: models.Head.NONE}.items():
            if not isinstance(vars(part).get("forward"), UnpaddedForward):
                UnpaddedForward(part, part_head).install()
        one.config._attn_implementation = attention.NAME
    return model


def restore(model: _M) -> _M:
    """Undo `unpad`, in place, and return the model."""
    parts: list[Any] = [part for part in model.modules() if "forward" in vars(part)]
    for part in parts:
        forward = part.forward
        if not isinstance(forward, UnpaddedForward) and _wraps_unpadded(forward):
            raise RuntimeError(
                f"njt.hf.restore: the forward of {type(part).__name__} was wrapped after unpad. "
                "Remove that wrapper first"
            )
    for part in parts:
        if isinstance(part.forward, UnpaddedForward):
            part.forward.remove()
    return model


def _wraps_unpadded(forward: Any) -> bool:
    while forward is not None and not isinstance(forward, UnpaddedForward):
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None
