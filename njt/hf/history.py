"""What a stock cache holds, so that jagged prompts can take up the part of it that is theirs.

An unpadded model notes each call on the cache. Whatever the notes do not vouch for is read again.
"""

import copy

import torch
from torch import Tensor

from njt.hf.models import Output

_NAME = "njt_history"


class History:
    """Attributes:
    calls: The token ids of each call, and their positions. None stands for the columns' numbers.
    mask: Which of all the columns are real. None if all are.
    keys: Those of the first layer, after the last call. Any other change replaces them.
    """

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, Tensor | None]] = []
        self.mask: Tensor | None = None
        self.keys: Tensor | None = None
        self.width = 0

    def add(self, ids: Tensor, positions: Tensor | None, mask: Tensor | None) -> None:
        self.calls.append((ids, positions))
        self.width, self.mask = self.width + ids.shape[1], mask

    def seal(self, stock_cache: Output) -> None:
        self.keys = _first_keys(stock_cache)
        setattr(stock_cache, _NAME, self)

    def describes(self, stock_cache: Output) -> bool:
        """Whether these notes fit the cache.

        A cache that was only cropped still views the same keys.
        """
        own, keys = self.keys, _first_keys(stock_cache)
        if own is None or keys is None:
            return False
        return (own.data_ptr(), len(own), own.stride()) == (
            keys.data_ptr(),
            len(keys),
            keys.stride(),
        )

    def spans(self, prompts: list[Tensor], width: int) -> tuple[Tensor, Tensor]:
        """For each prompt, the column where it starts, and how many of its tokens follow there."""
        ids, positions, start = [], [], 0
        for own, given in self.calls:
            columns = torch.arange(start, start := start + own.shape[1], device="cpu")
            ids.append(own.cpu())
            positions.append((columns if given is None else given.cpu()).expand_as(ids[-1]))
        held, places = (torch.cat(parts, 1)[:, :width] for parts in (ids, positions))
        is_real = torch.ones_like(held) if self.mask is None else self.mask.cpu()[:, :width]
        found = []
        for at, prompt in enumerate(prompts):
            row = at % len(held)
            first = int((is_real[row].cumsum(0) == 0).sum())
            span = slice(first, first + min(len(prompt), held.shape[1] - first))
            count = span.stop - first
            fits = (held[row, span] == prompt[:count]) & (is_real[row, span] != 0)
            fits &= places[row, span] == torch.arange(count, device="cpu")
            found.append((first, int(fits.cumprod(0).sum())))
        starts, counts = torch.tensor(found, device="cpu").unbind(1)
        return starts, counts


def _first_keys(stock_cache: Output) -> Tensor | None:
    found = (getattr(layer, "keys", None) for layer in getattr(stock_cache, "layers", ()))
    return next((keys for keys in found if keys is not None), None)


def history_of(stock_cache: Output) -> History | None:
    """Before a call: the notes to go on with, or None if they no longer tell what it holds."""
    if stock_cache is None or not (width := stock_cache.get_seq_length()):
        return History()
    known = getattr(stock_cache, _NAME, None)
    if known is None or known.width != width or not known.describes(stock_cache):
        return None
    history = copy.copy(known)  # a copy of the cache may share the old one
    history.calls = list(known.calls)
    return history


def note_call(
    stock_cache: Output, history: History | None, ids: Output, positions: Output, mask: Output
) -> None:
    """Records a call on the cache, after it has run."""
    has_a_form = ids is not None and (positions is None or positions.ndim == 2)
    if history is not None and has_a_form and (mask is None or getattr(mask, "ndim", 0) == 2):
        history.add(ids, positions, mask)
        history.seal(stock_cache)
    else:
        setattr(stock_cache, _NAME, History())  # which vouches for nothing


def realign(stock_cache: Output, prompts: list[Tensor], rows: Tensor) -> None:
    """Lays a cache out for prompts that will be padded on the left.

    The loop reads the same number of columns of every prompt, so a row keeps only what lies before.

    Args:
        prompts: On the host.
        rows: For each row that the loop will have, which prompt it is.
    """
    old, width = stock_cache.layers, stock_cache.get_seq_length()
    starts, counts = _spans(stock_cache, prompts, width)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device="cpu")[rows]
    longest = int(lengths.max())
    kept = max(longest - max(int((lengths - counts[rows]).max()), 1), 0)
    stock_cache.layers = list(map(_emptied, old))
    if not kept:
        return
    places = torch.arange(kept, device="cpu") - (longest - lengths)[:, None]
    columns = places.clamp(min=0) + starts[rows, None]
    for at, layer in enumerate(old):
        if layer.keys is not None:
            own = (rows % len(layer.keys))[:, None].to(layer.keys.device)
            index = own, slice(None), columns.clamp(max=width - 1).to(layer.keys.device)
            stock_cache.update(*(x[index].transpose(1, 2) for x in (layer.keys, layer.values)), at)
    ids = torch.stack([prompts[at][row.clamp(min=0)] for at, row in zip(rows.tolist(), places)])
    note_call(stock_cache, History(), ids, places, places >= 0)


def _spans(stock_cache: Output, prompts: list[Tensor], width: int) -> tuple[Tensor, Tensor]:
    zeros = torch.zeros(len(prompts), dtype=torch.int64, device="cpu")
    if not width or (keys := _first_keys(stock_cache)) is None:
        return zeros, zeros
    if any(x.keys is not None and x.keys.shape[2] != width for x in stock_cache.layers):
        return zeros, zeros  # a window has dropped its first keys
    if (history := getattr(stock_cache, _NAME, None)) is not None:
        is_of_these = len(keys) in (1, len(prompts)) and history.describes(stock_cache)
        return history.spans(prompts, width) if is_of_these else (zeros, zeros)
    # Another model has filled it. Rows that are all alike are one text, without padding.
    return zeros, zeros + width * bool((keys == keys[:1]).all())


def _emptied(layer: Output) -> Output:
    return type(layer)(sliding_window=layer.sliding_window) if layer.is_sliding else type(layer)()
