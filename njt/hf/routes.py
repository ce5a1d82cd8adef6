"""Chooses between plain packed tensors and the scope, and remembers proofs while they hold."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from njt._torch.functorch import functorch_is_active
from njt.core.tensor import JaggedTensor
from njt.hf import attention, mixers, models, proof, stock
from njt.hf.models import Arguments, Model
from njt.hf.packed import Recipe

_MOST_PROOFS = 8  # for a model: training and evaluation, adapters on and off, forms of arguments
_COUNT = "num_items_in_batch"  # it only divides the loss, and changes with each step
_PLAIN = (bool, int, float, str)


class _Proof(NamedTuple):
    form: Hashable
    snapshot: stock.Snapshot
    outcome: Recipe | str


class _Proofs(list[_Proof]):
    """A model's proofs, with the most recently used one first."""

    misses = 0  # calls in a row that none has served


_proofs: weakref.WeakKeyDictionary[Model, _Proofs] = weakref.WeakKeyDictionary()


def forget(model: Model) -> None:
    _proofs.pop(model, None)


def packed_arguments(model: Model, arguments: Arguments) -> Arguments:
    """The arguments without the mask, which the caller knows to be all ones."""
    has_a_loss = "labels" in model.njt_options.positional  # else a head has passed these on, unread
    dropped = ("attention_mask",) if has_a_loss else ("attention_mask", "shift_labels", _COUNT)
    given = {name: x for name, x in arguments.items() if x is not None and name not in dropped}
    if hasattr(model.config, "use_cache"):
        given.setdefault("use_cache", False)
    return given | {"return_dict": True}


def recipe_for(model: Model, arguments: Arguments) -> Recipe | str:
    """How this call runs on plain packed tensors, or why it does not."""
    if arguments.get("attention_mask") is None and arguments.get("position_ids") is not None:
        return "it may look for documents in its positions"
    mask = arguments.get("attention_mask")
    if type(mask) is dict or getattr(mask, "ndim", 2) != 2:
        return "its mask says for each pair of tokens whether they attend"
    arguments = packed_arguments(model, arguments)
    if reason := _unfit_call(model, arguments):
        return reason
    tokens = models.tokens_in(arguments)
    outcome = _proven(model, arguments, tokens.device)
    ragged = tokens._layout.ragged
    if isinstance(outcome, Recipe) and (
        ragged.min_length < outcome.least or ragged.total > outcome.most
    ):
        return "its code branches on the length, and these lengths may take another branch"
    return outcome


def _unfit_call(model: Model, arguments: Arguments) -> str | None:
    tokens, options = models.tokens_in(arguments), model.njt_options
    if stock.has_a_global_hook():
        return "a hook is registered for all modules"
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    is_standard = models.has_standard_attention(model)
    has_positions = "position_ids" in options.positional
    # Mamba has neither. The proof refuses any other way to mix or to count the tokens.
    needs_neither = not (is_standard and has_positions) and mixers.has_some(model)
    if not (is_standard or needs_neither):
        return "it computes attention by itself, or has none"
    if not attention.has_stock_attention(model):
        return "it has an attention function of its own"
    if not (has_positions or needs_neither) or "attention_mask" not in options.positional:
        return "it takes no position_ids"
    if not options.takes_any or arguments.get("use_cache"):
        return "it makes a cache" if options.takes_any else "it takes no further keywords"
    if arguments.get("output_attentions", getattr(model.config, "output_attentions", False)):
        return "it returns the weights of its attention"
    if type(tokens) is not JaggedTensor or tokens.is_meta or functorch_is_active():
        return "its tokens are not an ordinary batch"
    ragged = tokens._layout.ragged
    if ragged.traced or not ragged.is_on_host or not ragged.count:
        return "the host does not know the lengths"
    for name, x in arguments.items():
        if type(x) is not JaggedTensor and type(x) not in _PLAIN and name != _COUNT:
            return f"`{name}` is neither jagged nor a plain number"
        if type(x) is JaggedTensor and (x._layout.dims != (1,) or not _is_like(x, tokens)):
            return f"`{name}` has no value for each token"
    return None


def _is_like(x: JaggedTensor, tokens: JaggedTensor) -> bool:
    own, theirs = x._layout.ragged, tokens._layout.ragged
    return own is theirs or (own.device == theirs.device and own.equals(theirs))


def _proven(model: Model, arguments: Arguments, device: torch.device) -> Recipe | str:
    values = [
        (x.ndim, x.dtype) if isinstance(x, Tensor) else None if name == _COUNT else x
        for name, x in arguments.items()
    ]
    modes = torch.is_grad_enabled(), models.autocast_dtype(device), device
    form = *arguments, *values, *modes, attention.own_setting(model.config)
    proofs = _proofs.get(model)
    for at, known in enumerate(proofs or ()):
        if known.form == form and known.snapshot.fits(model):
            proofs[: at + 1], proofs.misses = [known, *proofs[:at]], 0  # type: ignore[index, union-attr]
            return known.outcome
    if proofs:  # they must not keep the weights of layers that are gone
        parts = set(model.modules())
        proofs[:] = [known for known in proofs if known.snapshot.holds_only(parts)]
    # This is not kept: a hook may refer to the model, which would then never be freed.
    if reason := stock.foreign_part(model):
        return reason
    proofs = _proofs.setdefault(model, _Proofs())
    proofs.misses += 1
    if proofs.misses > 2 * _MOST_PROOFS and proofs.misses.bit_count() > 1:
        return "the model changes at every call, so it would have to be checked again each time"
    outcome = stock.patched_code(model) or proof.prove(model, arguments)
    proofs[:] = [_Proof(form, stock.Snapshot(model), outcome), *proofs[: _MOST_PROOFS - 1]]
    return outcome
