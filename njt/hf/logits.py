"""A language model's loss and logits, a chunk of tokens at a time.

The logits of all tokens, and their float32 copies, can take more memory than the rest of a step.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from njt.kernels.common.streams import upload

Logits = Callable[[Tensor], Tensor]  # of some rows of the last hidden state


def rows_in_a_chunk(width: int, device: torch.device) -> int:
    """A GPU has the memory for larger chunks, and needs them to be busy."""
    return max((1 << 24 if device.type == "cpu" else 1 << 28) // width, 64)


class Chunk(NamedTuple):
    """Some tokens, on the host. `rows` says which of the distinct `nodes` each one reads."""

    nodes: Tensor
    tokens: Tensor
    rows: Tensor


def chunks(tokens: Tensor, nodes: Tensor | None, size: int) -> Iterator[Chunk]:
    """With shared prefixes, several tokens have one node. There is always at least one chunk."""
    if nodes is None:
        yield from (Chunk(part, part, part[:0]) for part in tokens.split(size))
        return
    own, order = nodes[tokens].sort()
    distinct, rows = own.unique_consecutive(return_inverse=True)
    firsts = torch.arange(0, max(len(distinct), 1), size, device="cpu")
    bounds = itertools.pairwise([*torch.searchsorted(rows, firsts).tolist(), len(rows)])
    for first, (start, end) in zip(firsts.tolist(), bounds):
        part = tokens[order[start:end]]
        yield Chunk(distinct[first : first + size], part, rows[start:end] - first)


def labelled_tokens(labels: Tensor, ignored: int, width: int) -> Tensor:
    tokens = (labels != ignored).nonzero().flatten()
    wrong = [int(x) for x in labels[tokens].aminmax()] if len(tokens) else []
    if wrong := [label for label in wrong if not 0 <= label < width]:
        raise IndexError(f"the label {wrong[0]} lies outside the vocabulary of {width}")
    return tokens


def _summed_loss(logits: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    if len(labels) == len(logits) and len(rows) in (0, len(labels)):
        return F.cross_entropy(logits.float(), labels, reduction="sum")
    return -logits.float().log_softmax(1)[rows, labels].sum()


def summed_loss(logits_of: Logits, states: Tensor, labels: Tensor, parts: list[Chunk]) -> Tensor:
    """Only the last chunk's logits are kept for the backward pass, which starts with them."""

    def loss_of(states: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        return _summed_loss(logits_of(states), rows, labels)

    losses, device = [], states.device
    read = states.index_select(0, upload(torch.cat([part.nodes for part in parts]), device))
    for part, own in zip(parts, read.split([len(part.nodes) for part in parts])):
        given = own, upload(part.rows, device), upload(labels[part.tokens], device)
        is_last = part is parts[-1]
        losses.append(
            loss_of(*given)
            if is_last
            else checkpoint(loss_of, *given, use_reentrant=False, preserve_rng_state=False)
        )
    return torch.stack(losses).sum()


def without_gradients(
    logits_of: Logits,
    states: Tensor,
    parts: list[Chunk],
    places: Tensor,
    slots: int,
    labels: tuple[Tensor, int] | None,
) -> tuple[Tensor, Tensor | None]:
    """The logits, written straight to their `places` among the caller's slots, and their loss."""
    result, losses, device = None, [], states.device
    for part in parts:
        logits = logits_of(states.index_select(0, upload(part.nodes, device)))
        result = logits.new_zeros(slots, logits.shape[1]) if result is None else result
        rows = part.rows if len(part.rows) else torch.arange(len(logits), device="cpu")
        if labels is not None:
            own = labels[0][part.tokens]
            counted = (upload(x[own != labels[1]], device) for x in (rows, own))
            losses.append(-logits.float().log_softmax(1)[tuple(counted)].sum())
        for some, tokens in zip(rows.split(len(logits)), part.tokens.split(len(logits))):
            values = logits.index_select(0, upload(some, device)) if len(part.rows) else logits
            result.index_copy_(0, upload(places[tokens], device), values)
    assert result is not None
    return result, torch.stack(losses).sum() if losses else None
