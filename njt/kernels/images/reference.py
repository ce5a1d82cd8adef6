"""The ops in plain PyTorch, through a table of every window's taps. None reads the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from njt._torch.symbolic import is_traced
from njt.kernels.common.indices import offsets_of, positions_of, segment_ids
from njt.kernels.common.sizes import Size


def conv(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shapes: Tensor,
    window: Sequence[int],
    total: Size,
    transposed: bool,
) -> Tensor:
    matrix, rows = weight.permute(0, 2, 3, 1).flatten(1), values.shape[0]
    if transposed:
        taps = _taps(shapes, window, total, rows)
        terms = (values @ matrix).view(taps.numel(), weight.shape[1])
        out = terms.new_zeros(total + 1, weight.shape[1]).index_add(0, taps.flatten(), terms)
        out = out.narrow(0, 0, total)
    else:
        out = _with_spare_row(values, 0)[_taps(shapes, window, rows, total)].flatten(1) @ matrix.T
    return out if bias is None else out + bias


def conv_weight(values: Tensor, grad: Tensor, shapes: Tensor, window: Sequence[int]) -> Tensor:
    patches = _with_spare_row(values, 0)[_taps(shapes, window, values.shape[0], grad.shape[0])]
    sums = grad.T @ patches.flatten(1)
    return sums.view(grad.shape[1], window[0], window[4], values.shape[1]).permute(0, 3, 1, 2)


def max_pool(
    values: Tensor,
    keys: Tensor,
    shapes: Tensor,
    window: Sequence[int],
    total: Size,
    transposed: bool,
) -> Tensor:
    cells = keys.shape[0]
    taps = _taps(shapes, window, cells, values.shape[0] if transposed else total)
    keys = _with_spare_row(keys, -torch.inf)
    winners, best = taps[:, :1].expand(-1, keys.shape[1]), keys[taps[:, 0]]
    for at in range(1, taps.shape[1]):
        key = keys[taps[:, at]]
        wins = (key > best) | (key != key) | (winners == cells)
        winners, best = torch.where(wins, taps[:, at, None], winners), torch.where(wins, key, best)
    if transposed:
        return torch.zeros_like(keys).scatter_add(0, winners, values).narrow(0, 0, total)
    return _with_spare_row(values, -torch.inf).gather(0, winners)


def _with_spare_row(values: Tensor, fill: float) -> Tensor:
    return torch.cat([values, values.new_full((1, values.shape[1]), fill)])


def _taps(shapes: Tensor, window: Sequence[int], cells: Size, windows: Size) -> Tensor:
    """The row of each tap of each window, or `cells` for one outside its image."""
    starts, offsets = (offsets_of(shapes[:, at] * shapes[:, at + 1]) for at in (0, 2))
    if shapes.is_cpu and not is_traced(shapes):
        are_sides = ((shapes >= 0) & (shapes < 2**31)).all()
        if not are_sides or starts[-1] != cells or offsets[-1] != windows:
            raise ValueError(f"the shapes must make {cells} cells and {windows} windows")
    ids = segment_ids(offsets, windows)
    height, width, _, across = (
        shapes[:, at].index_select(0, ids)[:, None, None] for at in range(4)
    )
    positions, across = positions_of(offsets, ids)[:, None, None], across.clamp_min(1)

    def along(index: Tensor, size: int, stride: int, before: int, dilation: int) -> Tensor:
        return index * stride - before + torch.arange(size, device=ids.device) * dilation

    y, x = along(positions // across, *window[:4]).mT, along(positions % across, *window[4:])
    rows = starts.index_select(0, ids)[:, None, None] + y * width + x
    return rows.where((y >= 0) & (y < height) & (x >= 0) & (x < width), cells).flatten(1)
