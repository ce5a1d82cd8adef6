"""Stock Hugging Face models, run without padding."""

from typing import TypeVar

from torch import nn

from njt.hf import attention, classes, models
from njt.hf.trainer import collate
from njt.migrations import keep_old_names

__all__ = ["collate", "restore", "unpad"]

_M = TypeVar("_M", bound=nn.Module)


def unpad(model: _M) -> _M:
    """Make a transformers model skip its padding, in place, and return it.

    Given padded inputs and an `attention_mask`, it returns outputs of the usual shapes, with zeros
    at the padding. Given jagged inputs, it returns jagged outputs. Each sequence gets the result
    that it would get alone, or the call is refused. `model` may also hold such models, as a
    `SentenceTransformer` or a PEFT model does.
    """
    found = models.within(model)
    attention.register()
    for part in found:
        classes.install(part)
    return model


def restore(model: _M) -> _M:
    """Undo `unpad`, in place, and return the model."""
    parts = [part for part in model.modules() if classes.is_unpadded(part)]
    for part in parts:
        if "forward" in vars(part):
            raise RuntimeError(
                f"njt.hf.restore: the forward of {type(part).__name__} was wrapped after unpad. "
                "Remove that wrapper first"
            )
    for part in parts:
        classes.remove(part)
    return model


keep_old_names(__name__)
