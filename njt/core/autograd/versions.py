"""Makes autograd's check of a saved batch see the changes that were made through dense views.

A custom Function or a checkpoint saves the jagged tensor, which counts only njt's own changes. So
once a batch shares memory with a dense tensor, each read compares the version of its data with
`x._versions`, and passes a change on to its own counter. Other batches pay nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from njt._torch import checkpoints
from njt._torch.autograd import (
    forward_grad_is_enabled,
    held_by_running_node,
    in_backward,
    next_node_number,
    raw_version_of,
    running_node_number,
    saved_tensors_hooks,
)
from njt._torch.dispatch import without_torch_function

if TYPE_CHECKING:
    from njt.core.tensor import JaggedTensor

CHANGED_SINCE_SAVED = (
    "a jagged tensor that a custom autograd.Function or a checkpoint saved for backward has been "
    "modified by an inplace operation since, such as through a dense view of its values. Pass a "
    "clone() of it, or change it after backward"
)


class Refill(NamedTuple):
    """A change that came to light inside checkpoints, which had just saved the changed batch.

    Counting it would fail those too. So backward fails the nodes that are older, and not in them.
    """

    first_node: int
    checkpoints: weakref.WeakSet[object]


class Versions(NamedTuple):
    data: int | None  # None: a Function's forward may still be filling it, before it is saved
    own: int
    refill: Refill | None = None


def _own_version(x: JaggedTensor) -> int:
    with without_torch_function():
        return raw_version_of(x)


def _in_custom_forward() -> bool:
    return not (forward_grad_is_enabled() or torch.is_inference_mode_enabled())


def record_versions(x: JaggedTensor) -> None:
    with without_torch_function():
        if not (x._layout.ragged.traced or x._data.is_inference() or x.is_inference()):
            x._versions = Versions(raw_version_of(x._data), raw_version_of(x))


def watch_for_changes(x: JaggedTensor) -> None:
    """Call this when a dense tensor starts to share the memory of `x`, and so of its views."""
    if x._versions is not None or x._layout.ragged.traced or x._data.is_inference():
        return
    for member in (x, *(ref() for ref in x._views or ())):
        if member is not None and member._versions is None:
            record_versions(member)
            if member._versions is not None and _in_custom_forward():
                member._versions = member._versions._replace(data=None)
    if x._copied_view is not None:
        watch_for_changes(x._copied_view.base)


def count_unseen_change(x: JaggedTensor) -> None:
    """Call this before a watched `x` is read. Raises if backward would use it after a change."""
    assert x._versions is not None
    data_version, own_version, refill = x._versions
    if raw_version_of(x._data) == data_version:
        if refill is not None and in_backward() and _is_older(refill):
            refuse_if_saved(x, refill.checkpoints)
        return
    if data_version is None:
        if not _in_custom_forward():
            record_versions(x)
        return
    refuse_if_saved(x)
    if _own_version(x) != own_version:  # counted already, as by `mark_dirty`
        record_versions(x)
    elif saved_tensors_hooks() is None:
        torch.autograd.graph.increment_version(x)
        record_versions(x)
    else:
        refill = Refill(next_node_number(), weakref.WeakSet(checkpoints.running_forward()))
        x._versions = Versions(raw_version_of(x._data), own_version, refill)


def _is_older(refill: Refill) -> bool:
    number = running_node_number()
    return number is not None and number < refill.first_node


def saved_for_this_backward(exempt: Container[object] = ()) -> Iterator[object]:
    """What the running node saved, and the arguments of each checkpoint that is running again."""
    if in_backward():
        yield from held_by_running_node()
        for checkpoint, args in checkpoints.recomputing():
            if checkpoint not in exempt:
                yield from args


def refuse_if_saved(x: JaggedTensor, exempt: Container[object] = ()) -> None:
    """`x` has changed. Raise if the running part of backward has saved it."""
    if any(saved is x for saved in saved_for_this_backward(exempt)):
        raise RuntimeError(CHANGED_SINCE_SAVED)
