"""Keeps the positions of a cache's later tokens in step with those of its prompts.

An unpadded model counts each sequence from its own first token, and the stock one counts columns.
A cache that was filled in the first way is marked, and the calls that continue it follow suit.
"""

import torch
from torch import Tensor

from njt.hf import cache, models
from njt.hf.models import Arguments, Model, Output, cache_in, tokens_in

_MARK = "njt_first_columns"


def mark(stock_cache: Output, mask: Tensor) -> None:
    setattr(stock_cache, _MARK, ((mask != 0).cumsum(1) == 0).sum(1, keepdim=True))


def for_the_stock_path(model: Model, arguments: Arguments) -> tuple[Arguments, Tensor | None]:
    """The arguments, and the mask with which to mark the cache that the call returns."""
    tokens, mask = tokens_in(arguments), arguments.get("attention_mask")
    held, given = arguments.get(cache_in(arguments) or ""), arguments.get("position_ids")
    if held is None and not arguments.get("use_cache"):
        return arguments, None
    if (
        tokens is None
        or tokens.ndim < 2
        or not cache.grows(held)
        or not models.counts_columns(model)
    ):
        return arguments, None
    past, width = 0 if held is None else held.get_seq_length(), tokens.shape[1]
    has_a_mask = isinstance(mask, Tensor) and mask.shape == (len(tokens), past + width)
    if not past and has_a_mask and given is None:
        return arguments | {"position_ids": _counted(mask, width)}, mask
    if not past or not hasattr(held, _MARK):
        return arguments, None
    columns = torch.arange(past, past + width, device=tokens.device)
    if given is not None and (given.shape[-1] != width or not (given == columns).all()):
        return arguments, None
    if has_a_mask:
        return arguments | {"position_ids": _counted(mask, width)}, None
    if len(starts := getattr(held, _MARK)) != len(tokens):
        raise models.refusal(model, "a cache whose rows have changed, without a mask of two dims")
    return arguments | {"position_ids": columns - starts.to(columns.device)}, None


def _counted(mask: Output, width: int) -> Tensor:
    return ((mask != 0).cumsum(1)[:, -width:] - 1).clamp(min=0)
