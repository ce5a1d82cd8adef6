"""Keeps the positions of a cache's later tokens in step with those of its prompts.

An unpadded model counts each sequence from its own first token, and the stock one counts columns.
A cache that was filled in the first way is marked, and the calls that continue it follow suit.
"""

import copy

import torch
from torch import Tensor

from njt.hf import cache, models
from njt.hf.models import Arguments, Model, Output, cache_in, tokens_in

_MARK = "njt_spans"


def mark(stock_cache: Output, mask: Tensor) -> None:
    mask = mask.cpu() != 0
    mark_spans(stock_cache, (mask.cumsum(1) == 0).sum(1), mask.sum(1), mask.shape[1])


def mark_spans(
    stock_cache: Output, starts: Tensor, counts: Tensor, width: int | None = None
) -> None:
    """Each row's tokens are `counts` columns from `starts` on, while the cache is `width` wide."""
    width = stock_cache.get_seq_length() if width is None else width
    setattr(stock_cache, _MARK, (starts, counts, width))


def realign(stock_cache: Output, rows: Tensor, count: int, lengths: Tensor) -> None:
    """Lays a cache out for prompts that are padded on the left, and of which it holds a beginning.

    The loop reads the same number of columns of every prompt, so a row keeps only what lies before.

    Args:
        rows: For each row that the loop will have, which of the `count` prompts it is.
        lengths: For each such row, the length of its prompt.
    """
    if not (width := stock_cache.get_seq_length()):
        stock_cache.layers = list(map(copy.copy, stock_cache.layers))
        return
    layers = [layer for layer in stock_cache.layers if layer.keys is not None]
    if (size := len(layers[0].keys)) not in (1, count):
        raise ValueError(f"generate(): the cache has {size} rows, for {count} prompts")
    zeros = torch.zeros(size, dtype=torch.int64, device="cpu")
    starts, counts, marked_at = getattr(stock_cache, _MARK, (zeros, zeros + width, width))
    if len(starts) != size or any(layer.keys.shape[2] != width for layer in layers):
        starts = counts = zeros  # its rows have changed, or a window has dropped its first keys
    # Later steps have added to the rows that had no padding on the right.
    counts = torch.where(
        starts + counts == marked_at, width - starts, counts.minimum(width - starts)
    )
    rows = rows % size
    unread = max(int((lengths - counts[rows]).max()), 1)
    kept = max(int(lengths.max()) - unread, 0)
    columns = torch.arange(kept, device="cpu") - (lengths.max() - lengths)[:, None]
    columns = columns.clamp(min=0) + starts[rows, None]
    old, stock_cache.layers = stock_cache.layers, list(map(_emptied, stock_cache.layers))
    for at, layer in enumerate(old):
        if kept and layer.keys is not None:
            index = rows[:, None].to(layer.keys.device), slice(None), columns.to(layer.keys.device)
            stock_cache.update(*(x[index].transpose(1, 2) for x in (layer.keys, layer.values)), at)
    mark_spans(stock_cache, lengths.max() - lengths, (lengths - unread).clamp(min=0))


def _emptied(layer: Output) -> Output:
    return type(layer)(sliding_window=layer.sliding_window) if layer.is_sliding else type(layer)()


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
    if len(starts := getattr(held, _MARK)[0]) != len(tokens):
        raise models.refusal(model, "a cache whose rows have changed, without a mask of two dims")
    return arguments | {"position_ids": columns - starts[:, None].to(columns.device)}, None


def _counted(mask: Output, width: int) -> Tensor:
    return ((mask != 0).cumsum(1)[:, -width:] - 1).clamp(min=0)
