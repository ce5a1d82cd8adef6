"""Cuts the scores of a batch into dense blocks, for the reference and for `padded_attention`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from njt.kernels.attention.options import Options
from njt.kernels.common.launch_classes import Footprint, launch_classes

# Bounds on what a fused block may allocate: a bias for each score, and the kernel's own workspace,
# which takes every sequence for at least a tile long.
_MOST_ELEMENTS = 1 << 26
_KERNEL_TILE = 128
_LEAST_ROWS = 128


class Block(NamedTuple):
    """Some sequences, the positions of some of their queries, and those of the keys they see."""

    members: Tensor
    rows: range
    columns: range


def blocks_of(
    members: Tensor, excess: Tensor, height: int, width: int, step: int, options: Options
) -> Iterator[Block]:
    """`step` queries at a time, each with the span of keys that their windows cover.

    Args:
        excess: On the CPU, each member's number of keys less its number of queries.
        height, width: The most queries, and keys, that a member has.
    """
    least, most = torch.stack(excess.aminmax()).tolist() if options.bottom_right else (0, 0)
    for first in range(0, height, step):
        stop = min(first + step, height)
        begin = 0 if options.left < 0 else max(0, first + least - options.left)
        end = width if options.right < 0 else min(width, stop + most + options.right)
        if begin < end:
            yield Block(members, range(first, stop), range(begin, end))


def fused_blocks(
    q_lengths: Tensor,
    k_lengths: Tensor,
    options: Options,
    width: int,
    bias_heads: int,
    footprint: Footprint,
    keeps_whole: bool = False,
) -> Iterator[Block]:
    """Blocks for PyTorch's fused attention, which hold each query with keys once.

    Args:
        q_lengths, k_lengths: On the CPU.
        width: The numbers in a token, over all heads.
        bias_heads: How many biases each pair of a query and a key needs; 0 if none does.
        keeps_whole: Whether each sequence must lie in one block, with all its keys.
    """
    for alike in launch_classes(q_lengths, k_lengths, footprint):
        height, length = int(q_lengths[alike].max()), int(k_lengths[alike].max())
        step = height
        if bias_heads and not keeps_whole:
            step = _MOST_ELEMENTS // (bias_heads * length)
            if options.left >= 0 and options.right >= 0:
                # A block also holds what the band leaves out.
                step = min(step, options.left + options.right + 1)
            step = min(height, max(step, _LEAST_ROWS))
        each = max(max(step, length, _KERNEL_TILE) * width, bias_heads * step * length)
        for members in alike.split(max(1, _MOST_ELEMENTS // each)):
            if keeps_whole:
                yield Block(members, range(height), range(length))
                continue
            excess = k_lengths[members] - q_lengths[members]
            yield from blocks_of(members, excess, height, length, step, options)
