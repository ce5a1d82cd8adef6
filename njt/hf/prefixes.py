"""Finds the prefixes that the sequences of a batch share, so that a causal model runs each once.

The distinct prefixes form a tree, whose *nodes* are the tokens that are computed. In sorted order,
a sequence adds the nodes that lie beyond what it shares with the one before. Those are its queries,
and the nodes of its whole path are its keys.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from njt.attention.call import Call
from njt.core.structure.ragged import Ragged
from njt.hf.attention import Window
from njt.hf.packed_attention import PackedAttention
from njt.kernels.common.streams import upload

# Sharing costs a gather in each layer, so it must save this share of the tokens, and this many.
_LEAST_SHARE, _LEAST_TOKENS = 0.1, 16


class Tree(NamedTuple):
    """Attributes:
    sources: For each node, a token of the batch that it stands for.
    nodes, host_nodes: For each token of the batch, its node.
    queries, keys: The lengths of the sequences that add nodes: their new part, and the whole.
    paths: The nodes of those keys.
    """

    sources: Tensor
    nodes: Tensor
    host_nodes: Tensor
    queries: Ragged
    keys: Ragged
    paths: Tensor


def find_tree(inputs: Sequence[Tensor], ragged: Ragged) -> Tree | None:
    """`inputs` are `(1, total)` integers, all that tokens bring. None if sharing would not pay."""
    least = max(_LEAST_SHARE * ragged.total, _LEAST_TOKENS)
    if ragged.total - ragged.max_length < least:
        return None
    offsets, columns = ragged.host_offsets.tolist(), [x.tolist()[0] for x in inputs]
    tokens = columns[0] if len(columns) == 1 else list(zip(*columns))
    sequences = [tokens[start:end] for start, end in itertools.pairwise(offsets)]
    order = sorted(range(ragged.count), key=sequences.__getitem__)
    shared = [0, *(_in_common(sequences[a], sequences[b]) for a, b in itertools.pairwise(order))]
    if sum(shared) < least:
        return None

    sources: list[int] = []
    paths: list[list[int]] = [[]] * ragged.count
    path, adding = list[int](), []
    for at, start in zip(order, shared):
        new = range(offsets[at] + start, offsets[at + 1])
        path = paths[at] = [*path[:start], *range(len(sources), len(sources) + len(new))]
        sources += new
        adding += [(len(new), path)] if new else []

    def on_the_host(numbers: object) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")

    def lengths(numbers: list[int]) -> Ragged:
        return Ragged.from_lengths(on_the_host(numbers)).to(ragged.device)

    nodes = on_the_host([node for path in paths for node in path])
    return Tree(
        upload(on_the_host(sources), ragged.device),
        upload(nodes, ragged.device),
        nodes,
        lengths([count for count, _ in adding]),
        lengths([len(path) for _, path in adding]),
        upload(on_the_host([node for _, path in adding for node in path]), ragged.device),
    )


def _in_common(a: list, b: list) -> int:
    differences = (at for at, (x, y) in enumerate(zip(a, b)) if x != y)
    return next(differences, min(len(a), len(b)))


class TreeAttention(PackedAttention):
    """Without gradients, the kernel reads each prefix in place, as pages of one key."""

    def __init__(self, tree: Tree, masks: Sequence[Window | None], own: str) -> None:
        super().__init__(tree.queries, masks, own)
        self.tree, self.reads_in_place = tree, not torch.is_grad_enabled()

    def keys_for(self, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        if self.reads_in_place:
            return k, v
        k, v = (x.transpose(1, 2).index_select(1, self.tree.paths).transpose(1, 2) for x in (k, v))
        return k, v

    def placed(self, call: Call) -> Call:
        keys = self.tree.keys
        call = call._replace(keys=keys, options=call.options._replace(bottom_right=True))
        if not self.reads_in_place:
            return call
        return call._replace(key_starts=keys.offsets, page_table=self.tree.paths, page_size=1)

    def afresh(self) -> PackedAttention:
        return TreeAttention(self.tree, (), self.own)
