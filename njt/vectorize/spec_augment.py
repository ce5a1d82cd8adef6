"""SpecAugment in wav2vec2 and its kin, which draw their masks in NumPy, for one length at a time.

A subclass runs that one method on each clip. A vectorized module reaches the model inside it
through a twin of such a class, which shares its state, so the user's own modules stay as they are.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from njt._torch.dispatch import without_mode
from njt.core.autograd.link import wrap
from njt.core.scope import thread
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.vectorize.call import Argument
from njt.vectorize.subclass import Options, same_name_subclass

_METHOD = "_mask_hidden_states"


def is_within(module: nn.Module) -> bool:
    return any(hasattr(type(part), _METHOD) for part in module.modules())


def overriding(parent: type) -> dict[str, object]:
    """The members for a subclass of `parent`. There are none unless it draws such masks."""

    def mask_hidden_states(self: nn.Module, *args: Argument, **kwargs: Argument) -> Tensor:
        return _on_each_clip(getattr(parent, _METHOD), self, *args, **kwargs)

    return {_METHOD: mask_hidden_states} if hasattr(parent, _METHOD) else {}


def reaching(parent: Argument) -> dict[str, object]:
    """The same, and the member by which its parts do so too."""

    def __getattr__(self: nn.Module, name: str) -> object:
        part = parent.__getattr__(self, name)
        if thread.active is None or not isinstance(part, nn.Module) or not is_within(part):
            return part
        kind: Argument = type(part)
        twin: nn.Module = object.__new__(_twin_class(kind))
        object.__setattr__(twin, "__dict__", part.__dict__)
        return twin

    return overriding(parent) or {"__getattr__": __getattr__}


@functools.cache
def _twin_class(parent: type) -> type:
    twin = same_name_subclass(Options(parent=parent), reaching(parent))
    del twin.njt_options  # type: ignore[attr-defined]  # it would hide that of an unpadded parent
    return twin


def _on_each_clip(
    stock: Callable[..., Tensor],
    model: nn.Module,
    hidden_states: Tensor,
    mask_time_indices: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    scope, given = thread.active, (hidden_states, mask_time_indices, attention_mask)
    if scope is None or (mask_time_indices is None and not model.training):
        return stock(model, *given)
    states, chosen, mask = map(scope.ordinary, given)
    if type(states) is not JaggedTensor:
        return stock(model, *given)
    with scope.reopened(), without_mode(scope):
        clips = states.unbind()
        others = ([None] * len(clips) if x is None else x.unbind() for x in (chosen, mask))
        masked = [_masked(stock, model, *each) for each in zip(clips, *others, strict=True)]
        return wrap(torch.cat(masked, 1), Layout(states._layout.ragged, 1))


def _masked(
    stock: Callable[..., Tensor],
    model: Argument,
    frames: Tensor,
    chosen: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    count, states = len(frames), frames[None].clone()  # the stock method writes to it
    if chosen is not None:  # it may be as wide as the padded batch
        return stock(model, states, chosen[None, :count])
    # Alone, a clip that is shorter than one span would raise. In a padded batch it gets no mask.
    if count < (span := model.config.mask_time_length):
        mask = torch.ones(count, dtype=torch.bool, device="cpu") if mask is None else mask
        states, mask = F.pad(states, (0, 0, 0, span - count)), F.pad(mask, (0, span - count))
    return stock(model, states, None, None if mask is None else mask[None])[:, :count]
