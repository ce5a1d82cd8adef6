"""Cuts a batch into dense blocks for PyTorch's fused attention, within twice the real work."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from njt.kernels.attention.options import Options

# Bounds on what one block may allocate: a bias for each score, and the kernel's own workspace,
# which takes every sequence for at least a tile long.
_MOST_ELEMENTS = 1 << 26
_KERNEL_TILE = 128
_LEAST_ROWS = 128


class Block(NamedTuple):
    """Some sequences, the positions of some of their queries, and those of the keys they see."""

    members: Tensor
    rows: range
    columns: range


def classes_within_twice_the_work(q_lengths: Tensor, k_lengths: Tensor) -> Iterator[Tensor]:
    """Groups of the sequences that have both queries and keys, from the largest down."""
    left = (q_lengths * k_lengths).nonzero().squeeze(1)
    # Sorted by the power of two of one length, and then by the other.
    left = left[q_lengths[left].argsort(descending=True, stable=True)]
    left = left[k_lengths[left].float().log2().ceil().argsort(descending=True, stable=True)]
    while len(left):
        heights, widths = q_lengths[left], k_lengths[left]
        padded = (
            heights.cummax(0).values
            * widths.cummax(0).values
            * torch.arange(1, len(left) + 1, device="cpu")
        )
        count = int((padded <= 2 * (heights * widths).cumsum(0)).nonzero()[-1]) + 1
        yield left[:count]
        left = left[count:]


def blocks_of(
    q_lengths: Tensor, k_lengths: Tensor, options: Options, width: int, bias_heads: int
) -> Iterator[Block]:
    """Blocks that hold each query with keys once.

    Args:
        q_lengths, k_lengths: On the CPU.
        width: The numbers in a token, over all heads.
        bias_heads: How many biases each pair of a query and a key needs; 0 if none does.
    """
    for alike in classes_within_twice_the_work(q_lengths, k_lengths):
        height, length = int(q_lengths[alike].max()), int(k_lengths[alike].max())
        step = height
        if bias_heads:
            step = _MOST_ELEMENTS // (bias_heads * length)
            if (
                options.left >= 0 and options.right >= 0
            ):  # a block also holds what the band leaves out
                step = min(step, options.left + options.right + 1)
            step = min(height, max(step, _LEAST_ROWS))
        each = max(max(step, length, _KERNEL_TILE) * width, bias_heads * step * length)
        for members in alike.split(max(1, _MOST_ELEMENTS // each)):
            excess = (k_lengths[members] - q_lengths[members]) * options.bottom_right
            least, most = int(excess.min()), int(excess.max())
            for first in range(0, height, step):
                stop = min(first + step, height)
                begin = 0 if options.left < 0 else max(0, first + least - options.left)
                end = length if options.right < 0 else min(length, stop + most + options.right)
                if begin < end:
                    yield Block(members, range(first, stop), range(begin, end))
