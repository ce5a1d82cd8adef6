"""Hands batches of images to njt's CPU kernels, which need no copy into tiles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from njt._torch.functorch import forward_ad_is_active
from njt.core.structure.layout import Layout
from njt.core.tensor import JaggedTensor
from njt.kernels.common import native
from njt.kernels.common.dtypes import is_autocast
from njt.kernels.images import suits_the_kernels
from njt.ops.common.windows.sliding import Window


def needs_a_loop(x: JaggedTensor) -> bool:
    """Forward-mode AD cannot pass through the kernel ops that windows over two ragged dims use."""
    return x._layout.grid is not None and forward_ad_is_active()


def may_use_cpu_kernels(*operands: Tensor | None) -> bool:
    """Whether njt's kernels may run. Export gets PyTorch's ops, which other runtimes know."""
    given = [operand for operand in operands if operand is not None]
    if any(not operand.is_cpu or operand.dtype is not torch.float32 for operand in given):
        return False
    return native.available() and not (is_autocast(given[0]) or torch.compiler.is_exporting())


def image_geometry(
    data: Tensor,
    images: Layout,
    windowed: Layout,
    windows: dict[int, Window],
    dilations: Sequence[int],
    channels: int,
) -> tuple[Tensor, list[int]] | None:
    """The shapes and the window for the kernels, or None if they do not suit. Major is down."""
    if data.ndim != 4 or sorted(windows) != [2, 3]:
        return None
    options = []
    for dim in images.dims:
        window, dilation = windows[dim], dilations[dim - 2]
        options += [(window.span - 1) // dilation + 1, window.stride, window.before, dilation]
    if not suits_the_kernels(data, options, channels):
        return None
    sides = [layout.ragged_at(dim).lengths for layout in (images, windowed) for dim in images.dims]
    return torch.stack(sides, 1), [int(option) for option in options]
