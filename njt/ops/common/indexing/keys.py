"""The grammar of `x[key]`. Dynamo follows these functions for a batch with two levels."""

from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import TypeVar

import torch
from torch import Tensor

_Item = TypeVar("_Item")

ALL = slice(None)
_NOT_NUMBERS = (Tensor, slice, list, tuple, NoneType, EllipsisType)


def items_of(key: object) -> Sequence[object]:
    """Splits a key. As in PyTorch, a short list that holds more than numbers stands for a tuple."""
    if isinstance(key, tuple):
        return key
    if isinstance(key, list) and len(key) < 32 and any(isinstance(i, _NOT_NUMBERS) for i in key):
        return key
    return (key,)


def is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def dims_taken(item: object) -> int:
    """How many dims an item indexes. An ellipsis counts as none."""
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, Tensor) and is_mask(item) else 1


def without_ellipsis(
    items: Sequence[_Item], ndim: int, *, complete: bool = False
) -> list[_Item | slice]:
    """Puts whole slices in the place of an ellipsis, after checking that the items fit `ndim` dims.

    With `complete`, a key that has no ellipsis gets a slice for each dim that it leaves out.
    """
    missing = ndim - sum([dims_taken(item) for item in items])
    if missing < 0:
        raise IndexError(f"too many indices for {ndim} dims")
    ellipses = [at for at, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("a key can have only one ellipsis")
    if not (ellipses or complete):
        return [*items]
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[ALL] * missing, *items[at + 1 :]]
