"""Keeps the positions of a cache's later tokens in step with those of its prompts.

An unpadded model counts each sequence from its own first token, and the stock one counts columns.
A cache that was filled in the first way is marked, and the calls that continue it follow suit.
"""

import torch
from torch import Tensor

from njt.hf import cache, history, models
from njt.hf.models import Arguments, Model, Output, cache_in, tokens_in

_MARK = "njt_prompt_mask"


def counted(mask: Output, width: int) -> Tensor:
    """The positions of the last `width` columns. Padding keeps its column's number."""
    is_real, columns = mask != 0, torch.arange(mask.shape[1], device=mask.device)
    return torch.where(is_real, is_real.cumsum(1) - 1, columns)[:, -width:]


class CachedCall:
    """A backbone's call with a cache that grows. It is made before, and told the result."""

    def __init__(self, arguments: Arguments) -> None:
        self.held = arguments.get(cache_in(arguments) or "")
        self.past = 0 if self.held is None else self.held.get_seq_length()
        self.history = history.history_of(self.held)
        tokens, mask = tokens_in(arguments), arguments.get("attention_mask")
        width, positions = tokens.shape[1], arguments.get("position_ids")
        has_a_mask = isinstance(mask, Tensor) and mask.shape == (len(tokens), self.past + width)
        self.mask = mask if has_a_mask and positions is None else None
        if not self.past:
            positions = positions if self.mask is None else counted(mask, width)
        elif (first_mask := getattr(self.held, _MARK, None)) is not None:
            columns = torch.arange(self.past, self.past + width, device=tokens.device)
            if positions is None or (positions.shape[-1] == width and (positions == columns).all()):
                positions = (
                    counted(mask, width) if has_a_mask else self._shifted(columns, first_mask)
                )
        self.arguments = arguments | {"position_ids": positions}

    def _shifted(self, columns: Tensor, first_mask: Tensor) -> Tensor:
        if self.history is None:
            raise NotImplementedError(
                "an unpadded model needs an attention_mask of two dims to go on from a cache that "
                "has been cropped or reordered"
            )
        return columns - ((first_mask != 0).cumsum(1) == 0).sum(1, keepdim=True).to(columns.device)

    def finish(self, stock_cache: Output) -> None:
        if not self.past:
            setattr(stock_cache, _MARK, self.mask)
        names = "input_ids", "position_ids", "attention_mask"
        history.note_call(stock_cache, self.history, *map(self.arguments.get, names))


def cached_call(model: Model, arguments: Arguments) -> CachedCall | None:
    tokens, held = tokens_in(arguments), arguments.get(cache_in(arguments) or "")
    wants_one = arguments.get("use_cache")
    wants_one = getattr(model.config, "use_cache", False) if wants_one is None else wants_one
    if (held is None and not wants_one) or not isinstance(tokens, Tensor) or tokens.ndim < 2:
        return None
    return CachedCall(arguments) if cache.grows(held) and models.counts_columns(model) else None
